"""The `@kernel` decorator. It is lazy, so that importing a kernel does not import numba."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from packing._core.lazy import LOADING, imported

Function = TypeVar("Function", bound=Callable[..., Any])

# Widens a narrow or unsigned array element. In a kernel `int()` would keep its type.
signed = cast(Callable[[Any], int], np.int64)


def count_bits(word: int) -> int:
    """The set bits of a word from 0 up. In a kernel it is one instruction."""
    return int(word).bit_count()


def word_at(address: int) -> int:
    """The four bytes at `address`, whose owner must outlive the call. In a kernel, one load."""
    return ctypes.c_int32.from_address(int(address)).value


class Kernel(functools.partial[Any]):
    """A function that compiles itself on its first call, or when another kernel refers to it.

    It is a `partial` because that forwards calls in C, and a small packing is mostly calls.
    """

    function: Callable[..., Any]
    allocates: bool
    compiled: Any = None

    def load(self) -> Any:
        with LOADING:
            if self.compiled is None:
                self.compiled = imported("packing._kernels.compiler").compile_kernel(self)
                self.__setstate__((self.compiled, (), {}, vars(self)))  # type: ignore[attr-defined]
        return self.compiled


KERNELS: list[Kernel] = []
SOURCES: dict[Path, bytes] = {}  # as they were when imported


def kernel(function: Function, allocates: bool = False) -> Function:
    """Compile `function` on first use, for the one signature that its annotations give.

    Kernels are serial, release the GIL, and return at most a number. Results go into arrays that
    the caller owns, because Ctrl-C turns into a SystemError while numba boxes a returned array.
    """
    lazy: Kernel = Kernel(lambda *arguments: lazy.load()(*arguments))
    lazy.function, lazy.allocates = function, allocates
    KERNELS.append(lazy)
    if (path := Path(function.__code__.co_filename)) not in SOURCES:
        with contextlib.suppress(OSError):
            SOURCES[path] = path.read_bytes()
    return cast(Function, lazy)


def allocating_kernel(function: Function) -> Function:
    """A kernel that makes arrays. Only these pay for reference counts, which are atomic."""
    return kernel(function, allocates=True)


def warmup() -> None:
    """Compile every kernel now, or load it from the disk cache, so that no later call waits.

    Call it before forking workers, and they inherit the compiled code.
    """
    for module in imported("pkgutil").iter_modules(imported("packing._kernels").__path__):
        if module.name != "tuned":
            imported(f"packing._kernels.{module.name}")
    for each in KERNELS:
        each.load()
