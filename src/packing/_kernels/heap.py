"""Max-heaps: a binary one of (key, tag) pairs in two arrays, and skew heaps that can be joined."""

from packing._core.types import Int32s, Int64s, UInt32s
from packing._kernels.jit import kernel, signed


@kernel
def push(keys: Int64s, tags: Int32s, size: int, key: int, tag: int) -> None:
    """Add a pair to a heap of `size` pairs."""
    hole = size
    while hole > 0:
        parent = (hole - 1) >> 1
        if keys[parent] > key or (keys[parent] == key and tags[parent] > tag):
            break
        keys[hole], tags[hole] = keys[parent], tags[parent]
        hole = parent
    keys[hole], tags[hole] = key, tag


@kernel
def replace_top(keys: Int64s, tags: Int32s, size: int, key: int, tag: int) -> None:
    """Put a pair in place of the largest. To pop, pass the last pair and `size - 1`."""
    hole = 0
    child = 1
    while child < size:
        if child + 1 < size:
            # Twice the gap plus the tie-break: one comparison, which compiles without a branch.
            child += 2 * (keys[child + 1] - keys[child]) + (tags[child + 1] > tags[child]) > 0
        if 2 * (key - keys[child]) + (tag > tags[child]) > 0:
            break
        keys[hole], tags[hole] = keys[child], tags[child]
        hole = child
        child = 2 * hole + 1
    keys[hole], tags[hole] = key, tag


@kernel
def merge(keys: Int64s, left: UInt32s, right: UInt32s, a: int, b: int) -> int:
    """Join two skew heaps. Node 0 is "none", and the higher node wins a tie."""
    tail = 0
    while a and b:
        if 2 * (keys[b] - keys[a]) + (b > a) > 0:
            a, b = b, a
        left[tail] = tail = a
        a, right[tail] = signed(right[tail]), left[tail]
    left[tail] = a + b
    return signed(left[0])
