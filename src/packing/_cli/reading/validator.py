"""Checks the columns that a reader found, by the same rules for every format."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from packing import MAX_ITEMS, MAX_LENGTH, PackingError
from packing._cli.reading.model import Flags, LengthsFile, shown
from packing._cli.reading.numbers import POINT_THOUSANDS, parse_whole
from packing._core.types import Int64s

Where = Callable[[int], str]
_NO_LABEL = {"", "#N/A", "<NA>", "NaN", "nan", "null"}
_WHOLE_WITH_POINT = re.compile(r"-?\d+\.0*")


def validated(columns: Mapping[str, Any], where: Where, flags: Flags) -> LengthsFile:
    """`columns` has a list or an array of cells for each role."""
    lengths = _whole_numbers(columns["length"], "length", where, flags)
    counts = _whole_numbers(columns["count"], "count", where, flags) if "count" in columns else None
    if max(len(lengths), 0 if counts is None else counts.sum(dtype=float)) > MAX_ITEMS:
        raise flags.error(f"holds more than {MAX_ITEMS:,} items; split the file")
    labels = None if flags.together is None else _labels(columns.get("label", []), where)
    return LengthsFile(lengths, counts, labels, where)


def as_text(cell: Any) -> str:
    if isinstance(cell, np.generic):
        cell = cell.item()
    if type(cell) is int or type(cell) is str:
        return str(cell)
    if type(cell) is float and cell.is_integer():
        return str(int(cell))
    try:
        return (
            json.dumps(cell) if cell is None or isinstance(cell, bool | list | dict) else str(cell)
        )
    except (RecursionError, TypeError):
        return "[...]"


def _whole_numbers(cells: Any, noun: str, where: Where, flags: Flags) -> Int64s:
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "iuf":
        with np.errstate(invalid="ignore", over="ignore"):
            numbers = cells.astype(np.int64)
            if np.all((numbers == cells) & (numbers >= 0) & (numbers <= MAX_LENGTH)):
                return numbers
    numbers = np.empty(len(cells), np.int64)
    pointed, has_bare_number = [], False
    for row, text in enumerate(map(as_text, cells)):
        try:
            numbers[row] = parse_whole(text, flags.comma, noun)
        except PackingError as error:
            raise PackingError(f"{where(row)}: {error}") from None
        if "." not in text:
            has_bare_number = True
        elif flags.comma is None and POINT_THOUSANDS.fullmatch(text.strip()):
            pointed.append(row)
    # Among 512.000 and 7.000 the point is decimal, but beside 512 it may mark thousands.
    if pointed and has_bare_number:
        raise PackingError(
            f"{where(pointed[0])}: {shown(cells[pointed[0]])} is ambiguous; pass "
            "--comma decimal if the point marks thousands, or else --comma thousands"
        )
    return numbers


def _labels(cells: Any, where: Where) -> list[str]:
    """As text, in which 1 and 1.0 are one label."""
    labels = [as_text(cell).strip() for cell in cells]
    for row, label in enumerate(labels):
        if label in _NO_LABEL:
            raise PackingError(f"{where(row)}: the label for --together is missing; fill it in")
        if _WHOLE_WITH_POINT.fullmatch(label):
            labels[row] = label.partition(".")[0]
    return labels
