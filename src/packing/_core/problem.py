"""What every solver is given: pieces, and what a bin may hold of them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from packing._core.loads import SUM, Load, Tree, sum_by
from packing._core.types import Int64s, Rows, UInt32s


class Assignment(NamedTuple):
    """What every solver gives: a bin number per piece."""

    bin_of: UInt32s
    bins: int


class Cap(NamedTuple):
    """A dimension beside the tokens: a bin holds at most `limit` of the pieces' `demands`."""

    limit: int
    demands: Int64s | None = None  # one each if None

    def take(self, chosen: Any) -> "Cap":
        return self._replace(demands=pick(self.demands, chosen))

    def listed(self, count: int) -> Int64s:
        return np.ones(count, np.int64) if self.demands is None else self.demands


@dataclass(frozen=True, kw_only=True, eq=False)
class Problem:
    """A bin holds at most `capacity` of the pieces' `sizes`, and keeps each of the `caps`."""

    sizes: Int64s
    capacity: int
    caps: tuple[Cap, ...]  # at least one; `max_items` is among them
    load: Load = SUM
    classes: Int64s | None = None  # pieces of different classes share no bin
    costs: Int64s | None = None  # for balancing, in fixed point
    copies: Int64s | None = None  # of each piece, in a stock

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def is_plain(self) -> bool:
        """Whether tokens and `max_items` are all that limits a bin, as most kernels need."""
        return len(self.caps) == 1 and self.caps[0].demands is None

    @property
    def max_items(self) -> int:
        """The most pieces in a bin of a plain problem."""
        return self.caps[0].limit

    @property
    def counts(self) -> Int64s:
        """The copies of each piece."""
        return np.ones(len(self), np.int64) if self.copies is None else self.copies

    @property
    def work(self) -> Int64s:
        """What balancing evens out: the costs, or else the sizes."""
        return self.sizes if self.costs is None else self.costs

    def take(self, chosen: Any) -> "Problem":
        """The chosen pieces, once each time that they are named."""
        caps = tuple(cap.take(chosen) for cap in self.caps)
        return Problem(
            sizes=self.sizes[chosen],
            capacity=self.capacity,
            caps=caps,
            load=self.load.take(chosen),
            classes=pick(self.classes, chosen),
            costs=pick(self.costs, chosen),
        )

    def demands(self) -> Rows:
        """A row per piece, with its size and then its demand of each cap."""
        return np.stack([self.sizes, *(cap.listed(len(self)) for cap in self.caps)], axis=1)

    def limits(self) -> Int64s:
        return np.array([self.capacity, *(cap.limit for cap in self.caps)], np.int64)

    def simplified(self) -> "Problem":
        """Without caps that cannot bind, and with those that all demand alike as a count."""
        most, uneven = len(self), []
        for cap in self.caps:
            if cap.demands is None:
                most = min(most, cap.limit)
            elif cap.demands.sum() <= cap.limit:
                continue
            elif cap.demands.min() == cap.demands.max():
                most = min(most, cap.limit // int(cap.demands[0]))
            else:
                uneven.append(cap)
        # The searches steer by the first cap, so that is the tightest.
        uneven.sort(key=lambda cap: -int(cap.listed(0).sum()) / cap.limit)
        counted = [Cap(max(most, 1))] if most < len(self) or not uneven else []
        return replace(self, caps=(*uneven, *counted))

    def holds(self, bin_of: UInt32s, bins: int) -> bool:
        caps = (Cap(self.capacity, self.sizes), *self.caps)
        return all(sum_by(bin_of, cap.listed(len(self)), bins).max() <= cap.limit for cap in caps)

    def bin_costs(self, bin_of: UInt32s, bins: int) -> Int64s:
        price = self.load.price if isinstance(self.load, Tree) else None
        # Exact, as all the costs together fit a float's mantissa.
        return np.bincount(bin_of, self.load.shares(self.work, bin_of, price), bins).astype(
            np.int64
        )

    def bin_loads(self, found: Assignment) -> Int64s:
        loads: Int64s = sum_by(found.bin_of, self.load.shares(self.sizes, found.bin_of), found.bins)
        return loads


def pick(values: Any, chosen: Any) -> Any:
    return None if values is None else values[chosen]
