"""Spreads items over a fixed number of bins, the costliest first, each into the cheapest bin."""

import numpy as np

from packing._core.types import Int32s, Int64s, Rows, UInt32s
from packing._kernels.heap import push, replace_top
from packing._kernels.jit import kernel, signed

_MOST_TRIES = 32
_ITEMS_A_CALL = 2**19  # between these, Ctrl-C gets through


def spread(demands: Rows, costs: Int64s, limits: Int64s, bins: int) -> UInt32s | None:
    """Place items that come costliest first. None if one fits none of the cheapest bins."""
    bin_of = np.arange(len(costs), dtype=np.uint32)
    if len(costs) <= bins:
        return bin_of
    rooms = limits - demands[:bins]
    # The first items have a bin each. In order, those make a heap of (-cost, -number).
    order = np.argsort(costs[:bins], kind="stable")
    keys, tags = np.zeros(bins + _MOST_TRIES, np.int64), np.zeros(bins + _MOST_TRIES, np.int32)
    keys[:bins], tags[:bins] = -costs[order], -order
    waiting, least = bins, demands[bins:].min(axis=0)
    for at in range(bins, len(costs), _ITEMS_A_CALL):
        part = slice(at, at + _ITEMS_A_CALL)
        waiting = _spread(
            demands[part], costs[part], least, rooms, keys, tags, waiting, bin_of[part]
        )
        if waiting < 0:
            return None
    return bin_of


@kernel
def _fits(demands: Int64s, rooms: Int64s) -> bool:
    fitting = True
    for d in range(len(demands)):
        fitting &= demands[d] <= rooms[d]
    return fitting


@kernel
def _spread(
    demands: Rows,
    costs: Int64s,
    least: Int64s,
    rooms: Rows,
    keys: Int64s,
    tags: Int32s,
    waiting: int,
    bin_of: UInt32s,
) -> int:
    aside = len(rooms)  # the bins that were passed over wait behind the heap
    for item in range(len(costs)):
        passed = 0
        while True:
            if not waiting or passed == _MOST_TRIES:
                return -1
            b, key = -signed(tags[0]), keys[0]
            if _fits(demands[item], rooms[b]):
                break
            waiting -= 1
            replace_top(keys, tags, waiting, keys[waiting], tags[waiting])
            if _fits(least, rooms[b]):
                keys[aside + passed], tags[aside + passed] = key, -b
                passed += 1
        bin_of[item] = b
        for d in range(len(least)):
            rooms[b, d] -= demands[item, d]
        replace_top(keys, tags, waiting, key - costs[item], -b)
        for at in range(aside, aside + passed):
            push(keys, tags, waiting, keys[at], tags[at])
            waiting += 1
    return waiting
