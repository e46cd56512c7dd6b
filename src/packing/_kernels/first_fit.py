"""First-fit on a max tree over free room."""

import numpy as np

from packing._kernels.bins import most_bins
from packing._kernels.jit import kernel
from packing._types import Int64s, UInt32s


@kernel
def _set_room(tree: Int64s, node: int, room: int) -> None:
    while node > 0 and tree[node] != room:
        tree[node] = room
        room = max(room, tree[node ^ 1])
        node >>= 1


@kernel
def first_fit(sizes: Int64s, capacity: int, max_items: int, bin_of: UInt32s) -> int:
    # The newest bin takes most items, so it stays out of the tree until the next one opens.
    leaves = most_bins(sizes, capacity, max_items)
    # The deepest level starts at a power of two. Later bins wrap around to the level above it,
    # which keeps left-to-right order with no padding.
    deepest = 1
    while deepest < leaves:
        deepest *= 2
    tree = np.empty(2 * leaves, np.int64)
    for node in range(len(tree)):
        tree[node] = -1
    places = np.empty(leaves, np.int32)

    bins = 0
    newest_room = -1
    newest_places = 0
    for i in range(len(sizes)):
        size = sizes[i]
        if size <= tree[1]:
            node = 1
            while node < leaves:
                node = 2 * node + (tree[2 * node] < size)
            b = node - deepest if node >= deepest else node - deepest + leaves
            places[b] -= 1
            _set_room(tree, node, tree[node] - size if places[b] else -1)
            bin_of[i] = b
            continue
        if size > newest_room or newest_places == 0:
            if newest_places:
                node = deepest + bins - 1
                places[bins - 1] = newest_places
                _set_room(tree, node if node < 2 * leaves else node - leaves, newest_room)
            bins += 1
            newest_room = capacity
            newest_places = max_items
        newest_room -= size
        newest_places -= 1
        bin_of[i] = bins - 1
    return bins
