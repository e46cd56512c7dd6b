"""From a bin number per piece back to the caller's items."""

from typing import Any

import numpy as np

from packing._core.options import Options
from packing._core.pieces import Pieces
from packing._core.problem import Assignment, pick
from packing._core.types import Int64s
from packing._kernels.bins import group_any
from packing._kernels.sort import largest_first
from packing._plans.packed import Packing
from packing._plans.plan import frozen


def number_by_first_use(found: Assignment, order: Any = None) -> Assignment:
    """Renumber the bins as they would open if the pieces came in `order`."""
    bin_of = found.bin_of
    first_use = np.full(found.bins, len(bin_of), np.int64)
    np.minimum.at(first_use, bin_of if order is None else bin_of[order], np.arange(len(bin_of)))
    numbers = np.empty(found.bins, np.uint32)
    numbers[first_use.argsort()] = np.arange(found.bins)
    return Assignment(numbers[bin_of], found.bins)


def add_alone(pieces: Pieces, fitting: Assignment, decreasing: bool = False) -> Assignment:
    """Give each oversize piece a bin, opened when its turn would have come."""
    if pieces.alone is None:
        return fitting
    bins = fitting.bins + pieces.num_alone
    bin_of = np.empty(len(pieces.alone), np.uint32)
    bin_of[~pieces.alone] = fitting.bin_of
    bin_of[pieces.alone] = np.arange(fitting.bins, bins)
    order = largest_first(pieces.problem.sizes) if decreasing else None
    return number_by_first_use(Assignment(bin_of, bins), order)


def list_entries(
    pieces: Pieces, found: Assignment, spare: Int64s | None = None
) -> tuple[Int64s, Int64s]:
    """The entries bin by bin, and where each bin starts among them. May fill `spare`."""
    bin_of = found.bin_of if pieces.piece_of is None else found.bin_of[pieces.piece_of]
    if spare is None or len(spare) != len(bin_of):
        spare = np.empty(len(bin_of), np.int64)
    offsets = np.empty(found.bins + 1, np.int64)
    group_any(bin_of, spare, offsets)
    return spare, offsets


def assemble(
    lengths: Int64s,
    capacity: int,
    options: Options,
    pieces: Pieces,
    found: Assignment,
    proven: int | None = None,
    spare: Int64s | None = None,
) -> Packing:
    entries, offsets = list_entries(pieces, found, spare)
    packing = Packing(lengths, capacity, options, frozen(pieces.items(entries)), frozen(offsets))
    vars(packing).update(_cuts=pick(pieces.starts, entries), _proven=proven)
    return packing
