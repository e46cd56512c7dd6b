"""Moves runs of pieces between two bins of a tree, to shed overload or to even out costs.

Pieces stand in the order of a walk through the tree, and so does each bin's list. Neighbours in a
list share the most, so a run of them is what is cheap to move. A step prices some runs of both
bins, picks the pair to swap that looks best, and makes the swap if it is truly better.
"""

from typing import NamedTuple

import numpy as np

from packing._core.loads import Curve, Tree
from packing._core.problem import Problem
from packing._core.types import Int64s, Rows, UInt32s
from packing._kernels.jit import kernel
from packing._kernels.rng import below, draw

_RUNS = 28  # of one bin in a step, beside the empty one
_LONGEST_RUN = 256
_PLACE, _SIDE, _COMMON, _OWN, _OTHER = range(5)  # the merged list's columns
_START, _END, _LOST, _GAINED, _LOST_COST, _GAINED_COST, _CAPS = range(7)  # a run's


class Grove(NamedTuple):
    """Bins of pieces, which are numbered by their places."""

    demands: Rows
    limits: Int64s
    minima: Int64s  # a segment tree of what neighbours have in common
    curve: Curve
    bin_of: UInt32s
    following: Int64s  # -1 ends a list
    heads: Int64s
    totals: Rows  # by bin, like `demands`
    costs: Int64s
    merged: Rows
    sides: Rows  # each bin's rows of `merged`
    runs: Rows


class Aim(NamedTuple):
    """A group's penalty is the square of its level above zero. Each cost adds `thrift` as well."""

    group_of: Int64s
    levels: Int64s  # by group; they move with the costs
    thrift: float
    fewest: int  # pieces that a bin must keep


def new_grove(problem: Problem, bin_of: UInt32s, bins: int) -> Grove:
    """`problem` has its pieces in the order of their places."""
    load, count = problem.load, len(problem)
    assert isinstance(load, Tree)
    minima = np.concatenate([load.prefixes.common] * 2)
    order = np.argsort(bin_of, kind="stable")
    following, heads = np.full(count, -1), np.full(bins, -1)
    same = bin_of[order[1:]] == bin_of[order[:-1]]
    following[order[:-1][same]] = order[1:][same]
    heads[bin_of[order[::-1]]] = order[::-1]
    demands, totals = problem.demands(), np.zeros((bins, len(problem.caps) + 1), np.int64)
    np.add.at(totals, bin_of, demands)
    np.subtract.at(totals[:, 0], bin_of, load.prefixes.overlaps(bin_of))
    _fill_minima(minima)
    return Grove(
        demands=demands,
        limits=problem.limits(),
        minima=minima,
        curve=load.curve,
        bin_of=bin_of,
        following=following,
        heads=heads,
        totals=totals,
        costs=problem.bin_costs(bin_of, bins),
        merged=np.empty((count, 5), np.int64),
        sides=np.empty((2, count), np.int64),
        runs=np.zeros((2 * (_RUNS + 1), _CAPS + len(problem.caps)), np.int64),
    )


@kernel
def _fill_minima(minima: Int64s) -> None:
    for node in range(len(minima) // 2 - 1, 0, -1):
        minima[node] = min(minima[2 * node], minima[2 * node + 1])


@kernel
def _shared(minima: Int64s, first: int, second: int) -> int:
    low, high = first + 1 + len(minima) // 2, second + 1 + len(minima) // 2
    least = minima[low]
    while low < high and least:
        least = min(least, minima[low], minima[high - 1])
        low, high = (low + 1) >> 1, high >> 1
    return int(least)


@kernel
def _price(grove: Grove, depth: int) -> int:
    curve = grove.curve
    beyond = max(depth - curve.window, 0.0)
    return int((curve.linear + curve.quadratic * depth) * depth - curve.windowed * beyond * beyond)


@kernel
def _merge(grove: Grove, a: int, b: int) -> int:
    """List both bins' pieces, each with what it shares with its own bin and with the other."""
    merged, count = grove.merged, 0
    ours, theirs = grove.heads[a], grove.heads[b]
    while ours >= 0 or theirs >= 0:
        side = ours < 0 or 0 <= theirs < ours
        p = theirs if side else ours
        ours, theirs = (ours, grove.following[p]) if side else (grove.following[p], theirs)
        merged[count, _PLACE], merged[count, _SIDE] = p, side
        merged[count, _COMMON] = _shared(grove.minima, merged[count - 1, _PLACE], p) if count else 0
        count += 1
    own = other = 0
    for at in range(count):
        common = merged[at, _COMMON]
        if at and merged[at, _SIDE] == merged[at - 1, _SIDE]:
            own, other = common, min(other, common)
        else:
            own, other = min(other, common), common
        merged[at, _OWN], merged[at, _OTHER] = own, other
    other = 0
    for at in range(count - 2, -1, -1):
        common = merged[at + 1, _COMMON]
        other = min(other, common) if merged[at, _SIDE] == merged[at + 1, _SIDE] else common
        merged[at, _OTHER] = max(merged[at, _OTHER], other)
    return count


@kernel
def _list_runs(grove: Grove, own: Int64s, runs: Rows, seed: int) -> int:
    """Price runs of one bin's rows `own` that are whole branches. Run 0 is empty."""
    merged, listed = grove.merged, 1
    for turn in range(min(len(own), _RUNS)):
        start = turn
        if len(own) > _RUNS // 4:  # mostly where a branch begins
            seed = draw(seed)
            start = below(seed, len(own))
            for _ in range(turn % 3 * 4):
                seed = draw(seed)
                other = below(seed, len(own))
                start = other if merged[own[other], _OWN] < merged[own[start], _OWN] else start
        run = runs[listed]
        for column in range(len(run)):
            run[column] = 0
        outer, inner, stop = merged[own[start], _OWN], 2**62, listed + 4
        for end in range(start + 1, min(start + _LONGEST_RUN, len(own)) + 1):
            row = merged[own[end - 1]]
            size, before = grove.demands[row[_PLACE], 0], row[_OWN] * (end > start + 1)
            after = merged[own[end], _OWN] if end < len(own) else 0
            # What the bin keeps of the run's path is shared with its new neighbours.
            kept, outer = outer, min(outer, after)
            run[_LOST] += size - after - kept + outer
            run[_LOST_COST] += (
                _price(grove, size)
                - _price(grove, after)
                - _price(grove, kept)
                + _price(grove, outer)
            )
            run[_GAINED] += size - max(before, row[_OTHER])
            run[_GAINED_COST] += _price(grove, size) - _price(grove, max(before, row[_OTHER]))
            for cap in range(_CAPS, len(run)):
                run[cap] += grove.demands[row[_PLACE], cap - _CAPS + 1]
            run[_START], run[_END] = start, end
            if after <= inner:
                inner, listed = after, listed + 1
                if listed == len(runs):
                    return listed
                if listed == stop:
                    break
                for column in range(len(run)):
                    runs[listed, column] = run[column]
                run = runs[listed]
    return listed


@kernel
def _penalty(aim: Aim, high: float, low: float, first: int, second: int) -> float:
    """Of two groups at these levels, whose costs change by `first` and `second`."""
    high, low = max(high + first, 0.0), max(low + second, 0.0)
    return high * high + low * low + aim.thrift * (first + second)


@kernel
def _best_pair(
    grove: Grove, aim: Aim, a: int, b: int, ours: Rows, theirs: Rows, counts: Int64s
) -> int:
    """The runs to swap, as ours * len(theirs) + theirs. No bin gains load past the cap."""
    totals, limits = grove.totals, grove.limits
    level_a, level_b = float(aim.levels[aim.group_of[a]]), float(aim.levels[aim.group_of[b]])
    room_a, room_b = max(limits[0] - totals[a, 0], 0), max(limits[0] - totals[b, 0], 0)
    best, least = 0, np.inf
    for i in range(len(ours)):
        for j in range(i == 0, len(theirs)):
            if (
                theirs[j, _GAINED] - ours[i, _LOST] > room_a
                or ours[i, _GAINED] - theirs[j, _LOST] > room_b
            ):
                continue
            first = theirs[j, _GAINED_COST] - ours[i, _LOST_COST]
            penalty = _penalty(
                aim, level_a, level_b, first, ours[i, _GAINED_COST] - theirs[j, _LOST_COST]
            )
            if penalty < least:
                net = ours[i, _END] - ours[i, _START] - theirs[j, _END] + theirs[j, _START]
                allowed = counts[0] - net >= aim.fewest and counts[1] + net >= aim.fewest
                for d in range(1, len(limits)):
                    net = ours[i, _CAPS + d - 1] - theirs[j, _CAPS + d - 1]
                    allowed &= totals[a, d] - net <= limits[d] and totals[b, d] + net <= limits[d]
                if allowed:
                    best, least = i * len(theirs) + j, penalty
    return best


@kernel
def _measure(grove: Grove, count: int, side: int, result: Int64s) -> None:
    """Write the load and the cost of one side of the merged list."""
    load = cost = shared = 0
    for row in grove.merged[:count]:
        shared = min(shared, row[_COMMON])
        if row[_SIDE] == side:
            size = grove.demands[row[_PLACE], 0]
            load, cost = load + size - shared, cost + _price(grove, size) - _price(grove, shared)
            shared = size
    result[0], result[1] = load, cost


@kernel
def _settle(grove: Grove, aim: Aim, count: int, side: int, b: int, result: Int64s) -> None:
    """Make one side of the merged list bin `b`."""
    for d in range(len(grove.limits)):
        grove.totals[b, d] = 0
    grove.heads[b] = -1
    for at in range(count - 1, -1, -1):
        if grove.merged[at, _SIDE] == side:
            p = grove.merged[at, _PLACE]
            grove.following[p], grove.heads[b], grove.bin_of[p] = grove.heads[b], p, b
            for d in range(len(grove.limits)):
                grove.totals[b, d] += grove.demands[p, d]
    aim.levels[aim.group_of[b]] += result[1] - grove.costs[b]
    grove.totals[b, 0], grove.costs[b] = result[0], result[1]


@kernel
def graft(
    grove: Grove,
    aim: Aim,
    order: Int64s,
    team: int,
    shake: float,
    work: int,
    seed: int,
    scratch: Int64s,
) -> None:
    """Try pairs of bins until `work` is spent. `order` is as in `exchange`; `scratch` has 6 cells.

    A swap may raise the penalty by up to `shake`.
    """
    merged, sides, counts = grove.merged, grove.sides, scratch[4:]
    while work > 0:
        seed = draw(seed)
        first = below(seed, len(order) // team) * team
        seed = draw(seed)
        high = below(seed, team)
        seed = draw(seed)
        high = below(seed, high + 1)
        seed = draw(seed)
        a, b = order[first + high], order[first + below(seed, team)]
        work -= 16
        if aim.group_of[a] == aim.group_of[b]:
            continue
        count = _merge(grove, a, b)
        counts[0] = counts[1] = 0
        for at in range(count):
            sides[merged[at, _SIDE], counts[merged[at, _SIDE]]] = at
            counts[merged[at, _SIDE]] += 1
        ours, theirs = grove.runs[: _RUNS + 1], grove.runs[_RUNS + 1 :]
        seed = draw(seed)
        ours = ours[: _list_runs(grove, sides[0, : counts[0]], ours, seed)]
        seed = draw(seed * 7 % 2_147_483_647)
        theirs = theirs[: _list_runs(grove, sides[1, : counts[1]], theirs, seed)]
        pair = _best_pair(grove, aim, a, b, ours, theirs, counts)
        work -= 3 * count + 4 * (len(ours) + len(theirs)) + len(ours) * len(theirs) // 6
        for side in range(2 * (pair > 0)):
            run = theirs[pair % len(theirs)] if side else ours[pair // len(theirs)]
            for at in sides[side, run[_START] : run[_END]]:
                merged[at, _SIDE] = 1 - side
        _measure(grove, count, 0, scratch[:2])
        _measure(grove, count, 1, scratch[2:4])
        level_a, level_b = float(aim.levels[aim.group_of[a]]), float(aim.levels[aim.group_of[b]])
        after = _penalty(
            aim, level_a, level_b, scratch[1] - grove.costs[a], scratch[3] - grove.costs[b]
        )
        seed = draw(seed)
        if (
            after <= _penalty(aim, level_a, level_b, 0, 0) + shake * below(seed, 1024) / 1024
            and scratch[0] <= max(grove.limits[0], grove.totals[a, 0])
            and scratch[2] <= max(grove.limits[0], grove.totals[b, 0])
        ):
            _settle(grove, aim, count, 0, a, scratch[:2])
            _settle(grove, aim, count, 1, b, scratch[2:4])
