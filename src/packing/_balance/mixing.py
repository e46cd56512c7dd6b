"""Other plans with the same number of bins, chosen by a seed."""

import numpy as np

from packing._core.pieces import Pieces
from packing._core.problem import Assignment, Problem
from packing._core.types import UInt32s
from packing._kernels.chance import PERIOD, random_order
from packing._kernels.exchange import Grid, exchange
from packing._kernels.windows import new_items, new_rings, new_sets
from packing._packers.assemble import add_alone
from packing._packers.fewest.fast import fast_work, filled, shrink
from packing._packers.placement import GREEDY

_WORK_AN_ITEM = 100


def repack(pieces: Pieces, packed: Assignment, most: int, seed: int) -> Assignment:
    """A packing with random bin-mates if one fits in `most` bins. Sorting puts like with like."""
    problem, goal = pieces.fitting(), most - pieces.num_alone
    order = random_order(len(problem.sizes), seed + 3)
    placed = GREEDY["first_fit"].assign(problem.take(order))
    bin_of = np.empty_like(placed.bin_of)
    bin_of[order] = placed.bin_of
    work = fast_work(len(order))
    found = shrink(problem, Assignment(bin_of, placed.bins), goal, work, _short(seed))
    if found.bins > goal and problem.is_plain and problem.sizes.all():
        found = shrink(problem, filled(problem, _short(seed)), goal, work, _short(seed))
    return add_alone(pieces, found) if found.bins <= goal else packed


def stir(problem: Problem, bin_of: UInt32s, bins: int, team: int, seed: int) -> UInt32s:
    """Random exchanges that keep every limit, within runs of `team` bins."""
    items = new_items(problem, random_order(len(bin_of), seed + 1) % 1024)
    stirred = np.empty_like(bin_of)
    # Pieces that are alike can trade places freely, however tight the bins.
    keys = (bin_of // team, items.weights, items.sizes)
    shuffled = random_order(len(bin_of), seed)
    stirred[shuffled[np.lexsort([key[shuffled] for key in keys])]] = bin_of[np.lexsort(keys)]

    rings = new_rings(problem, items, stirred, bins)
    costs, levels = np.zeros((2, bins), np.int64)
    grid = Grid(stirred, costs, np.arange(bins), levels, 1, len(bin_of))
    order = random_order(bins, seed + 2)
    order = order[np.argsort(order // team, kind="stable")]
    work = _WORK_AN_ITEM * len(bin_of)
    exchange(items, rings, grid, new_sets(), new_sets(), order, team, 2048, work, _short(seed))
    return stirred


def _short(seed: int) -> int:
    return seed * 0x9E3779B97F4A7C15 % 2**64 % (PERIOD - 1) + 1
