"""A balancing problem: pieces with costs, read once from the caller's arguments."""

import math
from typing import NamedTuple

import numpy as np

from packing._balance.cost import Cost, item_costs
from packing._inputs import MAX_TOTAL
from packing._kernels.windows import Items
from packing._packers.assemble import list_entries
from packing._packers.placement import Assignment
from packing._pieces import Options, Pieces, make_pieces, sum_by
from packing._types import Floats, Int64s, Numbers, UInt32s

COST_BITS = 46  # leaves the kernels room to pack a cost and two set numbers into an int64


class Problem(NamedTuple):
    """What the searches see. An oversize piece looks like one that just fills a bin."""

    items: Items
    capacity: int
    max_items: int

    def take(self, chosen: Int64s) -> "Problem":
        return self._replace(items=Items(*(column[chosen] for column in self.items)))

    def holds(self, bin_of: UInt32s, bins: int) -> bool:
        sizes, weights, _ = self.items
        return bool(
            sum_by(bin_of, sizes, bins).max() <= self.capacity
            and sum_by(bin_of, weights, bins).max() <= self.max_items
        )

    def costs(self, bin_of: UInt32s, bins: int) -> Int64s:
        # Exact, as all the values together fit a float's mantissa.
        return np.bincount(bin_of, self.items.values, bins).astype(np.int64)


class Job(NamedTuple):
    pieces: Pieces
    problem: Problem
    costs: Floats  # by item

    def list_items(self, bin_of: UInt32s, bins: int) -> tuple[Int64s, Int64s]:
        """`indices` and `offsets` for a bin number a piece."""
        entries, offsets = list_entries(self.pieces, Assignment(bin_of, bins))
        return entries if self.pieces.item_of is None else self.pieces.item_of[entries], offsets


def make_job(
    lengths: Int64s,
    capacity: int | None,
    options: Options,
    cost: Cost | Numbers | None,
    subset: Int64s | None = None,
) -> Job:
    pieces = make_pieces(lengths, MAX_TOTAL if capacity is None else capacity, options, subset)
    costs = item_costs(cost, lengths, options.align)
    values = _fixed_point(costs if pieces.item_of is None else costs[pieces.item_of])
    if pieces.piece_of is not None:
        values = sum_by(pieces.piece_of, values, len(pieces.sizes))
    if capacity is None:
        # Sizes then only order the items in a search, and costs do that without overflowing.
        pieces = pieces._replace(sizes=values, room=int(values.sum()))
    sizes = pieces.sizes
    weights = np.ones_like(sizes) if pieces.counts is None else pieces.counts
    room = pieces.room
    max_items = min(pieces.max_items or MAX_TOTAL, max(int(weights.sum()), 1))
    if pieces.alone is not None:
        sizes, weights = np.minimum(sizes, room), np.where(pieces.alone, max_items, weights)
    return Job(pieces, Problem(Items(sizes, weights, values), room, max_items), costs)


def _fixed_point(costs: Floats) -> Int64s:
    """Costs as integers, which every machine adds alike. Whole costs stay exact if they can."""
    if not costs.any():
        return np.zeros(len(costs), np.int64)
    # Two steps, because a float sum depends on the order of adding and an integer sum does not.
    shift = 62 - math.frexp(costs.max())[1] - len(costs).bit_length()
    values = np.ldexp(costs, shift).astype(np.int64)
    return values >> max(int(values.sum()).bit_length() - COST_BITS, 0)
