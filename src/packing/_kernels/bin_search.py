"""Local search that removes bins.

Two bins are tipped into a pool. Each other bin in turn swaps a few of its items for a few from the
pool, if that raises the total price of what it holds. Prices start a little above proportion to
size and rise for items that stay in the pool, so a hard item forces its way in and pushes out
easier ones. Once the pool fits in one bin, a bin is saved and another is tipped in.
"""

from typing import NamedTuple

import numpy as np

from packing._core.types import Floats, Int32s, Int64s, UInt32s
from packing._kernels.jit import kernel
from packing._kernels.rng import below, draw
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
    net_demand,
    new_sets,
)

_PATIENCE = 1000  # bins visited between rises in price
_FULL_PRICE = 2**36
_BIAS = 0.2  # the premium on an item as large as a bin
_RISE = 0.02  # the most that a price rises at a time
_HIGHEST_PRICE = 2**58
_POOLED, _OFFERED, _MOVES, _SEED = range(4)


class _Pool(NamedTuple):
    items: Int64s
    offers: Sets
    ranked: Int64s  # the offers by size
    totals: Int64s  # their sizes
    leaders: Int64s  # the dearest offer at or before each place
    home: int  # the bin that the pool becomes; while it is too full, its room is negative
    state: Int64s  # how many items, offers (0 if stale) and moves there are, and the seed
    moved: UInt32s  # the items that have moved since the last success
    moved_to: Int32s  # by item; -1 if it has not moved
    held: Int64s  # a window of the bin under visit, then what it takes from the pool


def remove_bins(
    items: Items, rings: Rings, bin_of: UInt32s, wanted: int, work: int, seed: int
) -> int:
    """Remove up to `wanted` bins, and return how many went. The items' values are their prices.

    `bin_of` is left at the best packing found, with gaps in its numbers.
    """
    order = np.argsort(-rings.rooms, kind="stable")
    ranked, totals, leaders = np.empty((3, MOST_SETS), np.int64)
    pool = _Pool(
        items=np.empty_like(items.sizes),
        offers=new_sets(),
        ranked=ranked,
        totals=totals,
        leaders=leaders,
        home=int(order[0]),
        state=np.array([0, 0, 0, seed]),
        moved=np.empty_like(bin_of),
        moved_to=np.full(len(bin_of), -1, np.int32),
        held=np.empty(2 * WINDOW, np.int64),
    )
    return _search(items, rings, pool, new_sets(), bin_of, order, wanted, work)


def first_prices(shares: Floats) -> Int64s:
    """For items that take these shares of a bin."""
    return (shares * (1 + _BIAS * shares) * _FULL_PRICE).astype(np.int64) + 100


@kernel
def _list_offers(pool: _Pool, items: Items) -> None:
    """List the sets of a random window of the pool, by size."""
    pooled = pool.state[_POOLED]
    seed = pool.state[_SEED] = draw(pool.state[_SEED])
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
    pool.state[_OFFERED] = offered


@kernel
def _best_swap(sets: Sets, listed: int, pool: _Pool, room: int, places: int) -> int:
    """The masks of the best swap, as leaving << WINDOW | arriving; 0 if none gains."""
    offers, offered = pool.offers, pool.state[_OFFERED]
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
def _note_move(pool: _Pool, item: int, b: int) -> None:
    if pool.moved_to[item] < 0:
        pool.moved[pool.state[_MOVES]] = item
        pool.state[_MOVES] += 1
    pool.moved_to[item] = b


@kernel
def _keep_moves(pool: _Pool, bin_of: UInt32s) -> None:
    for item in pool.moved[: pool.state[_MOVES]]:
        bin_of[item], pool.moved_to[item] = pool.moved_to[item], -1
    pool.state[_MOVES] = 0


@kernel
def _tip_in(pool: _Pool, items: Items, rings: Rings, order: Int64s, gone: int) -> None:
    """Empty a roomy bin into the pool. It becomes `order[gone]`."""
    for at in range(gone, min(len(order), gone + 1024) * (gone > 0)):
        if rings.rooms[order[at]] > rings.rooms[order[gone]]:
            order[gone], order[at] = order[at], order[gone]
    free = pool.items[pool.state[_POOLED] :]
    count = dequeue(rings, order[gone], free)
    for item in free[:count]:
        _note_move(pool, item, pool.home)
        if gone:
            charge(rings, items, pool.home, item, 1)
    pool.state[_POOLED] += count
    pool.state[_OFFERED] = 0


@kernel
def _raise_prices(pool: _Pool, prices: Int64s) -> None:
    for item in pool.items[: pool.state[_POOLED]]:
        seed = pool.state[_SEED] = draw(pool.state[_SEED])
        rise = int(prices[item] * _RISE * below(seed, 1024) / 1024)
        prices[item] = min(prices[item] + rise, _HIGHEST_PRICE)
    pool.state[_OFFERED] = 0


@kernel
def _make_swap(pool: _Pool, items: Items, rings: Rings, b: int, own: int, swap: int) -> None:
    """Put the `own` held items back in bin `b`, but for those that `swap` trades with the pool."""
    held, state, count = pool.held, pool.state, own
    for at in range(WINDOW * (swap > 0) - 1, -1, -1):
        if swap >> at & 1:
            held[count] = pool.items[at]
            count += 1
            state[_POOLED] -= 1
            pool.items[at] = pool.items[state[_POOLED]]
            state[_OFFERED] = 0
    for at in range(count):
        item = held[at]
        leaving = at < own and swap >> (WINDOW + at) & 1
        if leaving:
            pool.items[state[_POOLED]] = item
            state[_POOLED] += 1
        else:
            enqueue(rings, b, item)
        if leaving or at >= own:
            charge(rings, items, b if leaving else pool.home, item, -1)
            charge(rings, items, pool.home if leaving else b, item, 1)
            _note_move(pool, item, pool.home if leaving else b)


@kernel
def _holds(rings: Rings, b: int) -> bool:
    least = min(rings.rooms[b], rings.places[b])
    for cap in range(rings.spare.shape[1]):
        least = min(least, rings.spare[b, cap])
    return bool(least >= 0)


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
) -> int:
    bins, state = len(order), pool.state
    gone = visits = cursor = 0  # `order[:gone]` have been tipped in
    while work > 0:
        if _holds(rings, pool.home):
            _keep_moves(pool, bin_of)
            if gone > wanted:
                return gone - 1
            _tip_in(pool, items, rings, order, gone)
            gone += 1
            continue
        if gone == bins:
            break

        visits += 1
        if visits > min(bins - gone, _PATIENCE):
            _raise_prices(pool, items.values)
            work -= state[_POOLED]
            visits = 0
        if not state[_OFFERED] or (state[_POOLED] > WINDOW and visits % 64 == 0):
            _list_offers(pool, items)
            work -= 2 * state[_OFFERED]

        cursor = cursor + 1 if gone <= cursor + 1 < bins else gone
        b = order[cursor]
        own = dequeue(rings, b, pool.held[:WINDOW])
        listed = list_sets(pool.held[:own], items, sets)
        swap = _best_swap(sets, listed, pool, rings.rooms[b], rings.places[b])
        for cap in range(items.rest.shape[1]):
            net = net_demand(items.rest, cap, pool.items[:WINDOW], swap & (1 << WINDOW) - 1)
            net -= net_demand(items.rest, cap, pool.held[:own], swap >> WINDOW)
            swap *= net <= rings.spare[b, cap]
        _make_swap(pool, items, rings, b, own, swap)
        work -= 4 + listed
    return max(gone - 2, 0)
