"""Rounds of exchanges under an objective. The budget counts work, so all ranks get one answer."""

from typing import NamedTuple

import numpy as np

from packing._core.problem import Problem
from packing._core.types import Int64s, UInt32s
from packing._kernels.exchange import Grid, exchange
from packing._kernels.rng import PERIOD
from packing._kernels.windows import new_items, new_rings, new_sets

PERFECT = 1.0002  # far closer than any cost model can tell
_SEED = 48_271
_BASE_WORK = 100_000  # a unit is about 10 ns
_WORK_AN_ITEM = 110
MOST_WORK_A_CALL = 10_000_000  # between calls, Ctrl-C gets through
_ROUNDS = 24
_FEW_BINS, _FEW_ITEMS = 16, 48
_CYCLE = 3
_HEAT = 0.05  # the first round shakes by this share of the distance to a perfect balance


def by_teams(keys: Int64s, team: int) -> Int64s:
    """A row for each run of `team` bins, which lists them by descending key."""
    order = (-keys).reshape(-1, team).argsort(kind="stable")
    return order if team == len(keys) else order + np.arange(0, len(keys), team)[:, None]


class View(NamedTuple):
    """How an objective sees bins of given costs."""

    time: int  # what it minimises
    group_of: Int64s
    levels: Int64s  # by group; the search evens these out


class Lockstep(NamedTuple):
    """The sum of each slot's costliest bin. Bins are best sorted into slots by cost."""

    ranks: int
    team: int  # pieces move only within runs of this many bins
    owned: bool = False  # a team is one rank's bins, and not some slots of all ranks

    def view(self, costs: Int64s) -> View:
        order = by_teams(costs, self.team)
        slots = order.T if self.owned else order.reshape(-1, self.ranks)
        table, levels = costs[slots], np.empty_like(costs)
        heights = table.max(axis=1, keepdims=True) if self.owned else table[:, :1]
        levels[slots] = table - heights
        return View(int(heights.sum()), np.arange(len(costs)), levels)


class Total(NamedTuple):
    """The costliest rank's total. Each rank is a run of bins."""

    ranks: int
    team: int

    def view(self, costs: Int64s) -> View:
        totals = costs.reshape(self.ranks, -1).sum(axis=1)
        groups = np.arange(self.ranks).repeat(len(costs) // self.ranks)
        return View(int(totals.max()), groups, totals)


Objective = Lockstep | Total


def perfect_time(costs: Int64s, ranks: int) -> int:
    """A time that no plan can beat."""
    unit = int(np.gcd.reduce(costs)) or 1
    time = max(-(-int(costs.sum()) // (ranks * unit)) * unit, int(costs.max()))
    if ranks < len(costs) <= 4 * ranks:  # two of the costliest ranks + 1 share a rank
        time = max(time, int(np.sort(costs)[-ranks - 1 :][:2].sum()))
    return time


def time_of(problem: Problem, bin_of: UInt32s, bins: int, objective: Objective) -> int:
    return objective.view(problem.bin_costs(bin_of, bins)).time


def even_out(
    problem: Problem,
    starts: list[UInt32s],
    bins: int,
    objective: Objective,
    counts: tuple[int, int] | None = None,
    *,
    goal: int = 0,
    seed: int = _SEED,
    wander_under: int = 0,
) -> UInt32s:
    """The best assignment found from the best of `starts`. It stops at the time `goal`.

    Each bin keeps between `counts` pieces, or else at least one. With `wander_under`, it gives the
    last assignment that it met under that time, for the sake of the mix.
    """
    values = problem.work
    best = min(starts, key=lambda start: time_of(problem, start, bins, objective))
    bin_of, costs = best.copy(), problem.bin_costs(best, bins)
    view = objective.view(costs)
    best_time, best_lowest = view.time, view.levels.min()
    floor = -1 if wander_under else max(goal, perfect_time(values, objective.ranks))
    if best_time <= floor or len(values) <= bins:
        return best
    items = new_items(problem, values)
    rings = new_rings(problem, items, bin_of, bins)
    sets = new_sets(), new_sets()
    fewest, most = counts or (1, len(values))
    few = bins <= _FEW_BINS and len(values) <= _FEW_ITEMS
    rounds = _ROUNDS * (_CYCLE if few else 1)
    budget = min(_BASE_WORK, 2000 * len(values) ** 2) + _WORK_AN_ITEM * len(values)
    rounds = max(rounds, budget // MOST_WORK_A_CALL)
    for turn in range(rounds):
        order = by_teams(view.levels[view.group_of], objective.team).ravel()
        heat = (wander_under - best_time) if wander_under else _HEAT * (best_time - floor)
        shake, work = int(heat * max(1 - turn / (0.8 * rounds), 0)), budget // rounds
        if few and turn % _CYCLE == _CYCLE - 1:
            # Few bins soon get stuck, and are quick to even out again after a hard shake.
            shake, work = 4 * int(values.max()), 30 * bins
        grid = Grid(bin_of, costs, view.group_of, view.levels, fewest, most)
        state = seed * (turn + 1) ** 3 % PERIOD
        exchange(items, rings, grid, *sets, order, objective.team, shake, work, state)
        view = objective.view(costs)
        if view.time <= wander_under:
            best = bin_of.copy()
        elif view.time < best_time or (view.time == best_time and view.levels.min() > best_lowest):
            best, best_time, best_lowest = bin_of.copy(), view.time, view.levels.min()
        if best_time <= floor:
            break
    return best
