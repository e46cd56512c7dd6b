"""One call of a greedy packer, from the caller's values to the result."""

from typing import Any

import numpy as np

from packing._core.inputs import MAX_LENGTH, MAX_TOTAL, as_int64, check_lengths, whole_number
from packing._core.lazy import imported
from packing._core.options import PLAIN, Limits, read_options
from packing._core.pieces import make_pieces
from packing._core.prefixes import Sequences
from packing._core.types import Labels
from packing._kernels.bins import all_fit, group
from packing._packers.assemble import add_alone, assemble
from packing._packers.placement import GREEDY
from packing._plans.packed import Packing

_LARGE = 2**14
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
    greedy = GREEDY[name]
    prefixes = None
    if name == "best_fit_decreasing" and isinstance(lengths, Sequences):
        lengths, prefixes = lengths.lengths, lengths._prefixes
    given = as_int64(lengths)
    count = len(given)
    if count < _LARGE:
        sizes, indices = given.copy(), np.empty(count, _INT64)
    else:
        # Page faults rival the packing itself, and one large block takes far fewer than two.
        sizes, indices = np.empty((2, count), _INT64)
        sizes[:] = given
    if (
        count
        and type(capacity) is int
        and max_items is None
        and together is None
        and limits is None
        and classes is None
        and prefixes is None
        and align is _ONE
        and oversize is _ERROR
        and 0 < capacity <= MAX_LENGTH
        and count * capacity <= MAX_TOTAL
        and all_fit(sizes, capacity)
    ):
        # All is plainly well, and items are their own pieces. On a small batch, the general
        # steps below would cost more than the packing.
        bin_of = np.empty(count, _UINT32)
        offsets = np.empty(greedy.place(sizes, capacity, count, bin_of) + 1, _INT64)
        group(bin_of, indices, offsets)
        return Packing(sizes, capacity, PLAIN, indices, offsets)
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
