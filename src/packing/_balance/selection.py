"""Reads `subset` and `owners`, which say what is planned and where it must stay."""

import numpy as np

from packing._core.errors import PackingError
from packing._core.inputs import as_int64, as_sequence, check_one_each
from packing._core.pieces import Pieces
from packing._core.types import Int64s, Numbers


def read_subset(subset: Numbers, count: int) -> Int64s:
    """Indices or a mask, as ascending indices."""
    values = as_sequence(list(subset) if isinstance(subset, set | frozenset) else subset, "subset")
    if len(values) and all(isinstance(value, bool | np.bool_) for value in values):
        check_one_each(values, count, "subset, as a mask,")
        return np.flatnonzero(values)
    chosen = np.sort(as_int64(values, "subset"))
    outside = chosen[(chosen < 0) | (chosen >= count)]
    if len(outside):
        raise PackingError(f"subset has the index {outside[0]}; give indices from 0 to {count - 1}")
    repeated = chosen[1:][chosen[1:] == chosen[:-1]]
    if len(repeated):
        raise PackingError(
            f"subset has the index {repeated[0]} more than once; list each item once"
        )
    return chosen


def read_owners(owners: Numbers, count: int, pieces: Pieces, ranks: int) -> Int64s:
    """Each piece's rank. Items outside the plan may have any owner, such as -1."""
    given = as_int64(owners, "owners")
    check_one_each(given, count, "owners")
    items = np.arange(count) if pieces.item_of is None else pieces.item_of
    given = given[items]
    wrong = np.flatnonzero((given < 0) | (given >= ranks))
    if len(wrong):
        raise PackingError(
            f"item {items[wrong[0]]} of owners is {given[wrong[0]]}, but ranks is {ranks}; give a "
            f"rank from 0 to {ranks - 1}, or leave the item out with subset"
        )
    if pieces.piece_of is None:
        return given
    by_piece = np.empty(len(pieces.problem), np.int64)
    by_piece[pieces.piece_of] = given
    torn = np.flatnonzero(by_piece[pieces.piece_of] != given)
    if len(torn):
        raise PackingError(
            f"item {items[torn[0]]} goes together with an item that another rank owns; "
            "give all items of a label one owner"
        )
    return by_piece
