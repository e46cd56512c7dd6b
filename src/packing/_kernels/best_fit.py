"""Best-fit on a splay tree of bins ordered by (free room, bin number).

The tree is sized by the bins, never the capacity, and its O(log N) amortised bound holds for
every input. Node 0 is "none" and the splay's scratch header, so bin `b` is node `b + 1`.
"""

import numpy as np

from packing._core.types import Int64s, UInt32s
from packing._kernels.bins import most_bins, shortest
from packing._kernels.jit import allocating_kernel, kernel, signed


@kernel
def _before(room: int, node: int, rooms: Int64s, other: int) -> bool:
    return bool(2 * (rooms[other] - room) + (node < other) > 0)


@kernel
def _splay(rooms: Int64s, left: UInt32s, right: UInt32s, root: int, room: int, node: int) -> int:
    """Bring a neighbour of the absent key (room, node) to the root, and return it."""
    left[0] = right[0] = 0
    below = above = 0
    while True:
        if _before(room, node, rooms, root):
            child = signed(left[root])
            if child and _before(room, node, rooms, child):
                left[root], right[child] = right[child], root
                root, child = child, signed(left[child])
            if not child:
                break
            left[above] = root
            above = root
        else:
            child = signed(right[root])
            if child and not _before(room, node, rooms, child):
                right[root], left[child] = left[child], root
                root, child = child, signed(right[child])
            if not child:
                break
            right[below] = root
            below = root
        root = child
    right[below], left[above] = left[root], right[root]
    left[root], right[root] = right[0], left[0]
    return root


@kernel
def _insert(rooms: Int64s, left: UInt32s, right: UInt32s, root: int, node: int) -> None:
    """Add `node`, which becomes the root."""
    left[node] = right[node] = 0
    if root:
        root = _splay(rooms, left, right, root, rooms[node], node)
        if _before(rooms[node], node, rooms, root):
            left[node], right[node], left[root] = left[root], root, 0
        else:
            left[node], right[node], right[root] = root, right[root], 0


@allocating_kernel
def best_fit(sizes: Int64s, capacity: int, max_items: int, bin_of: UInt32s) -> int:
    limit = most_bins(sizes, capacity, max_items) + 1
    least = shortest(sizes)
    rooms = np.empty(limit, np.int64)
    left = np.empty(limit, np.uint32)
    right = np.empty(limit, np.uint32)
    places = np.empty(limit, np.int32)

    root = 0
    ceiling = -1  # no bin in the tree has more room
    # The newest bin takes most items, so it stays out of the tree until the next one opens.
    newest = 0
    rooms[0] = -1
    for i in range(len(sizes)):
        size = sizes[i]
        node = 0
        if root and size <= ceiling:
            root = _splay(rooms, left, right, root, size, 0)
            if rooms[root] >= size:
                node = root
            elif right[root]:
                node = _splay(rooms, left, right, right[root], size, 0)
                left[node], right[root] = root, 0
                root = node
            else:
                ceiling = rooms[root]

        if size <= rooms[newest] and (node == 0 or rooms[newest] < rooms[node]):
            node = newest
        elif node:
            root = signed(right[node])
            if left[node]:
                root = _splay(rooms, left, right, left[node], size, 0)
                right[root] = right[node]
        else:
            if rooms[newest] >= least:
                _insert(rooms, left, right, root, newest)
                root = newest
                ceiling = max(ceiling, rooms[newest])
            node = newest = newest + 1
            rooms[node], places[node] = capacity, max_items

        places[node] -= 1
        rooms[node] = rooms[node] - size if places[node] else -1
        if node != newest and rooms[node] >= least:
            _insert(rooms, left, right, root, node)
            root = node
        bin_of[i] = node - 1
    return newest
