"""`partition`."""

from typing import Literal

import numpy as np

from packing._balance.cost import Cost
from packing._balance.job import COST_BITS, Job, Problem, make_job
from packing._balance.results import Partition
from packing._balance.search import Total, improve
from packing._balance.starts import by_differencing, by_spreading, from_packing
from packing._bounds import instance_bound
from packing._errors import InfeasibleError
from packing._inputs import read_lengths, whole_number
from packing._packers.assemble import add_alone, number_by_first_use
from packing._packers.fewest.fast import search_fast
from packing._packers.placement import Assignment
from packing._pieces import WHOLE_POLICIES, Instance, read_options
from packing._types import Labels, Numbers, UInt32s


def partition(
    lengths: Numbers,
    k: int,
    *,
    capacity: int | None = None,
    cost: Cost | Numbers | None = None,
    equal_size: bool = False,
    oversize: Literal["error", "alone", "drop"] = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
) -> Partition:
    """Split items into exactly `k` non-empty bins of near-equal cost, none over `capacity`.

    It starts from Karmarkar-Karp where that keeps the cap, so it is never worse. Without
    `equal_size`, any `k` from `len(fewest_bins(...))` to the number of items (or labels) succeeds.
    `equal_size` keeps the bins' numbers of items (or labels) within one of each other, oversize
    bins aside. O(N log N).

    >>> partition([6, 6, 4, 4, 4], 2, capacity=12).tolist()
    [[0, 1], [2, 3, 4]]
    """
    checked = read_lengths(lengths)
    k = whole_number(k, "k")
    capacity = None if capacity is None else whole_number(capacity, "capacity")
    options = read_options(len(checked), oversize, align, max_items, together, WHOLE_POLICIES)
    job = make_job(checked, capacity, options, cost)
    if k > len(job.pieces.sizes):
        what = "items" if together is None else "labels"
        raise InfeasibleError(
            f"proven impossible: {len(job.pieces.sizes):,} {what} cannot fill {k:,} bins; lower k"
        )
    fitting = _split_fitting(job, k, bool(equal_size))
    indices, offsets = job.list_items(*add_alone(job.pieces, number_by_first_use(fitting)))
    return Partition(
        indices=indices,
        offsets=offsets,
        capacity=capacity,
        _lengths=checked,
        _options=options,
        _item_costs=job.costs,
        _subset=None,
    )


def _split_fitting(job: Job, k: int, equal_size: bool) -> Assignment:
    problem, instance = job.problem, job.pieces.instance()
    if job.pieces.alone is not None:
        problem = problem.take(np.flatnonzero(~job.pieces.alone))
    pieces, bins = len(instance.sizes), k - job.pieces.num_alone
    if not pieces and not bins:
        return Assignment(np.empty(0, np.uint32), 0)
    starts = []
    counts = None
    if bins > 0:
        counts = (pieces // bins, -(-pieces // bins)) if equal_size else None
        starts = _starts(problem, instance, bins, counts)
    if not starts:
        if counts is not None and instance.weights is None:
            instance = instance._replace(max_items=min(instance.max_items, counts[1]))
        raise _no_partition(k, instance_bound(instance) + job.pieces.num_alone, equal_size)
    return Assignment(improve(problem, starts, bins, Total(bins, bins), counts), bins)


def _starts(
    problem: Problem, instance: Instance, bins: int, counts: tuple[int, int] | None
) -> list[UInt32s]:
    starts = [by_differencing(problem.items.values, bins, counts is not None)]
    greedy = by_spreading(problem, bins, None if counts is None else counts[1])
    if greedy is not None and (counts is None or np.bincount(greedy).min() >= counts[0]):
        starts.append(greedy)
    if starts := [start for start in starts if problem.holds(start, bins)]:
        return starts
    if counts is None:
        packed, _ = search_fast(instance, lambda _: bins)
        return from_packing(problem, packed, bins, max(bins // 4, 1)) if packed.bins <= bins else []
    # Equal counts under a cap: even out what is limited, with no limits, and see if that is enough.
    sizes, weights, _ = problem.items
    for limited in (sizes, weights):
        values = limited >> max(int(limited.sum()).bit_length() - COST_BITS, 0)
        free = Problem(problem.items._replace(values=values), int(sizes.sum()), int(weights.sum()))
        start = improve(
            free, [by_differencing(values, bins, True)], bins, Total(bins, bins), counts
        )
        if problem.holds(start, bins):
            return [start]
    return []


def _no_partition(k: int, bound: int, equal_size: bool) -> InfeasibleError:
    way_out = "raise k or the capacity" + (", or give up equal_size" if equal_size else "")
    if bound > k:
        return InfeasibleError(
            f"proven impossible: the items need at least {bound:,} bins, and k is {k:,}; {way_out}"
        )
    return InfeasibleError(
        f"none found: the search could not fit the items in {k:,} bins, though a way may exist; "
        + way_out
    )
