"""`Packing`, the result of every packer."""

from typing import Any

import numpy as np

from packing._core.bounds import problem_bound
from packing._core.errors import PackingError
from packing._core.lazy import cached
from packing._core.options import Options
from packing._core.pieces import Pieces, make_pieces
from packing._core.types import Int64s
from packing._kernels.lists import list_bins
from packing._plans.checks import require
from packing._plans.plan import NO_FILL, Bins, frozen, position


class Packing(Bins):
    """A frozen sequence of bins, each a list of indices into the lengths that were packed.

    Bins stand in the order opened, and indices ascend inside a bin. Among items of equal length
    the earlier one is placed first, and among equally good bins the earliest opened is chosen.
    The packers build these; the constructor is not public.

    >>> from packing import best_fit_decreasing
    >>> bins = best_fit_decreasing([5, 2, 8, 4], capacity=10)
    >>> bins.tolist(), bins.loads.tolist(), bins.is_optimal
    ([[1, 2], [0, 3]], [10, 9], True)
    >>> bins.restore(["b", "c", "a", "d"])
    ['a', 'b', 'c', 'd']
    """

    capacity: int
    _proven: int | None = None  # a bound that a search handed in

    _STORED = (*Bins._STORED, "_cuts", "_proven")

    def __init__(
        self, lengths: Int64s, capacity: int, options: Options, indices: Int64s, offsets: Int64s
    ) -> None:
        """`indices` and `offsets` are read-only already."""
        fields = self.__dict__
        fields["_lengths"] = lengths
        fields["capacity"] = capacity
        fields["_options"] = options
        fields["indices"] = indices
        fields["offsets"] = offsets

    def __repr__(self) -> str:
        return (
            f"Packing({len(self)} bins, {len(self._lengths)} items, capacity={self.capacity}, "
            f"utilization={self.utilization:.2%})"
        )

    @cached
    def starts(self) -> Int64s:
        """Beside `indices`: where each piece starts in its item."""
        return frozen(np.zeros_like(self.indices) if self._cuts is None else self._cuts)

    @cached
    def sizes(self) -> Int64s:
        """Beside `indices`: the real tokens of each piece."""
        sizes = self._lengths[self.indices]
        if self._options.oversize in ("truncate", "split"):
            step = self.capacity // self._options.align * self._options.align
            sizes = np.minimum(sizes - self.starts, step)
        return frozen(sizes)

    def pieces(self, b: int) -> list[tuple[int, int, int]]:
        """Bin `b` as `(index, start, size)`: it holds `item[start:start + size]` of each."""
        b = position(b, len(self), "bin")
        span = slice(self.offsets[b], self.offsets[b + 1])
        columns = (column[span].tolist() for column in (self.indices, self.starts, self.sizes))
        return list(zip(*columns, strict=True))

    @cached
    def utilization(self) -> float:
        """Real tokens over the sum of `max(capacity, load)`; 1.0 when there are no bins."""
        return self._utilization(self.loads)

    @cached
    def lower_bound(self) -> int:
        """A proven bound: no packing under the same options has fewer bins."""
        if self._proven is not None:
            return self._proven
        pieces = self._pieces()
        return pieces.num_alone + problem_bound(pieces.fitting())

    @property
    def is_optimal(self) -> bool:
        """Whether the packing meets `lower_bound`. False means unproven, not improvable."""
        return len(self) == self.lower_bound

    def restore(self, values: Any, *, fill: Any = NO_FILL) -> Any:
        """Put per-item `values`, given in `indices` order, back in input order.

        An array gives an array, a tensor a tensor (with its gradient), anything else a list.
        Dropped items get `fill`. Raises if an item was split.
        """
        self._refuse_if_split()
        return super().restore(values, fill=fill)

    def tolist(self) -> list[list[int]]:
        """The bins as new lists, which the caller may change."""
        if self._cuts is not None:
            self._refuse_if_split()
        return list_bins(self.indices, self.offsets, 0, len(self.offsets) - 1)

    def _lists(self, start: int, stop: int) -> list[list[int]]:
        self._refuse_if_split()
        return super()._lists(start, stop)

    def _bin(self, b: int) -> list[int]:
        self._refuse_if_split()
        return super()._bin(b)

    def _refuse_if_split(self) -> None:
        if self._cuts is not None:
            raise PackingError(
                f"item {self.indices[self._cuts > 0].min()} was split, so its bare index would "
                "stand for it more than once; use pieces(b), or starts and sizes beside indices"
            )

    def _figures(self) -> dict[str, Any]:
        return {
            **super()._figures(),
            "num_microbatches": len(self),
            "lower_bound": self.lower_bound,
        }

    def _draw(self, plots: Any, title: str) -> Any:
        fills = {"tokens": self.loads / self.capacity}
        for limit in self._options.limits:
            fills[f"limit: {limit.name}"] = self.limit_loads[limit.name] / max(limit.cap, 1)
        return plots.draw_fills(title, fills)

    def _pieces(self) -> Pieces:
        return make_pieces(self._lengths, self.capacity, self._options)

    def _contents(self) -> tuple[Any, ...]:
        return *super()._contents(), self.starts, self.sizes

    def _validate_entries(self) -> None:
        require(self.capacity is not None, "there is no capacity")
        require(len(self.starts) == len(self.indices), "the cuts do not match the entries")
        pieces = self._pieces()
        order = np.lexsort((self.starts, self.indices))
        items = np.arange(len(self._lengths)) if pieces.item_of is None else pieces.item_of
        require(np.array_equal(self.indices[order], items), "an item is missing or repeated")
        starts = 0 if pieces.starts is None else pieces.starts
        require(self.starts[order] == starts, "the pieces of an item do not join up")
        require(self._proven is None or self._proven <= len(self), "the bound is over the count")
