"""`fewest_bins`."""

from typing import Literal

import numpy as np

from packing._core.inputs import flag, one_of, whole_number
from packing._core.loads import Sum, Tree
from packing._core.options import Limits, read_lengths_or_tree, read_options
from packing._core.pieces import make_pieces
from packing._core.prefixes import Sequences
from packing._core.problem import Assignment, Problem
from packing._core.types import Labels, Numbers, Oversize
from packing._packers.assemble import add_alone, assemble, number_by_first_use
from packing._packers.exhaustive import FEW, fit_into
from packing._packers.fewest.diving import Best
from packing._packers.fewest.recipes import by_rounding, search_thoroughly
from packing._packers.fewest.stock import as_table, assign_patterns, recipe_of, tally
from packing._packers.placement import by_class, join_classes
from packing._packers.solvers import search
from packing._plans.packed import Packing
from packing._progress import Report, reporter, shifted

EFFORTS = ("fast", "thorough")
_THOROUGH_TRIES = 8
Effort = Literal["fast", "thorough"]


def fewest_bins(
    lengths: Numbers | Sequences,
    capacity: int,
    *,
    effort: Effort = "fast",
    oversize: Oversize = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
    limits: Limits | None = None,
    classes: Labels | None = None,
    padded: bool = False,
    progress: bool | Report = False,
) -> Packing:
    """Search for the fewest bins, and stop as soon as the count is proven optimal.

    Never worse than any of the greedy packers. Bins stand in the order of
    their first items. If the budget runs out, the result's `lower_bound` shows the gap.

    `effort="fast"` takes O(N log N) plus a search budget that grows in proportion to N, and gives
    the same plan on every machine. `"thorough"` takes up to about a minute and uses an LP solver,
    whose answers may differ between machines: compute its plan once and share it. `progress` is
    True for a status line on stderr, or a function of (bins, lower bound).

    With `padded`, a bin's load is its rows times its longest item. With a `PrefixTree` it is its
    distinct tokens, of which the search then seeks the fewest. The other options are those of
    `best_fit_decreasing`.

    >>> fewest_bins([4, 4, 3, 3, 3, 3], 10).loads.tolist()    # best-fit-decreasing takes three
    [10, 10]
    """
    checked, prefixes = read_lengths_or_tree(lengths)
    capacity = whole_number(capacity, "capacity")
    one_of(effort, "effort", EFFORTS)
    progress = progress if callable(progress) else flag(progress, "progress")
    options = read_options(
        len(checked),
        oversize=oversize,
        align=align,
        max_items=max_items,
        together=together,
        limits=limits,
        classes=classes,
        padded=padded,
        prefixes=prefixes,
    )
    pieces = make_pieces(checked, capacity, options)
    parts = by_class(pieces.fitting())
    tries = _THOROUGH_TRIES if effort == "thorough" else 1
    results = [search(part, int, 1 if isinstance(part.load, Sum) else tries) for _, part in parts]
    found, bounds = [each for each, _ in results], [bound for _, bound in results]
    bins = pieces.num_alone + sum(each.bins for each in found)
    bound = pieces.num_alone + sum(bounds)
    with reporter(progress) as report:
        report(bins, bound)
        for at, (_, part) in enumerate(parts):
            if found[at].bins > bounds[at] and not isinstance(part.load, Tree):
                own = shifted(report, bins - found[at].bins, bound - bounds[at])
                further = _by_kinds if isinstance(part.load, Sum) else _bin_by_bin
                better, proven = further(part, found[at], bounds[at], effort, own)
                bins, bound = bins + better.bins - found[at].bins, bound + proven - bounds[at]
                found[at], bounds[at] = better, proven
    joined = add_alone(pieces, number_by_first_use(join_classes(parts, found)))
    return assemble(checked, capacity, options, pieces, joined, bound)


def _bin_by_bin(
    problem: Problem, found: Assignment, bound: int, effort: Effort, report: Report
) -> tuple[Assignment, int]:
    """The thorough search for padded bins, where other rules spoil the order by length."""
    while effort == "thorough" and found.bins > bound:
        if (fewer := fit_into(problem, found.bin_of, found.bins - 1)) is None:
            return found, found.bins if len(problem) <= FEW else bound
        found = fewer
        report(found.bins, bound)
    return found, bound


def _by_kinds(
    problem: Problem, found: Assignment, bound: int, effort: Effort, report: Report
) -> tuple[Assignment, int]:
    """The searches that work on a stock. The fast effort needs one only for few distinct sizes."""
    if effort == "fast" and (
        found.bins <= 1.01 * bound or len(problem) <= 100 * len(np.unique(problem.sizes))
    ):
        return found, bound
    stock, ranks = tally(problem)
    kinds = np.arange(len(stock)).repeat(stock.counts)[ranks]
    best = Best(recipe_of(kinds, found), bound, report)
    (search_thoroughly if effort == "thorough" else by_rounding)(stock, best)
    return assign_patterns(as_table(best.recipe), stock, ranks), best.bound
