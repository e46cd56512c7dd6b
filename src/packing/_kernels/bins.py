"""What the placement rules share: sizing their tables, and turning bin numbers into lists."""

import numpy as np

from packing._core.types import Int64s, UInt32s
from packing._kernels.jit import allocating_kernel, kernel, signed


@kernel
def all_fit(sizes: Int64s, capacity: int) -> bool:
    signs = 0
    for i in range(len(sizes)):
        signs |= sizes[i] | (capacity - max(sizes[i], 0))
    return bool(signs >= 0)


@kernel
def shortest(sizes: Int64s) -> int:
    least = sizes[0]
    for i in range(len(sizes)):
        least = min(least, sizes[i])
    return int(least)


@kernel
def most_bins(sizes: Int64s, capacity: int, max_items: int) -> int:
    """The most bins that a rule can open if it opens one only when no other fits.

    Of the bins with a free place, at most one is half full or less.
    """
    total = 0
    for i in range(len(sizes)):
        total += sizes[i]
    return min(len(sizes), total // (capacity // 2 + 1) + len(sizes) // max_items + 1)


@allocating_kernel
def group(bin_of: UInt32s, indices: Int64s, offsets: Int64s) -> None:
    """List the items bin by bin, ascending inside each."""
    # Narrow, so that more of them stay in cache, and unsigned, so that indexing needs no check.
    cursors = np.empty(len(offsets) - 1, np.uint32)
    for b in range(len(cursors)):
        cursors[b] = 0
    for i in range(len(bin_of)):
        cursors[bin_of[i]] += 1
    start = 0
    for b in range(len(cursors)):
        count = signed(cursors[b])
        cursors[b] = offsets[b] = start
        start += count
    offsets[len(cursors)] = start
    for i in range(len(bin_of)):
        b = bin_of[i]
        position = cursors[b]
        cursors[b] = position + 1
        indices[position] = i
