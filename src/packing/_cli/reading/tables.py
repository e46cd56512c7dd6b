"""Reads delimited text: CSV, TSV and columns lined up with spaces."""

import csv
import re
from collections.abc import Iterable
from contextlib import suppress

from packing import PackingError
from packing._cli.reading.columns import Roles, choose_columns, folded, is_wanted
from packing._cli.reading.lists import read_list, read_plain
from packing._cli.reading.model import Flags, LengthsFile, is_comment, shown
from packing._cli.reading.numbers import is_number, parse_whole
from packing._cli.reading.rows import (
    Row,
    find_delimiter,
    find_header,
    sample_rows,
    split_rows,
    usual_width,
)
from packing._cli.reading.validator import validated

_MAX_CELL_CHARS = 2**24  # A cell may hold a whole document.
_TOTAL = re.compile(r"(?i)\s*(grand |sub-?)?(totals?|sum|summe|gesamt)\s*((:|\(.*\))\s*)?")
_STATISTIC = re.compile(r"(?i)\s*(average|avg|mean|median|(grand )?total \w+):?\s*")


def read_table(text: str, flags: Flags) -> LengthsFile:
    # Joined files carry a byte-order mark in the middle, and DOS ends a file with Ctrl-Z.
    lines = text.replace("\ufeff", "").rstrip("\x1a").split("\n")
    previous_limit = csv.field_size_limit(_MAX_CELL_CHARS)
    try:
        return _read_lines(lines, flags)
    finally:
        csv.field_size_limit(previous_limit)


def _read_lines(lines: list[str], flags: Flags) -> LengthsFile:
    if declared := re.fullmatch(r'(?i)"?sep=([^\w"])"?[,; ]*', lines[0]):
        delimiter, lines[0] = declared[1], ""
    else:
        delimiter = find_delimiter(lines, flags)
    sample = sample_rows(lines, delimiter, flags)
    header, body = find_header(sample, flags)
    if not body:  # Nothing but a header, unless a fault cut the sample short.
        for row in split_rows(lines, delimiter, flags):
            if not row.commented and row.line > sample[-1].line:
                raise flags.error("expected numbers by now; remove the text above them", row.line)
        cells = header.cells if header else []
        has_names = len(cells) > 1 and not all(re.search(r"\d\)", cell) for cell in cells)
        if header is None or has_names or is_wanted(cells[0], flags):
            return validated({"length": []}, flags.at_line, flags)
        body, header = [header], None
    start, width = body[0].line - 1, usual_width(body)
    header = header or _commented_header(lines[:start], delimiter, width, flags)
    if header and not any(header.cells[1:]) and _lists_numbers(body, flags):
        header = None  # "lengths" above "1, 2, 3" is a title.
    if header and delimiter == " " and len(header.cells) != width:
        header = None

    if flags.column == "all" or (header is None and _is_list(body, width, flags)):
        numbered = enumerate(lines[start:], start + 1)
        kept = [(n, line) for n, line in numbered if line.strip() and not is_comment(line)]
        return read_list(kept, flags)
    names = header.cells if header else [str(i + 1) for i in range(width)]
    if header and delimiter == " " and len(body) == 1 and flags.column is None:
        raise flags.error(
            "one row under words is ambiguous; pass --column NAME or --column all", body[0].line
        )
    numeric = [
        any(is_number(row.cells[i]) for row in body if i < len(row.cells))
        for i in range(len(names))
    ]
    if header is None and _has_saved_index(body):
        numeric[0] = False
    roles = choose_columns(names, numeric, flags)
    if header and not folded(name := names[roles["length"]]) and flags.column is None:
        validated({"length": [name]}, flags.at_lines([header.line]), flags)  # A row with no length.
    is_bare = header is None and len(names) == 1
    chosen = {} if is_bare else {role: names[at] for role, at in roles.items()}
    if len(names) == len(roles) == 1 and (
        plain := read_plain("\n" * start + "\n".join(lines[start:]), flags, chosen)
    ):
        return plain
    if header or body == sample:  # Look at the comments above the first row too: "#1" may be data.
        start = header.line if header else 0
    rows = split_rows(lines, delimiter, flags, start)
    columns, places = _collect(rows, len(names), roles, numeric[0], flags)
    return validated(columns, flags.at_lines(places), flags, chosen)


def _commented_header(above: list[str], delimiter: str, width: int, flags: Flags) -> Row | None:
    """The header that numpy.savetxt writes as a comment."""
    if not above or not above[-1].startswith("#"):
        return None
    cells = above[-1].lstrip("# ").split(None if delimiter == " " else delimiter)
    is_header = len(cells) == width and any(is_wanted(cell, flags) for cell in cells)
    return Row(len(above), cells) if is_header else None


def _lists_numbers(body: list[Row], flags: Flags) -> bool:
    return flags.column is None and any(
        len(row.cells) > 1 and is_number(row.cells[1]) for row in body
    )


def _has_saved_index(body: list[Row]) -> bool:
    return len(body) > 2 and all(
        len(row.cells) > 1 and row.cells[0] == str(i) for i, row in enumerate(body)
    )


def _is_list(body: list[Row], width: int, flags: Flags) -> bool:
    """Whether rows without a header are bare numbers, with no column to choose."""
    if flags.column is not None or flags.others or _has_saved_index(body):
        return False
    if width == 1:
        return any(re.search(r"[,; \t]", row.cells[0].strip()) for row in body)
    if len(body) == 1:  # One bad value must not make a table of a line of numbers.
        return True
    return all(
        any(is_number(row.cells[i]) for row in body if i < len(row.cells))
        for i in range(width)
        if any(i < len(row.cells) and row.cells[i].strip() for row in body)
    ) or (len({len(row.cells) for row in body}) > 1 and is_number(body[0].cells[0]))


def _collect(
    rows: Iterable[Row], width: int, roles: Roles, starts_numeric: bool, flags: Flags
) -> tuple[dict[str, list[str]], list[int]]:
    columns: dict[str, list[str]] = {role: [] for role in roles}
    lines: list[int] = []
    summed = "count" if "count" in roles else "length"
    held: Row | None = None  # One row behind, since the last row may be a footer.

    def add(row: Row, last: bool) -> None:
        cells = row.cells + [""] * (width - len(row.cells))
        if len(cells) > width and "".join(cells[width:]).strip():
            raise flags.error(
                f"{shown(','.join(cells))} has {len(cells)} cells, not {width}; quote any cell "
                "that holds the separator, or pass --comma thousands for one column of numbers",
                row.line,
            )
        may_be_footer = width > 1 and (last or _TOTAL.fullmatch(cells[0]))
        if may_be_footer and _is_footer(
            Row(row.line, cells), roles[summed], columns[summed], last, flags
        ):
            return
        lines.append(row.line)
        for role, at in roles.items():
            columns[role].append(cells[at])

    for row in rows:
        if not row.commented:
            if held:
                add(held, last=False)
            held = row
        elif len(row.cells) == width > 1 and not starts_numeric and any(map(is_number, row.cells)):
            raise flags.error(
                f"{shown(row.cells[0])} may start a comment or a row; quote it or remove it",
                row.line,
            )
    if held:
        add(held, last=True)
    return columns, lines


def _is_footer(row: Row, summed: int, above: list[str], last: bool, flags: Flags) -> bool:
    """Whether the row is the table's total. A summary that does not add up is an error."""
    others = [cell for i, cell in enumerate(row.cells) if i != summed and cell.strip()]
    says_total = any(_TOTAL.fullmatch(cell) for cell in others)
    if last and (says_total or not others):
        with suppress(PackingError):
            if parse_whole(row.cells[summed], flags.comma) == sum(
                parse_whole(each, flags.comma) for each in above
            ):
                if says_total:
                    return True
                says_total = len(above) > 1
    if says_total or _STATISTIC.fullmatch(row.cells[0]):
        raise flags.error(
            f"{shown(','.join(row.cells))} looks like a summary, not a sample; remove or rename it",
            row.line,
        )
    return False
