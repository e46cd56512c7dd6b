"""Rounds of exchanges under an objective. The budget counts work, so all ranks get one answer."""

from typing import NamedTuple, Protocol

import numpy as np

from packing._balance.mixing import stir
from packing._core.problem import Problem
from packing._core.types import Int64s, UInt32s
from packing._kernels.exchange import Grid, exchange
from packing._kernels.windows import new_items, new_rings, new_sets

_SEED = 48_271
_BASE_WORK = 100_000  # a unit is about 10 ns
_WORK_AN_ITEM = 110
_ROUNDS = 24
_FEW_BINS, _FEW_ITEMS = 16, 48
_CYCLE = 3
_HEAT = 0.05  # the first round shakes by this share of the distance to a perfect balance


def by_teams(keys: Int64s, team: int) -> Int64s:
    """A row for each run of `team` bins, which lists them by descending key."""
    order = np.argsort(-keys.reshape(-1, team), axis=1, kind="stable")
    return order + np.arange(0, len(keys), team)[:, None]


class View(NamedTuple):
    """How an objective sees bins of given costs."""

    time: int  # what it minimises
    group_of: Int64s
    levels: Int64s  # by group; the search evens these out


class Objective(Protocol):
    @property
    def ranks(self) -> int: ...
    @property
    def team(self) -> int:
        """Items move only within runs of this many bins."""

    def view(self, costs: Int64s) -> View: ...


class Lockstep(NamedTuple):
    """The sum of each slot's costliest bin. Bins are best sorted into slots by cost."""

    ranks: int
    team: int

    def view(self, costs: Int64s) -> View:
        order = by_teams(costs, self.team)
        slots = order.reshape(-1, self.ranks) if len(order) == 1 else order.T
        table = costs[slots]
        heights = table.max(axis=1, keepdims=True)
        levels = np.empty_like(costs)
        levels[slots] = table - heights
        return View(int(heights.sum()), np.arange(len(costs)), levels)


class Total(NamedTuple):
    """The costliest rank's total. Each rank is a run of bins."""

    ranks: int
    team: int

    def view(self, costs: Int64s) -> View:
        totals = costs.reshape(self.ranks, -1).sum(axis=1)
        return View(
            int(totals.max()), np.arange(self.ranks).repeat(len(costs) // self.ranks), totals
        )


def even_out(
    problem: Problem,
    starts: list[UInt32s],
    bins: int,
    objective: Objective,
    counts: tuple[int, int] | None = None,
    close_enough: float = 0.0,
    seed: int | None = None,
) -> UInt32s:
    """The best assignment found from the best of `starts`.

    Each bin keeps between `counts` pieces, or else at least one. The search ends once it is
    within the fraction `close_enough` of a perfect balance. A `seed` stirs the start first.
    """
    values = problem.work
    best = min(starts, key=lambda start: objective.view(problem.bin_costs(start, bins)).time)
    if seed is not None and len(values) >= bins:
        best = stir(problem, best, bins, objective.team, seed)
    bin_of, costs = best.copy(), problem.bin_costs(best, bins)
    view = objective.view(costs)
    best_time, best_lowest = view.time, view.levels.min()
    unit = int(np.gcd.reduce(values)) or 1
    floor = max(-(-int(values.sum()) // (objective.ranks * unit)) * unit, int(values.max()))
    floor += int(floor * close_enough)
    if best_time <= floor or len(values) <= bins:
        return best
    items = new_items(problem, values)
    rings = new_rings(problem, items, bin_of, bins)
    sets = new_sets(), new_sets()
    fewest, most = counts or (1, len(values))
    few = bins <= _FEW_BINS and len(values) <= _FEW_ITEMS
    rounds = _ROUNDS * (_CYCLE if few else 1)
    work = (min(_BASE_WORK, 2000 * len(values) ** 2) + _WORK_AN_ITEM * len(values)) // rounds
    for turn in range(rounds):
        order = by_teams(view.levels[view.group_of], objective.team).ravel()
        shake, effort = int(_HEAT * max(1 - turn / (0.8 * rounds), 0) * (best_time - floor)), work
        if few and turn % _CYCLE == _CYCLE - 1:
            # Few bins soon get stuck, and are quick to even out again after a hard shake.
            shake, effort = 4 * int(values.max()), 30 * bins
        grid = Grid(bin_of, costs, view.group_of, view.levels, fewest, most)
        state = _SEED * (turn + 1) ** 3 % (2**31 - 1)
        exchange(items, rings, grid, *sets, order, objective.team, shake, effort, state)
        view = objective.view(costs)
        if (view.time, -view.levels.min()) < (best_time, -best_lowest):
            best, best_time, best_lowest = bin_of.copy(), view.time, view.levels.min()
        if best_time <= floor:
            break
    return best
