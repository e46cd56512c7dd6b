"""Reads delimited text: a table, or nothing but numbers."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from packing import PackingError
from packing._cli.reading.columns import choose_columns, is_wanted
from packing._cli.reading.model import Columns, Flags, is_comment, shown
from packing._cli.reading.numbers import MISSING, is_number, whole_numbers

Row = tuple[int, list[str]]  # a line's number and its cells
_NO_DELIMITER = "\ud800"  # The csv module needs one, and no decoded text holds this.
_VALUE = re.compile(r"(?i)\W*\d|(-?inf|true|false|#\S+[!?])$")
_SUMMARY = re.compile(r"(?i)((grand |sub)?totals?|sum|mean|average):?\s*")


def read_text(lines: list[str], flags: Flags) -> Columns:
    csv.field_size_limit(2**24)  # A cell may hold a whole document.
    for number, line in enumerate(lines[:2], 1):
        if re.match(r"```|\|[ :]*--", line):
            raise flags.error("this is Markdown; save the table alone, as CSV", number)
    if lines and re.fullmatch(r"sep=.\s*", lines[0]):  # a hint for Excel
        lines[0] = "\n"
    delimiter, sample = _find_delimiter(lines, flags)
    if flags.skip is not None or not _is_numbered(sample):
        return _read_body(lines, delimiter, sample, *_find_header(sample, flags), flags)
    number, cells = sample[0]
    header = [] if all(map(is_number, cells)) else cells
    found = _read_body(lines, delimiter, sample, header, sample[1:], flags)
    note = f"Line {number} is the header that pandas writes; if it is a sample, pass --skip 0."
    return replace(found, notes=[note])


def _is_numbered(rows: list[Row]) -> bool:
    """Whether the first row numbers the columns from 0, as pandas does where they have no name."""
    if len(rows) < 2 or len(cells := rows[0][1]) != _usual_width(rows) or "" in cells[:1]:
        return False
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    is_index = len(cells) > 1 and all(c[0] == str(at) for at, (_, c) in enumerate(rows))
    return bool(numbers) and numbers == list(map(str, range(len(numbers)))) and not is_index


def _read_body(
    lines: list[str],
    delimiter: str,
    sample: list[Row],
    header: list[str],
    body: list[Row],
    flags: Flags,
) -> Columns:
    """`sample` is the first rows, and `body` those of them that hold data."""
    above = sample[-len(body) - 1][0] if len(sample) > len(body) else 0  # the last line of heading
    comments: list[int] = []
    rows = (row for row in _rows(lines, delimiter, flags, comments) if row[0] > above)
    if not body and next(rows, None) is None:
        return Columns({"length": []}, flags.at_line)
    if not body:
        raise flags.error("expected numbers by now; remove the text above them", above)
    width = len(header) if header else _usual_width(body)
    if not header and (line := lines[max(body[0][0] - 2, 0)]).startswith("#"):  # numpy.savetxt
        cells = line.lstrip("# ").strip().split(delimiter)
        header = cells if len(cells) == width and any(is_wanted(c, flags) for c in cells) else []

    numeric = [any(is_number("".join(c[at : at + 1])) for _, c in body) for at in range(width)]
    is_split = not header and any(len(cells) > 1 for _, cells in body)
    is_list = is_split and (all(numeric) or len(body) == 1)
    starts_with_text = not numeric[0]
    if is_split and len(body) > 2 and all(c[0] == str(i) for i, (_, c) in enumerate(body)):
        numeric[0] = is_list = False  # a saved index
    if flags.column == "all" or (is_list and flags.column is None):
        return _read_list(list(rows), delimiter, flags)
    names = header or [str(at + 1) for at in range(width)]
    roles = choose_columns(names, numeric, flags)
    chosen = {role: names[at] for role, at in roles.items() if header or width > 1}
    plain = list(map(str.strip, lines[above:])) if width == len(roles) == 1 else []
    if plain and all(map(str.isdecimal, plain)):  # the common case, which needs no splitting
        where = flags.at_lines(range(above + 1, len(lines) + 1))
        return _without_total(Columns({"length": plain}, where, chosen), False, flags)
    found = _read_table(rows, width, roles, chosen, flags)
    for number in comments:
        cells = lines[number - 1].split(delimiter)
        if (
            starts_with_text
            and number > above
            and len(cells) == width
            and any(map(is_number, cells))
        ):
            raise flags.error(
                "may be a comment or a row; quote its first cell, or remove it", number
            )
    return found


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


def _find_delimiter(lines: list[str], flags: Flags) -> tuple[str, list[Row]]:
    """The delimiter that sets a number apart in the most rows, and the first rows under it."""
    found = []
    for delimiter in (_NO_DELIMITER, "\t", ";", ",", "|", " "):
        sample: list[Row] = []
        with suppress(PackingError):  # It is reported when the whole file is read.
            sample.extend(islice(_rows(lines, delimiter, flags, []), 200))
        has_words = any(len(c) > 1 and not all(map(is_number, c)) for _, c in sample)
        if delimiter == "," and flags.comma in ("thousands", "decimal") and not has_words:
            continue
        widths = [len(cells) for _, cells in sample if any(map(is_number, cells))]
        split = sum(width > 1 for width in widths)
        is_even = delimiter != " " and not widths and _usual_width(sample) > 1
        found.append(((split * (2 * split >= len(widths)), is_even), delimiter, sample))
    return max(found, key=lambda each: each[0])[1:]


def _find_header(rows: list[Row], flags: Flags) -> tuple[list[str], list[Row]]:
    """The header, which may be empty, and the rows of data. Titles above them are left out."""
    width = _usual_width(rows)
    for at, (_, cells) in enumerate(rows[:30]):
        filled = [cell for cell in cells if cell.strip()]
        if not cells[0] and at == 0 and filled and filled == list(map(str, range(width - 1))):
            return cells, rows[1:]  # pandas numbers the columns that have no name.
        if all(map(is_number, filled)):
            break
        is_full = filled != cells[:1] or not any(any(c[1:]) for _, c in rows[at + 1 :][-1:])
        if is_full and not any(map(is_number, cells)) and any(is_wanted(c, flags) for c in cells):
            return cells, rows[at + 1 :]
    for at, (_, cells) in enumerate(rows):
        filled = [cell.strip() for cell in cells if cell.strip()]
        if not filled or any(_VALUE.match(c) or c.lower() in MISSING for c in filled):
            if len(cells) == width or all(map(is_number, filled)):
                # A full row just above may be a sample that lacks its length, so it is reported.
                return [], rows[at - (at > 0 and len(rows[at - 1][1]) == width > 1) :]
        elif len(cells) == width and (any(cells[1:]) or (width == 1 and " " not in filled[0])):
            is_alone = at == len(rows) - 1 and (width == 1 or re.search(r"\d", "".join(cells)))
            return ([], rows) if is_alone else (cells, rows[at + 1 :])
    return [], rows


def _read_table(
    rows: Iterator[Row], width: int, roles: dict[str, int], names: dict[str, str], flags: Flags
) -> Columns:
    """The cells at the places that `roles` gives. A row of totals is refused."""
    columns: dict[str, Any] = {role: [] for role in roles}
    places, cells = [], [""]
    for line, cells in rows:
        if len(cells) != width:
            if any(cells[width:]):
                raise flags.error(
                    f"has {len(cells)} cells, not {width}; quote a cell that holds the separator, "
                    "or pass --comma thousands for one column of numbers",
                    line,
                )
            cells.extend([""] * width)
        if not cells[0].isdecimal() and _SUMMARY.fullmatch(label := next(filter(None, cells), "")):
            raise flags.error(f"{shown(label)} is a summary, not a sample; remove the row", line)
        places.append(line)
        for role, at in roles.items():
            columns[role].append(cells[at])
    is_labelled = not is_number(cells[0]) or any(map(_SUMMARY.fullmatch, cells))
    listed = [role for role in columns if role.startswith(("mask", "padding"))]
    for role in listed:  # A cell holds the mask as Python prints it.
        entry = r"[\w.]+" if role.startswith("mask") else r"(?i)\bfalse|(?<![\w.])0\b"
        columns[role] = [len(re.findall(entry, cell)) for cell in columns[role]]
    found = Columns(columns, flags.at_lines(places), names, listed)
    return _without_total(found, is_labelled, flags)


def _without_total(found: Columns, is_labelled: bool, flags: Flags) -> Columns:
    """`found`, unless its last length is the sum of the others and that is hardly chance."""
    try:
        lengths = whole_numbers(found.cells["length"], "length", found.where, flags.comma)
    except PackingError:  # The validator reports it, unless --skip leaves the row out.
        return found
    found.cells["length"] = lengths
    is_enough = np.count_nonzero(lengths[:-1]) >= (2 if is_labelled else 5)
    if is_enough and lengths[-1] == lengths[:-1].sum() and "count" not in found.cells:
        raise PackingError(
            f"{found.where(len(lengths) - 1)}: {lengths[-1]} is the sum of the rows above, so it "
            "looks like a summary; remove the row, or move it up if it is a sample"
        )
    return found


def _read_list(rows: list[Row], delimiter: str, flags: Flags) -> Columns:
    """Every number in the rows, unless they could be columns, or the parts of one number."""
    flags.require_no_columns()
    rows = [(line, cells if cells[-1].strip() else cells[:-1]) for line, cells in rows]
    widths = [len(cells) for _, cells in rows]
    if flags.column is None and (flags.comma != "separator" or delimiter != ","):
        line, cells = max(rows, key=lambda row: len(row[1]))
        text = delimiter.join(cells)
        is_wrapped = len(set(widths)) > 1 and _usual_width(rows[:-1]) > 4
        if (len(rows) > 1 and not is_wrapped) or re.fullmatch(r"\d\d?,\d{3}|\d+(,0\d\d)+", text):
            commas = ", or --comma thousands, decimal or separator" * (delimiter == ",")
            raise flags.error(
                f"{shown(text)} is ambiguous; pass --column NUMBER for one column, or --column all "
                f"for every number{commas}",
                line,
            )
    places = [line for line, cells in rows for _ in cells]
    return Columns({"length": [c for _, cells in rows for c in cells]}, flags.at_lines(places))
