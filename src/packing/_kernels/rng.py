"""Random numbers that are the same on every machine and in every release of NumPy or numba."""

import numpy as np

from packing._core.types import Int64s
from packing._kernels.jit import kernel

PERIOD = 2**31 - 1
_DRAWS_A_CALL = 2**16


@kernel
def draw(state: int) -> int:
    """The next state of the Lehmer generator: 1 to PERIOD - 1. Nothing overflows."""
    return state * 48271 % PERIOD


@kernel
def below(state: int, limit: int) -> int:
    """`state` scaled to 0 .. limit - 1, for a limit under 2**32."""
    return state * limit >> 31


def random_order(count: int, seed: int) -> Int64s:
    """A permutation, by Fisher and Yates' shuffle on SplitMix64."""
    start = np.uint64(seed * 0xD1342543DE82EF95 % 2**64)
    order = np.arange(count)
    for first in range(0, count, _DRAWS_A_CALL):
        keys = np.arange(first + 1, min(first + _DRAWS_A_CALL, count) + 1, dtype=np.uint64)
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + start
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
        _shuffle(order, first, (keys >> np.uint64(1)).view(np.int64))
    return order


@kernel
def _shuffle(order: Int64s, first: int, draws: Int64s) -> None:
    for at in range(first, first + len(draws)):
        other = draws[at - first] % (at + 1)
        order[at], order[other] = order[other], order[at]
