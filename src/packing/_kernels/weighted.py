"""The four placement rules for pieces that hold different numbers of items.

With two limits on a bin no one order finds the bin to use, so this scans the open ones.
"""

import numpy as np

from packing._core.types import Int64s, UInt32s
from packing._kernels.bins import shortest
from packing._kernels.jit import allocating_kernel

NEXT, FIRST, BEST, WORST = range(4)


@allocating_kernel
def weighted_fit(
    sizes: Int64s, weights: Int64s, capacity: int, max_items: int, rule: int, bin_of: UInt32s
) -> int:
    least, lightest = shortest(sizes), shortest(weights)
    rooms = np.empty(len(sizes), np.int64)
    places = np.empty(len(sizes), np.int64)
    numbers = np.empty(len(sizes), np.uint32)
    bins = 0
    live = 0
    for i in range(len(sizes)):
        chosen = -1
        for b in range(live):
            if rooms[b] < sizes[i] or places[b] < weights[i]:
                continue
            if (
                chosen < 0
                or (rule == BEST and rooms[b] < rooms[chosen])
                or (rule == WORST and rooms[b] > rooms[chosen])
            ):
                chosen = b
            if rule == FIRST:
                break
        if chosen < 0:
            chosen = 0 if rule == NEXT else live
            rooms[chosen], places[chosen], numbers[chosen] = capacity, max_items, bins
            live = chosen + 1
            bins += 1
        rooms[chosen] -= sizes[i]
        places[chosen] -= weights[i]
        bin_of[i] = numbers[chosen]
        if rooms[chosen] < least or places[chosen] < lightest:
            live -= 1
            for b in range(chosen, live):
                rooms[b], places[b], numbers[b] = rooms[b + 1], places[b + 1], numbers[b + 1]
    return bins
