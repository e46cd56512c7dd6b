"""From a bin number a piece back to the caller's items."""

import numpy as np

from packing._kernels.bins import group
from packing._packers.placement import Assignment
from packing._pieces import Options, Pieces
from packing._result import Packing
from packing._types import Int64s


def number_by_first_use(assignment: Assignment, order: Int64s | None = None) -> Assignment:
    """Renumber the bins as they would open if the pieces came in `order`."""
    bin_of, bins = assignment
    first_use = np.full(bins, len(bin_of), np.int64)
    np.minimum.at(first_use, bin_of if order is None else bin_of[order], np.arange(len(bin_of)))
    numbers = np.empty(bins, np.uint32)
    numbers[first_use.argsort()] = np.arange(bins)
    return Assignment(numbers[bin_of], bins)


def add_alone(pieces: Pieces, fitting: Assignment, decreasing: bool = False) -> Assignment:
    """Give each oversize piece a bin, opened when its turn would have come."""
    if pieces.alone is None:
        return fitting
    bins = fitting.bins + pieces.num_alone
    bin_of = np.empty(len(pieces.sizes), np.uint32)
    bin_of[~pieces.alone] = fitting.bin_of
    bin_of[pieces.alone] = np.arange(fitting.bins, bins)
    order = np.argsort(-pieces.sizes, kind="stable") if decreasing else None
    return number_by_first_use(Assignment(bin_of, bins), order)


def list_entries(
    pieces: Pieces, assignment: Assignment, spare: Int64s | None = None
) -> tuple[Int64s, Int64s]:
    """The entries bin by bin, and where each bin starts among them. May fill `spare`."""
    bin_of = assignment.bin_of if pieces.piece_of is None else assignment.bin_of[pieces.piece_of]
    entries = (
        spare
        if spare is not None and len(spare) == len(bin_of)
        else np.empty(len(bin_of), np.int64)
    )
    offsets = np.empty(assignment.bins + 1, np.int64)
    group(bin_of, entries, offsets)
    return entries, offsets


def assemble(
    lengths: Int64s,
    capacity: int,
    options: Options,
    pieces: Pieces,
    assignment: Assignment,
    proven: int | None = None,
    spare: Int64s | None = None,
) -> Packing:
    entries, offsets = list_entries(pieces, assignment, spare)
    indices = entries if pieces.item_of is None else pieces.item_of[entries]
    packing = Packing(lengths, capacity, options, indices, offsets)
    cuts = None if pieces.starts is None else pieces.starts[entries]
    vars(packing).update(_cuts=cuts, _proven=proven)
    return packing
