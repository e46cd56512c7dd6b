"""The `@kernel` decorator. It is lazy, so that importing a kernel does not import numba."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

# Widens a narrow or unsigned array element. In a kernel `int()` would keep its type.
signed = cast(Callable[[Any], int], np.int64)


def count_bits(word: int) -> int:
    """The set bits of a word from 0 up. In a kernel it is one instruction."""
    return int(word).bit_count()


class Kernel(functools.partial[Any]):
    """A function that compiles itself on its first call, or when another kernel refers to it.

    It is a `partial` because that forwards calls in C, and a small packing is mostly calls.
    """

    function: Callable[..., Any]
    compiled: Any = None

    def load(self) -> Any:
        if self.compiled is None:
            from packing._kernels.compiler import compile_function

            self.compiled = compile_function(self.function)
            self.__setstate__((self.compiled, (), {}, vars(self)))  # type: ignore[attr-defined]
        return self.compiled

    @property
    def _numba_type_(self) -> Any:
        return self.load()._numba_type_


KERNELS: list[Kernel] = []


def kernel(function: Function) -> Function:
    """Compile `function` on first use, for the one signature that its annotations give.

    Kernels are serial, release the GIL, and return at most a number. Results go into arrays that
    the caller owns, because Ctrl-C turns into a SystemError while numba boxes a returned array.
    """
    lazy: Kernel = Kernel(lambda *arguments: lazy.load()(*arguments))
    lazy.function = function
    KERNELS.append(lazy)
    return cast(Function, lazy)


def warmup() -> None:
    """Compile every kernel now, or load it from the disk cache, so that no later call waits.

    Call it before forking workers, and they inherit the compiled code.
    """
    import pkgutil

    for module in pkgutil.iter_modules(importlib.import_module(__package__).__path__):
        importlib.import_module(f"{__package__}.{module.name}")
    for each in KERNELS:
        each.load()
