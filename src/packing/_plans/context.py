"""`ContextSchedule`."""

import operator
from typing import Any

import numpy as np

from packing._core.inputs import MAX_RANKS, MAX_SPARE_SLOTS
from packing._core.lazy import cached
from packing._core.options import Options
from packing._core.types import Int64s, Rows
from packing._plans.balanced import Ranked
from packing._plans.checks import require
from packing._plans.plan import Array, frozen, position, sum_runs
from packing._rows import Layout, layout


class ContextSchedule(Ranked):
    """A frozen sequence of ranks, in which the ranks of one group list the same items.

    `indices` and `restore` have each item once, under the first rank of its group: rank by rank,
    and slot by slot within a rank. `loads` and `costs` are one member's.
    """

    _cells: Int64s  # by group: its first rank times the slots, plus its slot
    _group_sizes: Int64s
    _ideal_time: float
    _least_time: float

    _STORED = (*Ranked._STORED, "_cells", "_group_sizes", "_ideal_time", "_least_time")

    @property
    def num_microbatches(self) -> int:
        """The micro-batches that each rank runs."""
        return int(self._group_sizes.sum()) // self.ranks

    @cached
    def _grid(self) -> Rows:
        grid = np.full(self.ranks * self.num_microbatches, -1)
        groups = np.arange(len(self._cells)).repeat(self._group_sizes)
        places = np.arange(len(groups)) - (self._group_sizes.cumsum() - self._group_sizes)[groups]
        grid[self._cells[groups] + places * self.num_microbatches] = groups
        return grid.reshape(self.ranks, -1)

    def _shaped(self, by_bin: Array) -> Array:
        return frozen(by_bin[self._grid])  # type: ignore[return-value]

    @cached
    def _bin_loads(self) -> Int64s:
        sizes = self._group_sizes[self._entry_bins()]
        units = np.lcm(self._options.align, np.where(sizes > 1, 2 * sizes, 1))
        return frozen(sum_runs(-(-self.sizes // units) * units // sizes, self.offsets))

    @cached
    def cp_sizes(self) -> Rows:
        """By [rank, slot]: the ranks in the group."""
        return self._shaped(self._group_sizes)

    @cached
    def cp_ranks(self) -> Rows:
        """By [rank, slot]: the rank's place in its group."""
        return frozen(np.arange(self.ranks)[:, None] % self.cp_sizes)

    @cached
    def rank_of(self) -> Int64s:
        """The first rank of each item's group, or -1 if it is not in the plan."""
        return frozen(np.append(self._cells // max(self.num_microbatches, 1), -1)[self._bin_of])

    def group(self, rank: int, slot: int) -> range:
        """The ranks that run this micro-batch together."""
        rank, slot = (
            position(rank, self.ranks, "rank"),
            position(slot, self.num_microbatches, "slot"),
        )
        first = rank - int(self.cp_ranks[rank, slot])
        return range(first, first + int(self.cp_sizes[rank, slot]))

    def layout(self, rank: int, slot: int) -> Layout:
        """The group's whole row, of which this rank takes `cp_indices(cp_ranks[rank, slot])`."""
        size = len(self.group(rank, slot))
        lengths = self._lengths[self._bin(self._grid[rank, slot])]
        return layout(lengths, align=self._options.align, cp=size)

    def _ideal(self) -> float:
        return self._ideal_time

    @property
    def lockstep_bound(self) -> float:
        """A `lockstep` that no plan can go below."""
        return self._over_ideal(self._least_time)

    def _contents(self) -> tuple[Any, ...]:
        return *super()._contents(), self._cells, self._group_sizes

    def validate(self) -> None:
        sizes, cells = self._group_sizes, self._cells
        require(
            len(sizes) == len(cells) == len(self.offsets) - 1, "the groups do not match the bins"
        )
        require(
            0 < self.ranks <= MAX_RANKS and np.all((sizes > 0) & (sizes <= self.ranks)),
            "a group has no size",
        )
        require(sizes.sum() % self.ranks == 0, "ranks have unequal counts")
        require(sizes.sum() <= len(self._lengths) + MAX_SPARE_SLOTS, "there are too many slots")
        firsts = cells // max(self.num_microbatches, 1)
        require((sizes & (sizes - 1) == 0) | (sizes == self.ranks), "a group is no power of two")
        require(
            (firsts % sizes == 0) & (firsts >= 0) & (firsts + sizes <= self.ranks),
            "a group is not aligned",
        )
        require(np.diff(cells) > 0, "the groups are out of order")
        require(self._grid >= 0, "a rank is in no group")
        super().validate()
        require(np.diff(self.offsets) > 0, "a micro-batch is empty")

    def _validate_entries(self) -> None:
        self._validate_choice()
        times = (self._ideal_time, self._least_time)
        require(all(0 <= time < np.inf for time in times), "a time is negative or no number")
        plain = Options(self._options.oversize, self._options.align, self._options.max_items)
        require(all(map(operator.is_, self._options, plain)), "an option does not apply")
        asked = np.arange(len(self._lengths)) if self._subset is None else self._subset
        require(np.diff(np.sort(self.indices)) > 0, "an item is repeated")
        require(np.isin(self.indices, asked), "an item is not in the subset")
        require(
            self._options.oversize == "drop" or len(self.indices) == len(asked),
            "an item is missing",
        )
