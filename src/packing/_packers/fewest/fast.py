"""The `"fast"` effort on items. It counts work, never time, so every machine gets one answer."""

from collections.abc import Callable

import numpy as np

from packing._bounds import instance_bound, volume_bound
from packing._kernels.bin_search import remove_bins
from packing._packers.fewest.stock import fill_exactly, tally
from packing._packers.placement import GREEDY, Assignment
from packing._pieces import Instance

_FIRST_TRY = GREEDY["best_fit_decreasing"]
SEED = 20_240_229
# A unit of work is about one candidate swap.
_BASE_WORK = 500_000
_WORK_AN_ITEM = 200
_MOST_WORK = 20_000_000


def fast_work(items: int) -> int:
    return min(_BASE_WORK + _WORK_AN_ITEM * items, _MOST_WORK, 500 * items**2)


def search_fast(instance: Instance, enough: Callable[[int], int] = int) -> tuple[Assignment, int]:
    """The best assignment found and a lower bound. Stops early at `enough(bound)` bins."""
    best = _FIRST_TRY.assign(instance)
    bound = volume_bound(instance)
    if best.bins > max(bound, enough(bound)):
        bound = instance_bound(instance)
    goal = max(bound, enough(bound))
    if best.bins > goal and instance.weights is None and not instance.sizes.all():
        best = fewer(best, _with_zeros_last(instance, goal))
    elif best.bins > goal:
        if instance.weights is None:
            best = fewer(best, filled(instance, SEED))
        best = improve(instance, best, goal, fast_work(len(instance.sizes)), SEED)
    for greedy in GREEDY.values():
        if best.bins > goal and greedy is not _FIRST_TRY:
            best = fewer(best, greedy.assign(instance))
    return best, bound


def filled(instance: Instance, seed: int) -> Assignment:
    """Exact fills, for an instance with no weights and no size of zero."""
    stock, ranks = tally(instance)
    return fill_exactly(stock, seed).assign(stock.counts, ranks)


def fewer(first: Assignment, second: Assignment) -> Assignment:
    return second if second.bins < first.bins else first


def improve(instance: Instance, start: Assignment, goal: int, work: int, seed: int) -> Assignment:
    """Remove bins from `start` by local search, down to `goal` at most."""
    if start.bins <= goal:
        return start
    sizes, capacity, max_items, weights = instance
    bin_of = start.bin_of.copy()
    if weights is None:
        weights = np.ones(len(sizes), np.int64)
    wanted = start.bins - goal
    if not remove_bins(sizes, weights, capacity, max_items, bin_of, wanted, work, seed):
        return start
    numbers = np.cumsum(np.bincount(bin_of) > 0)
    return Assignment((numbers - 1).astype(np.uint32)[bin_of], int(numbers[-1]))


def _with_zeros_last(instance: Instance, goal: int) -> Assignment:
    """Empty items would only dilute the search. They take the places that it leaves."""
    real = instance.sizes > 0
    (placed, bins), _ = search_fast(instance.take(real), lambda _: goal)
    zeros = len(real) - len(placed)
    bins = max(bins, -(-len(real) // instance.max_items))
    places = np.cumsum(instance.max_items - np.bincount(placed, minlength=bins))
    bin_of = np.empty(len(real), np.uint32)
    bin_of[real] = placed
    bin_of[~real] = np.searchsorted(places, np.arange(zeros), "right")
    return Assignment(bin_of, bins)
