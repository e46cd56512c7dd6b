"""First-fit on a max tree over free room."""

import numpy as np

from packing._core.types import Int64s, UInt32s
from packing._kernels.bins import most_bins
from packing._kernels.jit import allocating_kernel, kernel

_FAN = 8  # children a node: one cache line


@kernel
def _set_room(tree: Int64s, starts: Int64s, b: int, room: int) -> None:
    node = b
    for level in range(len(starts)):
        if tree[starts[level] + node] == room:
            return
        tree[starts[level] + node] = room
        node //= _FAN
        first = starts[level] + node * _FAN
        for child in range(_FAN):
            room = max(room, tree[np.uint64(first + child)])


@kernel
def _first_with_room(tree: Int64s, starts: Int64s, size: int) -> int:
    node = 0
    for level in range(len(starts) - 2, -1, -1):
        node *= _FAN
        first = starts[level] + node
        # Counts the children before the first with room. A branch here is unpredictable.
        none_yet = 1
        for child in range(_FAN - 1):
            none_yet &= tree[np.uint64(first + child)] < size
            node += none_yet
    return node


@allocating_kernel
def first_fit(sizes: Int64s, capacity: int, max_items: int, bin_of: UInt32s) -> int:
    width = most_bins(sizes, capacity, max_items)
    places = np.empty(width, np.int32)
    starts = np.empty(16, np.int64)  # of the levels in `tree`, from the bins up to the root
    starts[0] = 0
    levels = 1
    while width > 1 or levels == 1:
        width = (width + _FAN - 1) // _FAN
        starts[levels] = starts[levels - 1] + width * _FAN
        levels += 1
    starts = starts[:levels]
    root = starts[levels - 1]
    tree = np.empty(root + _FAN, np.int64)
    for node in range(len(tree)):
        tree[node] = -1

    bins = 0
    # The newest bin takes most items, so it stays out of the tree until the next one opens.
    newest_room = -1
    newest_places = 0
    for i in range(len(sizes)):
        size = sizes[i]
        if size <= tree[root]:
            b = _first_with_room(tree, starts, size)
            places[b] -= 1
            _set_room(tree, starts, b, tree[b] - size if places[b] else -1)
            bin_of[i] = b
            continue
        if size > newest_room or newest_places == 0:
            if newest_places:
                places[bins - 1] = newest_places
                _set_room(tree, starts, bins - 1, newest_room)
            bins += 1
            newest_room = capacity
            newest_places = max_items
        newest_room -= size
        newest_places -= 1
        bin_of[i] = bins - 1
    return bins
