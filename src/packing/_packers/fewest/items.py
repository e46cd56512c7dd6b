"""`fewest_bins`."""

from typing import Literal

import numpy as np

from packing._core.inputs import one_of, read_lengths, whole_number
from packing._core.options import read_options
from packing._core.pieces import make_pieces
from packing._core.problem import Assignment, Problem
from packing._core.types import Labels, Numbers, Oversize
from packing._packers.assemble import add_alone, assemble, number_by_first_use
from packing._packers.fewest.diving import Best
from packing._packers.fewest.fast import search_fast
from packing._packers.fewest.recipes import by_rounding, search_thoroughly
from packing._packers.fewest.stock import as_table, assign_patterns, recipe_of, tally
from packing._plans.packed import Packing
from packing._progress import Report, reporter

EFFORTS = ("fast", "thorough")
Effort = Literal["fast", "thorough"]


def fewest_bins(
    lengths: Numbers,
    capacity: int,
    *,
    effort: Effort = "fast",
    oversize: Oversize = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
    progress: bool | Report = False,
) -> Packing:
    """Search for the fewest bins, and stop as soon as the count is proven optimal.

    Never worse than any of the greedy packers. Bins stand in the order of
    their first items. If the budget runs out, the result's `lower_bound` shows the gap.

    `effort="fast"` takes O(N log N) plus a search budget that grows in proportion to N, and gives
    the same plan on every machine. `"thorough"` takes up to about a minute and uses an LP solver,
    whose answers may differ between machines: compute its plan once and share it. `progress` is
    True for a status line on stderr, or a function of (bins, lower bound).

    >>> fewest_bins([4, 4, 3, 3, 3, 3], 10).loads.tolist()    # best-fit-decreasing takes three
    [10, 10]
    """
    checked = read_lengths(lengths)
    capacity = whole_number(capacity, "capacity")
    one_of(effort, "effort", EFFORTS)
    options = read_options(
        len(checked), oversize=oversize, align=align, max_items=max_items, together=together
    )
    pieces = make_pieces(checked, capacity, options)
    problem = pieces.fitting()
    with reporter(progress, pieces.num_alone) as report:
        found, bound = search_fast(problem)
        report(found.bins, bound)
        if found.bins > bound and (
            effort == "thorough" or _is_short_on_few_sizes(problem, found, bound)
        ):
            stock, ranks = tally(problem)
            kinds = np.arange(len(stock)).repeat(stock.counts)[ranks]
            best = Best(recipe_of(kinds, found), bound, report)
            (search_thoroughly if effort == "thorough" else by_rounding)(stock, best)
            found, bound = assign_patterns(as_table(best.recipe), stock, ranks), best.bound
    found = add_alone(pieces, number_by_first_use(found))
    return assemble(checked, capacity, options, pieces, found, bound + pieces.num_alone)


def _is_short_on_few_sizes(problem: Problem, found: Assignment, bound: int) -> bool:
    return found.bins > 1.01 * bound and len(problem) > 100 * len(np.unique(problem.sizes))
