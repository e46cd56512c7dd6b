"""Stable sorting by decreasing size in linear time."""

import numpy as np

from packing._core.types import Int64s, UInt32s
from packing._kernels.jit import allocating_kernel, count_bits, kernel, signed

# Counting pays while its table has no more than this many entries per item.
_TABLE_PER_ITEM = 2
# A bitset takes over from there, for as many items as keep it in cache.
_MARKS_PER_ITEM, _MOST_MARKED = 64, 2**17
_WIDEST_DIGIT = 11


@allocating_kernel
def _rank_by_marks(
    sizes: Int64s, high: int, span: int, ranks: UInt32s, run_sizes: Int64s, run_ends: UInt32s
) -> int:
    """Marks the sizes in a bitset, where the marks before one number its run."""
    # The low half of a word holds 32 marks, and the high half counts those in earlier words.
    words = np.empty((span >> 5) + 1, np.int64)
    for at in range(len(words)):
        words[at] = 0
    for i in range(len(sizes)):
        key = high - sizes[i]
        words[np.uint64(key >> 5)] |= 1 << (key & 31)
    runs = 0
    for at in range(len(words)):
        word = words[at]
        words[at] = word | runs << 32
        runs += count_bits(word)
    for run in range(runs):
        run_ends[run] = 0
    for i in range(len(sizes)):
        key = high - sizes[i]
        word = words[np.uint64(key >> 5)]
        own = np.uint64((word >> 32) + count_bits(word & (1 << (key & 31)) - 1))
        ranks[i], run_sizes[own] = own, sizes[i]
        run_ends[own] += 1
    place = 0
    for run in range(runs):
        count = signed(run_ends[run])
        run_ends[run] = place
        place += count
    for i in range(len(sizes)):
        slot = ranks[i]
        ranks[i] = run_ends[slot]
        run_ends[slot] += 1
    return runs


@allocating_kernel
def rank_decreasing(sizes: Int64s, ranks: UInt32s, run_sizes: Int64s, run_ends: UInt32s) -> int:
    """Give each item its place in the sorted order, and return the number of distinct sizes.

    Places `run_ends[r - 1]` to `run_ends[r]` hold the items of size `run_sizes[r]`. Both arrays
    need room for every distinct size.
    """
    n = len(sizes)
    low = high = sizes[0]
    for i in range(n):
        low = min(low, sizes[i])
        high = max(high, sizes[i])
    span = high - low
    runs = 0

    if span < _TABLE_PER_ITEM * n:
        cursors = np.empty(span + 1, np.uint32)
        for key in range(span + 1):
            cursors[key] = 0
        for i in range(n):
            cursors[np.uint64(high - sizes[i])] += 1
        place = 0
        for key in range(span + 1):
            count = signed(cursors[key])
            cursors[key] = place
            place += count
            # Written for absent sizes too, and overwritten: a branch here is unpredictable.
            run_sizes[runs], run_ends[runs] = high - key, place
            runs += count > 0
        for i in range(n):
            slot = np.uint64(high - sizes[i])
            ranks[i] = cursors[slot]
            cursors[slot] += 1
        return runs

    if span < _MARKS_PER_ITEM * n and n <= _MOST_MARKED:
        return _rank_by_marks(sizes, high, span, ranks, run_sizes, run_ends)

    bits = 1
    while span >> bits:
        bits += 1
    width = 4
    while width < _WIDEST_DIGIT and n >> width:
        width += 1
    passes = (bits + width - 1) // width
    width = (bits + passes - 1) // passes
    mask = (1 << width) - 1
    cursors = np.empty(mask + 1, np.uint32)
    order = np.empty(n, np.uint32)
    # The passes alternate between two buffers, and must finish in `order`.
    source, target = (ranks, order) if passes & 1 else (order, ranks)
    for i in range(n):
        source[i] = i
    for digit in range(passes):
        shift = digit * width
        for key in range(mask + 1):
            cursors[key] = 0
        for i in range(n):
            cursors[(high - sizes[i]) >> shift & mask] += 1
        place = 0
        for key in range(mask + 1):
            count = signed(cursors[key])
            cursors[key] = place
            place += count
        for i in range(n):
            item = source[i]
            key = (high - sizes[item]) >> shift & mask
            target[cursors[key]] = item
            cursors[key] += 1
        source, target = target, source
    previous = -1
    for place in range(n):
        item = order[place]
        ranks[item] = place
        runs += sizes[item] != previous
        previous = sizes[item]
        run_sizes[runs - 1], run_ends[runs - 1] = previous, place + 1
    return runs


def largest_first(values: Int64s) -> Int64s:
    """A stable argsort, descending. Several times as fast as NumPy's."""
    ranks, ends = np.empty((2, len(values)), np.uint32)
    order = np.empty(len(values), np.int64)
    if len(values):
        rank_decreasing(values, ranks, order, ends)
        order[ranks] = np.arange(len(values))
    return order


@kernel
def look_up(table: UInt32s, keys: UInt32s) -> None:
    """Replace each key with its entry in `table`."""
    for i in range(len(keys)):
        keys[i] = table[keys[i]]
