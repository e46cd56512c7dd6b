"""Lower bounds on the number of bins. Each is a proof, in integer arithmetic."""

from dataclasses import replace

import numpy as np

from packing._core.loads import members
from packing._core.problem import Problem
from packing._core.types import Int64s

_ROUNDINGS = 20
_CELLS_AT_ONCE = 2**14


def volume_bound(problem: Problem) -> int:
    """The cheapest bound: each dimension's total over its limit."""
    bound = -(-int(problem.sizes.sum()) // max(problem.capacity, 1))
    for cap in problem.caps:
        total = len(problem) if cap.demands is None else int(cap.demands.sum())
        bound = max(bound, -(-total // cap.limit))
    return bound


def problem_bound(problem: Problem) -> int:
    """For summed loads. Each dimension is a problem of its own, with a limit on the count."""
    if problem.classes is not None:
        parts = (replace(problem.take(own), classes=None) for own in members(problem.classes))
        return sum(problem_bound(part.simplified()) for part in parts)
    most = max(len(problem), 1)
    for cap in problem.caps:
        if least := 1 if cap.demands is None else int(cap.demands.min()):
            most = min(most, cap.limit // least)
    bound = histogram_bound(*_histogram(problem.sizes), problem.capacity, most)
    for cap in problem.caps:
        if cap.demands is not None:
            bound = max(bound, histogram_bound(*_histogram(cap.demands), cap.limit, most))
    return bound


def _histogram(values: Int64s) -> tuple[Int64s, Int64s]:
    if values.max(initial=0) > 4 * len(values):
        return np.unique(values, return_counts=True)
    counts = np.bincount(values)
    present = np.flatnonzero(counts)
    return present, counts[present]


def histogram_bound(sizes: Int64s, counts: Int64s, capacity: int, max_items: int) -> int:
    """The bound for `counts[i]` items of each of the ascending `sizes`."""
    bound = -(-int(counts.sum()) // max_items)
    if len(sizes) and sizes[0] == 0:
        sizes, counts = sizes[1:], counts[1:]
    if not len(sizes):
        return bound
    # Loads are multiples of the sizes' common divisor, so the capacity beyond one is no use.
    unit = int(np.gcd.reduce(sizes))
    sizes, capacity = sizes // unit, capacity // unit
    return max(
        bound,
        _dual_feasible_bound(sizes, counts, capacity),
        _counting_bound(sizes, counts, capacity, max_items),
    )


def _dual_feasible_bound(sizes: Int64s, counts: Int64s, capacity: int) -> int:
    """The token total after changes of size under which every bin that fitted still fits.

    For a threshold t up to half the capacity, sizes under t vanish and sizes over capacity - t
    fill a bin: over all t, that is L2. The sizes between are kept, or rounded down to a multiple
    of 1/k of a bin as Fekete and Schepers do.
    """
    lows = np.arange(max(int(np.searchsorted(sizes, capacity // 2, "right")), 1))
    highs = np.searchsorted(sizes, capacity - np.minimum(sizes[lows], capacity // 2), "right")
    items = np.concatenate(([0], np.cumsum(counts)))
    whole_bins = items[-1] - items[highs]

    def best_total(values: Int64s, full: Int64s) -> int:
        """Each row of `values` is one change of sizes, in which a bin holds `full`."""
        totals = np.zeros((len(values), len(sizes) + 1), np.int64)
        np.cumsum(values * counts, axis=1, out=totals[:, 1:])
        return int((whole_bins - (totals[:, lows] - totals[:, highs]) // full).max())

    bound = best_total(sizes[None], np.array(capacity))
    rows = max(_CELLS_AT_ONCE // len(sizes), 1)
    for first in range(1, _ROUNDINGS + 1, rows):
        k = np.arange(first, min(first + rows, _ROUNDINGS + 1))[:, None]
        steps, rest = np.divmod(sizes * (k + 1), capacity)
        bound = max(bound, best_total(steps * (k + (rest > 0)), k * (k + 1)))
    return bound


def _counting_bound(sizes: Int64s, counts: Int64s, capacity: int, max_items: int) -> int:
    """Of the items from some size up, a bin holds no more than the smallest of them that fit."""
    items = np.concatenate(([0], np.cumsum(counts)))
    tokens = np.concatenate(([0], np.cumsum(sizes * counts)))
    reach = tokens[:-1] + np.minimum(capacity, tokens[-1] - tokens[:-1])
    last = np.searchsorted(tokens[:-1], reach, "right") - 1
    most = items[last] - items[:-1] + (reach - tokens[last]) // sizes[last]
    return int((-((items[:-1] - items[-1]) // np.minimum(most, max_items))).max())
