"""Best-fit-decreasing without a search.

Bins too full for the current size wait in a max-heap. As the size falls they leave it, each
fuller than all that left before, so the bins that fit form a stack with the best fit on top.
Neighbouring bins with the same contents move as one block, so the work follows the distinct
sizes more than the items.
"""

import numpy as np

from packing._kernels.bins import most_bins
from packing._kernels.heap import push, replace_top
from packing._kernels.jit import kernel, signed
from packing._kernels.sort import look_up, rank_decreasing
from packing._types import Int64s, UInt32s


@kernel
def best_fit_decreasing(sizes: Int64s, capacity: int, max_items: int, bin_of: UInt32s) -> int:
    n = len(sizes)
    run_sizes = np.empty(min(n, capacity + 1), np.int64)
    run_ends = np.empty(len(run_sizes), np.uint32)
    runs = rank_decreasing(sizes, bin_of, run_sizes, run_ends)
    least = run_sizes[runs - 1]

    # A block is known by its first bin. The heap grows from the front of `rooms` and `firsts`,
    # and the stack from the back.
    limit = most_bins(sizes, capacity, max_items)
    rooms = np.empty(limit, np.int64)
    firsts = np.empty(limit, np.int32)
    widths = np.empty(limit, np.int32)
    limited = max_items < n
    places = np.empty(limit if limited else 0, np.int32)
    bin_by_rank = np.empty(n, np.uint32)

    waiting = 0
    top = limit
    bins = 0
    rank = 0
    for run in range(runs):
        size = run_sizes[run]
        end = signed(run_ends[run])
        while waiting and rooms[0] >= size:
            room, first = rooms[0], signed(firsts[0])
            waiting -= 1
            replace_top(rooms, firsts, waiting, rooms[waiting], firsts[waiting])
            top -= 1
            rooms[top], firsts[top] = room, first

        while rank < end:
            left = end - rank
            opening = top == limit
            if opening:
                room, first, width, free = capacity, bins, left, max_items
            else:
                room, first = rooms[top], signed(firsts[top])
                width = signed(widths[first])
                free = signed(places[first]) if limited else n
                top += 1
            if left * size <= room and left <= free:
                each, filled = left, 1
            else:
                each = min(room // size, free) if size else free
                filled = min(width, left // each)
            for b in range(first, first + filled):
                for place in range(rank, rank + each):
                    bin_by_rank[np.uint64(place)] = b
                rank += each

            if opening:
                bins += filled
            elif filled < width:
                top -= 1
                firsts[top] = first + filled
                widths[first + filled] = width - filled
                if limited:
                    places[first + filled] = free
            room -= each * size
            if room >= least and each < free:
                widths[first] = filled
                if limited:
                    places[first] = free - each
                if room >= size:
                    top -= 1
                    rooms[top], firsts[top] = room, first
                else:
                    push(rooms, firsts, waiting, room, first)
                    waiting += 1

    look_up(bin_by_rank, bin_of)
    return bins
