"""How a kernel is compiled and cached: the only module that imports numba."""

import contextlib
import hashlib
import inspect
import pickle
from collections.abc import Callable
from typing import Any

import numba
from numba.core import caching, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import lower_builtin, type_callable

from packing._kernels.jit import count_bits
from packing._types import Bools, Bytes, FixedBytes, Floats, Int32s, Int64s, UInt32s

_TYPES: dict[object, Any] = {
    int: numba.int64,
    float: numba.float64,
    bool: numba.boolean,
    Int64s: numba.int64[::1],
    Int32s: numba.int32[::1],
    UInt32s: numba.uint32[::1],
    Floats: numba.float64[::1],
    Bytes: numba.uint8[::1],
    FixedBytes: numba.types.Array(numba.uint8, 1, "C", readonly=True),
    Bools: numba.boolean[::1],
}


@type_callable(count_bits)  # type: ignore[untyped-decorator]
def _type_count_bits(_: Any) -> Any:
    return lambda word: numba.int64(numba.int64)


@lower_builtin(count_bits, numba.int64)  # type: ignore[untyped-decorator]
def _emit_count_bits(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.ctpop(arguments[0])


def compile_function(function: Callable[..., Any]) -> Any:
    if numba.config.DISABLE_JIT:
        return function
    dispatcher = numba.njit(**_options(function))(function)
    with global_compiler_lock:
        # numba raises here when no cache folder is writable. Then each process compiles.
        with contextlib.suppress(Exception):
            dispatcher._cache = _ForgivingCache(function)
        dispatcher.compile(_signature(function))
        dispatcher.disable_compile()
    return dispatcher


def _signature(function: Callable[..., Any]) -> tuple[Any, ...]:
    return tuple(_type(each.annotation) for each in inspect.signature(function).parameters.values())


def _type(annotation: Any) -> Any:
    if annotation in _TYPES:
        return _TYPES[annotation]
    # A NamedTuple of such types.
    return numba.types.BaseTuple.from_types(_signature(annotation), annotation)


def _layout(annotation: Any) -> Any:
    fields = getattr(annotation, "_fields", ())
    return annotation, [(name, _layout(annotation.__annotations__[name])) for name in fields]


def _options(function: Callable[..., Any]) -> dict[str, Any]:
    return {
        "nogil": True,
        "no_cfunc_wrapper": True,
        "error_model": "numpy",
        # Reference counts are atomic operations, and only a kernel that allocates needs them.
        "_nrt": "empty" in function.__code__.co_names,
    }


def _identity(function: Callable[..., Any]) -> list[Any]:
    """All that ends up in a kernel's machine code, including its callees and constants."""
    code = function.__code__
    parts: list[Any] = [code.co_code, code.co_consts, code.co_names]
    parts += map(_layout, function.__annotations__.values())
    for name in code.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, int | float):
            parts.append(value)
        elif hasattr(value, "function"):
            parts.append(_identity(vars(value)["function"]))
    return [*parts, _options(function)]


class _CheckedEntries(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Gives each build files of its own, so none is stale or raced for, and checksums them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        processor = numba.core.registry.cpu_target.target_context.codegen().magic_tuple()
        build = (_identity(function), processor, numba.__version__, numba.config.BOUNDSCHECK)
        self._build = hashlib.sha256(repr(build).encode()).hexdigest()[:16]
        super().__init__(function)

    def get_filename_base(self, *arguments: str) -> str:
        return f"{super().get_filename_base(*arguments)}-{self._build}"

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        payload = serialize.dumps(super().reduce(result))
        return hashlib.sha256(payload).digest(), payload

    def rebuild(self, context: Any, entry: tuple[bytes, bytes]) -> Any:
        checksum, payload = entry
        if hashlib.sha256(payload).digest() != checksum:
            return None
        return super().rebuild(context, pickle.loads(payload))


class _ForgivingCache(caching.FunctionCache):  # type: ignore[misc]
    """Treats any fault as a miss: a damaged pickle can raise nearly anything."""

    _impl_class = _CheckedEntries

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()  # or a damaged index would also block the next save
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, result)
