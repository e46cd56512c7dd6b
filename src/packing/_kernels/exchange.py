"""Evens out levels by exchanging items between pairs of bins, within the cap and the item limit."""

from typing import NamedTuple

import numpy as np

from packing._core.types import Int64s, UInt32s
from packing._kernels.jit import allocating_kernel, kernel
from packing._kernels.rng import below, draw
from packing._kernels.windows import (
    MOST_SETS,
    Items,
    Rings,
    Sets,
    charge,
    dequeue,
    enqueue,
    list_sets,
    net_demand,
)

_WINDOW = 6  # every set of one bin meets every set of the other, so a narrow window pays
_NEVER = 2**62


class Grid(NamedTuple):
    """Bins under exchange. Each belongs to a group, whose level moves with the bin's cost."""

    bin_of: UInt32s
    costs: Int64s
    group_of: Int64s
    levels: Int64s
    fewest: int  # items that a bin must keep
    most: int


@kernel
def _closest(
    ours: Sets,
    theirs: Sets,
    listed: int,
    others: int,
    rings: Rings,
    grid: Grid,
    a: int,
    b: int,
    gap: int,
) -> int:
    """The exchange that leaves the least of `gap`, as (what is left, our set, their set)."""
    # What goes from a to b, less what comes back, must lie in [low, low + span].
    size_low, weight_low = -rings.rooms[a], -rings.places[a]
    size_span = np.uint64(rings.rooms[a] + rings.rooms[b])
    weight_span = np.uint64(rings.places[a] + rings.places[b])
    count_low = max(rings.counts[a] - grid.most, grid.fewest - rings.counts[b])
    count_high = min(rings.counts[a] - grid.fewest, grid.most - rings.counts[b])
    best = _NEVER
    for i in range(listed):
        size, weight = ours.sizes[i] - size_low, ours.weights[i] - weight_low
        count, left = ours.counts[i], gap - 2 * ours.values[i]
        # No branches, so that this is vectorised.
        for j in range(others):
            moved = count - theirs.counts[j]
            rest = left + 2 * theirs.values[j]
            allowed = (
                (np.uint64(size - theirs.sizes[j]) <= size_span)
                & (np.uint64(weight - theirs.weights[j]) <= weight_span)
                & (count_low <= moved)
                & (moved <= count_high)
                & (rest != gap)
            )
            best = min(best, (abs(rest) * MOST_SETS + i) * MOST_SETS + j if allowed else _NEVER)
    return best


@allocating_kernel
def exchange(
    items: Items,
    rings: Rings,
    grid: Grid,
    ours: Sets,
    theirs: Sets,
    order: Int64s,
    team: int,
    shake: int,
    work: int,
    seed: int,
) -> None:
    """Try pairs of a high bin and a low one until `work` is spent.

    `order` lists the bins in teams of `team`, each from the highest level down; items stay in their
    team. An exchange is made if it narrows the pair's gap, misjudged at random by up to `shake`.
    """
    held = np.empty(2 * _WINDOW, np.int64)
    while work > 0:
        seed = draw(seed)
        first = below(seed, len(order) // team) * team
        seed = draw(seed)
        high = below(seed, team)
        seed = draw(seed)
        high = below(seed, high + 1)  # drawn twice, to favour the highest
        seed = draw(seed)
        a, b = order[first + high], order[first + below(seed, team)]
        work -= 16
        if grid.group_of[a] == grid.group_of[b]:
            continue

        own = dequeue(rings, a, held[:_WINDOW])
        count = own + dequeue(rings, b, held[own : own + _WINDOW])
        listed, others = (
            list_sets(held[:own], items, ours),
            list_sets(held[own:count], items, theirs),
        )
        gap = grid.levels[grid.group_of[a]] - grid.levels[grid.group_of[b]]
        seed = draw(seed)
        gap += shake * (below(seed, 513) - 256) // 256
        best = _closest(ours, theirs, listed, others, rings, grid, a, b, gap)
        work -= listed + others + listed * others // 16
        moving = 0
        if best < _NEVER and best // MOST_SETS**2 < abs(gap) + (shake > 0):
            moving = (
                ours.masks[best // MOST_SETS % MOST_SETS] | theirs.masks[best % MOST_SETS] << own
            )
        for cap in range(items.rest.shape[1]):
            net = net_demand(items.rest, cap, held[:own], moving)
            net -= net_demand(items.rest, cap, held[own:count], moving >> own)
            moving *= -rings.spare[a, cap] <= net <= rings.spare[b, cap]
        for at in range(count):
            item = held[at]
            source, target = (a, b) if at < own else (b, a)
            if not moving >> at & 1:
                enqueue(rings, source, item)
                continue
            enqueue(rings, target, item)
            grid.bin_of[item] = target
            for each, sign in ((source, -1), (target, 1)):
                charge(rings, items, each, item, sign)
                grid.costs[each] += sign * items.values[item]
                grid.levels[grid.group_of[each]] += sign * items.values[item]
