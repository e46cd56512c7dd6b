"""Turns values into lengths, and collects them with the place each came from."""

import re
import unicodedata
from array import array
from collections.abc import Callable
from decimal import Decimal, InvalidOperation

import numpy as np

from packing import MAX_ITEMS, MAX_LENGTH, PackingError
from packing._cli.reading.model import Comma, LengthsFile, Request, shown

COMMA_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
SPACE_THOUSANDS = re.compile(r"[1-9]\d{0,2}([ '\u2019_]\d{3})+([.,]\d+)?")
_POINT_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_DECIMAL = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_NUMBER_LIKE = re.compile(r"[-+\u2212(]?[.,]?\d[\d.,'_\s]*([eE][-+]?\d+)?[-)]?")
_MISSING = {"", '""', "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "?"}


def is_number(cell: str) -> bool:
    """Whether the cell is meant as a number, though it may not be a valid length."""
    return _NUMBER_LIKE.fullmatch(cell.strip()) is not None


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def parse_whole(cell: str, comma: Comma | None, noun: str = "length") -> int:
    """The cell's value. The error says what is wrong, and the caller adds where."""
    if len(cell) < 15 and cell.isdecimal():  # Too short to pass MAX_LENGTH.
        return int(cell)
    if is_missing(cell):
        raise PackingError(f"the {noun} is missing ({shown(cell)}); fill it in or remove the row")
    text = _without_grouping(unicodedata.normalize("NFKC", cell).strip(), comma)
    try:
        value = Decimal(text) if _DECIMAL.fullmatch(text) else None
    except InvalidOperation:  # The exponent is out of range.
        value = None
    if value is None:
        fault = "is nested" if text.startswith(("[", "{")) else "is not a number"
    elif value < 0:
        fault = "is negative"
    elif value > MAX_LENGTH:
        fault = f"is over the limit of {MAX_LENGTH:,}"
    elif value == int(value):
        return int(value)
    else:
        fault = "is not a whole number"
        if _POINT_THOUSANDS.fullmatch(text):
            fault += " (if the point marks thousands, pass --comma decimal)"
    raise PackingError(f"the {noun} {shown(cell)} {fault}; correct it or remove it")


def _without_grouping(text: str, comma: Comma | None) -> str:
    text = text.replace("\u2212", "-")
    if SPACE_THOUSANDS.fullmatch(text):
        text = re.sub(r"[ '\u2019_]", "", text)
    if comma == "decimal":
        return (text.replace(".", "") if _POINT_THOUSANDS.fullmatch(text) else text).replace(
            ",", "."
        )
    if "," not in text:
        return text
    if COMMA_THOUSANDS.fullmatch(text):
        if comma != "thousands" and text.count(",") == 1 and "." not in text:
            raise PackingError(
                f"{shown(text)} is ambiguous; pass --comma thousands or --comma decimal"
            )
        return text.replace(",", "")
    return text if comma == "thousands" else text.replace(",", ".")


class Items:
    """The items read so far. `locate` words a place, such as a line number, for messages."""

    def __init__(self, request: Request, locate: Callable[[int], str] | None = None) -> None:
        self.request = request
        self.locate = locate or request.at_line
        self.lengths, self.counts, self.places = array("q"), array("q"), array("q")
        self.labels: list[str] = []
        self._pointed: tuple[int, str] | None = None
        self._has_bare_number = False

    def add(
        self, place: int, length: str, count: str | None = None, label: str | None = None
    ) -> None:
        try:
            self.lengths.append(self._parse(place, length, "length"))
            if count is not None:
                self.counts.append(self._parse(place, count, "count"))
            if label is not None:
                if label.strip() in ("", "#N/A", "<NA>", "NaN", "nan", "null"):
                    raise PackingError("the label for --together is missing; fill it in")
                self.labels.append(label.strip())
        except PackingError as error:
            raise PackingError(f"{self.locate(place)}: {error}") from None
        self.places.append(place)

    def _parse(self, place: int, cell: str, noun: str) -> int:
        if "." not in cell:
            self._has_bare_number = True
        elif self.request.comma is None and _POINT_THOUSANDS.fullmatch(cell.strip()):
            self._pointed = self._pointed or (place, cell)
        return parse_whole(cell, self.request.comma, noun)

    def finish(self, histogram: bool = False) -> LengthsFile:
        locate, places = self.locate, self.places
        # Among 512.000 and 7.000 the point is decimal, but beside 512 it may mark thousands.
        if self._pointed and self._has_bare_number:
            raise PackingError(
                f"{locate(self._pointed[0])}: {shown(self._pointed[1])} is ambiguous; pass "
                "--comma decimal if the point marks thousands, or else --comma thousands"
            )
        if max(len(places), sum(self.counts)) > MAX_ITEMS:
            raise self.request.error(f"holds more than {MAX_ITEMS:,} items; split the file")
        return LengthsFile(
            np.array(self.lengths, np.int64),
            np.array(self.counts, np.int64) if histogram else None,
            None if self.request.together is None else self.labels,
            lambda index: locate(places[index]),
        )
