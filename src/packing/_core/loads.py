"""How the pieces in a bin add up to its load: as a sum, a padded rectangle or a tree."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from packing._core.prefixes import Prefixes
from packing._core.types import Floats, Int64s


@dataclass(frozen=True, eq=False)
class Sum:
    def take(self, chosen: Any) -> "Sum":
        return self

    def shares(self, values: Any, bin_of: Any, price: Any = None) -> Any:
        """What each piece adds to its bin, where it would have its `values` alone."""
        return values


@dataclass(frozen=True, eq=False)
class Rectangle:
    """Every row is as long as the bin's longest. A piece's size is that of its longest row."""

    rows: Int64s  # by piece

    def take(self, chosen: Any) -> "Rectangle":
        return Rectangle(self.rows[chosen])

    def shares(self, values: Any, bin_of: Any, price: Any = None) -> Any:
        return max_by(bin_of, values, int(bin_of.max(initial=0)) + 1)[bin_of] * self.rows


class Curve(NamedTuple):
    """What the first tokens of a sample cost, by their number."""

    linear: float = 1.0
    quadratic: float = 0.0
    windowed: float = 0.0  # the part of `quadratic` that stops growing at `window`
    window: float = 0.0

    def at(self, tokens: Any) -> Floats:
        costs: Floats = (self.linear + self.quadratic * tokens) * tokens
        if self.windowed:
            beyond = np.maximum(tokens - self.window, 0)
            costs = costs - self.windowed * beyond * beyond
        return costs


@dataclass(frozen=True, eq=False)
class Tree:
    """A token that several pieces share counts once."""

    prefixes: Prefixes
    curve: Curve = Curve()  # in the unit of the problem's costs  # noqa: RUF009

    def take(self, chosen: Any) -> "Tree":
        return Tree(self.prefixes.take(chosen), self.curve)

    def price(self, depths: Int64s) -> Int64s:
        return np.asarray(self.curve.at(depths)).astype(np.int64)

    def shares(self, values: Any, bin_of: Any, price: Any = None) -> Any:
        """`price` turns shared tokens into the unit of `values`, if that is not tokens."""
        shared = self.prefixes.overlaps(bin_of)
        return values - (shared if price is None else price(shared))


Load = Sum | Rectangle | Tree
SUM = Sum()


def sum_by(groups: Any, values: Any, count: int) -> Any:
    """Each group's total, exactly: `np.bincount` would add in floating point."""
    totals = np.zeros(count, values.dtype)
    np.add.at(totals, groups, values)
    return totals


def max_by(groups: Any, values: Any, count: int) -> Any:
    highest = np.zeros(count, values.dtype)
    np.maximum.at(highest, groups, values)
    return highest


def members(groups: Any) -> list[Int64s]:
    """The ascending indices of each group that has any."""
    order, edges = grouped(groups)
    return [order[start:stop] for start, stop in itertools.pairwise(edges)]


def grouped(groups: Any) -> tuple[Int64s, list[int]]:
    """The indices group by group, and the edges of the groups among them."""
    if not len(groups):
        return np.empty(0, np.int64), []
    is_narrow = groups.min() >= 0 and groups.max() < 2**16  # NumPy sorts those by radix
    order = np.argsort(groups.astype(np.uint16) if is_narrow else groups, kind="stable")
    return order, [0, *(np.flatnonzero(np.diff(groups[order])) + 1).tolist(), len(order)]
