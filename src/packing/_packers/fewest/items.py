"""`fewest_bins`."""

from typing import Literal

import numpy as np

from packing._inputs import one_of, read_lengths, whole_number
from packing._packers.assemble import add_alone, assemble, number_by_first_use
from packing._packers.fewest.diving import Best
from packing._packers.fewest.fast import search_fast
from packing._packers.fewest.recipes import search_thoroughly
from packing._packers.fewest.stock import Table, recipe_of, tally
from packing._pieces import make_pieces, read_options
from packing._progress import Report, reporter
from packing._result import Packing
from packing._types import Labels, Numbers, Oversize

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
    options = read_options(len(checked), oversize, align, max_items, together)
    pieces = make_pieces(checked, capacity, options)
    instance = pieces.instance()
    with reporter(progress, pieces.num_alone) as report:
        found, bound = search_fast(instance)
        report(found.bins, bound)
        if effort == "thorough" and found.bins > bound:
            stock, ranks = tally(instance)
            kinds = np.arange(len(stock.sizes)).repeat(stock.counts)[ranks]
            best = Best(recipe_of(kinds, found), bound, report)
            search_thoroughly(stock, best)
            found, bound = Table.of(best.recipe).assign(stock.counts, ranks), best.bound
    found = add_alone(pieces, number_by_first_use(found))
    return assemble(checked, capacity, options, pieces, found, bound + pieces.num_alone)
