"""Spreads items over a fixed number of bins, the costliest first, each into the cheapest bin."""

import numpy as np

from packing._core.types import UInt32s
from packing._kernels.heap import push, replace_top
from packing._kernels.jit import allocating_kernel, signed
from packing._kernels.windows import Items

_MOST_TRIES = 32


@allocating_kernel
def spread(items: Items, capacity: int, max_items: int, bins: int, bin_of: UInt32s) -> bool:
    """Place `items`, which come costliest first. False if one fits none of the cheapest bins."""
    keys = np.empty(bins, np.int64)  # minus the cost
    tags = np.empty(bins, np.int32)  # minus the bin number
    rooms = np.empty(bins, np.int64)
    places = np.empty(bins, np.int64)
    passed_keys = np.empty(_MOST_TRIES, np.int64)
    passed_tags = np.empty(_MOST_TRIES, np.int32)
    waiting = 0
    for item in range(len(bin_of)):
        passed = 0
        if item < bins:
            b, key = item, 0
            rooms[b], places[b] = capacity, max_items
        else:
            while True:
                if not waiting or passed == _MOST_TRIES:
                    return False
                b, key = -signed(tags[0]), keys[0]
                waiting -= 1
                replace_top(keys, tags, waiting, keys[waiting], tags[waiting])
                if items.sizes[item] <= rooms[b] and items.weights[item] <= places[b]:
                    break
                if places[b]:
                    passed_keys[passed], passed_tags[passed] = key, -b
                    passed += 1
        bin_of[item] = b
        rooms[b] -= items.sizes[item]
        places[b] -= items.weights[item]
        push(keys, tags, waiting, key - items.values[item], -b)
        waiting += 1
        for at in range(passed):
            push(keys, tags, waiting, passed_keys[at], passed_tags[at])
            waiting += 1
    return True
