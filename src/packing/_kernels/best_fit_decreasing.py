"""Best-fit-decreasing without a search.

Bins too full for the current size wait in a queue, roomiest first. As the size falls they leave
it, each fuller than all that left before, so the bins that fit form a stack with the best fit on
top. The queue is a row of skew heaps, one for each range of room: most hold a bin or two, and a
crowded one still takes O(log N) amortised.

Neighbouring bins with the same contents move as one block, so the work follows the distinct sizes
more than the items. A block's node is its first bin plus one; node 0 is "none".
"""

import numpy as np

from packing._core.types import Int64s, UInt32s
from packing._kernels.bins import all_fit, group, most_bins
from packing._kernels.heap import merge
from packing._kernels.jit import allocating_kernel, kernel, signed
from packing._kernels.sort import look_up, rank_decreasing

_LANES = 8


@kernel
def _fill(values: UInt32s, start: int, count: int, value: int) -> None:
    """Overshoots to a multiple of `_LANES`, as a loop of unpredictable length would cost more."""
    end = start + count
    while True:
        for lane in range(_LANES):
            values[np.uint64(start + lane)] = value
        start += _LANES
        if start >= end:
            return


@allocating_kernel
def best_fit_decreasing(sizes: Int64s, capacity: int, max_items: int, bin_of: UInt32s) -> int:
    n = len(sizes)
    run_sizes = np.empty(min(n, capacity + 1), np.int64)
    run_ends = np.empty(len(run_sizes), np.uint32)
    runs = rank_decreasing(sizes, bin_of, run_sizes, run_ends)
    least = run_sizes[runs - 1]

    nodes = most_bins(sizes, capacity, max_items) + 1
    rooms = np.empty(nodes, np.int64)
    left = np.empty(nodes, np.uint32)  # also the next block down the stack
    right = np.empty(nodes, np.uint32)
    widths = np.empty(nodes, np.uint32)
    limited = max_items < n
    places = np.empty(nodes if limited else 0, np.uint32)
    bin_by_rank = np.empty(n + _LANES, np.uint32)

    shift = 0
    while (run_sizes[0] - least) >> shift > min(runs, nodes):
        shift += 1
    heap = np.uint32((run_sizes[0] - least) >> shift)
    heaps = np.empty(heap + 1, np.uint32)
    for each in range(len(heaps)):
        heaps[each] = 0

    rooms[0], widths[0] = -1, 0
    top = np.uint32(0)  # nodes are unsigned, so that indexing needs no check
    roomiest = -1  # no bin in the queue has more room
    bins = 0
    rank = 0
    for run in range(runs):
        size = run_sizes[run]
        end = signed(run_ends[run])
        while size <= roomiest:
            node = heaps[heap]
            if rooms[node] >= size:
                heaps[heap] = merge(rooms, left, right, left[node], right[node])
                left[node] = top
                top = node
            elif heap > (size - least) >> shift:
                heap = np.uint32(heap - 1)
            else:
                roomiest = max(rooms[node], least + (signed(heap) << shift) - 1)

        left_over = rooms[top] - (end - rank) * size
        if (left_over >= size) & (widths[top] == 1) & (not limited):
            # The whole run fits a bin that stays on top: most of a small batch.
            rooms[top] = left_over
            _fill(bin_by_rank, rank, end - rank, signed(top) - 1)
            rank = end
        while rank < end:
            node = top
            if node:
                room, width, top = rooms[node], signed(widths[node]), left[node]
                free = signed(places[node]) if limited else n
            else:
                node, room, width, free = np.uint32(bins + 1), capacity, n, max_items
            remaining = end - rank
            if remaining * size <= room and remaining <= free:
                each, filled = remaining, 1
            else:
                # Unsigned division needs no correction for rounding down.
                each = min(signed(np.uint64(room) // np.uint64(size)), free) if size else free
                filled = min(width, remaining // each) if width > 1 else 1
            for b in range(signed(node) - 1, signed(node) - 1 + filled):
                _fill(bin_by_rank, rank, each, b)
                rank += each

            if node > bins:
                bins += filled
            elif filled < width:
                rest = np.uint32(node + filled)
                rooms[rest], widths[rest], left[rest] = room, width - filled, top
                if limited:
                    places[rest] = free
                top = rest
            room -= each * size
            if room < least or each == free:
                continue
            rooms[node], widths[node] = room, filled
            if limited:
                places[node] = free - each
            if room >= size:
                left[node] = top
                top = node
            else:
                left[node] = right[node] = 0
                roomiest = max(roomiest, room)
                target = np.uint64((room - least) >> shift)
                heaps[target] = merge(rooms, left, right, heaps[target], signed(node))

    look_up(bin_by_rank, bin_of)
    return bins


@allocating_kernel
def pack_in_place(block: Int64s, count: int, capacity: int) -> int:
    """All of a small call at once. `block` has the sizes, and then room for indices and offsets.

    Gives the number of bins, or 0 if a size is out of range.
    """
    sizes, bin_of = block[:count], np.empty(count, np.uint32)
    if not all_fit(sizes, capacity):
        return 0
    bins = best_fit_decreasing(sizes, capacity, count, bin_of)
    group(bin_of, block[count : 2 * count], block[2 * count : 2 * count + bins + 1])
    return bins
