"""Applies `oversize`, `align` and `together`, so that no solver has to know of them.

An *entry* is an item, or one cut of it, as the result lists it. A *piece* is what a solver
places: one entry, or all the entries of one `together` label.
"""

from dataclasses import dataclass, replace

import numpy as np

from packing._core.errors import (
    InfeasibleError,
    OversizeError,
    PackingError,
    bad_item,
    with_context,
)
from packing._core.inputs import MAX_ITEMS, MAX_TOTAL, check_total, read_labels
from packing._core.loads import SUM, Load, Rectangle, Tree, max_by, sum_by
from packing._core.options import Limit, Options, aligned
from packing._core.problem import Cap, Problem, pick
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
        problem = self.problem
        if self.alone is not None:
            counts = problem.caps[0].listed(len(problem))
            most = min(problem.caps[0].limit, int(counts.sum()))
            others = (Cap(cap.limit, cap.listed(0).clip(max=cap.limit)) for cap in problem.caps[1:])
            caps = Cap(most, np.where(self.alone, most, counts)), *others
            problem = replace(problem, sizes=problem.sizes.clip(max=problem.capacity), caps=caps)
        return problem.simplified()

    def take(self, chosen: Int64s) -> "Pieces":
        """Some of the pieces, without their entries."""
        return Pieces(problem=self.problem.take(chosen), alone=pick(self.alone, chosen))


def make_pieces(
    lengths: Int64s, capacity: int, options: Options, subset: Int64s | None = None
) -> Pieces:
    """The pieces of all items, or of the ascending `subset` under a policy that does not cut."""
    pieces = Pieces(problem=_of_items(lengths, capacity, options))
    if subset is not None:
        pieces = Pieces(problem=pieces.problem.take(subset), item_of=subset)
    if (labels := options.labels) is not None:
        pieces = _join(
            pieces, labels if subset is None else read_labels(labels[subset], len(subset))
        )

    problem, policy = pieces.problem, options.oversize
    room = (
        problem.capacity // problem.load.rows
        if isinstance(problem.load, Rectangle)
        else problem.capacity
    )
    over = too_long = problem.sizes > room
    for limit, cap in zip(options.limits, problem.caps[1:], strict=True):
        past = cap.listed(0) > cap.limit
        if past.any() and policy not in ("alone", "drop"):
            raise _limit_error(_members(pieces, int(past.argmax())), limit)
        over = over | past
    if over.any():
        if policy == "alone":
            pieces = replace(pieces, alone=over)
        elif policy == "drop":
            pieces = _drop(pieces, over)
        elif policy == "error" or not problem.capacity:
            items = _members(pieces, int(too_long.argmax()))
            own = lengths[items].max().repeat(len(items)) if options.padded else lengths[items]
            raise oversize_error(int(items[0]), own.tolist(), capacity, options.align)
        else:
            pieces = _cut(pieces, lengths, options.align, keep_rest=policy == "split")
    _check_label_counts(pieces)
    return pieces


def _of_items(lengths: Int64s, capacity: int, options: Options) -> Problem:
    align, sizes = options.align, lengths
    if align > 1:
        sizes = -(-lengths // align)
        if len(sizes) * align + int(lengths.sum()) > MAX_TOTAL:
            check_total(sizes * align, "the aligned lengths")
    load: Load = SUM if options.prefixes is None else Tree(options.prefixes)
    if options.padded:
        load = Rectangle(np.ones_like(sizes))
        if len(sizes) * (int(sizes.max(initial=0)) * align) > MAX_TOTAL:
            raise PackingError(
                f"padded to the longest, the items pass {MAX_TOTAL:,} tokens; plan them in parts"
            )
    caps = (
        Cap(options.max_items or MAX_TOTAL),
        *(Cap(each.cap, each.amounts) for each in options.limits),
    )
    return Problem(
        sizes=sizes, capacity=capacity // align, caps=caps, load=load, classes=options.classes
    )


def _join(pieces: Pieces, labels: Int64s) -> Pieces:
    """One piece a label."""
    problem, count = pieces.problem, int(labels.max(initial=-1)) + 1
    caps = tuple(
        Cap(cap.limit, sum_by(labels, cap.listed(len(labels)), count)) for cap in problem.caps
    )
    classes = None
    if problem.classes is not None:
        classes = max_by(labels, problem.classes, count)
        for index in pieces.items(np.flatnonzero(classes[labels] != problem.classes))[:1].tolist():
            advice = "give all items of a label one class"
            raise bad_item(index, "classes", "differs from one that goes together with it", advice)
    padded = isinstance(problem.load, Rectangle)
    joined = Problem(
        sizes=(max_by if padded else sum_by)(labels, problem.sizes, count),
        capacity=problem.capacity,
        caps=caps,
        load=Rectangle(caps[0].listed(0)) if padded else SUM,
        classes=classes,
    )
    return Pieces(problem=joined, item_of=pieces.item_of, piece_of=labels)


def _members(pieces: Pieces, piece: int) -> Int64s:
    entries = [piece] if pieces.piece_of is None else np.flatnonzero(pieces.piece_of == piece)
    return pieces.items(np.asarray(entries))


def _limit_error(items: Int64s, limit: Limit) -> OversizeError:
    amount, others = int(limit.amounts[items].sum()), len(items) - 1
    verb = f"and the {others} that go together with it have" if others else "has"
    reason = f"{verb} {amount} of {limit.name!r}, over its cap of {limit.cap}"
    advice = "raise that cap, or set oversize to 'alone' or 'drop'"
    error = OversizeError(reason, int(items[0]), amount, limit.cap)
    return with_context(error, subject="item {index}", field=limit.name, advice=advice)


def _drop(pieces: Pieces, over: Bools) -> Pieces:
    kept, piece_of = ~over, pieces.piece_of
    entries = np.flatnonzero(kept if piece_of is None else kept[piece_of])
    return Pieces(
        problem=pieces.problem.take(kept),
        item_of=pieces.items(entries),
        piece_of=None if piece_of is None else (np.cumsum(kept) - 1)[piece_of[entries]],
    )


def _cut(pieces: Pieces, lengths: Int64s, align: int, keep_rest: bool) -> Pieces:
    problem = pieces.problem
    step, load = problem.capacity * align, problem.load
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
        problem = (replace(problem, load=SUM) if isinstance(load, Tree) else problem).take(item_of)
        pieces = Pieces(problem=problem, item_of=item_of, starts=starts)
        lengths = lengths[item_of] - starts
    if isinstance(load, Tree):
        items = pieces.items(np.arange(len(lengths)))
        problem = replace(problem, load=Tree(load.prefixes.cut(items, pieces.starts, step)))
    return replace(pieces, problem=replace(problem, sizes=-(-np.minimum(lengths, step) // align)))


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
    return with_context(error, subject="item {index}", field="lengths", advice=advice)


def _check_label_counts(pieces: Pieces) -> None:
    counted = pieces.problem.caps[0]
    if counted.demands is None or counted.demands.max(initial=0) <= counted.limit:
        return
    counts = counted.demands[pieces.piece_of]
    entry = (counts > counted.limit).argmax()
    raise with_context(
        InfeasibleError(
            f"is one of {counts[entry]} that go together, but max_items is {counted.limit}"
        ),
        subject="proven impossible: item {index}",
        index=int(pieces.items(np.array([entry]))[0]),
        field="max_items",
        advice="raise max_items or give them different labels",
    )
