"""Packing items as they arrive, over a bounded buffer."""

import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from sortedcontainers import SortedList

from packing._core.errors import OversizeError, PackingError, with_context
from packing._core.inputs import MAX_ITEMS, check_format, whole_number
from packing._core.options import WHOLE_POLICIES, aligned, read_options
from packing._core.pieces import make_pieces

T = TypeVar("T")
_FORMAT = 2
_RANK = "rank"
_SHARE = 0.5  # of the bins, set aside at a time
_PATIENCE = 4  # buffers, after which an item is overdue


class StreamPacker(Generic[T]):
    """Holds up to `buffer_size` items, and gives a bin whenever the buffer is full.

    It packs the buffer by best fit, longest item first, and sets the fullest bins aside to give.
    The rest wait for better partners, but none for more than `6 * buffer_size` other items.
    O(log buffer_size) an item, amortised.

    >>> packer = StreamPacker(5, buffer_size=3)
    >>> [packer.add(word) for word in ("abc", "defg", "hi")], packer.flush()
    ([[], [], [['abc', 'hi']]], [['defg']])

    Attributes:
        items_seen: the items added so far: where to take up the source after `load_state_dict`.
        dropped_items, lost_tokens: what `oversize="drop"` cost.
    """

    def __init__(
        self,
        capacity: int,
        *,
        length: Callable[[Any], int] = len,
        buffer_size: int = 1000,
        oversize: Literal["error", "alone", "drop"] = "error",
        align: int = 1,
        max_items: int | None = None,
    ) -> None:
        self._capacity = whole_number(capacity, "capacity")
        self._buffer_size = whole_number(buffer_size, "buffer_size", high=MAX_ITEMS)
        self._options = read_options(
            0, WHOLE_POLICIES, oversize=oversize, align=align, max_items=max_items
        )
        self._length = length
        self._held: dict[int, tuple[int, T]] = {}  # by number of arrival: length, item
        self._ready: deque[list[int]] = deque()  # bins of those numbers
        self.items_seen = self.dropped_items = self.lost_tokens = 0

    def add(self, item: T) -> list[list[T]]:
        """Take one item, and return the bins that are due. A fault loses nothing."""
        if self._length is len and isinstance(item, Mapping):
            raise PackingError(
                f"item {self.items_seen} is a mapping, whose len() counts its keys; "
                'pass length=lambda sample: len(sample["input_ids"])'
            )
        try:
            length = self._length(item)
        except TypeError as error:
            raise PackingError(
                f"item {self.items_seen} has no length ({error}); pass length=, such as length=int"
            ) from error
        if type(length) is int and length == 1 and _is_batch_of_one(item):
            raise PackingError(
                f"item {self.items_seen} has tokens of shape [1, L], which count as 1; take [0] "
                "of what the tokenizer gives for a batch of one"
            )
        self._hold(self.items_seen, length, item)
        self.items_seen += 1
        due = []
        while len(self._held) >= self._buffer_size:  # twice only after loading a larger buffer
            due.append(self.pop())
        return due

    def flush(self) -> list[list[T]]:
        """Pack all that is buffered."""
        return list(iter(self.pop, []))

    def pop(self) -> list[T]:
        """Give one bin now, with its items in order of arrival. It is empty if the buffer is."""
        if not self._ready and self._held:
            self._set_aside()
        return (
            [self._held.pop(number)[1] for number in self._ready.popleft()] if self._ready else []
        )

    def _set_aside(self) -> None:
        """While the buffer is full, ready its fullest and its overdue bins; otherwise all."""
        sizes = {number: self._size(length) for number, (length, _) in self._held.items()}
        overdue = self.items_seen - _PATIENCE * self._buffer_size
        # Overdue items go first, so that the bins that must leave get filled.
        order = sorted(sizes, key=lambda number: (number >= overdue, -sizes[number]))
        bins = _best_fit(order, sizes, self._capacity, self._options.max_items or len(sizes))
        bins.sort(key=lambda numbers: -sum(map(sizes.__getitem__, numbers)))
        kept = max(int(len(bins) * _SHARE), 1) if len(sizes) >= self._buffer_size else len(bins)
        self._ready.extend(
            sorted(bins[:kept] + [each for each in bins[kept:] if each[0] < overdue])
        )

    def _size(self, length: int) -> int:
        return aligned(length, self._options.align)

    def _hold(self, number: int, length: Any, item: T) -> None:
        length = whole_number(length, f"the length of item {number}", 0)
        if self._size(length) <= self._capacity or self._keeps_oversize(number, length):
            self._held[number] = length, item
        else:
            self.dropped_items += 1
            self.lost_tokens += length

    def _keeps_oversize(self, number: int, length: int) -> bool:
        try:
            return make_pieces(np.array([length]), self._capacity, self._options).num_alone > 0
        except OversizeError as error:
            raise with_context(error, index=number) from None

    def state_dict(self) -> dict[str, Any]:
        """The counts, and the buffered items themselves (not copies)."""
        rows: list[list[Any]] = [[n, length, item] for n, (length, item) in self._held.items()]
        # torch.distributed.checkpoint keeps one rank's value for a key, and refuses a key that an
        # older checkpoint lacks. So the rank is the buffer's first row.
        if (rank := _rank_among_several()) is not None:
            rows.insert(0, [_RANK, rank, None])
        return {
            "format": 1 if rank is None else _FORMAT,
            "items_seen": self.items_seen,
            "dropped_items": self.dropped_items,
            "lost_tokens": self.lost_tokens,
            # A tuple, as torch.distributed.checkpoint takes lists apart and cannot rebuild them.
            "buffer": tuple(rows),
            "ready": [list(numbers) for numbers in self._ready],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, under this packer's own settings. A fault changes nothing."""
        check_format(state, _FORMAT, "this stream state")
        before = dict(vars(self))
        try:
            self._held, self._ready = {}, deque()
            for name in ("items_seen", "dropped_items", "lost_tokens"):
                setattr(self, name, whole_number(state.get(name), f"the state's {name}", 0, 2**127))
            rows = state.get("buffer")
            if not isinstance(rows, list | tuple) or not all(
                isinstance(row, list | tuple) and len(row) == 3 for row in rows
            ):
                raise PackingError("the stream state is damaged: its buffer cannot be read")
            if rows and rows[0][0] == _RANK:
                _refuse_another_ranks(rows[0][1])
                rows = rows[1:]
            number = -1
            for given, length, item in rows:
                number = whole_number(
                    given, "a buffered item's number", number + 1, self.items_seen - 1
                )
                self._hold(number, length, item)
        except PackingError:
            vars(self).update(before)
            raise
        if self._can_give(state.get("ready")):  # under other settings, they are packed again
            self._ready.extend(list(numbers) for numbers in state["ready"])

    def _can_give(self, bins: Any) -> bool:
        try:
            loads = [sum(self._size(self._held[number][0]) for number in each) for each in bins]
        except (KeyError, TypeError):
            return False
        return len(set().union(*bins)) == sum(map(len, bins)) and all(
            len(each) == 1
            or (load <= self._capacity and 0 < len(each) <= (self._options.max_items or len(each)))
            for each, load in zip(bins, loads, strict=True)
        )


def _rank_among_several() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return int(distributed.get_rank()) if distributed.get_world_size() > 1 else None


def _refuse_another_ranks(saved_by: object) -> None:
    if (rank := _rank_among_several()) not in (None, saved_by):
        raise PackingError(
            f"this stream state holds rank {saved_by}'s items, and rank {rank} would lose its own; "
            'save and load each rank\'s packer under a key of its own, such as f"stream-{rank}"'
        )


def _is_batch_of_one(item: Any) -> bool:
    tokens: Any = item.get("input_ids") if isinstance(item, Mapping) else item
    if hasattr(tokens, "shape"):
        return len(tokens.shape) == 2 and tokens.shape[0] == 1 < tokens.shape[1]
    first = tokens[0] if isinstance(tokens, list | tuple) and len(tokens) == 1 else None
    return isinstance(first, list | tuple | np.ndarray) and len(first) > 1


def _best_fit(
    order: list[int], sizes: dict[int, int], capacity: int, max_items: int
) -> list[list[int]]:
    """Best-fit, as bins of ascending numbers. An oversize item stays alone."""
    bins: list[list[int]] = []
    by_room = SortedList()
    shortest = min(sizes.values())
    for number in order:
        at = by_room.bisect_left((sizes[number],))
        if at < len(by_room):
            room, b = by_room.pop(at)
        else:
            room, b = capacity, len(bins)
            bins.append([])
        bins[b].append(number)
        if room - sizes[number] >= shortest and len(bins[b]) < max_items:
            by_room.add((room - sizes[number], b))
    return [sorted(each) for each in bins]


def pack_stream(
    items: Iterable[T],
    capacity: int,
    *,
    length: Callable[[Any], int] = len,
    buffer_size: int = 1000,
    oversize: Literal["error", "alone", "drop"] = "error",
    align: int = 1,
    max_items: int | None = None,
) -> Iterator[list[T]]:
    """Yield bins of `items` from a `StreamPacker`. The stream may be endless.

    Drops are reported by warnings: at the 1st, 10th, 100th and so on, and at the end.

    >>> list(pack_stream([4, 7, 3, 6], 10, length=int))
    [[4, 6], [7, 3]]
    """
    packer: StreamPacker[T] = StreamPacker(
        capacity,
        length=length,
        buffer_size=buffer_size,
        oversize=oversize,
        align=align,
        max_items=max_items,
    )
    return _drain(packer, iter(items))


def _drain(packer: StreamPacker[T], items: Iterator[T]) -> Iterator[list[T]]:
    reported = 0

    def report() -> int:
        message = f"{packer.dropped_items:,} oversize items ({packer.lost_tokens:,} tokens) dropped"
        warnings.warn(message, stacklevel=3)
        return packer.dropped_items

    for item in items:
        yield from packer.add(item)
        if packer.dropped_items >= max(10 * reported, 1):
            reported = report()
    yield from packer.flush()
    if packer.dropped_items > reported:
        report()
