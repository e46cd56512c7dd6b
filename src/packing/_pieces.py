"""Applies the options: items in, pieces out, so that no algorithm has to know about them.

An *entry* is an item, or one cut of it, as the result lists it. A *piece* is what an algorithm
places: one entry, or all the entries of one `together` label.
"""

from typing import Any, NamedTuple

import numpy as np

from packing._errors import InfeasibleError, OversizeError, PackingError
from packing._inputs import MAX_ITEMS, MAX_TOTAL, check_total, one_of, read_labels, whole_number
from packing._types import Bools, Int64s, Labels

MAX_CUTS = 100_000_000
WHOLE_POLICIES = ("error", "alone", "drop")  # for results that give only indices
POLICIES = (*WHOLE_POLICIES, "truncate", "split")


class Options(NamedTuple):
    oversize: str = "error"
    align: int = 1
    max_items: int | None = None
    labels: Int64s | None = None


PLAIN = Options()


def read_options(
    count: int,
    oversize: str,
    align: int,
    max_items: int | None,
    together: Labels | None,
    policies: tuple[str, ...] = POLICIES,
) -> Options:
    one_of(oversize, "oversize", policies)
    if together is not None and oversize in ("truncate", "split"):
        raise PackingError(
            f"together cannot be combined with oversize={oversize!r}, which cuts items; "
            "use 'error', 'alone' or 'drop'"
        )
    return Options(
        str(oversize),
        whole_number(align, "align"),
        None if max_items is None else whole_number(max_items, "max_items", high=MAX_TOTAL),
        None if together is None else read_labels(together, count),
    )


class Instance(NamedTuple):
    """A bare bin-packing problem in which every piece fits.

    A bin holds at most `capacity` of `sizes` and `max_items` of `weights` (1 each if None).
    """

    sizes: Int64s
    capacity: int
    max_items: int
    weights: Int64s | None = None

    def take(self, chosen: Any) -> "Instance":
        weights = None if self.weights is None else self.weights[chosen]
        return Instance(self.sizes[chosen], self.capacity, self.max_items, weights)


class Pieces(NamedTuple):
    """Sizes count in units of `align`. An array is None where it would say nothing."""

    sizes: Int64s  # by piece
    room: int
    max_items: int | None
    counts: Int64s | None  # by piece: its entries
    alone: Bools | None  # by piece: oversize, so it gets a bin of its own
    item_of: Int64s | None = None  # by entry, ascending
    piece_of: Int64s | None = None  # by entry
    starts: Int64s | None = None  # by entry: where it starts in its item

    def instance(self) -> Instance:
        """The problem posed by the pieces that do not sit alone."""
        fitting = slice(None) if self.alone is None else ~self.alone
        sizes = self.sizes[fitting]
        weights = None if self.counts is None else self.counts[fitting]
        entries = len(sizes) if weights is None else int(weights.sum())
        if self.max_items is None or self.max_items >= entries:
            return Instance(sizes, self.room, max(len(sizes), 1))
        if weights is None:
            return Instance(sizes, self.room, self.max_items)
        if weights.min() == weights.max():
            return Instance(sizes, self.room, self.max_items // int(weights[0]))
        return Instance(sizes, self.room, self.max_items, weights)

    def take(self, chosen: Int64s) -> "Pieces":
        """Some of the pieces, without their entries."""
        counts = None if self.counts is None else self.counts[chosen]
        alone = None if self.alone is None else self.alone[chosen]
        return Pieces(self.sizes[chosen], self.room, self.max_items, counts, alone)

    @property
    def num_alone(self) -> int:
        return 0 if self.alone is None else int(self.alone.sum())


def aligned(lengths: Int64s, align: int) -> Int64s:
    return lengths if align == 1 else -(-lengths // align) * align


def sum_by(groups: Any, values: Any, count: int) -> Any:
    """Each group's total, exactly: `np.bincount` would add in floating point."""
    totals = np.zeros(count, values.dtype)
    np.add.at(totals, groups, values)
    return totals


def make_pieces(
    lengths: Int64s, capacity: int, options: Options, subset: Int64s | None = None
) -> Pieces:
    """The pieces of all items, or of the ascending `subset` under a policy that does not cut."""
    oversize, align, max_items, labels = options
    room = capacity // align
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
    pieces = Pieces(sizes, room, max_items, counts, None, subset, labels)

    over = sizes > room
    if over.any():
        if oversize == "alone":
            pieces = pieces._replace(alone=over)
        elif oversize == "drop":
            pieces = _drop(pieces, over)
        elif oversize == "error" or room == 0:
            piece = over.argmax()
            items = _items(
                pieces, np.array([piece]) if labels is None else np.flatnonzero(labels == piece)
            )
            raise oversize_error(int(items[0]), lengths[items].tolist(), capacity, align)
        else:
            pieces = _cut(pieces, lengths, align, keep_rest=oversize == "split")
    _check_label_counts(pieces)
    return pieces


def _items(pieces: Pieces, entries: Int64s) -> Int64s:
    return entries if pieces.item_of is None else pieces.item_of[entries]


def _drop(pieces: Pieces, over: Bools) -> Pieces:
    kept = ~over
    if pieces.piece_of is None or pieces.counts is None:
        return pieces._replace(
            sizes=pieces.sizes[kept], item_of=_items(pieces, np.flatnonzero(kept))
        )
    entries = np.flatnonzero(kept[pieces.piece_of])
    return pieces._replace(
        sizes=pieces.sizes[kept],
        counts=pieces.counts[kept],
        item_of=_items(pieces, entries),
        piece_of=(np.cumsum(kept) - 1)[pieces.piece_of[entries]],
    )


def _cut(pieces: Pieces, lengths: Int64s, align: int, keep_rest: bool) -> Pieces:
    step = pieces.room * align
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
        pieces = pieces._replace(item_of=item_of, starts=starts)
        lengths = lengths[item_of] - starts
    return pieces._replace(sizes=-(-np.minimum(lengths, step) // align))


def oversize_error(index: int, lengths: list[int], capacity: int, align: int) -> OversizeError:
    """The error for item `index`; `lengths` holds its length and those that go with it."""
    length = sum(lengths)
    occupied = sum(-(-each // align) * align for each in lengths)
    message = f"item {index} has length {length}"
    if len(lengths) > 1:
        message = f"item {index} and the {len(lengths) - 1} that go together with it total {length}"
    if occupied != length:
        message += f", which occupies {occupied} with align={align}"
    way_out = "raise the capacity, or set oversize to 'alone', 'drop' or another policy"
    if align > capacity:
        way_out = "make align no larger than the capacity"
    message += f", over the capacity of {capacity}; {way_out}"
    return OversizeError(message, index, length, capacity)


def _check_label_counts(pieces: Pieces) -> None:
    if pieces.counts is None or pieces.piece_of is None or pieces.max_items is None:
        return
    crowded = np.flatnonzero(pieces.counts[pieces.piece_of] > pieces.max_items)
    if len(crowded):
        entry = crowded[0]
        raise InfeasibleError(
            f"proven impossible: item {_items(pieces, crowded)[0]} "
            f"is one of {pieces.counts[pieces.piece_of[entry]]} that go together, but max_items "
            f"is {pieces.max_items}; raise max_items or give them different labels"
        )
