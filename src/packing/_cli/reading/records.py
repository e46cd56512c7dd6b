"""Gathers rows into columns, for JSON and for text. A list is counted as it is read."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from packing import PackingError
from packing._cli.reading.model import LABEL_FLAGS, LEAST_RUN, Columns, Flags, Where


def collect(
    rows: Iterable[tuple[int, list[Any]]], names: dict[str, str], locate: Where, flags: Flags
) -> Columns:
    """`rows` has each row's place, and its cell for each role. `locate` words a place."""
    columns: dict[str, list[Any]] = {role: [] for role in names or ["length"]}
    is_listed: dict[str, bool] = {}  # The first value decides, so a list among lengths is an error.
    places = []
    runs: Counter[Any] = Counter()
    for place, cells in rows:
        places.append(place)
        for (role, column), cell in zip(columns.items(), cells, strict=True):
            if cell is not None and is_listed.setdefault(
                role, isinstance(cell, list) and role not in LABEL_FLAGS
            ):
                tokens = cell
                cell = _kept(cell, role, locate(place), flags)
                if role == "length" and flags.lists is None:
                    runs.update(_runs_at_the_ends(tokens))
            column.append(cell)
    listed = [role for role in columns if is_listed.get(role)]
    return Columns(columns, lambda row: locate(places[row]), names, listed, runs=runs)


def _runs_at_the_ends(tokens: list[Any]) -> set[Any]:
    if len(tokens) == 1 and isinstance(tokens[0], list):  # a tokenizer's batch of one
        tokens = tokens[0]
    ends = tokens[:LEAST_RUN], tokens[-LEAST_RUN:]
    return {end[0] for end in ends if len(end) == LEAST_RUN and len(set(end)) == 1}


def is_tokens(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    types = set(map(type, value))
    if float in types and types <= {int, float}:
        return all(token % 1 == 0 for token in value)
    return types <= {int} or types == {str}


def _kept(cell: Any, role: str, place: str, flags: Flags) -> Any:
    """What the role needs of a list."""
    if flags.lists == "lengths":
        return cell if isinstance(cell, list) else [cell]
    if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], list):
        cell = cell[0]  # a tokenizer's batch of one
    if role.startswith(("mask", "padding")):
        if not isinstance(cell, list) or not set(map(type, cell)) <= {bool, int, float}:
            raise PackingError(f"{place}: its mask is not a flat list of 0 and 1")
    elif not is_tokens(cell):
        raise PackingError(
            f"{place}: is nested or is not a list of tokens; tokenize it first, and give every "
            "item one flat list"
        )
    if not flags.keeps_lists(role):
        return cell.count(0) if role.startswith("padding") else len(cell)
    ids = np.array(cell)
    return ids.astype(np.int64) if ids.dtype.kind == "f" else ids
