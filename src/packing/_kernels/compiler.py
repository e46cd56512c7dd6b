"""Compiles a kernel. All here is numba's public API; `tuned` holds what is not."""

import inspect
from typing import Any

import numba
from numba.extending import lower_builtin, type_callable, typeof_impl

from packing._core.types import Bools, FloatRows, Floats, Int32s, Int64s, Rows, UInt32s
from packing._kernels.jit import Kernel, count_bits, word_at

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_TYPES: dict[object, Any] = {
    int: numba.int64,
    float: numba.float64,
    bool: numba.boolean,
    Int64s: numba.int64[::1],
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


@type_callable(count_bits)  # type: ignore[untyped-decorator]
@type_callable(word_at)  # type: ignore[untyped-decorator]
def _type_on_a_word(_: Any) -> Any:
    return lambda word: numba.int64(numba.int64)


@lower_builtin(count_bits, numba.int64)  # type: ignore[untyped-decorator]
def _emit_count_bits(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.ctpop(arguments[0])


@lower_builtin(word_at, numba.int64)  # type: ignore[untyped-decorator]
def _emit_word_at(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pointer = builder.inttoptr(arguments[0], context.get_value_type(numba.int32).as_pointer())
    return builder.sext(builder.load(pointer, align=1), arguments[0].type)


def compile_kernel(kernel: Kernel) -> Any:
    if numba.config.DISABLE_JIT:
        return kernel.function
    signature = _signature(kernel.function)
    try:
        from packing._kernels.tuned import compile_tuned

        return compile_tuned(kernel, signature, _OPTIONS)
    except Exception:  # numba has changed, or there is nowhere to keep a cache
        return numba.njit(signature, **_OPTIONS)(kernel.function)


def _signature(function: Any) -> tuple[Any, ...]:
    return tuple(_type(each.annotation) for each in inspect.signature(function).parameters.values())


def _type(annotation: Any) -> Any:
    if annotation in _TYPES:
        return _TYPES[annotation]
    # A NamedTuple of such types.
    return numba.types.BaseTuple.from_types(_signature(annotation), annotation)
