"""A problem as counts of kinds, its solutions as patterns, and the ways to and from items."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from packing._kernels.exact_fill import MOST_STEPS, deal, exact_fill
from packing._kernels.histogram_fit import histogram_best_fit
from packing._kernels.sort import look_up
from packing._packers.placement import Assignment, size_runs
from packing._pieces import Instance
from packing._types import Int64s, UInt32s

Pattern = tuple[tuple[int, int], ...]  # (kind, copies), by ascending kind
Recipe = Counter[Pattern]  # how many bins hold each pattern

_PATTERNS_A_CALL = 2**15  # between these, Ctrl-C gets through


class Stock(NamedTuple):
    """An `Instance` with `counts[kind]` of each kind. Kinds ascend by size."""

    sizes: Int64s
    counts: Int64s
    capacity: int
    max_items: int
    weights: Int64s | None = None

    def listed(self) -> tuple[Instance, Int64s]:
        """The same problem item by item, and each item's kind."""
        kinds = np.arange(len(self.sizes)).repeat(self.counts)
        return Instance(self.sizes, self.capacity, self.max_items, self.weights).take(kinds), kinds


class Table(NamedTuple):
    """Patterns as flat arrays, in the layout that `exact_fill` describes."""

    ends: Int64s
    repeats: Int64s
    kinds: Int64s
    copies: Int64s

    @classmethod
    def of(cls, recipe: Recipe) -> "Table":
        entries = np.array([entry for pattern in recipe for entry in pattern], np.int64)
        ends = np.cumsum([len(pattern) for pattern in recipe], dtype=np.int64)
        kinds, copies = entries.reshape(-1, 2).T.copy()
        return cls(ends, np.array(list(recipe.values()), np.int64), kinds, copies)

    def recipe(self) -> Recipe:
        entries = list(zip(self.kinds.tolist(), self.copies.tolist(), strict=True))
        spans = itertools.pairwise([0, *self.ends.tolist()])
        recipe = Recipe()
        for (start, end), repeats in zip(spans, self.repeats.tolist(), strict=True):
            recipe[make_pattern(entries[start:end])] += repeats
        return recipe

    def assign(self, counts: Int64s, ranks: UInt32s) -> Assignment:
        """Give the patterns' places to items. `ranks` are their places in order of kind."""
        bins = np.empty(len(ranks), np.int64)
        deal(*self, np.cumsum(counts) - counts, bins)
        bin_of = ranks.copy()
        look_up(bins.astype(np.uint32), bin_of)
        return Assignment(bin_of, int(self.repeats.sum()))


def make_pattern(entries: Iterable[tuple[int, int]]) -> Pattern:
    merged: dict[int, int] = {}
    for kind, copies in entries:
        merged[kind] = merged.get(kind, 0) + copies
    return tuple(sorted(merged.items()))


def tally(instance: Instance) -> tuple[Stock, UInt32s]:
    """The instance's stock, and each item's place in order of kind."""
    sizes, capacity, max_items, weights = instance
    ranks = np.empty(len(sizes), np.uint32)
    if weights is not None:
        pairs, counts = np.unique(np.stack([sizes, weights]), axis=1, return_counts=True)
        ranks[np.lexsort((weights, sizes))] = np.arange(len(sizes))
        return Stock(pairs[0].copy(), counts, capacity, max_items, pairs[1].copy()), ranks
    distinct, repeats = size_runs(sizes, capacity, ranks)
    np.subtract(np.uint32(len(sizes) - 1), ranks, out=ranks)
    return Stock(distinct[::-1].copy(), repeats[::-1].astype(np.int64), capacity, max_items), ranks


def recipe_of(kinds: Int64s, assignment: Assignment) -> Recipe:
    bins: list[list[tuple[int, int]]] = [[] for _ in range(assignment.bins)]
    for kind, b in zip(kinds.tolist(), assignment.bin_of.tolist(), strict=True):
        bins[b].append((kind, 1))
    return Recipe(map(make_pattern, bins))


def fill_exactly(stock: Stock, seed: int) -> Table:
    """Run `exact_fill` on a stock with no weights and no size of zero."""
    sizes = np.concatenate(([0], stock.sizes, [stock.capacity + 1]))
    counts = np.concatenate(([0], stock.counts, [0]))
    parts: list[Table] = []
    written = 0
    while left := int(counts.sum()):
        # A call starts by indexing all kinds, so its share of the work must grow with them.
        most = min(left, max(_PATTERNS_A_CALL, len(sizes) // 4))
        ends, repeats = np.empty((2, most), np.int64)
        kinds, copies = np.empty((2, min(left, 8 * most) + MOST_STEPS + 2), np.int64)
        found = exact_fill(
            sizes, counts, stock.capacity, stock.max_items, seed, ends, repeats, kinds, copies
        )
        end = int(ends[found - 1])
        parts.append(Table(ends[:found] + written, repeats[:found], kinds[:end] - 1, copies[:end]))
        written += end
    return Table(*map(np.concatenate, zip(*parts, strict=True)))


def fit_decreasing(stock: Stock) -> Recipe:
    """Best-fit-decreasing on a stock with no weights."""
    limit, groups = 2 * len(stock.sizes) + 2, -1
    while groups < 0:
        limit *= 2
        columns = np.empty((4, limit), np.int64)
        groups = histogram_best_fit(*stock[:4], *columns)
    parents, kinds, copies, repeats = columns[:, :groups].tolist()
    recipe = Recipe()
    for last in range(1, groups):
        entries = []
        group = last if repeats[last] else 0
        while group:
            entries.append((kinds[group], copies[group]))
            group = parents[group]
        if entries:
            recipe[make_pattern(entries)] += repeats[last]
    return recipe
