"""The `"fast"` effort on items. It counts work, never time, so every machine gets one answer."""

from collections.abc import Callable

import numpy as np

from packing._core.bounds import problem_bound, volume_bound
from packing._core.problem import Assignment, Problem
from packing._core.types import Floats
from packing._kernels.bin_search import first_prices, remove_bins
from packing._kernels.windows import new_items, new_rings
from packing._packers.fewest.stock import assign_patterns, fill_exactly, tally
from packing._packers.placement import GREEDY

_FIRST_TRY = GREEDY["best_fit_decreasing"]
SEED = 20_240_229
# A unit of work is about one candidate swap.
_BASE_WORK = 500_000
_WORK_AN_ITEM = 200
_MOST_WORK = 20_000_000


def fast_work(items: int) -> int:
    return min(_BASE_WORK + _WORK_AN_ITEM * items, _MOST_WORK, 500 * items**2)


def search_fast(
    problem: Problem, enough: Callable[[int], int] = int, tries: int = 1
) -> tuple[Assignment, int]:
    """The best assignment found and a lower bound. Stops early at `enough(bound)` bins.

    Further `tries` each search afresh, for longer.
    """
    best = _FIRST_TRY.assign(problem)
    bound = volume_bound(problem)
    if best.bins > max(bound, enough(bound)):
        bound = problem_bound(problem)
    goal = max(bound, enough(bound))
    if best.bins > goal and problem.is_plain and not problem.sizes.all():
        best = fewer(best, _with_zeros_last(problem, goal))
    elif best.bins > goal:
        start = filled(problem, SEED) if problem.is_plain else _best_greedy(problem, best, goal)
        # With several caps a swap is harder to find, and a long search gains little.
        work = fast_work(
            len(problem) if problem.is_plain else min(len(problem), 500 + len(problem) // 4)
        )
        best = shrink(problem, fewer(best, start), goal, work, SEED)
    if problem.is_plain:
        best = _best_greedy(problem, best, goal)
    for turn in range(1, tries):
        if best.bins > goal:
            start = (
                filled(problem, SEED + turn) if problem.is_plain and problem.sizes.all() else best
            )
            work = min(turn * fast_work(len(problem)), _MOST_WORK)
            best = fewer(best, shrink(problem, start, goal, work, SEED + turn))
    return best, bound


def _best_greedy(problem: Problem, best: Assignment, goal: int) -> Assignment:
    for greedy in GREEDY.values():
        if best.bins > goal and greedy is not _FIRST_TRY:
            best = fewer(best, greedy.assign(problem))
    return best


def filled(problem: Problem, seed: int) -> Assignment:
    """Exact fills, for a plain problem with no size of zero."""
    stock, ranks = tally(problem)
    return assign_patterns(fill_exactly(stock, seed), stock, ranks)


def fewer(first: Assignment, second: Assignment) -> Assignment:
    return second if second.bins < first.bins else first


def shrink(problem: Problem, start: Assignment, goal: int, work: int, seed: int) -> Assignment:
    """Remove bins from `start` by local search, down to `goal` at most."""
    if start.bins <= goal:
        return start
    bin_of = start.bin_of.copy()
    items = new_items(problem, first_prices(_shares(problem)))
    rings = new_rings(problem, items, bin_of, start.bins)
    if not remove_bins(items, rings, bin_of, start.bins - goal, work, seed):
        return start
    numbers = np.cumsum(np.bincount(bin_of) > 0)
    return Assignment((numbers - 1).astype(np.uint32)[bin_of], int(numbers[-1]))


def _shares(problem: Problem) -> Floats:
    """How much of a bin each piece takes. A dimension counts the more, the tighter it is."""
    if problem.is_plain:
        return problem.sizes / max(problem.capacity, 1)
    limits = problem.limits().clip(min=1)
    demands = problem.demands()
    tightness = demands.sum(axis=0) / limits
    weights = (tightness / tightness.max()).tolist()
    shares = np.zeros(len(problem))
    for column, (weight, limit) in enumerate(zip(weights, limits.tolist(), strict=True)):
        shares += demands[:, column] * (weight * weight * weight * weight / limit)
    return shares / max(shares.max(), 1)


def _with_zeros_last(problem: Problem, goal: int) -> Assignment:
    """Empty items would only dilute the search. They take the places that it leaves."""
    real = problem.sizes > 0
    found, _ = search_fast(problem.take(real), lambda _: goal)
    bins = max(found.bins, -(-len(real) // problem.max_items))
    places = np.cumsum(problem.max_items - np.bincount(found.bin_of, minlength=bins))
    bin_of = np.empty(len(real), np.uint32)
    bin_of[real] = found.bin_of
    bin_of[~real] = np.searchsorted(places, np.arange(len(real) - len(found.bin_of)), "right")
    return Assignment(bin_of, bins)
