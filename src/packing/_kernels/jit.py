"""The `@kernel` decorator. It is lazy, so that importing a kernel does not import numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

# Widens a narrow or unsigned array element. In a kernel `int()` would keep its type.
signed = cast(Callable[[Any], int], np.int64)


class Kernel:
    """A function that compiles itself on its first call, or when another kernel refers to it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.compiled: Any = None

    def load(self) -> Any:
        if self.compiled is None:
            from packing._kernels.compiler import compile_function

            self.compiled = compile_function(self.function)
        return self.compiled

    def __call__(self, *arguments: Any) -> Any:
        return (self.compiled or self.load())(*arguments)

    @property
    def _numba_type_(self) -> Any:
        return self.load()._numba_type_


KERNELS: list[Kernel] = []


def kernel(function: Function) -> Function:
    """Compile `function` on first use, for the one signature that its annotations give.

    Kernels are serial, release the GIL, and return at most a number. Results go into arrays that
    the caller owns, because Ctrl-C turns into a SystemError while numba boxes a returned array.
    """
    KERNELS.append(Kernel(function))
    return cast(Function, KERNELS[-1])


def warmup() -> None:
    """Compile every kernel now, or load it from the disk cache, so that no later call waits.

    Call it before forking workers, and they inherit the compiled code.
    """
    for each in KERNELS:
        each.load()
