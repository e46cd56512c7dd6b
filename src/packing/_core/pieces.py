"""Applies `oversize`, `align` and `together`, so that no solver has to know of them.

An *entry* is an item, or one cut of it, as the result lists it. A *piece* is what a solver
places: one entry, or all the entries of one `together` label.
"""

from dataclasses import dataclass, replace

import numpy as np

from packing._core.errors import InfeasibleError, OversizeError, PackingError, stated
from packing._core.inputs import MAX_ITEMS, MAX_TOTAL, check_total, read_labels
from packing._core.options import Options, aligned
from packing._core.problem import Cap, Problem, pick, sum_by
from packing._core.types import Bools, Int64s

MAX_CUTS = 100_000_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Pieces:
    """A problem, and the way back to the items. An array is None where it would say nothing."""

    problem: Problem  # tokens count in units of `align`
    alone: Bools | None = None  # by piece: oversize, so it gets a bin of its own
    item_of: Int64s | None = None  # by entry, ascending
    piece_of: Int64s | None = None  # by entry
    starts: Int64s | None = None  # by entry: where it starts in its item

    @property
    def num_alone(self) -> int:
        return 0 if self.alone is None else int(self.alone.sum())

    def items(self, entries: Int64s) -> Int64s:
        return entries if self.item_of is None else self.item_of[entries]

    def fitting(self) -> Problem:
        """The problem posed by the pieces that do not sit alone."""
        return (self.problem if self.alone is None else self.problem.take(~self.alone)).simplified()

    def filling(self) -> Problem:
        """The problem of all pieces, in which one that sits alone just fills a bin."""
        problem, (counted, *others) = self.problem, self.problem.caps
        counts = counted.listed(len(problem))
        most = min(counted.limit, max(int(counts.sum()), 1))
        if self.alone is None:
            return replace(problem, caps=(Cap(most, counts), *others))
        caps = Cap(most, np.where(self.alone, most, counts)), *others
        return replace(problem, sizes=np.minimum(problem.sizes, problem.capacity), caps=caps)

    def take(self, chosen: Int64s) -> "Pieces":
        """Some of the pieces, without their entries."""
        return Pieces(problem=self.problem.take(chosen), alone=pick(self.alone, chosen))


def make_pieces(
    lengths: Int64s, capacity: int, options: Options, subset: Int64s | None = None
) -> Pieces:
    """The pieces of all items, or of the ascending `subset` under a policy that does not cut."""
    align, labels = options.align, options.labels
    sizes = lengths
    if align > 1:
        sizes = -(-lengths // align)
        if len(sizes) * align + int(lengths.sum()) > MAX_TOTAL:
            check_total(sizes * align, "the aligned lengths")
    if subset is not None:
        sizes = sizes[subset]
        labels = None if labels is None else read_labels(labels[subset], len(subset))
    counts = None
    if labels is not None:
        counts = np.bincount(labels).astype(np.int64)
        sizes = sum_by(labels, sizes, len(counts))
    counted = Cap(options.max_items or MAX_TOTAL, counts)
    problem = Problem(sizes=sizes, capacity=capacity // align, caps=(counted,))
    pieces = Pieces(problem=problem, item_of=subset, piece_of=labels)

    over = sizes > problem.capacity
    if over.any():
        if options.oversize == "alone":
            pieces = replace(pieces, alone=over)
        elif options.oversize == "drop":
            pieces = _drop(pieces, over)
        elif options.oversize == "error" or not problem.capacity:
            piece = over.argmax()
            items = pieces.items(
                np.array([piece]) if labels is None else np.flatnonzero(labels == piece)
            )
            raise oversize_error(int(items[0]), lengths[items].tolist(), capacity, align)
        else:
            pieces = _cut(pieces, lengths, align, keep_rest=options.oversize == "split")
    _check_label_counts(pieces)
    return pieces


def _drop(pieces: Pieces, over: Bools) -> Pieces:
    kept, piece_of = ~over, pieces.piece_of
    entries = np.flatnonzero(kept if piece_of is None else kept[piece_of])
    return Pieces(
        problem=pieces.problem.take(kept),
        item_of=pieces.items(entries),
        piece_of=None if piece_of is None else (np.cumsum(kept) - 1)[piece_of[entries]],
    )


def _cut(pieces: Pieces, lengths: Int64s, align: int, keep_rest: bool) -> Pieces:
    step = pieces.problem.capacity * align
    if keep_rest:
        parts = np.maximum(-(-lengths // step), 1)
        total = int(parts.sum())
        if total - len(lengths) > MAX_CUTS or total > MAX_ITEMS:
            worst = int(parts.argmax())
            raise PackingError(
                f"oversize='split' would make {total:,} pieces ({parts[worst]:,} from item "
                f"{worst}, of length {lengths[worst]:,}), past the limit of {MAX_CUTS:,} cuts or "
                f"{MAX_ITEMS:,} pieces; raise the capacity or pack in parts"
            )
        item_of = np.repeat(np.arange(len(lengths)), parts)
        starts = (np.arange(total) - (np.cumsum(parts) - parts)[item_of]) * step
        pieces = Pieces(problem=pieces.problem.take(item_of), item_of=item_of, starts=starts)
        lengths = lengths[item_of] - starts
    sizes = -(-np.minimum(lengths, step) // align)
    return replace(pieces, problem=replace(pieces.problem, sizes=sizes))


def oversize_error(
    index: int, lengths: list[int], capacity: int, align: int, what: str = "length"
) -> OversizeError:
    """The error for item `index`; `lengths` holds its length and those that go with it."""
    length = sum(lengths)
    occupied = sum(aligned(each, align) for each in lengths)
    reason = f"has {what} {length}"
    if len(lengths) > 1:
        reason = f"and the {len(lengths) - 1} that go together with it total {length}"
    if occupied != length:
        reason += f", which occupies {occupied} with align={align}"
    advice = "raise the capacity, or set oversize to 'alone', 'drop' or another policy"
    if align > capacity:
        advice = "make align no larger than the capacity"
    error = OversizeError(f"{reason}, over the capacity of {capacity}", index, length, capacity)
    return stated(error, subject="item {index}", field="lengths", advice=advice)


def _check_label_counts(pieces: Pieces) -> None:
    counted = pieces.problem.caps[0]
    if counted.demands is None or counted.demands.max(initial=0) <= counted.limit:
        return
    counts = counted.demands[pieces.piece_of]
    entry = (counts > counted.limit).argmax()
    raise stated(
        InfeasibleError(
            f"is one of {counts[entry]} that go together, but max_items is {counted.limit}"
        ),
        subject="proven impossible: item {index}",
        index=int(pieces.items(np.array([entry]))[0]),
        field="max_items",
        advice="raise max_items or give them different labels",
    )
