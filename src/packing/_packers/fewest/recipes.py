"""The searches on a stock, whose cost follows its kinds and not its counts."""

from dataclasses import replace

import numpy as np

from packing._core.problem import Problem
from packing._packers.fewest.diving import Best, dive, left_after, within
from packing._packers.fewest.fast import SEED, fast_work, search_fast, shrink
from packing._packers.fewest.relaxation import is_tractable, solve_roughly
from packing._packers.fewest.stock import (
    Recipe,
    as_recipe,
    as_table,
    assign_patterns,
    fill_exactly,
    fit_decreasing,
    listed,
    recipe_of,
)

_MOST_LISTED = 50_000  # items that local search takes out of a stock at one time
_FEWEST_A_KIND = 20
_NEAR = 1.006
_SLICE = 15_000_000  # of work; between these, Ctrl-C gets through
_EARLY_SLICES = 1
_LATE_SLICES = 20


def pack_stock(stock: Problem, enough: int) -> Recipe:
    """The `"fast"` effort. Stops early at `enough` bins."""
    if stock.counts.sum() <= _MOST_LISTED or not stock.is_plain:
        problem, kinds = listed(stock)
        return recipe_of(kinds, search_fast(problem, lambda _: enough)[0])
    recipe = fit_decreasing(stock)
    if recipe.total() > enough and stock.sizes[0] > 0:
        recipe = min(recipe, as_recipe(fill_exactly(stock, SEED)), key=Recipe.total)
    return polish(stock, recipe, enough, fast_work(_MOST_LISTED), SEED)


def by_rounding(stock: Problem, best: Best) -> None:
    """Where many bins are alike, local search is too slow to mend them. The LP's answer is not."""
    alike = stock.counts.sum() >= _FEWEST_A_KIND * len(stock)
    if best.bins <= best.bound * _NEAR or not alike or not is_tractable(stock):
        return
    wanted, bound = solve_roughly(stock, best.bound, _NEAR)
    best.prove(bound)
    whole = within(stock.counts, wanted)
    left = left_after(stock.counts, whole)
    best.offer(whole + pack_stock(replace(stock, copies=left), 0) if left.any() else whole)


def polish(stock: Problem, recipe: Recipe, enough: int, work: int, seed: int) -> Recipe:
    """Local search on a bounded number of the recipe's bins."""
    if recipe.total() <= enough:
        return recipe
    sample = _sample(stock, recipe, seed)
    if sample.total() < 2:
        return recipe
    table = as_table(sample)
    counts = np.zeros_like(stock.counts)
    np.add.at(
        counts, table.kinds, table.copies * table.repeats.repeat(np.diff(table.ends, prepend=0))
    )
    part = replace(stock, copies=counts)
    problem, kinds = listed(part)
    start = assign_patterns(table, part, np.arange(len(kinds), dtype=np.uint32))
    found = shrink(problem, start, max(start.bins - recipe.total() + enough, 1), work, seed)
    return recipe if found is start else recipe - sample + recipe_of(kinds, found)


def _sample(stock: Problem, recipe: Recipe, seed: int) -> Recipe:
    """Half from the emptiest bins, which hold the room to be gained, and half from all the rest."""
    table = as_table(recipe)
    starts = table.ends - np.diff(table.ends, prepend=0)
    items = np.add.reduceat(table.copies, starts)
    if (items * table.repeats).sum() <= _MOST_LISTED:
        return recipe
    loads = np.add.reduceat(table.copies * stock.sizes[table.kinds], starts)
    emptiest = loads.argsort(kind="stable")
    scattered = (np.arange(len(loads)) * seed % 1_000_003).argsort(kind="stable")
    taken = np.zeros_like(loads)
    for order, most in ((emptiest, _MOST_LISTED), (scattered, 1 + _MOST_LISTED // items.sum())):
        wanted = np.minimum(table.repeats - taken, most)[order]
        spent = np.cumsum(wanted * items[order]) - wanted * items[order]
        taken[order] += np.clip((_MOST_LISTED // 2 - spent) // items[order], 0, wanted)
    return +Recipe(dict(zip(recipe, taken.tolist(), strict=True)))


def search_thoroughly(stock: Problem, best: Best) -> None:
    """The `"thorough"` effort, from where the fast one ended."""
    work = min(_SLICE, 30 * fast_work(int(stock.counts.sum())))
    for turn in range(_EARLY_SLICES + _LATE_SLICES):
        if turn == _EARLY_SLICES and best.bins > best.bound and is_tractable(stock):
            dive(stock, best, pack_stock)
        best.offer(polish(stock, best.recipe, best.bound, work, SEED + 7919 * (turn + 1)))
