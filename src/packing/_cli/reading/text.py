"""Reads delimited text: a table, or nothing but numbers."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from packing import PackingError
from packing._cli.reading.columns import choose_columns, is_wanted, names_lengths
from packing._cli.reading.model import Columns, Flags, is_comment, shown
from packing._cli.reading.numbers import MISSING, is_number, whole_numbers
from packing._cli.reading.records import collect

Row = tuple[int, list[str]]  # a line's number and its cells
_SAMPLE = 200  # rows, from which the layout is found
_NO_DELIMITER = "\ud800"  # The csv module needs one, and no decoded text holds this.
_VALUE = re.compile(r"(?i)\W*\d|(-?inf|true|false|#\S+[!?])$")
_SUMMARY = re.compile(r"(?i)((grand |sub)?totals?|sum|mean|average):?\s*")


def read_text(lines: list[str], flags: Flags) -> Columns:
    csv.field_size_limit(2**24)  # A cell may hold a whole document.
    for line, text in enumerate(lines[:2], 1):
        if re.match(r"```|\|[ :]*--", text):
            raise flags.error("this is Markdown; save the table alone, as CSV", line)
    if lines and re.fullmatch(r"sep=.\s*", lines[0]):  # a hint for Excel
        lines[0] = "\n"
    if plain := _read_plain(lines, flags):
        return plain
    delimiter = _find_delimiter(lines, flags)
    comments: list[int] = []
    rows = list(_rows(lines, delimiter, flags, comments))
    if flags.column is None and delimiter != "," and (instance := _read_bpplib(rows, flags)):
        return instance
    header, start, notes = _find_header(rows[:_SAMPLE], flags)
    heading, rows = rows[start - 1][0] if start else 0, rows[start:]
    if not rows:
        return Columns({"length": []}, flags.at_line)
    body = rows[:_SAMPLE]
    width = len(header) if header else _usual_width(body)
    if not header and (above := lines[max(body[0][0] - 2, 0)]).startswith("#"):  # numpy.savetxt
        cells = above.lstrip("# ").strip().split(delimiter)
        header = cells if len(cells) == width and any(is_wanted(c, flags) for c in cells) else []
    numeric = [any(is_number("".join(c[at : at + 1])) for _, c in body) for at in range(width)]
    is_list = not header and any(c[1:] for _, c in body) and (all(numeric) or len(body) == 1)
    if flags.column == "all" or (is_list and flags.column is None):
        return _read_list(rows, delimiter, flags)
    names = header or [str(at + 1) for at in range(width)]
    roles = choose_columns(names, numeric, flags)
    chosen = {role: names[at] for role, at in roles.items() if header or width > 1}
    found = collect(_cells(rows, width, list(roles.values()), flags), chosen, flags.at_line, flags)
    for line in [] if numeric[0] else comments:
        cells = lines[line - 1].split(delimiter)
        if line > heading and len(cells) == width and any(map(is_number, cells)):
            raise flags.error("may be a comment or a row; quote its first cell, or remove it", line)
    _refuse_totals(found, rows, flags)
    return replace(found, notes=notes)


def _read_plain(lines: list[str], flags: Flags) -> Columns | None:
    """The common case, read without splitting: a number on each line, and nothing in doubt."""
    cells = list(map(str.strip, lines)) or [""]
    names = {"length": cells.pop(0)} if cells[0].isidentifier() and names_lengths(cells[0]) else {}
    if (
        flags.column
        or flags.others
        or flags.skip
        or not cells
        or not all(map(str.isdecimal, cells))
    ):
        return None

    def where(row: int) -> str:
        return flags.at_line(row + len(names) + 1)

    lengths = whole_numbers(cells, "length", where, None)
    is_clear = lengths[0] not in (0, len(lengths) - 2) and 2 * lengths[-1] != lengths.sum()
    return Columns({"length": lengths}, where, names) if is_clear else None


def _read_bpplib(rows: list[Row], flags: Flags) -> Columns | None:
    """An instance is a number of rows, a capacity, and in each row a size and perhaps a demand."""
    if (
        len(rows) < 3
        or rows[0][1] != [str(len(rows) - 2)]
        or not all(c[0].isdecimal() for _, c in rows)
    ):
        return None
    widths = (len(rows[1][1]), *{len(cells) for _, cells in rows[2:]})
    _, capacity, *sizes = (float(cells[0]) for _, cells in rows)
    if widths == (1, 1) and flags.skip is None and len(sizes) > 1 and capacity >= max(sizes):
        raise flags.error(
            "begins like a BPPLIB instance, with a count and a capacity; pass --skip 2 to leave "
            "those out, or --skip 0 if they are lengths"
        )
    if widths != (1, 2) or flags.skip not in (None, 2) or flags.others:
        return None
    rows = rows[0 if flags.skip else 2 :]
    columns = {"length": [c[0] for _, c in rows], "count": [c[-1] for _, c in rows]}
    note = "It is a BPPLIB instance: a number of rows, a capacity, then sizes and demands."
    return Columns(columns, lambda row: flags.at_line(rows[row][0]), notes=[note])


def _rows(lines: list[str], delimiter: str, flags: Flags, comments: list[int]) -> Iterator[Row]:
    """The rows that are not blank. One may span lines. Comments' line numbers go to `comments`."""
    first = 0

    def uncommented() -> Iterator[str]:
        nonlocal first
        for number, line in enumerate(lines, 1):
            if first or line[:1].isalnum() or not is_comment(line):  # In quotes, all is text.
                first = first or number
                if "#" in line:  # A comment may follow numbers.
                    line = re.sub(r"^([\d\s.,;]*\d) +#.*", r"\1", line)
                yield line.strip() + "\n" if delimiter == " " else line
            else:
                comments.append(number)

    # Tab-separated files are often written without quoting, so a stray quote is text there.
    strict = delimiter not in "\t "
    reader = csv.reader(uncommented(), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            if not strict and any("\n" in cell and delimiter in cell for cell in cells):
                raise csv.Error  # A quote is not closed on its line.
            # A lone "" is how pandas writes a missing value.
            if "".join(cells).strip() or lines[first - 1].strip() == '""':
                yield first, cells
            first = 0
    except csv.Error:
        raise flags.error(
            f"cannot split {shown(lines[first - 1])}; check its quotes", first
        ) from None


def _usual_width(rows: list[Row]) -> int:
    """The commonest number of cells. A tie goes to the later rows, as titles come first."""
    widths = Counter(len(cells) for _, cells in reversed(rows))
    return widths.most_common(1)[0][0] if rows else 1


def _find_delimiter(lines: list[str], flags: Flags) -> str:
    """The delimiter that sets a number or a list apart in the most rows."""
    found = []
    for delimiter in (_NO_DELIMITER, "\t", ";", ",", "|", " "):
        sample: list[Row] = []
        with suppress(PackingError):  # It is reported when the whole file is read.
            sample.extend(islice(_rows(lines, delimiter, flags, []), _SAMPLE))
        has_words = any(len(c) > 1 and not all(map(is_number, c)) for _, c in sample)
        if delimiter == "," and flags.comma in ("thousands", "decimal") and not has_words:
            continue
        widths = [len(cells) for _, cells in sample if any(map(_is_value, cells))]
        split = sum(width > 1 for width in widths)
        is_even = delimiter != " " and not widths and _usual_width(sample) > 1
        found.append(((split * (2 * split >= len(widths)), is_even), delimiter))
    return max(found, key=lambda each: each[0])[1]


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell[:1] + cell[-1:] == "[]"


def _find_header(rows: list[Row], flags: Flags) -> tuple[list[str], int, list[str]]:
    """The header, which may be empty, the first row of data, and notes. Titles are left out."""
    width = _usual_width(rows)
    line, cells = rows[0] if len(rows) > 1 else (0, [])
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    is_numbered = len(cells) == width and numbers == list(map(str, range(len(numbers) or 1)))
    if is_numbered and (flags.skip is None or not cells[0]):
        note = f"Line {line} is the header that pandas writes; if it is a sample, pass --skip 0."
        return cells if len(numbers) < width else [], 1, [note]
    for at, (_, cells) in enumerate(rows[:30]):
        filled = [cell for cell in cells if cell.strip()]
        if all(map(is_number, filled)):
            break
        is_full = filled != cells[:1] or not any(rows[-1][1][1:])
        if is_full and not any(map(is_number, cells)) and any(is_wanted(c, flags) for c in cells):
            return cells, at + 1, []
    for at, (_, cells) in enumerate(rows):
        filled = [cell.strip() for cell in cells if cell.strip()]
        if not filled or any(_VALUE.match(c) or c.lower() in MISSING for c in filled):
            if len(cells) == width or all(map(is_number, filled)):
                # A full row just above may be a sample that lacks its length, so it is reported.
                return [], at - (at > 0 and len(rows[at - 1][1]) == width > 1), []
        elif len(cells) == width and (any(cells[1:]) or (width == 1 and " " not in filled[0])):
            return (cells, at + 1, []) if rows[at + 1 :] else ([], 0, [])
    return [], 0, []


def _cells(
    rows: list[Row], width: int, places: list[int], flags: Flags
) -> Iterator[tuple[int, list[Any]]]:
    """Each row's cells at these places."""
    for line, cells in rows:
        if any(cells[width:]):
            raise flags.error(
                f"has {len(cells)} cells, not {width}; quote a cell that holds the separator, "
                "or pass --comma thousands for one column of numbers",
                line,
            )
        yield line, [_parsed(cells[at]) if at < len(cells) else "" for at in places]


def _parsed(cell: str) -> Any:
    """The cell, or the list that Python or NumPy printed in it."""
    if cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(re.sub(r"(?<=\w)\s+(?=[-\w])", ",", cell.lower()))
    return cell


def _refuse_totals(found: Columns, rows: list[Row], flags: Flags) -> None:
    """A row is a summary if it adds up the rows above, and that is hardly chance."""
    if "length" in found.listed:
        return
    try:
        lengths = whole_numbers(found.cells["length"], "length", found.where, flags.comma)
    except PackingError:  # The validator reports it, unless --skip leaves the row out.
        return
    found.cells["length"] = lengths
    above, last = lengths.cumsum() - lengths, len(rows) - 1
    adds_up = (lengths == above) | (abs(lengths - above / np.arange(last + 1).clip(1)) < 1)
    for row in [*np.flatnonzero(adds_up[1:last]) + 1, last] if last > 0 else []:
        cells = rows[row][1]
        label = next(filter(_SUMMARY.fullmatch, cells), "").lower()
        is_sum = row == last and lengths[row] == above[row] and "count" not in found.cells
        is_enough = is_sum and np.count_nonzero(lengths[:-1]) >= (5 if is_number(cells[0]) else 2)
        if is_enough or (label and adds_up[row]) or "total" in label:
            raise PackingError(
                f"{found.where(row)}: looks like a summary, such as the sum of the rows above; "
                "remove the row, or move it to the top if it is a sample"
            )


def _read_list(rows: list[Row], delimiter: str, flags: Flags) -> Columns:
    """Every number in the rows, unless they could be columns, or the parts of one number."""
    flags.require_no_columns()
    rows = [(line, cells if cells[-1].strip() else cells[:-1]) for line, cells in rows]
    if flags.column is None and (flags.comma != "separator" or delimiter != ","):
        line, cells = max(rows, key=lambda row: len(row[1]))
        text = delimiter.join(cells)
        if len(rows) > 1 or re.fullmatch(r"\d\d?,\d{3}|\d+(,0\d\d)+", text):
            commas = ", or --comma thousands, decimal or separator" * (delimiter == ",")
            raise flags.error(
                f"{shown(text)} is ambiguous; pass --column NUMBER for one column, with "
                f"--count-column NUMBER for a histogram, or --column all for every number{commas}",
                line,
            )
    places = [line for line, cells in rows for _ in cells]
    return Columns(
        {"length": [c for _, cells in rows for c in cells]}, lambda row: flags.at_line(places[row])
    )
