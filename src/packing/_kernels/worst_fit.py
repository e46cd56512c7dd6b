"""Worst-fit on a max-heap over free room."""

import numpy as np

from packing._core.types import Int64s, UInt32s
from packing._kernels.bins import most_bins, shortest
from packing._kernels.heap import push, replace_top
from packing._kernels.jit import allocating_kernel, signed


@allocating_kernel
def worst_fit(sizes: Int64s, capacity: int, max_items: int, bin_of: UInt32s) -> int:
    limit = most_bins(sizes, capacity, max_items)
    least = shortest(sizes)
    rooms = np.empty(limit, np.int64)
    tags = np.empty(limit, np.int32)  # minus the bin number, so that the earliest wins a tie
    limited = max_items < len(sizes)
    places = np.empty(limit if limited else 0, np.int32)

    bins = 0
    waiting = 0
    # The bin last used stays out of the heap for as long as it has the most room.
    current = 0
    room = -1
    for i in range(len(sizes)):
        size = sizes[i]
        if size > room and (waiting == 0 or size > rooms[0]):
            if room >= least:
                push(rooms, tags, waiting, room, -current)
                waiting += 1
            current, room = bins, capacity
            if limited:
                places[current] = max_items
            bins += 1
        elif waiting and (rooms[0] > room or (rooms[0] == room and -tags[0] < current)):
            top_room, top = rooms[0], -signed(tags[0])
            if room >= least:
                replace_top(rooms, tags, waiting, room, -current)
            else:
                waiting -= 1
                replace_top(rooms, tags, waiting, rooms[waiting], tags[waiting])
            current, room = top, top_room
        room -= size
        if limited:
            places[current] -= 1
            room = room if places[current] else -1
        bin_of[i] = current
    return bins
