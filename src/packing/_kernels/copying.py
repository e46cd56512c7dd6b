"""Copies many ranges of bytes without the GIL."""

from packing._kernels.jit import kernel
from packing._types import Bytes, FixedBytes, Int64s


@kernel
def copy_ranges(source: FixedBytes, target: Bytes, ranges: Int64s) -> bool:
    """`ranges` holds triples of (from, to, size). False if one is out of bounds."""
    for at in range(0, len(ranges), 3):
        begin, to, size = ranges[at], ranges[at + 1], ranges[at + 2]
        origin, place = source[begin : begin + size], target[to : to + size]
        if len(origin) != size or len(place) != size:
            return False
        for byte in range(size):
            place[byte] = origin[byte]
    return True
