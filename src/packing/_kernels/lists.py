"""Reads and builds Python lists, several times as fast as Python can.

No Python code runs inside these kernels, so nothing can change a list under them.
"""

import itertools
import sys
from ctypes import c_int, c_longlong, c_ssize_t, c_void_p
from typing import Any

from packing._core.types import Frozen, Int64s
from packing._kernels.jit import c_api, object_kernel, pointer_at

_size_of = c_api("PyList_Size", c_ssize_t, c_void_p)
_set = c_api("PyList_SetItem", c_int, c_void_p, c_ssize_t, c_void_p)
_new_list = c_api("PyList_New", c_void_p, c_ssize_t)
_new_int = c_api("PyLong_FromLongLong", c_void_p, c_longlong)
_value_of = c_api("PyLong_AsLongLong", c_longlong, c_void_p)
_keep = c_api("Py_IncRef", None, c_void_p)
_clear_error = c_api("PyErr_Clear", None)
_pause_collector = c_api("PyGC_Disable", c_int)
_resume_collector = c_api("PyGC_Enable", c_int)

# Without a GIL, another thread could free an item that is being read.
_IS_SAFE = getattr(sys, "_is_gil_enabled", lambda: True)() and sys.maxsize > 2**32
FEW = 32 if _IS_SAFE else sys.maxsize  # fewer items than this are left to Python
_A_CALL = 2**18  # items or bins; between calls, other threads and Ctrl-C get through
_TYPE_AT = object.__basicsize__ - 8  # an object's header ends with its type
_ITEMS_AT = list.__basicsize__ - 16  # where the macro PyList_GET_ITEM looks
_INT = id(int)
_MOST_STOCKED = 2**16
_stock: list[int] = []  # each index at its own place: making ints is most of the work


@object_kernel
def _read(values: int, int_type: int, start: int, stop: int, out: Int64s) -> bool:
    if _size_of(values) < stop:
        return False
    items = pointer_at(values + _ITEMS_AT, 0)
    for at in range(start, stop):
        item = pointer_at(items, at)
        if pointer_at(item + _TYPE_AT, 0) != int_type:
            return False
        out[at] = value = _value_of(item)
        if value < 0:
            _clear_error()  # which an overflow leaves
            return False
    return True


def read_ints(values: list[Any], count: int, out: Int64s) -> bool:
    """Copy the first `count` values, unless one is anything but a plain int from 0 up."""
    if count <= _A_CALL:
        return _read(id(values), _INT, 0, count, out)
    starts = range(0, count, _A_CALL)
    return all(_read(id(values), _INT, at, min(at + _A_CALL, count), out) for at in starts)


@object_kernel
def _build(
    lists: int, at: int, stock: int, indices: Frozen, offsets: Frozen, start: int, stop: int
) -> bool:
    """Put the bins from `start` to `stop` into `lists`, from `at` on. False if memory runs out."""
    was_collecting, is_whole = _pause_collector(), True  # it would run finalizers, and be slow
    stocked, ints = _size_of(stock), pointer_at(stock + _ITEMS_AT, 0)
    for b in range(start, stop):
        first, size = offsets[b], offsets[b + 1] - offsets[b]
        own = _new_list(size) if 0 <= first <= len(indices) - size else 0
        is_whole = own != 0 and _set(lists, at + b - start, own) == 0
        for place in range(size if is_whole else 0):
            index = indices[first + place]
            if 0 <= index < stocked:
                item = pointer_at(ints, index)
                _keep(item)
            else:
                item = _new_int(index)
            if item == 0:
                is_whole = False
                break
            _set(own, place, item)
        if not is_whole:
            _clear_error()
            break
    if was_collecting:
        _resume_collector()
    return is_whole


def _build_in_parts(
    lists: list[Any], stock: list[int], indices: Int64s, offsets: Int64s, start: int
) -> bool:
    for at in range(0, len(lists), _A_CALL):
        stop = start + min(at + _A_CALL, len(lists))
        if not _build(id(lists), at, id(stock), indices, offsets, start + at, stop):
            return False
    return True


def list_bins(indices: Int64s, offsets: Int64s, start: int, stop: int) -> list[list[int]]:
    """`indices[offsets[b]:offsets[b + 1]]` for each bin from `start` to `stop`."""
    global _stock
    if (count := len(indices)) >= FEW:
        if len(_stock) < count <= _MOST_STOCKED:
            _stock = list(range(1 << (count - 1).bit_length()))
        stock = _stock
        lists: list[Any] = [None] * (stop - start)
        if stop - start <= _A_CALL:
            if _build(id(lists), 0, id(stock), indices, offsets, start, stop):
                return lists
        elif _build_in_parts(lists, stock, indices, offsets, start):
            return lists
        del lists  # it may hold a list with gaps
    flat, edges = (
        indices[offsets[start] : offsets[stop]].tolist(),
        (offsets[start : stop + 1] - offsets[start]).tolist(),
    )
    return [flat[begin:end] for begin, end in itertools.pairwise(edges)]
