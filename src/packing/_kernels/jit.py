"""The `@kernel` decorator. It is lazy, so that importing a kernel does not import numba.

Loading numba takes most of a second, and compiling takes several. A kernel is also plain Python,
which is quick enough on a few thousand items. So a process's first small calls of the greedy
packers are interpreted, until they have taken as long as loading would. The plans are the same.
"""

import contextlib
import ctypes
import functools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from packing._core.errors import bad_argument
from packing._core.lazy import LOADING, imported

Function = TypeVar("Function", bound=Callable[..., Any])

# Widens a narrow or unsigned array element. In a kernel `int()` would keep its type.
signed = cast(Callable[[Any], int], np.int64)


def count_bits(word: int) -> int:
    """The set bits of a word from 0 up. In a kernel it is one instruction."""
    return int(word).bit_count()


def word_at(address: int, index: int) -> int:
    """An int32 of the array at `address`, which must outlive the call. In a kernel, one load."""
    return ctypes.c_int32.from_address(int(address) + 4 * int(index)).value


def pointer_at(address: int, index: int) -> int:
    """As `word_at`, in an array of int64s."""
    return ctypes.c_int64.from_address(int(address) + 8 * int(index)).value


def copy_bytes(target: int, source: int, count: int) -> int:
    """Between addresses that must outlive the call. In a kernel it is `memcpy`."""
    ctypes.memmove(int(target), int(source), int(count))
    return 0


# Functions of CPython's stable ABI, by the C types of their result and arguments.
C_API: dict[Callable[..., int], tuple[str, tuple[Any, ...]]] = {}


def c_api(name: str, *types: Any) -> Callable[..., int]:
    """For a kernel that holds the GIL. An object is its address, and 0 is NULL."""

    def call(*arguments: int) -> int:
        try:
            return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))(*map(int, arguments)) or 0
        except OverflowError:  # ctypes raises what a compiled call only notes
            return -1

    C_API[call] = name, types
    return call


class Kernel(functools.partial[Any]):
    """A function that compiles itself on its first call, or when another kernel refers to it.

    It is a `partial` because that forwards calls in C, and a small packing is mostly calls.
    """

    function: Callable[..., Any]
    allocates: bool
    holds_gil: bool
    compiled: Any = None

    def load(self) -> Any:
        stop_interpreting()
        with LOADING:
            if self.compiled is None:
                self.compiled = imported("packing._kernels.compiler").compile_kernel(self)
                self.__setstate__((self.compiled, (), {}, vars(self)))  # type: ignore[attr-defined]
        return self.compiled

    def call_unloaded(self, *arguments: Any) -> Any:
        global _seconds_left
        if _thread.is_interpreting:  # another kernel calls this one
            return self.function(*arguments)
        items = max((each.size for each in arguments if isinstance(each, np.ndarray)), default=0)
        module = self.function.__module__.rpartition(".")[2]
        if module not in _INTERPRETED or items * _SECONDS_AN_ITEM >= _seconds_left:
            return self.load()(*arguments)
        # An object kernel is safe only where no Python runs, and its caller has a general path.
        if self.holds_gil:
            return False
        start = time.perf_counter()
        _thread.is_interpreting = True
        try:
            result = self.function(*arguments)
        finally:
            _thread.is_interpreting = False
            _seconds_left -= time.perf_counter() - start
        return result.item() if isinstance(result, np.generic) else result


class _Thread(threading.local):
    is_interpreting = False


_PACKERS = "next_fit first_fit best_fit worst_fit best_fit_decreasing"
_INTERPRETED = frozenset(f"{_PACKERS} bins heap lists rng sort vector_fit".split())
_SECONDS_AN_ITEM = 2e-5  # about what the slowest of those takes in Python
_seconds_left = 0.7  # for interpreting: about what loading takes with a warm cache
_thread = _Thread()


def stop_interpreting() -> None:
    global _seconds_left
    _seconds_left = 0.0


KERNELS: list[Kernel] = []
SOURCES: dict[Path, bytes] = {}  # as they were when imported


def kernel(function: Function, allocates: bool = False, holds_gil: bool = False) -> Function:
    """Compile `function` on first use, for the one signature that its annotations give.

    Kernels are serial, release the GIL, and return at most a number. Results go into arrays that
    the caller owns, because Ctrl-C turns into a SystemError while numba boxes a returned array.
    """
    lazy: Kernel = Kernel(lambda *arguments: lazy.call_unloaded(*arguments))
    lazy.function, lazy.allocates, lazy.holds_gil = function, allocates, holds_gil
    KERNELS.append(lazy)
    if (path := Path(function.__code__.co_filename)) not in SOURCES:
        with contextlib.suppress(OSError):
            SOURCES[path] = path.read_bytes()
    return cast(Function, lazy)


def allocating_kernel(function: Function) -> Function:
    """A kernel that makes arrays. Only these pay for reference counts, which are atomic."""
    return kernel(function, allocates=True)


def object_kernel(function: Function) -> Function:
    """A kernel that calls `c_api` functions. It keeps the GIL, so no other thread runs.

    It returns False where its caller must take the general path.
    """
    return kernel(function, holds_gil=True)


_SEARCH = f"{_PACKERS} bin_search exact_fill histogram_fit windows"
_BALANCE = f"{_SEARCH} differencing exchange spread"
# The modules whose kernels a function or an option may call, beside the few that all do.
_NEEDS = {
    **{name: name for name in _PACKERS.split()},
    "first_fit_decreasing": "first_fit",
    "worst_fit_decreasing": "worst_fit",
    "fewest_bins": _SEARCH,
    "pack_histogram": f"{_SEARCH} knapsack simplex",
    "thorough": "knapsack simplex",
    "partition": _BALANCE,
    "schedule": _BALANCE,
    "context_schedule": f"{_BALANCE} regrouping",
    "limits": "vector_fit",
    "padded": "cuts vector_fit",
    "PrefixTree": f"{_SEARCH} forks grafting trie",
}


def warmup(*names: str) -> None:
    """Compile kernels now, or load them from the disk cache, so that no later call waits.

    With no `names` it takes them all. Otherwise give the functions that a job calls, such as
    `"first_fit"` or `"schedule"` (which the sampler and `microbatches` use), and any of `"limits"`,
    `"padded"`, `"thorough"` and `"PrefixTree"`. Call it before forking workers, and they inherit
    the compiled code.
    """
    for name in names:
        if not isinstance(name, str) or name not in _NEEDS:
            raise bad_argument("names", f"has {name!r}", f"give any of {', '.join(_NEEDS)}")
    needs = " ".join(_NEEDS[name] for name in names or _NEEDS)
    modules = {
        f"packing._kernels.{name}" for name in f"bins heap rng lists ranges sort {needs}".split()
    }
    for module in sorted(modules):
        imported(module)
    for each in KERNELS:
        if each.function.__module__ in modules:
            each.load()
