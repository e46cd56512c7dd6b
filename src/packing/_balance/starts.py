"""First assignments to a fixed number of bins, for the exchange search to improve."""

import numpy as np

from packing._core.problem import Assignment, Cap, Problem
from packing._core.types import Int64s, UInt32s
from packing._kernels.differencing import largest_differencing
from packing._kernels.sort import largest_first
from packing._kernels.spread import spread
from packing._packers.fewest.fast import search_fast
from packing._packers.placement import GREEDY

_MOST_PEELED = 8


def by_differencing(costs: Int64s, bins: int, equal_size: bool) -> UInt32s:
    """Karmarkar-Karp, which knows no cap."""
    order = largest_first(costs)
    placed, bin_of = np.empty((2, len(costs)), np.uint32)
    largest_differencing(costs[order], bins, bins if equal_size else 1, placed)
    bin_of[order] = placed
    return bin_of


def by_spreading(problem: Problem, bins: int, among: Int64s | None = None) -> UInt32s | None:
    """The costliest first, each into the cheapest bin with room. `among` lists some in order."""
    order = largest_first(problem.work) if among is None else among
    part = problem.take(order)
    placed = spread(part.demands(), part.work, part.limits(), bins)
    if placed is None or among is not None:
        return placed
    bin_of = np.empty_like(placed)
    bin_of[order] = placed
    return bin_of


def from_packing(
    problem: Problem, packed: Assignment, bins: int, stride: int, gently: bool = False
) -> list[UInt32s]:
    """Ways to turn a packing into `bins` bins, none empty if there are pieces enough.

    The costliest packed bins stay as they are, in multiples of `stride`, and the pieces of the rest
    are spread by cost. That can fail under a tight cap, but splitting off single pieces cannot.
    `gently` keeps nearly all bins as they are.
    """
    ranks = np.empty(packed.bins, np.uint32)
    ranks[largest_first(problem.bin_costs(packed.bin_of, packed.bins))] = np.arange(packed.bins)
    bin_of = ranks[packed.bin_of]
    order = largest_first(problem.work)
    starts = []
    rows = -(-bins // stride)
    choices = (
        {max(2 * packed.bins - bins, 0) // stride - 1}
        if gently
        else {0, rows // 2, rows - 2, rows - 1}
    )
    for kept in sorted({max(row, 0) * stride for row in choices}):
        loose = order[bin_of[order] >= kept]
        if (
            len(loose) >= bins - kept
            and (placed := by_spreading(problem, bins - kept, loose)) is not None
        ):
            starts.append(bin_of.copy())
            starts[-1][loose] = placed + kept
    return starts or [by_splitting(problem, packed, bins)]


def by_splitting(problem: Problem, packed: Assignment, bins: int) -> UInt32s:
    """Give each spare bin the costliest piece that is not the costliest of its bin."""
    bin_of, order = packed.bin_of.copy(), largest_first(problem.work)
    leaders = np.full(packed.bins, len(order))
    np.minimum.at(leaders, bin_of[order], np.arange(len(order)))
    movers = np.delete(order, leaders)[: bins - packed.bins]
    bin_of[movers] = packed.bins + np.arange(len(movers))
    return bin_of


def under_height(problem: Problem, height: int) -> Problem:
    """The problem of packing the costs under `height`, with the tokens as one more cap."""
    caps = (Cap(problem.capacity, problem.sizes), *problem.caps)
    return Problem(sizes=problem.work, capacity=height, caps=caps).simplified()


def by_peeling(problem: Problem, ranks: int, slots: int) -> UInt32s | None:
    """A packing for lockstep where a few pieces cost more than a bin should.

    Such a piece sets its slot's time anyway. So fill that slot up to it, with the costliest pieces
    that fit, and go on to the next.
    """
    bin_of = np.empty(len(problem), np.uint32)
    rest, bins = np.arange(len(problem)), 0
    for left in range(slots, max(slots - _MOST_PEELED, 1), -1):
        part = problem.take(rest)
        height = int(part.work.max())
        if height * ranks * left <= part.work.sum():
            break
        placed = GREEDY["first_fit_decreasing"].assign(under_height(part, height)).bin_of
        peeled = placed < ranks
        if peeled.all():
            break
        bin_of[rest[peeled]] = placed[peeled] + bins
        rest, bins = rest[~peeled], bins + ranks
    if not bins:
        return None
    room, part = ranks * slots - bins, problem.take(rest)
    packed, _ = search_fast(part.simplified(), lambda _: room)
    if packed.bins > room:
        return None
    bin_of[rest] = from_packing(part, packed, room, ranks)[0] + bins
    return (
        bin_of if np.count_nonzero(np.bincount(bin_of)) == min(ranks * slots, len(bin_of)) else None
    )
