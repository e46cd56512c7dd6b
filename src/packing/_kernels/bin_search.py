"""Local search that removes bins.

Two bins are tipped into a pool. Each other bin in turn swaps a few of its items for a few from the
pool, if that raises the total price of what it holds. Prices start a little above proportion to
size and rise for items that stay in the pool, so a hard item forces its way in and pushes out
easier ones. Once the pool fits in one bin, a bin is saved and another is tipped in.

Items carry a size and a weight. Sets of items have the same two totals, and a bit mask over the
window of items that they were drawn from.
"""

import numpy as np

from packing._kernels.chance import PERIOD, below, draw
from packing._kernels.jit import kernel, signed
from packing._types import Floats, Int64s, UInt32s

_WINDOW = 8  # the most items of a bin, or of the pool, that one step looks at
_PATIENCE = 1000  # bins visited between rises in price
_RISE = 0.02
_BIAS = 0.2
_SETS = _WINDOW * _WINDOW + 1
_FIELDS = 3
_SIZE, _WEIGHT, _MASK = range(_FIELDS)


@kernel
def _list_sets(
    window: Int64s, sizes: Int64s, weights: Int64s, prices: Floats, sets: Int64s, values: Floats
) -> int:
    """Sort `window` and list sets from it: none, one, two, or one with a run of the shortest."""
    for at in range(1, len(window)):
        item = window[at]
        while at and sizes[window[at - 1]] > sizes[item]:
            window[at] = window[at - 1]
            at -= 1
        window[at] = item
    sets[_SIZE] = sets[_WEIGHT] = sets[_MASK] = 0
    values[0] = 0.0
    count = 1
    run = 0  # the set of the items before `base`
    for base in range(-1, len(window) - 1):
        for way in range(1 + (base > 0)):
            # The single item `base` is set base + 1.
            origin = run if way else base + 1
            if way == (base > 0):
                run_after = count
            for at in range(base + 1, len(window)):
                item = window[at]
                sets[count * _FIELDS + _SIZE] = sets[origin * _FIELDS + _SIZE] + sizes[item]
                sets[count * _FIELDS + _WEIGHT] = sets[origin * _FIELDS + _WEIGHT] + weights[item]
                sets[count * _FIELDS + _MASK] = sets[origin * _FIELDS + _MASK] | 1 << at
                values[count] = values[origin] + prices[item]
                count += 1
        run = run_after
    return count


@kernel
def _rank_offers(
    offers: Int64s, values: Floats, ranked: Int64s, totals: Int64s, leaders: Int64s
) -> None:
    """Order the sets by size, and note the dearest at or before each place."""
    for offer in range(len(ranked)):
        total, at = offers[offer * _FIELDS + _SIZE], offer
        while at and totals[at - 1] > total:
            totals[at], ranked[at] = totals[at - 1], ranked[at - 1]
            at -= 1
        totals[at], ranked[at] = total, offer
    leader = 0
    for at in range(len(ranked)):
        if values[ranked[at]] > values[leader]:
            leader = ranked[at]
        leaders[at] = leader


@kernel
def _best_swap(
    sets: Int64s,
    values: Floats,
    offers: Int64s,
    offer_values: Floats,
    ranked: Int64s,
    totals: Int64s,
    leaders: Int64s,
    room: int,
    places: int,
) -> int:
    """The masks of the best swap, as leaving << _WINDOW | arriving; 0 if none gains."""
    best_gain, best = 1e-12, 0
    for leaving in range(len(values)):
        space = room + sets[leaving * _FIELDS + _SIZE]
        low, span = 0, len(ranked)
        while span > 1:
            half = span >> 1
            low += half * (totals[np.uint64(low + half)] <= space)
            span -= half
        offer = leaders[low]
        if offer_values[offer] - values[leaving] <= best_gain:
            continue
        free = places + sets[leaving * _FIELDS + _WEIGHT]
        if offers[offer * _FIELDS + _WEIGHT] > free:
            offer = 0
            for other in ranked[: low + 1]:
                light = offers[other * _FIELDS + _WEIGHT] <= free
                if light and offer_values[other] > offer_values[offer]:
                    offer = other
        if offer_values[offer] - values[leaving] > best_gain:
            best_gain = offer_values[offer] - values[leaving]
            best = sets[leaving * _FIELDS + _MASK] << _WINDOW | offers[offer * _FIELDS + _MASK]
    return best


@kernel
def _enqueue(following: UInt32s, lasts: Int64s, b: int, item: int) -> None:
    """Each bin is a ring of items, known by its last."""
    last = item if lasts[b] < 0 else lasts[b]
    following[item] = following[last] if last != item else item
    following[last] = lasts[b] = item


@kernel
def _dequeue(following: UInt32s, lasts: Int64s, b: int) -> int:
    item = signed(following[lasts[b]])
    following[lasts[b]] = following[item]
    if item == lasts[b]:
        lasts[b] = -1
    return item


@kernel
def remove_bins(
    sizes: Int64s,
    weights: Int64s,
    capacity: int,
    max_items: int,
    bin_of: UInt32s,
    order: Int64s,
    wanted: int,
    work: int,
    seed: int,
) -> int:
    """Remove up to `wanted` of the bins in `order` (lightest first), and return how many went.

    `bin_of` is left at the best packing found, with gaps in its numbers.
    """
    n, bins = len(sizes), len(order)
    following = np.empty(n, np.uint32)
    lasts = np.empty(bins, np.int64)
    rooms = np.empty(bins, np.int64)
    places = np.empty(bins, np.int64)
    prices = np.empty(n, np.float64)
    moved_to = np.empty(n, np.int64)  # since the last success; -1 if it has not moved
    moved = np.empty(n, np.uint32)
    pool = np.empty(n, np.int64)
    held = np.empty(2 * _WINDOW, np.int64)
    sets, offers = np.empty(_SETS * _FIELDS, np.int64), np.empty(_SETS * _FIELDS, np.int64)
    values, offer_values = np.empty(_SETS, np.float64), np.empty(_SETS, np.float64)
    ranked, totals = np.empty(_SETS, np.int64), np.empty(_SETS, np.int64)
    leaders = np.empty(_SETS, np.int64)
    for b in range(bins):
        lasts[b], rooms[b], places[b] = -1, capacity, max_items
    for item in range(n):
        b = signed(bin_of[item])
        _enqueue(following, lasts, b, item)
        rooms[b] -= sizes[item]
        places[b] -= weights[item]
        share = sizes[item] / capacity
        prices[item] = share * (1 + _BIAS * share) + 1e-9
        moved_to[item] = -1

    home = order[0]  # the bin that the pool becomes; while it is too full, its room is negative
    gone = pooled = moves = offered = visits = cursor = 0
    while work > 0:
        if rooms[home] >= 0 and places[home] >= 0:
            for item in moved[:moves]:
                bin_of[item], moved_to[item] = moved_to[item], -1
            moves = offered = 0
            if gone > wanted:
                return gone - 1
            for at in range(gone, min(bins, gone + 1024) * (gone > 0)):
                if rooms[order[at]] > rooms[order[gone]]:
                    order[gone], order[at] = order[at], order[gone]
            b = order[gone]
            gone += 1
            while lasts[b] >= 0:
                item = _dequeue(following, lasts, b)
                pool[pooled], moved[moves], moved_to[item] = item, item, home
                pooled += 1
                moves += 1
            if b != home:
                rooms[home] -= capacity - rooms[b]
                places[home] -= max_items - places[b]
            continue
        if gone == bins:
            break

        visits += 1
        if visits > min(bins - gone, _PATIENCE):
            for item in pool[:pooled]:
                seed = draw(seed)
                prices[item] *= 1 + _RISE * (seed / PERIOD)
            work -= pooled
            visits = offered = 0
        if not offered or (pooled > _WINDOW and visits % 64 == 0):
            for at in range(_WINDOW * (pooled > _WINDOW)):
                seed = draw(seed)
                other = at + below(seed, pooled - at)
                pool[at], pool[other] = pool[other], pool[at]
            window = pool[: min(pooled, _WINDOW)]
            offered = _list_sets(window, sizes, weights, prices, offers, offer_values)
            _rank_offers(offers, offer_values, ranked[:offered], totals, leaders)
            work -= 2 * offered

        cursor = cursor + 1 if gone <= cursor + 1 < bins else gone
        b = order[cursor]
        count = 0
        while count < _WINDOW and lasts[b] >= 0:
            held[count] = _dequeue(following, lasts, b)
            count += 1
        listed = _list_sets(held[:count], sizes, weights, prices, sets, values)
        swap = _best_swap(
            sets,
            values[:listed],
            offers,
            offer_values,
            ranked[:offered],
            totals,
            leaders,
            rooms[b],
            places[b],
        )
        work -= 4 + listed

        own = count
        for at in range(_WINDOW * (swap > 0) - 1, -1, -1):
            if swap >> at & 1:
                held[count] = pool[at]
                count += 1
                pooled -= 1
                pool[at] = pool[pooled]
                offered = 0
        for at in range(count):
            item = held[at]
            leaving = at < own and swap >> (_WINDOW + at) & 1
            if leaving:
                pool[pooled] = item
                pooled += 1
            else:
                _enqueue(following, lasts, b, item)
            if leaving or at >= own:
                source, target = (b, home) if leaving else (home, b)
                rooms[source] += sizes[item]
                rooms[target] -= sizes[item]
                places[source] += weights[item]
                places[target] -= weights[item]
                if moved_to[item] < 0:
                    moved[moves] = item
                    moves += 1
                moved_to[item] = target
    return max(gone - 2, 0)
