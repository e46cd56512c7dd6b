"""A *stock* is a problem whose equal pieces are counted as kinds, which ascend by size.

Its solution is a *recipe*: how many bins hold each *pattern* of kinds. Here are the ways between
the two forms, and the kernels that work on this one.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from packing._core.problem import Assignment, Problem
from packing._core.types import Int64s, UInt32s
from packing._kernels.exact_fill import MOST_STEPS, Table, deal, exact_fill, new_shelf
from packing._kernels.histogram_fit import histogram_best_fit
from packing._kernels.sort import look_up
from packing._packers.placement import size_runs

Pattern = tuple[tuple[int, int], ...]  # (kind, copies), by ascending kind
Recipe = Counter[Pattern]

_PATTERNS_A_CALL = 2**15  # between these, Ctrl-C gets through


def tally(problem: Problem) -> tuple[Problem, UInt32s]:
    """The problem's stock, and each piece's place in order of kind."""
    ranks = np.empty(len(problem), np.uint32)
    if problem.is_plain:
        sizes, counts = size_runs(problem.sizes, problem.capacity, ranks)
        np.subtract(np.uint32(len(problem) - 1), ranks, out=ranks)
        copies = counts[::-1].astype(np.int64)
        return replace(problem, sizes=sizes[::-1].copy(), costs=None, copies=copies), ranks
    demands = problem.demands().T
    order = np.lexsort(demands[::-1])
    ranks[order] = np.arange(len(order))
    firsts = np.flatnonzero(np.diff(demands[:, order], prepend=-1).any(axis=0))
    return replace(problem.take(order[firsts]), copies=np.diff(firsts, append=len(order))), ranks


def listed(stock: Problem) -> tuple[Problem, Int64s]:
    """The same problem piece by piece, and each piece's kind."""
    kinds = np.arange(len(stock)).repeat(stock.counts)
    return stock.take(kinds), kinds


def make_pattern(entries: Iterable[tuple[int, int]]) -> Pattern:
    merged: dict[int, int] = {}
    for kind, copies in entries:
        merged[kind] = merged.get(kind, 0) + copies
    return tuple(sorted(merged.items()))


def as_table(recipe: Recipe) -> Table:
    entries = np.array([entry for pattern in recipe for entry in pattern], np.int64)
    ends = np.cumsum([len(pattern) for pattern in recipe], dtype=np.int64)
    kinds, copies = entries.reshape(-1, 2).T.copy()
    return Table(ends, np.array(list(recipe.values()), np.int64), kinds, copies)


def as_recipe(table: Table) -> Recipe:
    entries = list(zip(table.kinds.tolist(), table.copies.tolist(), strict=True))
    spans = itertools.pairwise([0, *table.ends.tolist()])
    recipe = Recipe()
    for (start, end), repeats in zip(spans, table.repeats.tolist(), strict=True):
        recipe[make_pattern(entries[start:end])] += repeats
    return recipe


def assign_patterns(table: Table, stock: Problem, ranks: UInt32s) -> Assignment:
    """Give the patterns' places to pieces. `ranks` are their places in order of kind."""
    bins = np.empty(len(ranks), np.int64)
    deal(table, np.cumsum(stock.counts) - stock.counts, bins)
    bin_of = ranks.copy()
    look_up(bins.astype(np.uint32), bin_of)
    return Assignment(bin_of, int(table.repeats.sum()))


def recipe_of(kinds: Int64s, found: Assignment) -> Recipe:
    bins: list[list[tuple[int, int]]] = [[] for _ in range(found.bins)]
    for kind, b in zip(kinds.tolist(), found.bin_of.tolist(), strict=True):
        bins[b].append((kind, 1))
    return Recipe(map(make_pattern, bins))


def fill_exactly(stock: Problem, seed: int) -> Table:
    """Run `exact_fill` on a plain stock with no size of zero."""
    shelf = new_shelf(stock.sizes, stock.counts, stock.capacity, stock.max_items)
    parts: list[Table] = []
    written = 0
    while left := int(shelf.counts.sum()):
        most = min(left, max(_PATTERNS_A_CALL, len(shelf.sizes) // 4))
        ends, repeats = np.empty((2, most), np.int64)
        kinds, copies = np.empty((2, min(left, 8 * most) + MOST_STEPS + 2), np.int64)
        found = exact_fill(shelf, seed, Table(ends, repeats, kinds, copies))
        end = int(ends[found - 1])
        parts.append(Table(ends[:found] + written, repeats[:found], kinds[:end] - 1, copies[:end]))
        written += end
    return Table(*map(np.concatenate, zip(*parts, strict=True)))


def fit_decreasing(stock: Problem) -> Recipe:
    """Best-fit-decreasing on a plain stock."""
    limit, groups = 2 * len(stock) + 2, -1
    while groups < 0:
        limit *= 2
        columns = np.empty((4, limit), np.int64)
        groups = histogram_best_fit(
            stock.sizes, stock.counts, stock.capacity, stock.max_items, *columns
        )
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
