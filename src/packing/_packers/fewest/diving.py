"""From the LP's fractions to whole bins: fix a pattern, solve again, and revisit a few choices."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from packing._core.problem import Problem
from packing._core.types import Floats, Int64s
from packing._packers.fewest.relaxation import Relaxation
from packing._packers.fewest.stock import Pattern, Recipe

_WORK = 3_000_000_000
_MOST_DETOURS = 3
_FINISH_EVERY = 8
_TOLERANCE = 1e-6


@dataclass
class Best:
    """The state of a search. `report` hears of every step, so that it can show progress."""

    recipe: Recipe
    bound: int
    report: Callable[[int, int], None]
    bins: int = field(init=False)

    def __post_init__(self) -> None:
        self.bins = self.recipe.total()

    def offer(self, recipe: Recipe) -> None:
        if recipe.total() < self.bins:
            self.recipe, self.bins = recipe, recipe.total()
        self.report(self.bins, self.bound)

    def prove(self, bound: int) -> None:
        self.bound = max(self.bound, bound)
        self.report(self.bins, self.bound)


def dive(stock: Problem, best: Best, finish: Callable[[Problem, int], Recipe]) -> None:
    """Raise `best.bound` to the LP's, and look for a recipe that meets it.

    `finish(rest, enough)` packs what a dive has left by other means. Dives that depart least
    from the LP's first choices go first (limited discrepancy search).
    """
    lp = Relaxation(stock, best.recipe, _WORK)
    lp.solve(stock.counts, best.bins, best.prove)
    ticket = itertools.count()
    queue: list[tuple[int, int, int, Recipe, frozenset[Pattern]]]
    queue = [(0, 0, next(ticket), Recipe(), frozenset())]
    while queue and best.bins > best.bound:
        detours, start, _, fixed, barred = heapq.heappop(queue)
        for depth in itertools.count(start):
            demand = left_after(stock.counts, fixed)
            bins = fixed.total()
            if not demand.any():
                best.offer(fixed)
                break
            bound, usage = lp.solve(demand, best.bins - bins)
            if bins + bound < best.bins and (
                depth % _FINISH_EVERY == 1 or (fixed and lp.work <= 0)
            ):
                best.offer(fixed + finish(replace(stock, copies=demand), bound))
            if fixed and lp.work <= 0:
                return
            choices = list(itertools.islice(_choices(lp.patterns, usage, demand, barred), 2))
            if bins + bound >= best.bins or not choices:
                break
            if len(choices) > 1 and detours < _MOST_DETOURS:
                passed_over = frozenset(choices[0]) if len(choices[0]) == 1 else frozenset()
                detour = (fixed + choices[1], barred | passed_over)
                heapq.heappush(queue, (detours + 1, depth + 1, next(ticket), *detour))
            fixed = fixed + choices[0]
        best.report(best.bins, best.bound)
        if lp.work <= 0:
            return


def left_after(counts: Int64s, recipe: Recipe) -> Int64s:
    left = counts.tolist()
    for pattern, repeats in recipe.items():
        for kind, copies in pattern:
            left[kind] -= repeats * copies
    return np.array(left, np.int64)


def _choices(
    patterns: list[Pattern], usage: Floats, demand: Int64s, barred: frozenset[Pattern]
) -> Iterator[Recipe]:
    """What to fix next, best first: all the whole bins in the LP's answer, then single patterns."""
    used = np.flatnonzero(usage > _TOLERANCE)
    used = used[np.argsort(-usage[used], kind="stable")]
    ranked = [(patterns[p], usage[p]) for p in used.tolist() if patterns[p] not in barred]
    whole = within(demand, [(pattern, int(amount + _TOLERANCE)) for pattern, amount in ranked])
    if whole.total() > 1:
        yield whole
    for pattern, _ in ranked:
        if single := within(demand, [(pattern, 1)]):
            yield single


def within(demand: Int64s, wanted: list[tuple[Pattern, int]]) -> Recipe:
    """As much of `wanted` as `demand` can supply. The LP may cover a kind more than once."""
    left = demand.tolist()
    recipe = Recipe()
    for pattern, most in wanted:
        repeats = min(most, *(left[kind] // copies for kind, copies in pattern))
        if repeats:
            recipe[pattern] = repeats
            for kind, copies in pattern:
                left[kind] -= repeats * copies
    return recipe
