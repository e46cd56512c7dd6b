"""Gives each class slots of its own, and puts the classes' slots in one order."""

import heapq
from collections.abc import Sequence

import numpy as np

from packing._balance.shares import Free, Owned
from packing._core.types import Int64s, Rows
from packing._kernels.rng import random_order


def allot(counts: list[int], most: Sequence[int], costs: Sequence[int], total: int) -> list[int]:
    """Raise `counts` to `total`, where a part costs the most. Past `most` only if need be."""
    counts, spare = list(counts), total - sum(counts)

    def entry(at: int) -> tuple[bool, float, int]:
        return counts[at] >= most[at], -costs[at] / max(counts[at], 1), at

    queue = sorted(map(entry, range(len(counts))))
    while spare:
        is_full, _, at = queue[0]
        step = max(spare // (8 * len(counts)), 1)
        step = step if is_full else min(step, most[at] - counts[at])
        counts[at], spare = counts[at] + step, spare - step
        heapq.heapreplace(queue, entry(at))
    return counts


def side_by_side(grids: list[Rows], costs: Int64s, shares: Sequence[Free | Owned]) -> Rows:
    """One grid. Where ranks are free, a class's heaviest rank joins the lightest so far."""
    totals = np.zeros(len(grids[0]), np.int64)
    for grid, share in zip(grids, shares, strict=True):
        if isinstance(share, Free):
            heaviest_first = np.argsort(-costs[grid].sum(axis=1), kind="stable")
            grid[np.argsort(totals, kind="stable")] = grid[heaviest_first]
        totals += costs[grid].sum(axis=1)
    return np.concatenate(grids, axis=1)


def interleaved(counts: list[int], seed: int) -> Int64s:
    """A random order of the slots that keeps each class's own."""
    turns = np.arange(len(counts)).repeat(counts)[random_order(sum(counts), seed + 6)]
    return np.argsort(turns, kind="stable").argsort()
