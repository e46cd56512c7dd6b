"""Which rank runs which bin, and in which slot. A *grid* lists the bins by [rank, slot]."""

import numpy as np

from packing._balance.search import Total, by_teams, even_out
from packing._balance.starts import by_differencing
from packing._core.problem import Cap, Problem
from packing._core.types import Int64s, Rows, UInt32s
from packing._kernels.rng import random_order

# Mixing may cost this much of the time of sorted slots, or else of a perfect time.
_OVER_SORTED, _OVER_PERFECT = 1.001, 1.004


def renumbered(bin_of: UInt32s, grid: Int64s) -> UInt32s:
    numbers = np.empty(grid.size, np.uint32)
    numbers[grid.ravel()] = np.arange(grid.size)
    return numbers[bin_of]


def dealt(costs: Int64s, ranks: int, freely: bool = False) -> Rows:
    """A grid with even totals. Each rank gets one bin from each run of `ranks`, by cost.

    `freely` gives that up for totals that are more even still.
    """
    rank_of = by_differencing(costs, ranks, equal_size=True)
    if freely:
        slots = len(costs) // ranks
        bins = Problem(sizes=costs, capacity=int(costs.sum()), caps=(Cap(slots),))
        rank_of = even_out(bins, [rank_of], ranks, Total(ranks, ranks), (slots, slots))
    return np.argsort(rank_of, kind="stable").reshape(ranks, -1)


def snaked(costs: Int64s, ranks: int, span: int) -> Rows:
    """Like `dealt`, but roughly, and for each run of `span` slots' bins by itself."""
    by_slot = by_teams(costs, span * ranks).reshape(-1, ranks)
    by_slot[1::2] = by_slot[1::2, ::-1].copy()
    return by_slot.T


def sorted_slots(grid: Rows, keys: Int64s) -> Rows:
    """Each rank's bins by descending key."""
    return np.take_along_axis(grid, np.argsort(-keys[grid], axis=1, kind="stable"), axis=1)


def mixed_slots(grid: Rows, costs: Int64s, seed: int, span: int | None = None) -> Rows:
    """Sort each rank's bins as loosely as lockstep allows, in runs of `span` slots, and shuffle.

    An exact sort would put bins of many short pieces in one step, and those of few in another.
    """
    ranks, slots = grid.shape
    runs = grid.reshape(-1, span or slots)
    noise = random_order(len(costs), seed + 4) / len(costs)

    def time(order: Rows) -> int:
        return int(costs[order].reshape(ranks, slots).max(axis=0).sum())

    best = sorted_slots(runs, costs)
    limit = max(time(best) * _OVER_SORTED, int(costs.sum()) / ranks * _OVER_PERFECT)
    highest = int(costs.max())
    for looseness in (64, *(2.0**-step for step in range(10))):
        loose = sorted_slots(runs, costs + (noise * looseness * highest).astype(np.int64))
        if time(loose) <= limit:
            best = loose
            break
    order = random_order(slots, seed)
    order = order[np.argsort(order // (span or slots), kind="stable")]
    return best.reshape(ranks, slots)[:, order]


def ordered(problem: Problem, bin_of: UInt32s, ranks: int, slots: int, seed: int | None) -> UInt32s:
    """Each rank's bins from the costliest down with empty ones last, or mixed by `seed`."""
    grid = np.arange(ranks * slots).reshape(ranks, slots)
    costs = problem.bin_costs(bin_of, grid.size)
    if seed is not None:
        return renumbered(bin_of, mixed_slots(grid, costs, seed))
    keys = 2 * costs + (np.bincount(bin_of, minlength=grid.size) > 0)
    return renumbered(bin_of, sorted_slots(grid, keys))


def for_a_pipeline(costs: Rows) -> Int64s:
    """An order of the slots with the cheapest at both ends, where stages would else stand idle."""
    rising = np.argsort(costs.max(axis=0, initial=0), kind="stable")
    return np.concatenate([rising[::2], rising[1::2][::-1]])
