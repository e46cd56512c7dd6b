"""What the local searches share: bins as rings of items, and the sets of items that may move.

A step looks at a window of a few items from a bin, so its cost does not grow with the bin.
"""

from typing import NamedTuple

import numpy as np

from packing._core.problem import Problem
from packing._core.types import Int64s, Rows, UInt32s
from packing._kernels.jit import kernel, signed

WINDOW = 8
MOST_SETS = 64  # a window of 8 gives 58


class Items(NamedTuple):
    """A problem's pieces, as the searches take them."""

    sizes: Int64s
    weights: Int64s  # their demands of the first cap
    values: Int64s  # what the search weighs them by
    rest: Rows  # their demands of any further caps, which only veto a move


class Rings(NamedTuple):
    """Each bin is a ring of items, known by its last (-1 if it is empty)."""

    following: UInt32s
    lasts: Int64s
    rooms: Int64s
    places: Int64s  # what is left of the limit on weights
    counts: Int64s
    spare: Rows  # what is left of the further caps


class Sets(NamedTuple):
    """Totals of sets of a window's items. Bit `at` of a mask stands for `window[at]`."""

    sizes: Int64s
    weights: Int64s
    values: Int64s
    counts: Int64s
    masks: Int64s


def new_sets() -> Sets:
    return Sets(*np.zeros((len(Sets._fields), MOST_SETS), np.int64))


def new_items(problem: Problem, values: Int64s) -> Items:
    rest = np.empty((len(problem), len(problem.caps) - 1), np.int64)
    for column, cap in enumerate(problem.caps[1:]):
        rest[:, column] = cap.listed(len(problem))
    return Items(problem.sizes, problem.caps[0].listed(len(problem)), values, rest)


def new_rings(problem: Problem, items: Items, bin_of: UInt32s, bins: int) -> Rings:
    empty = np.array([[-1], [problem.capacity], [problem.caps[0].limit], [0]], np.int64)
    lasts, rooms, places, counts = empty.repeat(bins, axis=1)
    spare = problem.limits()[None, 2:].repeat(bins, axis=0)
    rings = Rings(np.empty(len(problem), np.uint32), lasts, rooms, places, counts, spare)
    _fill(rings, items, bin_of)
    return rings


@kernel
def _fill(rings: Rings, items: Items, bin_of: UInt32s) -> None:
    for item in range(len(bin_of)):
        enqueue(rings, bin_of[item], item)
        charge(rings, items, bin_of[item], item, 1)


@kernel
def charge(rings: Rings, items: Items, b: int, item: int, sign: int) -> None:
    """Count `item` into bin `b`'s totals, or with a `sign` of -1 out of them."""
    rings.rooms[b] -= sign * items.sizes[item]
    rings.places[b] -= sign * items.weights[item]
    rings.counts[b] += sign
    for cap in range(items.rest.shape[1]):
        rings.spare[b, cap] -= sign * items.rest[item, cap]


@kernel
def net_demand(rest: Rows, cap: int, window: Int64s, mask: int) -> int:
    """What the items of `window` that `mask` picks demand of a further cap."""
    total = 0
    for at in range(len(window)):
        if mask >> at & 1:
            total += rest[window[at], cap]
    return total


@kernel
def enqueue(rings: Rings, b: int, item: int) -> None:
    last = item if rings.lasts[b] < 0 else rings.lasts[b]
    rings.following[item] = rings.following[last] if last != item else item
    rings.following[last] = rings.lasts[b] = item


@kernel
def dequeue(rings: Rings, b: int, window: Int64s) -> int:
    """Fill `window` from the front of ring `b`, and return how many items that took."""
    count = 0
    while count < len(window) and rings.lasts[b] >= 0:
        item = window[count] = signed(rings.following[rings.lasts[b]])
        rings.following[rings.lasts[b]] = rings.following[item]
        if item == rings.lasts[b]:
            rings.lasts[b] = -1
        count += 1
    return count


@kernel
def list_sets(window: Int64s, items: Items, sets: Sets) -> int:
    """Sort `window` and list its sets: none, one, two, or one with a run of the shortest."""
    for at in range(1, len(window)):
        item = window[at]
        while at and items.sizes[window[at - 1]] > items.sizes[item]:
            window[at] = window[at - 1]
            at -= 1
        window[at] = item
    # Set 0 is empty, and set at + 1 is the item `at` alone. Each later set is an earlier one,
    # the item `base` or the run that ends with it, and one more item.
    count = 1
    run = 0
    for base in range(-1, len(window) - 1):
        first = count
        for way in range(1 + (base > 0)):
            origin = run if way else base + 1
            first = count
            for at in range(base + 1, len(window)):
                new, old, added = np.uint64(count), np.uint64(origin), np.uint64(at)
                sets.sizes[new] = sets.sizes[old] + items.sizes[window[added]]
                sets.weights[new] = sets.weights[old] + items.weights[window[added]]
                sets.values[new] = sets.values[old] + items.values[window[added]]
                sets.counts[new] = sets.counts[old] + 1
                sets.masks[new] = sets.masks[old] | 1 << at
                count += 1
        run = first
    return count
