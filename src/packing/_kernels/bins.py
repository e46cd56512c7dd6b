"""What the placement rules share: sizing their tables, and turning bin numbers into lists."""

import numpy as np

from packing._core.types import Int64s, UInt32s
from packing._kernels.jit import allocating_kernel, kernel, signed

_LOT_BITS = 10
_LOT = 1 << _LOT_BITS
_MANY = 2**17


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


@allocating_kernel
def _group_in_two_steps(bin_of: UInt32s, indices: Int64s, offsets: Int64s) -> None:
    """`group`, first by lots of bins and then within each lot, so that writes stay in cache."""
    bins = len(offsets) - 1
    ends = np.zeros((bins >> _LOT_BITS) + 2, np.int64)
    for i in range(len(bin_of)):
        ends[np.uint64((bin_of[i] >> _LOT_BITS) + 1)] += 1
    most = 0
    for lot in range(1, len(ends)):
        most = max(most, ends[lot])
        ends[lot] += ends[lot - 1]
    for i in range(len(bin_of)):
        own = np.uint64(bin_of[i] >> _LOT_BITS)
        indices[np.uint64(ends[own])] = i << _LOT_BITS | bin_of[i] & _LOT - 1
        ends[own] += 1

    held, cursors, start = np.empty(most, np.int64), np.empty(_LOT, np.int64), 0
    for lot in range(len(ends) - 1):
        count = ends[lot] - start
        for b in range(_LOT):
            cursors[b] = 0
        for at in range(count):
            held[at] = entry = indices[np.uint64(start + at)]
            cursors[entry & _LOT - 1] += 1
        for b in range(min(_LOT, bins - lot * _LOT)):
            offsets[lot * _LOT + b] = start
            cursors[b], start = start, start + cursors[b]
        for at in range(count):
            b = held[at] & _LOT - 1
            indices[np.uint64(cursors[b])] = held[at] >> _LOT_BITS
            cursors[b] += 1
    offsets[bins] = start


def group_any(bin_of: UInt32s, indices: Int64s, offsets: Int64s) -> None:
    is_scattered = len(bin_of) >= _MANY and len(offsets) > 16 * _LOT
    (_group_in_two_steps if is_scattered else group)(bin_of, indices, offsets)
