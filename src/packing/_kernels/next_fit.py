"""Next-fit."""

from packing._core.types import Int64s, UInt32s
from packing._kernels.jit import kernel


@kernel
def next_fit(sizes: Int64s, capacity: int, max_items: int, bin_of: UInt32s) -> int:
    bins = 0
    room = -1
    places = 0
    for i in range(len(sizes)):
        if sizes[i] > room or places == 0:
            bins += 1
            room = capacity
            places = max_items
        room -= sizes[i]
        places -= 1
        bin_of[i] = bins - 1
    return bins
