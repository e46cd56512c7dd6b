"""Passes over a tree from its leaves up. Pieces stand in the order of a walk through it.

`common[p]` is the depth at which piece `p` leaves the one before. A *fork* is a depth at which a
run of pieces part. A *bundle* is some pieces that are to share a bin.
"""

from typing import NamedTuple

import numpy as np

from packing._core.types import Int32s, Int64s, Rows, UInt32s
from packing._kernels.heap import push, replace_top
from packing._kernels.jit import allocating_kernel, kernel, signed

FEW = 48  # the most bundles that a fork packs inside the kernel
PLACE, BUNDLES, FORKS = range(3)
DEPTH, FIRST, PACKED = range(3)


@allocating_kernel
def forced_tokens(sizes: Int64s, common: Int64s, capacity: int, result: Int64s) -> None:
    """Write the fewest tokens and the fewest bins that any packing has.

    A bin that holds a fork has `capacity - depth` for what lies below it. So the fork stands in at
    least as many bins as that takes, and the tokens above it count as many times.
    """
    forks = np.empty((len(sizes) + 1, 3), np.int64)  # the depth, the tokens below, the most bins
    forks[0, 0] = forks[0, 1] = forks[0, 2] = top = 0
    for p in range(len(sizes)):
        depth, below, bins = sizes[p], 0, 1
        parting = common[p + 1] if p + 1 < len(sizes) else 0
        while True:
            if forks[top, 0] < parting:
                top += 1
                forks[top, 0], forks[top, 1], forks[top, 2] = parting, 0, 0
            forks[top, 1] += below + (depth - forks[top, 0]) * bins
            forks[top, 2] = max(forks[top, 2], bins)
            if forks[top, 0] == parting:
                break
            depth, below = forks[top, 0], forks[top, 1]
            bins = max(forks[top, 2], -(-below // max(capacity - depth, 1)))
            top -= 1
    result[0], result[1] = forks[0, 1], max(forks[0, 2], -(-forks[0, 1] // max(capacity, 1)))


class Climb(NamedTuple):
    common: Int64s
    demands: Rows  # by piece
    limits: Int64s
    bundles: Rows  # a stack of their demands, in which the tokens include the path from the root
    leaders: Int64s  # beside that: a piece of each
    joined_to: Int64s  # by piece: a piece of the same bundle, or itself if it leads
    forks: Rows  # a stack of the open ones: depth, first bundle, and bundles when last packed
    state: Int64s


@kernel
def merge_bundles(climb: Climb, first: int, depth: int, bin_of: UInt32s, spare: Rows) -> None:
    """Join the bundles from `first` on that `bin_of` puts together. `spare` is scratch."""
    bundles, leaders, dimensions = climb.bundles, climb.leaders, len(climb.limits)
    bins = 0
    for at in range(len(bin_of)):
        bins = max(bins, signed(bin_of[at]) + 1)
        spare[bin_of[at], dimensions] = -1
    for at in range(len(bin_of)):
        row = spare[bin_of[at]]
        is_new = row[dimensions] < 0
        if is_new:
            row[dimensions] = leaders[first + at]
        climb.joined_to[leaders[first + at]] = row[dimensions]
        for d in range(dimensions):
            row[d] = bundles[first + at, d] + (0 if is_new else row[d] - depth * (d == 0))
    for b in range(bins):
        leaders[first + b] = spare[b, dimensions]
        for d in range(dimensions):
            bundles[first + b, d] = spare[b, d]
    climb.state[BUNDLES] = first + bins


@kernel
def _pack_few(climb: Climb, first: int, depth: int, bin_of: UInt32s, rooms: Rows) -> None:
    """Best-fit-decreasing, by scanning."""
    bundles, limits, count = climb.bundles[first:], climb.limits, len(bin_of)
    bins = placed = 0
    for _ in range(count):
        at = -1
        for other in range(count):
            if not placed >> other & 1 and (at < 0 or bundles[other, 0] > bundles[at, 0]):
                at = other
        placed |= 1 << at
        best = bins
        for d in range(len(limits)):
            rooms[bins, d] = limits[d]
        for b in range(bins):
            fitting = best == bins or rooms[b, 0] < rooms[best, 0]
            for d in range(len(limits)):
                fitting &= bundles[at, d] <= rooms[b, d] + depth * (d == 0)
            best = b if fitting else best
        for d in range(len(limits)):
            rooms[best, d] -= bundles[at, d] - depth * (d == 0 and best < bins)
        bin_of[at] = best
        bins = max(bins, best + 1)
    merge_bundles(climb, first, depth, bin_of, rooms)


@kernel
def climb_on(climb: Climb, bin_of: UInt32s, spare: Rows) -> bool:
    """Pack fork after fork. True if it stopped at one, the top of `forks`, with over FEW bundles.

    The root is left open. A crowded fork waits for one higher up until it has gained many bundles,
    which keeps a deep tree from taking quadratic time.
    """
    state, forks, count = climb.state, climb.forks, len(climb.common)
    while True:
        p, top = state[PLACE], state[FORKS]
        parting = climb.common[p] if p < count else forks[0, DEPTH]
        first, packed = state[BUNDLES] - 1, 0
        while p and forks[top, DEPTH] > parting:
            first, packed = forks[top, FIRST], max(packed, forks[top, PACKED])
            waiting = state[BUNDLES] - first
            if waiting <= FEW:
                _pack_few(climb, first, forks[top, DEPTH], bin_of[:waiting], spare)
            elif 2 * waiting >= 3 * packed:
                state[FORKS] = top
                return True
            top -= 1
        if p and forks[top, DEPTH] < parting:
            top += 1
            forks[top, DEPTH], forks[top, FIRST], forks[top, PACKED] = parting, first, 0
        forks[top, PACKED] = max(forks[top, PACKED], packed)
        if p == count:
            return False
        for d in range(len(climb.limits)):
            climb.bundles[state[BUNDLES], d] = climb.demands[p, d]
        climb.leaders[state[BUNDLES]] = p
        state[PLACE], state[BUNDLES], state[FORKS] = p + 1, state[BUNDLES] + 1, top


@kernel
def find_leaders(joined_to: Int64s) -> None:
    for p in range(len(joined_to)):
        leader = p
        while joined_to[leader] != leader:
            joined_to[leader] = joined_to[joined_to[leader]]
            leader = joined_to[leader]
        joined_to[p] = leader


@kernel
def pour(
    demands: Rows,
    common: Int64s,
    floor: int,
    rooms: Rows,
    keys: Int64s,
    tags: Int32s,
    bin_of: UInt32s,
) -> bool:
    """Put pieces, in order, in the gaps of other bins: beside the last, or else in the widest.

    Every bin holds the first `floor` tokens already. False if a piece fits nowhere.
    """
    waiting = len(rooms)
    for b in range(waiting):
        push(keys, tags, b, rooms[b, 0], b)
    b = -1
    for p in range(len(demands)):
        shared = common[p]
        while True:
            fitting = b >= 0
            for d in range(demands.shape[1] * fitting):
                fitting &= demands[p, d] <= rooms[b, d] + shared * (d == 0)
            if fitting:
                break
            if b >= 0 and demands[p, 0] > rooms[b, 0] + shared:  # a shorter piece may still fit
                push(keys, tags, waiting, rooms[b, 0], b)
                waiting += 1
            if not waiting or demands[p, 0] > keys[0] + floor:
                return False
            b, shared = signed(tags[0]), floor
            waiting -= 1
            replace_top(keys, tags, waiting, keys[waiting], tags[waiting])
        for d in range(demands.shape[1]):
            rooms[b, d] -= demands[p, d] - shared * (d == 0)
        bin_of[p] = b
    return True
