"""Best-fit-decreasing on counts: `best_fit_decreasing`'s stack and queue, over groups of bins."""

import numpy as np

from packing._core.types import Int64s
from packing._kernels.heap import push, replace_top
from packing._kernels.jit import allocating_kernel, signed


@allocating_kernel
def histogram_best_fit(
    sizes: Int64s,
    counts: Int64s,
    capacity: int,
    max_items: int,
    parents: Int64s,
    kinds: Int64s,
    copies: Int64s,
    repeats: Int64s,
) -> int:
    """Pack the ascending `sizes`, and return the number of groups, or -1 if they did not fit.

    Group `g` is `repeats[g]` bins, each with `copies[g]` items of `kinds[g]` on top of what group
    `parents[g]` holds. Group 0 is the supply of empty bins.
    """
    limit = len(parents)
    rooms = np.empty(limit, np.int64)
    places = np.empty(limit, np.int64)
    stack = np.empty(limit, np.int64)
    waiting_rooms = np.empty(limit, np.int64)
    waiting_groups = np.empty(limit, np.int32)
    rooms[0], places[0], repeats[0], stack[0] = capacity, max_items, 2**63 - 1, 0
    groups = height = 1
    waiting = 0
    for kind in range(len(sizes) - 1, -1, -1):
        size, remaining = sizes[kind], counts[kind]
        while waiting and waiting_rooms[0] >= size:
            stack[height] = signed(waiting_groups[0])
            height += 1
            waiting -= 1
            last_room, last_group = waiting_rooms[waiting], waiting_groups[waiting]
            replace_top(waiting_rooms, waiting_groups, waiting, last_room, last_group)
        while remaining:
            if groups == limit:
                return -1
            parent = stack[height - 1]
            each = min(remaining, places[parent], rooms[parent] // size if size else remaining)
            filled = min(repeats[parent], remaining // each)
            remaining -= filled * each
            repeats[parent] -= filled
            height -= repeats[parent] == 0
            parents[groups], kinds[groups], copies[groups] = parent, kind, each
            repeats[groups] = filled
            rooms[groups], places[groups] = rooms[parent] - each * size, places[parent] - each
            if places[groups] and rooms[groups] >= size:
                stack[height] = groups
                height += 1
            elif places[groups]:
                push(waiting_rooms, waiting_groups, waiting, rooms[groups], groups)
                waiting += 1
            groups += 1
    return groups
