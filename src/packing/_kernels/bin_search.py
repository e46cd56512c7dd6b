"""Local search that removes bins.

Two bins are tipped into a pool. Each other bin in turn swaps a few of its items for a few from the
pool, if that raises the total price of what it holds. Prices start a little above proportion to
size and rise for items that stay in the pool, so a hard item forces its way in and pushes out
easier ones. Once the pool fits in one bin, a bin is saved and another is tipped in.
"""

from typing import NamedTuple

import numpy as np

from packing._kernels.chance import below, draw
from packing._kernels.jit import kernel
from packing._kernels.windows import (
    MOST_SETS,
    WINDOW,
    Items,
    Rings,
    Sets,
    charge,
    dequeue,
    enqueue,
    list_sets,
    new_rings,
    new_sets,
)
from packing._types import Int64s, UInt32s

_PATIENCE = 1000  # bins visited between rises in price
_FULL_PRICE = 2**36
_BIAS = 0.2  # the premium on an item as large as a bin
_RISE = 0.02  # the most that a price rises at a time
_HIGHEST_PRICE = 2**58


class _Pool(NamedTuple):
    items: Int64s
    offers: Sets
    ranked: Int64s  # the offers by size
    totals: Int64s  # their sizes
    leaders: Int64s  # the dearest offer at or before each place


def remove_bins(
    sizes: Int64s,
    weights: Int64s,
    capacity: int,
    max_items: int,
    bin_of: UInt32s,
    wanted: int,
    work: int,
    seed: int,
) -> int:
    """Remove up to `wanted` bins, and return how many went.

    `bin_of` is left at the best packing found, with gaps in its numbers.
    """
    shares = sizes / max(capacity, 1)
    items = Items(
        sizes, weights, (shares * (1 + _BIAS * shares) * _FULL_PRICE).astype(np.int64) + 100
    )
    rings = new_rings(items, bin_of, int(bin_of.max()) + 1, capacity, max_items)
    pool = _Pool(np.empty_like(sizes), new_sets(), *np.empty((3, MOST_SETS), np.int64))
    order = np.argsort(-rings.rooms, kind="stable")
    return _search(items, rings, pool, new_sets(), bin_of, order, wanted, work, seed)


@kernel
def _list_offers(pool: _Pool, pooled: int, items: Items, seed: int) -> int:
    for at in range(WINDOW * (pooled > WINDOW)):
        seed = draw(seed)
        other = at + below(seed, pooled - at)
        pool.items[at], pool.items[other] = pool.items[other], pool.items[at]
    offered = list_sets(pool.items[: min(pooled, WINDOW)], items, pool.offers)
    for offer in range(offered):
        total, at = pool.offers.sizes[offer], offer
        while at and pool.totals[at - 1] > total:
            pool.totals[at], pool.ranked[at] = pool.totals[at - 1], pool.ranked[at - 1]
            at -= 1
        pool.totals[at], pool.ranked[at] = total, offer
    leader = 0
    for at in range(offered):
        if pool.offers.values[pool.ranked[at]] > pool.offers.values[leader]:
            leader = pool.ranked[at]
        pool.leaders[at] = leader
    return offered


@kernel
def _best_swap(sets: Sets, listed: int, pool: _Pool, offered: int, room: int, places: int) -> int:
    """The masks of the best swap, as leaving << WINDOW | arriving; 0 if none gains."""
    offers = pool.offers
    best_gain = best = 0
    for leaving in range(listed):
        space = room + sets.sizes[leaving]
        low, span = 0, offered
        while span > 1:
            half = span >> 1
            low += half * (pool.totals[np.uint64(low + half)] <= space)
            span -= half
        offer = pool.leaders[low]
        if offers.values[offer] - sets.values[leaving] <= best_gain:
            continue
        free = places + sets.weights[leaving]
        if offers.weights[offer] > free:
            offer = 0
            for other in pool.ranked[: low + 1]:
                if offers.weights[other] <= free and offers.values[other] > offers.values[offer]:
                    offer = other
        if offers.values[offer] - sets.values[leaving] > best_gain:
            best_gain = offers.values[offer] - sets.values[leaving]
            best = sets.masks[leaving] << WINDOW | offers.masks[offer]
    return best


@kernel
def _search(
    items: Items,
    rings: Rings,
    pool: _Pool,
    sets: Sets,
    bin_of: UInt32s,
    order: Int64s,
    wanted: int,
    work: int,
    seed: int,
) -> int:
    bins = len(order)
    moved_to = np.empty(len(bin_of), np.int32)  # since the last success; -1 if it has not moved
    moved = np.empty(len(bin_of), np.uint32)
    held = np.empty(2 * WINDOW, np.int64)
    for item in range(len(bin_of)):
        moved_to[item] = -1

    home = order[0]  # the bin that the pool becomes; while it is too full, its room is negative
    gone = pooled = moves = offered = visits = cursor = 0
    while work > 0:
        if rings.rooms[home] >= 0 and rings.places[home] >= 0:
            for item in moved[:moves]:
                bin_of[item], moved_to[item] = moved_to[item], -1
            if gone > wanted:
                return gone - 1
            for at in range(gone, min(bins, gone + 1024) * (gone > 0)):
                if rings.rooms[order[at]] > rings.rooms[order[gone]]:
                    order[gone], order[at] = order[at], order[gone]
            moves = dequeue(rings, order[gone], pool.items[pooled:])
            for at in range(moves):
                item = pool.items[pooled + at]
                moved[at], moved_to[item] = item, home
                if gone:
                    charge(rings, items, home, item, 1)
            pooled += moves
            gone += 1
            offered = 0
            continue
        if gone == bins:
            break

        visits += 1
        if visits > min(bins - gone, _PATIENCE):
            for item in pool.items[:pooled]:
                seed = draw(seed)
                rise = int(items.values[item] * _RISE * below(seed, 1024) / 1024)
                items.values[item] = min(items.values[item] + rise, _HIGHEST_PRICE)
            work -= pooled
            visits = offered = 0
        if not offered or (pooled > WINDOW and visits % 64 == 0):
            seed = draw(seed)
            offered = _list_offers(pool, pooled, items, seed)
            work -= 2 * offered

        cursor = cursor + 1 if gone <= cursor + 1 < bins else gone
        b = order[cursor]
        count = own = dequeue(rings, b, held[:WINDOW])
        listed = list_sets(held[:own], items, sets)
        swap = _best_swap(sets, listed, pool, offered, rings.rooms[b], rings.places[b])
        work -= 4 + listed

        for at in range(WINDOW * (swap > 0) - 1, -1, -1):
            if swap >> at & 1:
                held[count] = pool.items[at]
                count += 1
                pooled -= 1
                pool.items[at] = pool.items[pooled]
                offered = 0
        for at in range(count):
            item = held[at]
            leaving = at < own and swap >> (WINDOW + at) & 1
            if leaving:
                pool.items[pooled] = item
                pooled += 1
            else:
                enqueue(rings, b, item)
            if leaving or at >= own:
                charge(rings, items, b if leaving else home, item, -1)
                charge(rings, items, home if leaving else b, item, 1)
                if moved_to[item] < 0:
                    moved[moves] = item
                    moves += 1
                moved_to[item] = home if leaving else b
    return max(gone - 2, 0)
