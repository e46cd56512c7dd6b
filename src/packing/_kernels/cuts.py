"""Cuts a line of pieces into padded batches, so that the slots' heights add up to little.

Each slot takes the next `ranks` batches, each as long as the caps and the slot's height allow. A
lower height wastes less, but uses up room that later slots may need. So this tries a ladder of
heights from each of a few places, slot by slot, and keeps the least wasteful way to each place.
"""

from typing import NamedTuple

import numpy as np

from packing._core.types import Int64s, Rows
from packing._kernels.jit import kernel

_NO_LIMIT = 2**62
_WORK_A_CALL = 2**24  # between these, Ctrl-C gets through


class Line(NamedTuple):
    most_rows: Int64s  # by piece: the rows of a bin in which it is the longest
    costs: Int64s  # by piece: of its costliest row
    totals: Rows  # before each piece: the rows, then the demands of each cap
    limits: Int64s  # of those
    ranks: int


class _Search(NamedTuple):
    ideal: Int64s  # before each piece: the cost with no padding
    earliest: Int64s  # by slot: where it must start for the rest to fit
    latest: Int64s
    places: Rows  # by slot and beam
    times: Rows
    heights: Rows
    origins: Rows
    fineness: int  # a rung is the height shifted right by this


def cut(line: Line, bins: int) -> Int64s | None:
    """Where each of `bins` batches ends, or None if the line does not fit in as many."""
    count, slots = len(line.costs), bins // line.ranks
    earliest, latest, ends = (
        np.zeros(slots + 1, np.int64),
        np.zeros(slots + 1, np.int64),
        np.empty(bins, np.int64),
    )
    _find_range(line, earliest, latest, ends)
    if earliest[0] > 0:
        return None
    beam, fineness = (64, 9) if count <= 2**12 else (8, 7) if count <= 2**16 else (2, 5)
    places, times, heights, origins = np.full((4, slots + 1, beam), -1)
    places[0, 0] = times[0, 0] = 0
    ideal = np.append(0, (line.costs * np.diff(line.totals[:, 0])).cumsum())
    search = _Search(ideal, earliest, latest, places, times, heights, origins, fineness)
    step = max(_WORK_A_CALL * slots // (count * beam * 16), 1)
    for first in range(0, slots, step):
        _advance(line, search, first, min(first + step, slots), ends)
    _trace(line, search, ends)
    return ends


@kernel
def _fits(line: Line, start: int, end: int, most_rows: int) -> bool:
    fitting = line.totals[end, 0] - line.totals[start, 0] <= most_rows
    for d in range(1, len(line.limits)):
        fitting &= line.totals[end, d] - line.totals[start, d] <= line.limits[d]
    return bool(fitting)


@kernel
def _fill_slot(line: Line, start: int, slot: int, limit: int, ends: Int64s) -> int:
    """Write the slot's ends, leaving a piece for each later batch, and return its height."""
    height = 0
    for b in range(slot * line.ranks, (slot + 1) * line.ranks):
        end, most_rows, dearest = start + 1, line.most_rows[start], line.costs[start]
        while end <= len(line.costs) - len(ends) + b:
            rows = line.totals[end + 1, 0] - line.totals[start, 0]
            most_rows = min(most_rows, line.most_rows[end])
            if rows * max(dearest, line.costs[end]) > limit or not _fits(
                line, start, end + 1, most_rows
            ):
                break
            dearest = max(dearest, line.costs[end])
            end += 1
        height = max(height, (line.totals[end, 0] - line.totals[start, 0]) * dearest)
        start = ends[b] = end
    return height


@kernel
def _find_range(line: Line, earliest: Int64s, latest: Int64s, ends: Int64s) -> None:
    slots = len(earliest) - 1
    start = earliest[slots] = len(line.costs)
    for slot in range(slots - 1, -1, -1):
        for _ in range(line.ranks):
            end, most_rows = start, _NO_LIMIT
            while start:
                most_rows = min(most_rows, line.most_rows[start - 1])
                if not _fits(line, start - 1, end, most_rows):
                    break
                start -= 1
        earliest[slot] = start
    for slot in range(slots):
        _fill_slot(line, latest[slot], slot, _NO_LIMIT, ends)
        latest[slot + 1] = ends[(slot + 1) * line.ranks - 1]


@kernel
def _offer(search: _Search, ranks: int, slot: int, place: int, origin: int, height: int) -> None:
    """Keep this way to `place` if it wastes less than the one that is known near there."""
    low, beam = max(search.earliest[slot], slot * ranks), search.places.shape[1]
    at = (place - low) * beam // (search.latest[slot] - low + 1)
    time, known = search.times[slot - 1, origin] + height, search.places[slot, at]
    if (
        known < 0
        or (time - search.times[slot, at]) * ranks < search.ideal[place] - search.ideal[known]
    ):
        search.places[slot, at], search.times[slot, at] = place, time
        search.heights[slot, at], search.origins[slot, at] = height, origin


@kernel
def _advance(line: Line, search: _Search, first: int, last: int, ends: Int64s) -> None:
    for slot in range(first, last):
        for origin in range(search.places.shape[1]):
            start, limit = search.places[slot, origin], _NO_LIMIT
            mean = (search.ideal[-1] - search.ideal[max(start, 0)]) // (
                len(ends) - slot * line.ranks
            )
            while start >= 0 and limit >= mean // 2:
                height = _fill_slot(line, start, slot, limit, ends)
                place = ends[(slot + 1) * line.ranks - 1]
                if place < search.earliest[slot + 1] or height > limit:
                    break
                _offer(search, line.ranks, slot + 1, place, origin, height)
                limit = height - 1 - (height >> search.fineness)
                limit = min(limit, max(2 * max(mean, line.costs[start]), limit * 7 // 8))


@kernel
def _trace(line: Line, search: _Search, ends: Int64s) -> None:
    slots = len(search.places) - 1
    at = 0
    for slot in range(slots, 0, -1):
        origin = search.origins[slot, at]
        _fill_slot(line, search.places[slot - 1, origin], slot - 1, search.heights[slot, at], ends)
        at = origin
