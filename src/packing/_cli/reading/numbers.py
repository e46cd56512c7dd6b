"""Reads a number as people write it."""

import re
import unicodedata
from decimal import Decimal, InvalidOperation

from packing import MAX_LENGTH, PackingError
from packing._cli.reading.model import Comma, shown

COMMA_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
# The last mark is a no-break space as Windows saves it.
SPACE_THOUSANDS = re.compile(r"[1-9]\d{0,2}([ '\u2019_\udca0]\d{3})+([.,]\d+)?")
POINT_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_DECIMAL = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_NUMBER_LIKE = re.compile(r"[-+\u2212(]?[.,]?\d[\d.,'_\s\udca0]*([eE][-+]?\d+)?[-)]?")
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
        if POINT_THOUSANDS.fullmatch(text):
            fault += " (if the point marks thousands, pass --comma decimal)"
    raise PackingError(f"the {noun} {shown(cell)} {fault}; correct it or remove it")


def _without_grouping(text: str, comma: Comma | None) -> str:
    text = text.replace("\u2212", "-")
    if SPACE_THOUSANDS.fullmatch(text):
        text = re.sub(r"[ '\u2019_\udca0]", "", text)
    if comma == "decimal":
        return (text.replace(".", "") if POINT_THOUSANDS.fullmatch(text) else text).replace(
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
