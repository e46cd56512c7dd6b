"""Balances many classes of one slot each, all at once.

On so few pieces, a search of each class's own is nearly all Python. Here each class is one team of
bins in a common search, and leaves it when its time cannot improve.
"""

import itertools
from dataclasses import replace

import numpy as np

from packing._balance.search import MOST_WORK_A_CALL, PERFECT
from packing._core.loads import grouped
from packing._core.problem import Problem
from packing._core.types import Floats, Int64s, UInt32s
from packing._kernels.exchange import Grid, exchange
from packing._kernels.rng import PERIOD
from packing._kernels.sort import largest_first
from packing._kernels.spread import spread
from packing._kernels.windows import new_items, new_rings, new_sets

MANY = 32
_FEW_A_BIN = 6  # pieces; with more, a class is worth its own search
_UNIT = 2**20  # each class's perfect time, as the search sees it
_ROUNDS, _WORK_AN_ITEM = 144, 4000
_HEAT, _CYCLE = 4, 6  # a cycle of rounds cools from this many times the mean gap to none


def balance_small_classes(problem: Problem, ranks: int, seed: int) -> dict[int, UInt32s]:
    """The rank of each piece, for each class that is small and is found to fit one slot."""
    assert problem.classes is not None
    order = largest_first(problem.work)
    by_class, edges = grouped(problem.classes[order])
    order = order[by_class]
    demands, limits, work = problem.demands()[order], problem.limits(), problem.work[order]
    bin_of, floors = np.full(len(problem), -1), dict[int, float]()
    for start, stop in itertools.pairwise(edges):
        if stop - start > _FEW_A_BIN * ranks:
            continue
        if (placed := spread(demands[start:stop], work[start:stop], limits, ranks)) is not None:
            bin_of[order[start:stop]] = placed + len(floors) * ranks
            costs = work[start:stop].tolist()  # two of the costliest ranks + 1 share a rank
            floor = max(sum(costs) / ranks, costs[0], sum(costs[ranks - 1 : ranks + 1]), 1)
            floors[int(problem.classes[order[start]])] = floor
    if len(floors) < MANY:
        return {}
    chosen = np.flatnonzero(bin_of >= 0)
    bin_of = _evened(
        problem.take(chosen), bin_of[chosen], np.array([*floors.values()]), ranks, seed
    )
    by_team, edges = grouped(bin_of // ranks)
    rank_of = (bin_of[by_team] % ranks).astype(np.uint32)
    return dict(zip(floors, np.split(rank_of, edges[1:-1]), strict=True))


def _evened(problem: Problem, best: Int64s, floors: Floats, ranks: int, seed: int) -> Int64s:
    """Each team's own best assignment. `floors` are the times that the teams cannot beat."""
    team_of, bin_of, bins = best // ranks, best.astype(np.uint32), len(floors) * ranks
    problem = replace(problem, costs=(problem.work / floors[team_of] * _UNIT).astype(np.int64))
    items, sets = new_items(problem, problem.work), (new_sets(), new_sets())
    rings, costs = new_rings(problem, items, bin_of, bins), problem.bin_costs(bin_of, bins)
    grid = Grid(bin_of, costs, np.arange(bins), costs.copy(), 1, len(problem))
    by_team, counts = costs.reshape(-1, ranks), np.bincount(team_of)
    times = by_team.max(axis=1)
    for turn in range(_ROUNDS):
        if not len(teams := np.flatnonzero(times > _UNIT * PERFECT)):
            break
        gap = int(times[teams].sum()) // len(teams) - _UNIT
        shake = _HEAT * gap * (_CYCLE - 1 - turn % _CYCLE) // _CYCLE
        order = (-by_team[teams]).argsort(kind="stable") + ranks * teams[:, None]
        work = _WORK_AN_ITEM * int(counts[teams].sum()) // _ROUNDS
        for done in range(0, work, MOST_WORK_A_CALL):
            state, part = seed * (turn + done + 1) ** 3 % PERIOD, min(work - done, MOST_WORK_A_CALL)
            exchange(items, rings, grid, *sets, order.ravel(), ranks, shake, part, state)
        now = by_team.max(axis=1)
        best, times = np.where((now < times)[team_of], bin_of, best), np.minimum(now, times)
    return best
