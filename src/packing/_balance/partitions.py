"""`partition`."""

from dataclasses import replace
from typing import Literal

import numpy as np

from packing._balance.classes import allot
from packing._balance.cost import Cost, item_costs, with_costs, within_cost_bits
from packing._balance.search import Total, even_out
from packing._balance.starts import by_differencing, by_splitting, by_spreading, from_packing
from packing._core.bounds import problem_bound
from packing._core.errors import InfeasibleError, bad_argument
from packing._core.inputs import MAX_TOTAL, flag, read_lengths, whole_number
from packing._core.options import WHOLE_POLICIES, Limits, read_options
from packing._core.pieces import Pieces, make_pieces
from packing._core.problem import Assignment, Cap, Problem
from packing._core.types import Labels, Numbers, UInt32s
from packing._packers.assemble import add_alone, list_entries, number_by_first_use
from packing._packers.exhaustive import FEW, try_every_way
from packing._packers.fewest.fast import search_fast
from packing._packers.placement import by_class, join_classes
from packing._plans.balanced import Partition

_TRIES = 3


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
    limits: Limits | None = None,
    classes: Labels | None = None,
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
    k, equal_size = whole_number(k, "k"), flag(equal_size, "equal_size")
    capacity = None if capacity is None else whole_number(capacity, "capacity")
    options = read_options(
        len(checked),
        WHOLE_POLICIES,
        oversize=oversize,
        align=align,
        max_items=max_items,
        together=together,
        limits=limits,
        classes=classes,
    )
    if equal_size and classes is not None:
        raise bad_argument("equal_size", "cannot be combined with classes", "leave one of them out")
    pieces = make_pieces(checked, capacity or MAX_TOTAL, options)
    costs = item_costs(cost, checked, options.align)
    pieces = with_costs(pieces, cost, costs)
    if capacity is None:
        # With no cap on tokens, pack the costs under their own total, which cannot overflow.
        work = pieces.problem.work
        pieces = replace(
            pieces, problem=replace(pieces.problem, sizes=work, capacity=int(work.sum()))
        )
    if k > len(pieces.problem):
        what = "items" if together is None else "labels"
        raise InfeasibleError(
            f"proven impossible: {len(pieces.problem):,} {what} cannot fill {k:,} bins; lower k"
        )
    found = add_alone(pieces, number_by_first_use(_split_fitting(pieces, k, equal_size)))
    entries, offsets = list_entries(pieces, found)
    fields = {
        "lengths": checked,
        "capacity": capacity,
        "indices": pieces.items(entries),
        "offsets": offsets,
        "item_costs": costs,
        "subset": None,
    }
    return Partition(options, fields)


def _split_fitting(pieces: Pieces, k: int, equal_size: bool) -> Assignment:
    problem, bins = pieces.fitting(), k - pieces.num_alone
    if not len(problem) and not bins:
        return Assignment(np.empty(0, np.uint32), 0)
    counts = (len(problem) // bins, -(-len(problem) // bins)) if equal_size and bins > 0 else None
    tried_all = False
    if problem.classes is not None and len(problem):
        parts = by_class(problem)
        fewest = [search_fast(part)[0].bins for _, part in parts]
        for at, (_, part) in enumerate(parts):
            while sum(fewest) > bins and len(part) <= FEW and try_every_way(part, fewest[at] - 1):
                fewest[at] -= 1
        tried_all = all(len(part) <= FEW for _, part in parts)
        if sum(fewest) <= bins:
            most, works = (
                [len(part) for _, part in parts],
                [int(part.work.sum()) for _, part in parts],
            )
            shares = zip(parts, allot(fewest, most, works, bins), strict=True)
            return join_classes(
                parts,
                [_split_fitting(Pieces(problem=part), own, False) for (_, part), own in shares],
            )
    elif bins > 0 and (starts := _starts(problem, bins, counts)):
        return Assignment(even_out(problem, starts, bins, Total(bins, bins), counts), bins)
    if counts is not None:
        problem = replace(problem, caps=(*problem.caps, Cap(counts[1])))
    bound = problem_bound(problem) + pieces.num_alone
    if problem.classes is None:
        tried_all = len(problem) <= FEW
        if tried_all and bound <= k and (found := try_every_way(problem, bins, counts)):
            start = [found.bin_of]
            return Assignment(even_out(problem, start, bins, Total(bins, bins), counts), bins)
    raise _no_partition(k, bound, equal_size, tried_all)


def _starts(problem: Problem, bins: int, counts: tuple[int, int] | None) -> list[UInt32s]:
    starts = [by_differencing(problem.work, bins, counts is not None)]
    limited = problem if counts is None else replace(problem, caps=(*problem.caps, Cap(counts[1])))
    greedy = by_spreading(limited, bins)
    if greedy is not None and (counts is None or np.bincount(greedy).min() >= counts[0]):
        starts.append(greedy)
    if starts := [start for start in starts if problem.holds(start, bins)]:
        return starts
    if counts is None:
        packed, _ = search_fast(problem, lambda _: bins)
        return from_packing(problem, packed, bins, max(bins // 4, 1)) if packed.bins <= bins else []
    # Equal counts under a cap: even out what is limited, with no limits, and see if that is enough.
    for demands in (problem.sizes, *(cap.listed(len(problem)) for cap in problem.caps)):
        costs, room = within_cost_bits(demands), int(problem.sizes.sum())
        free = replace(problem, capacity=room, caps=(Cap(len(problem)),), costs=costs)
        start = even_out(
            free, [by_differencing(costs, bins, True)], bins, Total(bins, bins), counts
        )
        if problem.holds(start, bins):
            return [start]
    for each in (limited.simplified(), problem):
        packed, _ = search_fast(each, lambda _: bins, _TRIES)
        if packed.bins <= bins:
            start = _levelled(problem, by_splitting(problem, packed, bins), bins)
            if np.ptp(np.bincount(start, minlength=bins)) <= 1:
                return [start]
    return []


def _levelled(problem: Problem, start: UInt32s, bins: int) -> UInt32s:
    """Exchanges that even out the numbers of pieces."""
    counted = replace(problem, costs=np.full(len(problem), 2**10))
    return even_out(counted, [start], bins, Total(bins, bins))


def _no_partition(k: int, bound: int, equal_size: bool, tried_all: bool) -> InfeasibleError:
    way_out = "raise k or the capacity" + (", or give up equal_size" if equal_size else "")
    if bound > k:
        return InfeasibleError(
            f"proven impossible: the items need at least {bound:,} bins, and k is {k:,}; {way_out}"
        )
    if tried_all:
        return InfeasibleError(f"proven impossible: no split into {k:,} bins fits; {way_out}")
    return InfeasibleError(
        f"none found: the search could not fit the items in {k:,} bins, though a way may exist; "
        + way_out
    )
