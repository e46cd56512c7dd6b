"""First assignments to a fixed number of bins, for the exchange search to improve."""

from dataclasses import replace

import numpy as np

from packing._core.problem import Assignment, Cap, Problem
from packing._core.types import Int64s, UInt32s
from packing._kernels.differencing import largest_differencing
from packing._kernels.sort import rank_decreasing
from packing._kernels.spread import spread
from packing._kernels.windows import new_items


def costliest_first(costs: Int64s) -> Int64s:
    """A stable argsort, descending. Several times as fast as NumPy's."""
    ranks, ends = np.empty((2, len(costs)), np.uint32)
    order = np.empty(len(costs), np.int64)
    if len(costs):
        rank_decreasing(costs, ranks, order, ends)
        order[ranks] = np.arange(len(costs))
    return order


def by_differencing(costs: Int64s, bins: int, equal_size: bool) -> UInt32s:
    """Karmarkar-Karp, which knows no cap."""
    order = costliest_first(costs)
    placed, bin_of = np.empty((2, len(costs)), np.uint32)
    largest_differencing(costs[order], bins, bins if equal_size else 1, placed)
    bin_of[order] = placed
    return bin_of


def _spread(problem: Problem, bins: int, bin_of: UInt32s) -> bool:
    items = new_items(problem, problem.work)
    return spread(items, problem.capacity, problem.caps[0].limit, bins, bin_of)


def by_spreading(problem: Problem, bins: int, most: int | None) -> UInt32s | None:
    """The costliest first, each into the cheapest bin with room and under `most` pieces."""
    if most is not None:
        problem = replace(problem, caps=(Cap(most),))
    order = costliest_first(problem.work)
    placed, bin_of = np.empty((2, len(order)), np.uint32)
    if not _spread(problem.take(order), bins, placed):
        return None
    bin_of[order] = placed
    return bin_of


def from_packing(problem: Problem, packed: Assignment, bins: int, stride: int) -> list[UInt32s]:
    """Ways to turn a packing into `bins` bins, none empty if there are pieces enough.

    The costliest packed bins stay as they are, in multiples of `stride`, and the items of the rest
    are spread by cost. That can fail under a tight cap, but splitting off single items cannot.
    """
    ranks = np.empty(packed.bins, np.uint32)
    ranks[costliest_first(problem.bin_costs(packed.bin_of, packed.bins))] = np.arange(packed.bins)
    bin_of = ranks[packed.bin_of]
    order = costliest_first(problem.work)
    starts = []
    rows = -(-bins // stride)
    for kept in sorted({0, rows // 2, max(rows - 2, 0), rows - 1}):
        kept *= stride
        loose = order[bin_of[order] >= kept]
        placed = np.empty(len(loose), np.uint32)
        if len(loose) >= bins - kept and _spread(problem.take(loose), bins - kept, placed):
            starts.append(bin_of.copy())
            starts[-1][loose] = placed + kept
    if not starts:
        leaders = np.unique(bin_of[order], return_index=True)[1]
        movers = np.delete(order, leaders)[: bins - packed.bins]
        bin_of[movers] = packed.bins + np.arange(len(movers))
        starts.append(bin_of)
    return starts
