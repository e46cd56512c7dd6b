"""Joins ranges of memory. Arrow makes an array of each range first, which costs more than a row."""

from packing._core.types import Int64s
from packing._kernels.jit import copy_bytes, kernel


@kernel
def join_ranges(target: int, source: int, begins: Int64s, sizes: Int64s, width: int) -> None:
    """Between two addresses. `begins` and `sizes` count values of `width` bytes."""
    for i in range(len(begins)):
        copy_bytes(target, source + begins[i] * width, sizes[i] * width)
        target += sizes[i] * width
