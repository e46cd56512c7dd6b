"""One call of a greedy packer, from the caller's values to the result."""

import functools
from typing import Any

import numpy as np

from packing._core.inputs import (
    MAX_ITEMS,
    MAX_LENGTH,
    MAX_TOTAL,
    as_int64,
    check_lengths,
    whole_number,
)
from packing._core.lazy import imported
from packing._core.options import PLAIN, Limits, read_options
from packing._core.pieces import make_pieces
from packing._core.prefixes import Sequences
from packing._core.types import Int64s, Labels
from packing._kernels.best_fit_decreasing import pack_in_place
from packing._kernels.bins import all_fit, group_any
from packing._kernels.lists import FEW, read_ints
from packing._packers.assemble import add_alone, assemble
from packing._packers.placement import GREEDY
from packing._plans.packed import Packing
from packing._plans.plan import frozen

_LARGE = 2**14
_empty = np.empty  # a small call feels the look-up
_INT64 = np.dtype(np.int64)
_UINT32 = np.dtype(np.uint32)
_ERROR, _ONE = PLAIN.oversize, PLAIN.align


def pack_greedily(
    name: str,
    lengths: Any,
    capacity: int,
    oversize: str,
    align: int,
    max_items: int | None,
    together: Labels | None,
    limits: Limits | None,
    classes: Labels | None,
) -> Packing:
    if (
        max_items is None
        and together is None
        and limits is None
        and classes is None
        and align is _ONE
        and oversize is _ERROR
        and type(capacity) is int
    ):
        if not (
            type(lengths) is list
            or (type(lengths) is np.ndarray and lengths.dtype is _INT64 and lengths.ndim == 1)
            or isinstance(lengths, Sequences)
        ):
            lengths = as_int64(lengths)
        if (packed := _pack_plainly(name, lengths, capacity)) is not None:
            return packed
    greedy, prefixes = GREEDY[name], None
    if name == "best_fit_decreasing" and isinstance(lengths, Sequences):
        lengths, prefixes = lengths.lengths, lengths._prefixes
    given = as_int64(lengths)
    count = len(given)
    sizes, indices = _two_arrays(count)
    sizes[:] = given
    check_lengths(sizes)
    capacity = whole_number(capacity, "capacity")
    options = read_options(
        count,
        oversize=oversize,
        align=align,
        max_items=max_items,
        together=together,
        limits=limits,
        classes=classes,
        prefixes=prefixes,
    )
    pieces = make_pieces(sizes, capacity, options)
    if prefixes is None:
        found, bound = greedy.assign(pieces.fitting()), None
    else:
        found, bound = imported("packing._packers.trees").fit_decreasing(pieces)
    found = add_alone(pieces, found, greedy.decreasing)
    return assemble(sizes, capacity, options, pieces, found, bound, spare=indices)


def _pack_plainly(name: str, lengths: Any, capacity: int) -> Packing | None:
    """None unless all is plainly well. On a small batch, the general steps cost more than this."""
    is_list = type(lengths) is list
    count = len(lengths) if is_list or type(lengths) is np.ndarray else 0
    at_once = count < _LARGE and name == "best_fit_decreasing"
    if not (count and 0 < capacity <= MAX_LENGTH):
        return None
    if not (at_once or (count <= MAX_ITEMS and count * capacity <= MAX_TOTAL)):
        return None
    if at_once:
        sizes = _empty(3 * count + 1, _INT64)
    else:
        sizes, indices = _two_arrays(count)
    if not is_list:
        sizes[:count] = lengths
    elif count < FEW or not read_ints(lengths, count, sizes):
        return _pack_plainly(name, as_int64(lengths), capacity)

    if at_once:
        if not (bins := pack_in_place(sizes, count, capacity)):
            return None
        sizes.setflags(False)  # type: ignore[call-arg]  # twice as fast as write=False
        end = 2 * count
        return Packing(
            sizes[:count], capacity, PLAIN, sizes[count:end], sizes[end : end + bins + 1]
        )
    if not all_fit(sizes, capacity):
        return None
    bin_of = np.empty(count, _UINT32)
    offsets = np.empty(GREEDY[name].place(sizes, capacity, count, bin_of) + 1, _INT64)
    group_any(bin_of, indices, offsets)
    return Packing(sizes, capacity, PLAIN, frozen(indices), frozen(offsets))


def _two_arrays(count: int) -> tuple[Int64s, Int64s]:
    if count < _LARGE:
        return np.empty(count, _INT64), np.empty(count, _INT64)
    # Page faults rival the packing itself, and one large block takes far fewer than two.
    _keep_pages(min(count.bit_length() + 6, 25))
    block = np.empty((2, count), _INT64)
    return block[0], block[1]


@functools.cache
def _keep_pages(bits: int) -> None:
    """glibc hands freed memory back at once, until it has seen a larger block than that freed."""
    np.empty(2**bits - 2**16, np.uint8)
