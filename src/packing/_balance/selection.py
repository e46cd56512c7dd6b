"""Reads what is planned (`subset`), where it must stay (`owners`), and the rules by class."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from packing._core.errors import PackingError
from packing._core.inputs import (
    as_int64,
    as_sequence,
    plain_label,
    read_indices,
    refuse_repeats,
    show,
    whole_number,
)
from packing._core.pieces import Pieces
from packing._core.types import Int64s, Numbers


def read_subset(subset: Numbers, count: int) -> Int64s:
    """Indices or a mask, as ascending indices."""
    chosen = np.sort(read_indices(subset, count, "subset"))
    refuse_repeats(chosen, "subset")
    return chosen


def read_owners(owners: Numbers, count: int, pieces: Pieces, ranks: int) -> Int64s:
    """Each piece's rank. Items outside the plan may have any owner, such as -1."""
    given = as_int64(as_sequence(owners, "owners", count), "owners")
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


class ClassRules(NamedTuple):
    labels: list[Any]  # by number, as is the next
    least: list[int]  # slots
    order: list[int]
    keeps_order: bool


def read_class_rules(given: Any, numbered: Int64s | None, least: Any) -> ClassRules | None:
    if numbered is None:
        if isinstance(least, Mapping):
            raise PackingError("min_microbatches is a mapping, which needs classes; give a number")
        return None
    firsts = np.unique(numbered, return_index=True)[1].tolist()
    labels = [plain_label(given[first]) for first in firsts]
    if not isinstance(least, Mapping):
        return ClassRules(labels, [0] * len(labels), list(range(len(labels))), False)
    numbers = {label: number for number, label in enumerate(dict.fromkeys([*labels, *least]))}
    counts = [
        whole_number(least.get(label, 0), f"min_microbatches[{show(label)}]", 0)
        for label in numbers
    ]
    return ClassRules(
        list(numbers), counts, [numbers[label] for label in dict.fromkeys([*least, *labels])], True
    )
