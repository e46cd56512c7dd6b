"""`Patterns`, the result of `pack_histogram`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from packing._core.errors import PackingError
from packing._core.inputs import MAX_ITEMS
from packing._plans.checks import require
from packing._plans.reported import Reported
from packing._plans.schema import from_state, to_state

Contents = tuple[tuple[int, int], ...]  # one bin as (length, copies), longest first


@dataclass(frozen=True, init=False, repr=False)
class Patterns(Reported):
    """Iterates `(lengths_in_one_bin, repeats)`: `repeats` bins hold those lengths, longest first.

    `len()` counts the distinct patterns, and `num_bins` the bins.
    """

    _groups: tuple[tuple[Contents, int], ...]
    capacity: int
    lower_bound: int

    def __init__(self, groups: Iterable[tuple[Contents, int]], capacity: int, bound: int) -> None:
        merged: Counter[Contents] = Counter()
        for contents, repeats in groups:
            merged[contents] += repeats
        ordered = tuple(sorted(merged.items(), reverse=True))
        vars(self).update(_groups=ordered, capacity=capacity, lower_bound=bound)

    def __iter__(self) -> Iterator[tuple[tuple[int, ...], int]]:
        for contents, repeats in self._groups:
            items = sum(copies for _, copies in contents)
            if items > MAX_ITEMS:
                raise PackingError(
                    f"one bin holds {items:,} items, past the limit of {MAX_ITEMS:,} that can be "
                    "listed; set max_items"
                )
            yield tuple(length for length, copies in contents for _ in range(copies)), repeats

    def __len__(self) -> int:
        return len(self._groups)

    def __repr__(self) -> str:
        return f"Patterns({len(self)} patterns, {self.num_bins} bins, capacity={self.capacity})"

    @property
    def num_bins(self) -> int:
        return sum(repeats for _, repeats in self._groups)

    @property
    def is_optimal(self) -> bool:
        """Whether `num_bins` meets the proven `lower_bound`."""
        return self.num_bins == self.lower_bound

    @property
    def utilization(self) -> float:
        """Real tokens over the bins' capacity; 1.0 when there are no bins."""
        return self._tokens() / (self.num_bins * self.capacity) if self._groups else 1.0

    def _loads(self) -> list[int]:
        return [sum(length * copies for length, copies in contents) for contents, _ in self._groups]

    def _tokens(self) -> int:
        return sum(load * group[1] for load, group in zip(self._loads(), self._groups, strict=True))

    def _figures(self) -> dict[str, Any]:
        return {
            "samples": sum(n * repeats for contents, repeats in self._groups for _, n in contents),
            "tokens": self._tokens(),
            "num_microbatches": self.num_bins,
            "lower_bound": self.lower_bound,
            "max_load": max(self._loads(), default=0),
            "utilization": self.utilization,
        }

    def _draw(self, plots: Any, title: str) -> Any:
        repeats = np.array([repeats for _, repeats in self._groups], np.int64)
        return plots.draw_fills(title, {"tokens": np.array(self._loads()) / self.capacity}, repeats)

    def validate(self) -> None:
        """Check the invariants, and raise `PackingError` if one is broken."""
        require(bool(self.capacity), "there is no capacity")
        require(max(self._loads(), default=0) <= self.capacity, "a bin is over the capacity")
        filled = (
            contents and repeats and all(n for _, n in contents)
            for contents, repeats in self._groups
        )
        require(all(filled), "a pattern is empty")
        require(self.lower_bound <= self.num_bins, "the bound is over the count")

    def __getstate__(self) -> dict[str, Any]:
        fields = {"groups": self._groups, "capacity": self.capacity, "bound": self.lower_bound}
        return to_state(fields)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = from_state(state, ("groups", "capacity", "bound"), "this stored Patterns")
        Patterns.__init__(self, state["groups"], state["capacity"], state["bound"])
