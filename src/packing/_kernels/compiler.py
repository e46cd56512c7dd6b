"""Compiles a kernel. All here is numba's public API; `cache` holds what is not."""

import ctypes
import gc
import inspect
import warnings
from typing import Any

import numba
from llvmlite import ir
from numba.extending import lower_builtin, type_callable, typeof_impl

from packing._core.types import Bools, FloatRows, Floats, Frozen, Int32s, Int64s, Rows, UInt32s
from packing._kernels.jit import C_API, Kernel, copy_bytes, count_bits, pointer_at, word_at
from packing._private_names import require

_WORD, _POINTER = ir.IntType(64), ir.IntType(8).as_pointer()
_TYPES: dict[object, Any] = {
    int: numba.int64,
    float: numba.float64,
    bool: numba.boolean,
    Int64s: numba.int64[::1],
    Frozen: numba.types.Array(numba.int64, 1, "C", readonly=True),
    Rows: numba.int64[:, ::1],
    Int32s: numba.int32[::1],
    UInt32s: numba.uint32[::1],
    Floats: numba.float64[::1],
    FloatRows: numba.float64[:, ::1],
    Bools: numba.boolean[::1],
}


@typeof_impl.register(Kernel)  # type: ignore[untyped-decorator]
def _type_kernel(kernel: Kernel, _: Any) -> Any:
    return numba.typeof(kernel.load())


def _take_words(function: Any, count: int) -> Any:
    """Let kernels call `function` on int64s. Returns the decorator for what emits its code."""
    words = [numba.int64] * count

    def typer(*_: Any) -> Any:
        return numba.int64(*words)

    typer.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(f"word{at}", inspect.Parameter.POSITIONAL_ONLY) for at in range(count)]
    )
    type_callable(function)(lambda _: typer)
    return lower_builtin(function, *words)


@_take_words(count_bits, 1)  # type: ignore[untyped-decorator]
def _emit_count_bits(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.ctpop(arguments[0])


@_take_words(word_at, 2)  # type: ignore[untyped-decorator]
def _emit_word_at(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = builder.inttoptr(arguments[0], ir.IntType(32).as_pointer())
    return builder.sext(builder.load(builder.gep(array, arguments[1:]), align=1), _WORD)


@_take_words(pointer_at, 2)  # type: ignore[untyped-decorator]
def _emit_pointer_at(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = builder.inttoptr(arguments[0], _WORD.as_pointer())
    return builder.load(builder.gep(array, arguments[1:]))


@_take_words(copy_bytes, 3)  # type: ignore[untyped-decorator]
def _emit_copy_bytes(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_POINTER, _POINTER, _WORD])
    target, source = (builder.inttoptr(each, _POINTER) for each in arguments[:2])
    builder.call(memcpy, [target, source, arguments[2], ir.IntType(1)(0)])
    return _WORD(0)


def _machine_type(c_type: Any) -> Any:
    if c_type is ctypes.c_void_p:
        return _POINTER
    return ir.IntType(8 * ctypes.sizeof(c_type)) if c_type else ir.VoidType()


def _declare(function: Any, name: str, c_types: tuple[Any, ...]) -> None:
    result, *parameters = map(_machine_type, c_types)

    @_take_words(function, len(parameters))  # type: ignore[untyped-decorator]
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(result, parameters)
        callee = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
        pairs = zip(arguments, parameters, strict=True)
        value = builder.call(
            callee, [builder.inttoptr(a, p) if p is _POINTER else a for a, p in pairs]
        )
        if result is _POINTER:
            return builder.ptrtoint(value, _WORD)
        return builder.sext(value, _WORD) if c_types[0] else _WORD(0)


def compile_kernel(kernel: Kernel) -> Any:
    if numba.config.DISABLE_JIT:
        return kernel.function
    while C_API:
        function, declaration = C_API.popitem()
        _declare(function, *declaration)
    signature = _signature(kernel.function)
    options = {"nogil": not kernel.holds_gil, "error_model": "numpy"}
    was_collecting = gc.isenabled()
    gc.disable()  # numba makes millions of objects, and each collection walks torch's too
    try:
        require("kernel cache")
        from packing._kernels.cache import compile_cached

        return compile_cached(kernel, signature, options)
    except Exception as error:  # numba has changed
        warnings.warn(f"packing compiles its kernels in every process: {error}", stacklevel=1)
        return numba.njit(signature, **options)(kernel.function)
    finally:
        if was_collecting:
            gc.enable()


def _signature(function: Any) -> tuple[Any, ...]:
    return tuple(_type(each.annotation) for each in inspect.signature(function).parameters.values())


def _type(annotation: Any) -> Any:
    if annotation in _TYPES:
        return _TYPES[annotation]
    # A NamedTuple of such types.
    return numba.types.BaseTuple.from_types(_signature(annotation), annotation)
