"""Splits text into rows, and finds a table's delimiter and header from its first rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from packing import PackingError
from packing._cli.reading.columns import is_wanted
from packing._cli.reading.model import Flags, is_comment, shown
from packing._cli.reading.numbers import is_missing, is_number
from packing._core.inputs import printable

SAMPLE_ROWS = 200
NO_DELIMITER = "\ud800"  # The csv module needs one, and no decoded text holds a lone surrogate.
_BAD_VALUE = re.compile(r"(?i)\s*([\W_]*\d|[-+]?(inf|infinity|true|false|error)\s*$|#\S+[!?])")
_RULE = re.compile(r"[-=_\s,;|:+]*")


class Row(NamedTuple):
    line: int
    cells: list[str]
    commented: bool = False


def split_rows(lines: list[str], delimiter: str, flags: Flags, start: int = 0) -> Iterator[Row]:
    """The rows that are not blank, from `lines[start]` on. A row may span quoted line breaks."""
    first_line = 0
    comments: list[Row] = []

    def feed() -> Iterator[str]:
        nonlocal first_line
        for number, line in enumerate(islice(lines, start, None), start + 1):
            if not first_line:  # Inside quotes, every line is text.
                if not line[:1].isalnum():
                    if is_comment(line):
                        cells = line.split(delimiter) if delimiter != " " else line.split()
                        comments.append(Row(number, cells, True))
                        continue
                    if _RULE.fullmatch(line) and ("---" in line or "===" in line):
                        continue
                first_line = number
            yield f"{line.strip() if delimiter == ' ' else line}\n"

    # Tab-separated files are often written without quoting, so a stray quote is text there.
    strict = delimiter not in "\t "
    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            yield from comments
            comments.clear()
            if not strict and any("\n" in cell and delimiter in cell for cell in cells):
                raise csv.Error("a quote is not closed on its line")
            if "".join(cells).strip():
                yield Row(first_line, cells)
            elif delimiter == NO_DELIMITER and '""' in lines[first_line - 1]:
                yield Row(first_line, ['""'])  # How pandas writes a lone missing value.
            first_line = 0
    except csv.Error as error:
        raise flags.error(
            f"cannot split {shown(lines[first_line - 1])} into cells ({printable(str(error))}); "
            "check its quotes, or export the lengths alone",
            first_line,
        ) from None
    yield from comments


def sample_rows(lines: list[str], delimiter: str, flags: Flags) -> list[Row]:
    """The first rows. A fault ends the sample, and is reported when the whole file is read."""
    sample: list[Row] = []
    with suppress(PackingError):
        rows = (row for row in split_rows(lines, delimiter, flags) if not row.commented)
        sample.extend(islice(rows, SAMPLE_ROWS))
    return sample


def usual_width(rows: list[Row]) -> int:
    widths = [len(row.cells) for row in rows if any(map(is_number, row.cells))]
    widths = widths or [len(row.cells) for row in rows]
    # A tie goes to the later rows, as titles come first.
    return Counter(reversed(widths)).most_common(1)[0][0] if widths else 1


def find_delimiter(lines: list[str], flags: Flags) -> str:
    """The delimiter that splits most rows evenly, or NO_DELIMITER if the rows are single cells."""
    best, best_score = NO_DELIMITER, 0.0
    for delimiter in "\t;|, ":
        if delimiter == " " and best_score:
            break
        rows = sample_rows(lines, delimiter, flags)
        width = usual_width(rows)
        even = [row for row in rows if len(row.cells) == width]
        if width == 1 or not any(len(row.cells) > 1 and "".join(row.cells[1:]) for row in even):
            continue
        has_words = any(re.search(r"[^\W\deE]", "".join(row.cells)) for row in even)
        if delimiter == "," and flags.comma in ("thousands", "decimal") and not has_words:
            continue
        score = len(even) / len(rows) + any(any(map(is_number, row.cells)) for row in even)
        if score > best_score:
            best, best_score = delimiter, score
    return best


def find_header(rows: list[Row], flags: Flags) -> tuple[Row | None, list[Row]]:
    """The header, if any, and the rows of data. Only words above the data can be a title."""
    width = usual_width(rows)
    named, named_cells = None, 0
    for position, row in enumerate(rows[:30]):
        filled = [cell.strip() for cell in row.cells if cell.strip()]
        if not row.cells[0] and filled == [str(i) for i in range(width - 1)] and position == 0:
            return row, rows[1:]  # pandas numbers the columns that have no name.
        if any(map(is_number, filled)):
            if named is not None or all(map(is_number, filled)):
                break
        elif any(is_wanted(cell, flags) for cell in filled) and len(filled) >= named_cells:
            named, named_cells = position, len(filled)
    if named is not None:
        return rows[named], rows[named + 1 :]

    start = next((i for i, row in enumerate(rows) if _holds_data(row, width)), len(rows))
    # The first row that could be the header is, so that a bad row under it is reported.
    for position, row in enumerate(rows[:start]):
        is_title = " " in row.cells[0].strip() if width == 1 else not any(row.cells[1:])
        if len(row.cells) == width and (not is_title or position == start - 1):
            return (
                (None, rows[position:]) if width > 1 and is_title else (row, rows[position + 1 :])
            )
    return None, rows[start:]


def _holds_data(row: Row, width: int) -> bool:
    filled = [cell for cell in row.cells if cell.strip()]
    if width == 1:
        return is_missing(filled[0]) or _BAD_VALUE.match(filled[0]) is not None
    return any(is_missing(cell) or _BAD_VALUE.match(cell) for cell in filled)
