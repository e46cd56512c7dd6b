"""Reads text that is only numbers: one a line, or several with separators."""

import re
from collections import Counter

import numpy as np

from packing._cli.reading.model import Flags, LengthsFile, shown
from packing._cli.reading.numbers import COMMA_THOUSANDS, SPACE_THOUSANDS
from packing._cli.reading.validator import validated

_DIGITS_AND_NEWLINES = re.compile(r"[0-9\n]*")
_SEPARATOR = re.compile(r" ?[,;\t] ?| ")
_SEPARATOR_BUT_COMMA = re.compile(r" ?[;\t] ?|,? ")


def read_plain(text: str, flags: Flags, names: dict[str, str]) -> LengthsFile | None:
    """The fast path for digits alone on each line, or None for any other text."""
    if not _DIGITS_AND_NEWLINES.fullmatch(text) or not text.strip():
        return None
    ends = np.flatnonzero(np.frombuffer(f"{text}\n".encode(), np.uint8) == ord("\n"))
    digits = np.diff(ends, prepend=-1) - 1
    if digits.max() >= 15:  # It may pass MAX_LENGTH, which the general path reports.
        return None
    lengths = np.array(list(map(int, text.split())), np.int64)
    return validated({"length": lengths}, flags.at_lines(np.flatnonzero(digits) + 1), flags, names)


def read_list(lines: list[tuple[int, str]], flags: Flags) -> LengthsFile:
    """Every number on the numbered `lines`, unless they could be read in another way."""
    flags.require_no_columns()
    lines = [(number, _tidied(line)) for number, line in lines]
    separator = _SEPARATOR if flags.comma in (None, "separator") else _SEPARATOR_BUT_COMMA
    if flags.column is None and flags.comma is None:
        _refuse_doubtful_commas(lines, flags)
    rows = [(number, separator.split(line)) for number, line in lines if line]
    where = flags.at_lines([number for number, cells in rows for _ in cells])
    found = validated({"length": [cell for _, cells in rows for cell in cells]}, where, flags)
    if flags.column != "all" and not (
        flags.comma == "separator" and any("," in line for _, line in lines)
    ):
        _refuse_columns(rows, flags)
    return found


def _tidied(line: str) -> str:
    line = re.sub(r'"([\d.,]+)"', r"\1", re.split(r"\s#(?:\s|[a-z])", line)[0])
    return re.sub(" +", " ", line.strip()).rstrip(",; ")


def _refuse_doubtful_commas(lines: list[tuple[int, str]], flags: Flags) -> None:
    words = [
        (number, word)
        for number, line in lines
        if "," in line
        for word in _SEPARATOR_BUT_COMMA.split(line)
        if "," in word
    ]
    if not words or not all(
        COMMA_THOUSANDS.fullmatch(word) or re.fullmatch(r"\d+,\d+", word) for _, word in words
    ):
        return
    number, word = words[0]
    # Nobody packs one sample, so 512,300,128 alone is a list. 1,200 and 1,000,000 stay in doubt.
    alone = len(lines) == 1 and word == lines[0][1]
    if not alone or re.search(r",0\d|^\d\d?,\d{3}$", word):
        raise flags.error(
            f"{shown(word)} is ambiguous; pass --comma thousands or --comma decimal if it is one "
            "number, --comma separator if each part is a length, or --column NUMBER for one part",
            number,
        )


def _refuse_columns(rows: list[tuple[int, list[str]]], flags: Flags) -> None:
    wide = [(number, " ".join(cells)) for number, cells in rows if len(cells) > 1]
    if len(rows) < 2 or not wide:
        return
    width, times = Counter(len(cells) for _, cells in rows).most_common(1)[0]
    # A narrow table with a cell left out must not pass for a wrapped list.
    is_table = times == len(rows) or (width <= 4 and times > len(rows) / 2)
    if is_table or all(SPACE_THOUSANDS.fullmatch(line) for _, line in wide):
        raise flags.error(
            f"several numbers on a line ({shown(wide[0][1])}) are ambiguous; pass --column NUMBER "
            "to read one column or --column all to read them all, or join the digits of one number",
            wide[0][0],
        )
