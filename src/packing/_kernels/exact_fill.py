"""Builds bins one at a time from a stock, each as full as a short search can make it.

Sorting packers spend the short items early, and the last bins close badly. Here a bin starts with
the longest item left, takes fillers drawn in proportion to what is left (so that the last bins
still have a mix to choose from), and closes with the single item or pair that fits best. The best
of a few such trials is repeated for part of what the stock allows, and the next bin begins.

Kinds are numbered from 1 by ascending size; kind 0 and the last are sentinels.
"""

from typing import NamedTuple

import numpy as np

from packing._core.types import Int64s
from packing._kernels.jit import kernel
from packing._kernels.rng import PERIOD, draw

MOST_STEPS = 96  # in one bin, which has two more entries at most
_TRIES = 4
_PAIR_WALK = 16  # a longer walk spends the short items on the first bins, and does worse
_ITEMS, _TOKENS, _SEED, _SLACK, _ENTRIES = range(5)


class Table(NamedTuple):
    """Pattern `p` fills `repeats[p]` bins.

    Each has `copies[e]` items of `kinds[e]`, for `e` from `ends[p - 1]` to `ends[p]`.
    """

    ends: Int64s
    repeats: Int64s
    kinds: Int64s
    copies: Int64s


class Shelf(NamedTuple):
    """What is left of the stock, by kind, and the state of the search."""

    sizes: Int64s
    counts: Int64s
    spare: Int64s  # counts, less what the bin under trial holds
    down: Int64s  # links past the kinds that are used up
    up: Int64s
    tree: Int64s  # a Fenwick tree of the counts
    trial: Int64s  # kind, copies, kind, copies, ...
    pair: Int64s  # the kinds that close the trial
    state: Int64s  # items and tokens left, the seed, and the best trial's slack and entries
    capacity: int
    max_items: int


def new_shelf(sizes: Int64s, counts: Int64s, capacity: int, max_items: int) -> Shelf:
    """For ascending, positive `sizes`."""
    sizes, counts = np.concatenate(([0], sizes, [capacity + 1])), np.pad(counts, 1)
    kinds = np.arange(len(sizes))
    gone = np.pad(counts[1:-1] == 0, 1)
    nodes = np.arange(1 << (len(sizes) - 1).bit_length())
    below = np.pad(counts, (0, len(nodes) - len(counts))).cumsum()
    return Shelf(
        sizes=sizes,
        counts=counts,
        spare=counts.copy(),
        down=kinds - gone,
        up=kinds + gone,
        tree=below - below[nodes & (nodes - 1)],
        trial=np.empty(2 * MOST_STEPS, np.int64),
        pair=np.empty(2, np.int64),
        state=np.array([counts.sum(), counts @ sizes, 0, 0, 0]),
        capacity=capacity,
        max_items=max_items,
    )


@kernel
def _adjust(tree: Int64s, kind: int, change: int) -> None:
    """Update the Fenwick tree of counts."""
    while kind < len(tree):
        tree[kind] += change
        kind += kind & -kind


@kernel
def _kind_at(tree: Int64s, rank: int) -> int:
    """The kind of the item that has `rank` others below it."""
    kind = 0
    step = len(tree) >> 1
    while step:
        passed = tree[kind + step] <= rank
        rank -= tree[kind + step] * passed
        kind += step * passed
        step >>= 1
    return kind + 1


@kernel
def _live(links: Int64s, kind: int) -> int:
    """Follow `links` past the kinds that are used up, shortening the path."""
    while links[kind] != kind:
        links[kind] = links[links[kind]]
        kind = links[kind]
    return kind


@kernel
def _longest_within(sizes: Int64s, down: Int64s, spare: Int64s, room: int, free: bool) -> int:
    """The longest kind that is left and fits; with `free`, one that the trial has not used up."""
    low, span = 0, len(sizes) - 1
    while span > 1:
        half = span >> 1
        low += half * (sizes[low + half] <= room)
        span -= half
    kind = _live(down, low)
    while free and kind and not spare[kind]:
        kind = _live(down, kind - 1)
    return kind


@kernel
def _best_closing(shelf: Shelf, room: int, places: int, fine: int) -> int:
    """Put the one or two kinds that best fill `room` in `pair`, and return the slack.

    That is the room left, plus `fine` for each place left.
    """
    sizes, spare, down, pair = shelf.sizes, shelf.spare, shelf.down, shelf.pair
    single = _longest_within(sizes, down, spare, room, True) if places else 0
    pair[0], pair[1] = single, 0
    slack = room - sizes[single] + fine * (places - (single > 0))
    if places < 2 or not single:
        return int(slack)
    # From the middle outwards, which saves the short items for bins that need them.
    low = high = _longest_within(sizes, down, spare, room >> 1, False)
    for _ in range(_PAIR_WALK):
        if slack == 0 or low == 0 or high > single:
            break
        left = room - sizes[low] - sizes[high]
        if left < 0 or not spare[low]:
            low = _live(down, low - 1)
            continue
        left += fine * (places - 2)
        if left < slack and spare[high] > (high == low):
            pair[0], pair[1], slack = high, low, left
        high = _live(shelf.up, high + 1)
    return int(slack)


@kernel
def _draw_filler(shelf: Shelf, room: int) -> int:
    """The kind of a random item, or if that does not fit, a random kind that does."""
    seed = shelf.state[_SEED] = draw(shelf.state[_SEED])
    items = shelf.state[_ITEMS]
    kind = _kind_at(shelf.tree, min(items - 1, int(seed / PERIOD * items)))
    if shelf.sizes[kind] <= room and shelf.spare[kind]:
        return kind
    return _longest_within(shelf.sizes, shelf.down, shelf.spare, room * (seed & 255) >> 8, True)


@kernel
def _write_trial(shelf: Shelf, steps: int, table: Table, start: int) -> int:
    """Write the trial and its closing pair from entry `start` on, and count the entries."""
    end = start + steps
    for step in range(steps):
        table.kinds[start + step] = shelf.trial[2 * step]
        table.copies[start + step] = shelf.trial[2 * step + 1]
    for kind in shelf.pair:
        table.kinds[end], table.copies[end] = kind, 1
        end += 1 if kind else 0
    return end - start


@kernel
def _try_bin(shelf: Shelf, fine: int, table: Table, start: int) -> bool:
    """One trial, written out whenever it is the best yet. False if another could do no better."""
    sizes, spare, trial, state = shelf.sizes, shelf.spare, shelf.trial, shelf.state
    room, places, steps = shelf.capacity, shelf.max_items, 0
    kind = longest = _live(shelf.down, len(sizes) - 2)
    drawn = False
    while kind and state[_SLACK]:
        # Where a bin holds very many items, take them by the handful.
        handful = max(1, room // sizes[kind] // max(1, 16 - steps // 4))
        take = min(handful, spare[kind], max(1, places - 2))
        trial[2 * steps], trial[2 * steps + 1] = kind, take
        steps += 1
        spare[kind] -= take
        room -= take * sizes[kind]
        places -= take
        kind = 0
        if places > 2 and steps < MOST_STEPS and room > 2 * sizes[_live(shelf.up, 1)]:
            kind, drawn = _draw_filler(shelf, room), True
        if not kind or room <= 2 * sizes[longest]:
            slack = _best_closing(shelf, room, places, fine)
            if slack < state[_SLACK]:
                state[_SLACK], state[_ENTRIES] = slack, _write_trial(shelf, steps, table, start)
    for step in range(steps):
        spare[trial[2 * step]] += trial[2 * step + 1]
    return drawn and state[_SLACK] > 0


@kernel
def _use_up(shelf: Shelf, kinds: Int64s, copies: Int64s) -> int:
    """Take some bins of one pattern off the shelf, and return how many."""
    counts, spare = shelf.counts, shelf.spare
    for entry in range(len(kinds)):
        spare[kinds[entry]] -= copies[entry]
    most = shelf.state[_ITEMS]
    for kind in kinds:
        most = min(most, counts[kind] // (counts[kind] - spare[kind]))
    # Only part of what is possible, or the scarce kinds would all be gone early.
    repeats = (most + 3) // 4
    for entry in range(len(kinds)):
        kind, used = kinds[entry], repeats * copies[entry]
        spare[kind] = counts[kind] = counts[kind] - used
        shelf.state[_ITEMS] -= used
        shelf.state[_TOKENS] -= used * shelf.sizes[kind]
        _adjust(shelf.tree, kind, -used)
        if counts[kind] == 0:
            shelf.down[kind], shelf.up[kind] = kind - 1, kind + 1
    return int(repeats)


@kernel
def exact_fill(shelf: Shelf, seed: int, table: Table) -> int:
    """Use up the shelf until `table` is full, and return the number of patterns written."""
    state, capacity, max_items = shelf.state, shelf.capacity, shelf.max_items
    state[_SEED] = seed
    start = 0
    for pattern in range(len(table.ends)):
        if not state[_ITEMS] or start + MOST_STEPS + 2 > len(table.kinds):
            return pattern
        # Once bins run out of places about as fast as of room, an empty place is waste too.
        crowded = state[_ITEMS] / max_items > 0.8 * state[_TOKENS] / capacity
        state[_SLACK] = 2 * capacity + 1
        for _ in range(_TRIES):
            if not _try_bin(shelf, capacity // max_items * crowded, table, start):
                break
        end = table.ends[pattern] = start + state[_ENTRIES]
        table.repeats[pattern] = _use_up(shelf, table.kinds[start:end], table.copies[start:end])
        start = end
    return len(table.ends)


@kernel
def deal(table: Table, cursors: Int64s, bins: Int64s) -> None:
    """Write the patterns out: the next item of a kind is `cursors[kind]`, and gets `bins[item]`."""
    first = start = 0
    for pattern in range(len(table.ends)):
        for entry in range(start, table.ends[pattern]):
            item = cursors[table.kinds[entry]]
            for b in range(first, first + table.repeats[pattern]):
                for _ in range(table.copies[entry]):
                    bins[item] = b
                    item += 1
            cursors[table.kinds[entry]] = item
        first += table.repeats[pattern]
        start = table.ends[pattern]
