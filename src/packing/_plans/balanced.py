"""`Partition` and `Schedule`."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from packing._core.inputs import MAX_RANKS, MAX_TOTAL
from packing._core.lazy import cached
from packing._core.loads import max_by
from packing._core.options import WHOLE_POLICIES
from packing._core.pieces import make_pieces
from packing._core.types import Floats, Int64s, Rows
from packing._plans.checks import require
from packing._plans.plan import Array, Bins, Plan, frozen, position, sum_runs


class _Balanced(Plan):
    _item_costs: Floats

    _STORED = (*Plan._STORED, "_item_costs", "_subset")

    @cached
    def _bin_costs(self) -> Floats:
        return frozen(sum_runs(self._item_costs[self.indices], self.offsets))

    @cached
    def lost_tokens(self) -> int:
        """The tokens of the dropped items."""
        return int(self._lengths[self.dropped].sum())

    def _validate_choice(self) -> None:
        costs, count = self._item_costs, len(self._lengths)
        require(len(costs) == count, "the costs do not match the items")
        require(np.isfinite(costs) & (costs >= 0), "a cost is negative or no number")
        require(self._options.oversize in WHOLE_POLICIES, "items are cut")
        if (subset := self._subset) is not None:
            require((subset >= 0) & (subset < count), "the subset is out of range")
            require(np.diff(subset) > 0, "the subset does not ascend")

    def _validate_entries(self) -> None:
        self._validate_choice()
        pieces = make_pieces(self._lengths, self.capacity or MAX_TOTAL, self._options, self._subset)
        items = np.arange(len(self._lengths)) if pieces.item_of is None else pieces.item_of
        require(np.array_equal(np.sort(self.indices), items), "an item is missing or repeated")


def _over(time: float, ideal: float) -> float:
    return max(float(time / ideal), 1.0) if ideal else 1.0


class Partition(_Balanced, Bins):
    """A frozen sequence of bins of near-equal cost, in the order of their first items."""

    def __repr__(self) -> str:
        return f"Partition({len(self)} bins, imbalance={self.imbalance:.4f})"

    @property
    def costs(self) -> Floats:
        """Each bin's cost."""
        return self._bin_costs

    @property
    def imbalance(self) -> float:
        """The costliest bin over the mean. 1.0 is perfect."""
        return _over(self.costs.max(), self.costs.mean())

    def _figures(self) -> dict[str, Any]:
        shape = {"ranks": len(self), "num_microbatches": 1, "lower_bound": 1}
        return {
            **super()._figures(),
            **shape,
            "lockstep": self.imbalance,
            "imbalance": self.imbalance,
        }

    def _draw(self, plots: Any, title: str) -> Any:
        times = self.costs[:, None] / (self.costs.mean() or 1)
        return plots.draw_timelines(title, {"partition": plots.RankTimes(times)})

    def validate(self) -> None:
        super().validate()
        require(len(self) > 0, "there is no bin")


class Ranked(_Balanced, Sequence[list[list[int]]]):
    """A plan that reads as a sequence of ranks, each a list of micro-batches."""

    capacity: int
    ranks: int
    lower_bound: int  # micro-batches per rank that no schedule can go below
    total_loss_tokens: int | None
    _samples_without_loss: int

    _STORED = (
        *_Balanced._STORED,
        "ranks",
        "lower_bound",
        "total_loss_tokens",
        "_samples_without_loss",
    )

    @property
    def total_loss_samples(self) -> int:
        """The planned items, less those whose `loss_tokens` is 0."""
        return self.total_samples - self._samples_without_loss

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.ranks} ranks x {self.num_microbatches} micro-batches, "
            f"{self.total_samples} items, lockstep={self.lockstep:.4f}, "
            f"imbalance={self.imbalance:.4f})"
        )

    def __len__(self) -> int:
        return self.ranks

    @cached
    def _grid(self) -> Rows:
        """The bins by [rank, slot]."""
        return self._shaped(np.arange(len(self.offsets) - 1))

    @overload
    def __getitem__(self, rank: int) -> list[list[int]]: ...
    @overload
    def __getitem__(self, rank: slice) -> list[list[list[int]]]: ...
    def __getitem__(self, rank: int | slice) -> list[list[int]] | list[list[list[int]]]:
        if isinstance(rank, slice):
            return [self[each] for each in range(self.ranks)[rank]]
        return [self._bin(b) for b in self._grid[position(rank, self.ranks, "rank")].tolist()]

    def __iter__(self) -> Iterator[list[list[int]]]:
        return (self[rank] for rank in range(self.ranks))

    def tolist(self) -> list[list[list[int]]]:
        """The ranks as new lists, which the caller may change."""
        return list(self)

    @property
    def num_microbatches(self) -> int:
        """The micro-batches that each rank runs."""
        return (len(self.offsets) - 1) // self.ranks

    @property
    def is_optimal(self) -> bool:
        """Whether `num_microbatches` is proven to be the fewest."""
        return self.num_microbatches == self.lower_bound

    @property
    def loads(self) -> Int64s:
        """Occupied tokens by [rank, slot]."""
        return self._shaped(self._bin_loads)

    @property
    def costs(self) -> Floats:
        """Cost by [rank, slot]."""
        return self._shaped(self._bin_costs)

    def _ideal(self) -> float:
        return float(self.costs.sum(axis=1).mean())

    def _over_ideal(self, time: float) -> float:
        return _over(time, self._ideal())

    @property
    def lockstep(self) -> float:
        """The step time if ranks meet after every micro-batch, over the ideal. 1.0 is perfect."""
        return self._over_ideal(self.costs.max(axis=0).sum())

    @property
    def imbalance(self) -> float:
        """The step time if ranks meet once per step, over the ideal. 1.0 is perfect."""
        return self._over_ideal(self.costs.sum(axis=1).max())

    @property
    def total_samples(self) -> int:
        return len(self.indices)

    @property
    def total_tokens(self) -> int:
        """The real tokens of the planned items, on all ranks."""
        return int(self.sizes.sum())

    @property
    def utilization(self) -> float:
        """The real tokens that are computed, over the room in all ranks' micro-batches."""
        return self._utilization(self.loads)

    def _figures(self) -> dict[str, Any]:
        names = ("ranks", "num_microbatches", "lower_bound", "lockstep", "imbalance")
        return {**super()._figures(), **{name: getattr(self, name) for name in names}}

    def _timeline(self, plots: Any) -> Any:
        return plots.RankTimes(self.costs / (self._ideal() or 1), getattr(self, "cp_sizes", None))

    def _draw(self, plots: Any, title: str) -> Any:
        return plots.draw_timelines(title, {"schedule": self._timeline(plots)})

    def _contents(self) -> tuple[Any, ...]:
        return *super()._contents(), self.ranks

    def validate(self) -> None:
        require(self.capacity is not None, "there is no capacity")
        super().validate()
        require(0 <= self.lower_bound <= self.num_microbatches, "the bound is over the count")


class Schedule(Ranked):
    """A frozen sequence of ranks: `schedule[rank][slot]` lists one micro-batch's items.

    `indices` runs rank by rank, and slot by slot within a rank. Without a seed, slots go
    from the costliest down.
    """

    _may_be_empty: bool

    _STORED = (*Ranked._STORED, "_may_be_empty")

    def _shaped(self, by_bin: Array) -> Array:
        return by_bin.reshape(self.ranks, -1)  # type: ignore[return-value]

    def tolist(self) -> list[list[list[int]]]:
        """The ranks as new lists, which the caller may change."""
        bins, slots = self._lists(0, len(self.offsets) - 1), self.num_microbatches
        return [bins[rank * slots : (rank + 1) * slots] for rank in range(self.ranks)]

    @cached
    def rank_of(self) -> Int64s:
        """Each item's rank, or -1 if it is not in the plan."""
        return frozen(self._bin_of // max(self.num_microbatches, 1))

    def validate(self) -> None:
        require(
            0 < self.ranks <= MAX_RANKS and (len(self.offsets) - 1) % self.ranks == 0,
            "ranks have unequal counts",
        )
        super().validate()
        require(self._may_be_empty or np.diff(self.offsets) > 0, "a micro-batch is empty")
        if self._options.classes is not None and len(self.indices):
            slots, classes = (
                self._entry_bins() % self.num_microbatches,
                self._options.classes[self.indices],
            )
            require(
                max_by(slots, classes, self.num_microbatches)[slots] == classes,
                "a slot mixes classes",
            )
