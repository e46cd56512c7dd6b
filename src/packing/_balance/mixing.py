"""Other plans with the same number of bins, chosen by a seed."""

import numpy as np

from packing._core.pieces import Pieces
from packing._core.problem import Assignment, Problem
from packing._core.types import UInt32s
from packing._kernels.exchange import Grid, exchange
from packing._kernels.rng import PERIOD, random_order
from packing._kernels.windows import new_items, new_rings, new_sets
from packing._packers.assemble import add_alone
from packing._packers.fewest.fast import fast_work, filled, shrink
from packing._packers.placement import GREEDY

_WORK_AN_ITEM = 100
_WORK_A_BIN_SAVED = 20_000  # about what the search needs; with less, it is not tried


def repack(pieces: Pieces, most: int, seed: int) -> Assignment | None:
    """A packing with random bin-mates if one fits in `most` bins. Sorting puts like with like."""
    problem, goal = pieces.fitting(), most - pieces.num_alone
    order = random_order(len(problem), seed + 3)
    problem, work = problem.take(order), fast_work(len(order))
    found = GREEDY["first_fit"].assign(problem)
    if found.bins - goal <= max(work // _WORK_A_BIN_SAVED, 8):
        found = shrink(problem, found, goal, work, short_seed(seed))
    if found.bins > goal and problem.is_plain and problem.sizes.all():
        found = shrink(problem, filled(problem, short_seed(seed)), goal, work, short_seed(seed))
    if found.bins > goal:
        return None
    bin_of = np.empty_like(found.bin_of)
    bin_of[order] = found.bin_of
    return add_alone(pieces, Assignment(bin_of, found.bins))


def trade_alike(problem: Problem, bin_of: UInt32s, team: int, seed: int, by_cost: bool) -> UInt32s:
    """Pieces that are alike can trade places freely within a team, however tight the bins."""
    keys = (bin_of // team, *problem.demands().T, *[problem.work] * by_cost)
    traded, shuffled = np.empty_like(bin_of), random_order(len(bin_of), seed)
    traded[shuffled[np.lexsort([key[shuffled] for key in keys])]] = bin_of[np.lexsort(keys)]
    return traded


def stir(problem: Problem, bin_of: UInt32s, bins: int, team: int, seed: int) -> UInt32s:
    """Random exchanges that keep every limit, within runs of `team` bins."""
    if len(problem) < bins:
        return bin_of
    stirred = trade_alike(problem, bin_of, team, seed, by_cost=False)
    items = new_items(problem, random_order(len(bin_of), seed + 1) % 1024)
    rings = new_rings(problem, items, stirred, bins)
    costs, levels = np.zeros((2, bins), np.int64)
    grid = Grid(stirred, costs, np.arange(bins), levels, 1, len(bin_of))
    order = random_order(bins, seed + 2)
    order = order[np.argsort(order // team, kind="stable")]
    work = _WORK_AN_ITEM * len(bin_of)
    exchange(items, rings, grid, new_sets(), new_sets(), order, team, 2048, work, short_seed(seed))
    return stirred


def short_seed(seed: int) -> int:
    return seed * 0x9E3779B97F4A7C15 % 2**64 % (PERIOD - 1) + 1
