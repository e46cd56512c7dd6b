"""Random numbers that are the same on every machine and in every release of NumPy or numba."""

import numpy as np

from packing._core.types import Int64s
from packing._kernels.jit import kernel

PERIOD = 2**31 - 1


@kernel
def draw(state: int) -> int:
    """The next state of the Lehmer generator: 1 to PERIOD - 1. Nothing overflows."""
    return state * 48271 % PERIOD


@kernel
def below(state: int, limit: int) -> int:
    """`state` scaled to 0 .. limit - 1, for a limit under 2**32."""
    return state * limit >> 31


def random_order(count: int, seed: int) -> Int64s:
    """A permutation: the order of SplitMix64's outputs, which never tie."""
    start = np.uint64(seed * 0xD1342543DE82EF95 % 2**64)
    keys = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + start
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    return keys.argsort()
