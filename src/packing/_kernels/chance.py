"""Random numbers that are the same on every machine and in every release of NumPy or numba."""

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
