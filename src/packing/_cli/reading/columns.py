"""Decides which column holds the lengths, for tables and JSON alike."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from packing._cli.reading.model import Request, shown

_LENGTH = re.compile(
    r"(seq|sequence|token|sample|total)?(len|lens|length|lengths)(tokens)?"
    r"|(n|num|numberof|total)tokens|tokencounts?"
)
_COUNT = re.compile(r"counts?|freq|frequency|frequencies|occurrences|(n|num)(samples|sequences)")
_TOKEN_IDS = re.compile(r"inputids|tokenids")
_SAVED_INDEX = re.compile(r"(unnamed\d+|index|level0)?")
_IDENTIFIER = re.compile(r"id|idx|row|step|group|labels?|capacity")


class Columns(NamedTuple):
    """Positions among the column names."""

    length: int
    counts: int | None
    label: int | None


def folded(name: str) -> str:
    """The name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def names_lengths(name: str) -> bool:
    return _LENGTH.fullmatch(folded(name)) is not None


def is_wanted(name: str, request: Request) -> bool:
    """Whether a header cell is the column to read, which sets a header apart from a title."""
    return names_lengths(name) or folded(name) == (folded(request.column or "") or None)


def names_token_ids(name: str) -> bool:
    return _TOKEN_IDS.fullmatch(folded(name)) is not None


def choose_columns(names: Sequence[str], numeric: Sequence[bool], request: Request) -> Columns:
    """Pick among `names`, where `numeric` marks the columns that could hold lengths."""
    label = None
    if request.together is not None:
        label = find_column(names, request.together, "--together", request)
    if request.column is not None:
        return Columns(find_column(names, request.column, "--column", request), None, label)

    free = {i: folded(name) for i, name in enumerate(names) if i != label}
    named = [i for i in free if _LENGTH.fullmatch(free[i])]
    token_ids = [i for i in free if _TOKEN_IDS.fullmatch(free[i])]
    # Rows that hold tokens are samples, whatever else they count.
    counts = [i for i in free if _COUNT.fullmatch(free[i]) and not token_ids]
    if len(named) == 1 and len(counts) <= 1:
        return Columns(named[0], counts[0] if counts else None, label)
    if len(token_ids) == 1 and not named:
        return Columns(token_ids[0], None, label)
    choices = [i for i in free if numeric[i] and (i > 0 or not _SAVED_INDEX.fullmatch(free[i]))]
    if len(names) == 1:
        choices = list(free)
    if len(choices) == 1 and choices == counts:
        raise request.error(
            f"column {shown(names[counts[0]])} looks like a histogram's counts; save the lengths "
            "beside it in a column 'length', or pass --column if it holds lengths"
        )
    if len(choices) > 1:
        choices = [i for i in choices if not free[i].startswith("unnamed")] or choices
    if len(choices) == 1 and not named and not _IDENTIFIER.fullmatch(free[choices[0]]):
        return Columns(choices[0], None, label)
    listing = _listed(names, choices if len(choices) > 1 else range(len(names)))
    raise request.error(
        f"it is ambiguous which column holds the lengths; pass --column with one of: {listing}"
    )


def find_column(names: Sequence[str], wanted: str, flag: str, request: Request) -> int:
    found = [i for i, name in enumerate(names) if name.strip() == wanted]
    if not found and folded(wanted):
        found = [i for i, name in enumerate(names) if folded(name) == folded(wanted)]
    found = found or [i for i in range(len(names)) if str(i + 1) == wanted]
    if len(found) == 1:
        return found[0]
    raise request.error(
        f"has {'more than one' if found else 'no'} column {shown(wanted)}; pass {flag} with a "
        f"number from 1 to {len(names)} or one of: {_listed(names, range(len(names)))}"
    )


def _listed(names: Sequence[str], positions: Sequence[int]) -> str:
    listing = ", ".join(shown(names[i]) for i in positions[:20])
    return listing + (", ..." if len(positions) > 20 else "")
