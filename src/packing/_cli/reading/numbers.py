"""Turns cells into whole numbers."""

import json
import re
from decimal import Decimal
from typing import Any

import numpy as np

from packing import MAX_LENGTH, PackingError
from packing._cli.reading.model import Comma, Where, shown
from packing._core.types import Int64s

MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-"}
_NUMBER_LIKE = re.compile(r"[-+]?\.?\d[\d.,'\s]*([eE][-+]?\d+)?")
_DECIMAL = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,4})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def is_number(cell: str) -> bool:
    """Whether the cell is meant as a number, though it may not be a valid length."""
    return _NUMBER_LIKE.fullmatch(cell.strip()) is not None


def as_text(cell: Any) -> str:
    if isinstance(cell, np.generic):
        cell = cell.item()
    if isinstance(cell, list | dict):
        return "[...]"
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return json.dumps(cell) if cell is None or isinstance(cell, bool) else str(cell).strip()


def whole_numbers(cells: Any, noun: str, where: Where, comma: Comma | None) -> Int64s:
    """The cells' values, from 0 to `MAX_LENGTH`. The first that is not raises `PackingError`."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "iuf":
        with np.errstate(invalid="ignore", over="ignore"):
            numbers = cells.astype(np.int64)
            if np.all((numbers == cells) & (numbers >= 0) & (numbers <= MAX_LENGTH)):
                return numbers
    texts = [cell.strip() if type(cell) is str else as_text(cell) for cell in cells]
    if all(map(str.isdecimal, texts)) and max(map(len, texts), default=0) < len(str(MAX_LENGTH)):
        return np.fromiter(map(int, texts), np.int64, len(texts))
    # Beside 1200.000, the point in 512.000 is decimal. Beside 7, it may mark thousands.
    has_decimal_points = all(re.search(r"\.\d{3}$", text) for text in texts)
    numbers = np.empty(len(texts), np.int64)
    for row, text in enumerate(texts):
        try:
            numbers[row] = _parse(text, comma or ("thousands" if has_decimal_points else None))
        except PackingError as error:
            raise PackingError(f"{where(row)}: the {noun} {shown(text)} {error}") from None
    return numbers


def _parse(text: str, comma: Comma | None) -> int:
    if comma not in ("thousands", "decimal") and _EITHER_WAY.fullmatch(text):
        raise PackingError(
            "is ambiguous; pass --comma thousands if the file writes 1,200.0, or --comma decimal "
            "if it writes 1.200,0"
        )
    if comma == "decimal" or (comma is None and re.search(r",\d\d?$", text)):
        text = text.translate(str.maketrans(",.", ".,"))
    if _GROUPED.fullmatch(text):
        text = text.replace(",", "")
    if text.lower() in MISSING:
        fault = "is missing"
    elif not _DECIMAL.fullmatch(text):
        fault = "is nested" if text.startswith(("[", "{")) else "is not a number in plain digits"
    elif (value := Decimal(text)) < 0:
        fault = "is negative"
    elif value > MAX_LENGTH:
        fault = f"is over the limit of {MAX_LENGTH:,}"
    elif value != int(value):
        fault = "is not a whole number"
    else:
        return int(value)
    raise PackingError(f"{fault}; correct it or remove it")
