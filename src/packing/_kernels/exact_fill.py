"""Builds bins one at a time from a histogram, each as full as a short search can make it.

A bin starts with the longest item left, takes fillers drawn in proportion to what is left (so that
the last bins still have a mix to choose from), and closes with the best single item or pair.
Kinds are numbered from 1 by ascending size; kind 0 and the last are sentinels.
"""

import numpy as np

from packing._kernels.chance import PERIOD, draw
from packing._kernels.jit import kernel
from packing._types import Int64s

MOST_STEPS = 96  # in one bin, and so also the most entries in a pattern
_TRIES = 4
_PAIR_WALK = 16  # a longer walk spends the short items on the first bins, and does worse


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
def _longest_within(sizes: Int64s, down: Int64s, room: int) -> int:
    low, span = 0, len(sizes) - 1
    while span > 1:
        half = span >> 1
        low += half * (sizes[low + half] <= room)
        span -= half
    return _live(down, low)


@kernel
def _best_closing(
    sizes: Int64s,
    spare: Int64s,
    down: Int64s,
    up: Int64s,
    room: int,
    places: int,
    fine: int,
    pair: Int64s,
) -> int:
    """Put the one or two kinds that best fill `room` in `pair`, and return the slack.

    That is the room left, plus `fine` for each place left.
    """
    single = _longest_within(sizes, down, room) if places else 0
    while single and not spare[single]:
        single = _live(down, single - 1)
    pair[0], pair[1] = single, 0
    slack = room - sizes[single] + fine * (places - (single > 0))
    if places < 2 or not single:
        return int(slack)
    # From the middle outwards, which saves the short items for bins that need them.
    low = _longest_within(sizes, down, room >> 1)
    high = low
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
        high = _live(up, high + 1)
    return int(slack)


@kernel
def exact_fill(
    sizes: Int64s,
    counts: Int64s,
    capacity: int,
    max_items: int,
    seed: int,
    ends: Int64s,
    repeats: Int64s,
    kinds: Int64s,
    copies: Int64s,
) -> int:
    """Use up `counts` until the output is full, and return the number of patterns written.

    Pattern `p` fills `repeats[p]` bins, each with `copies[e]` items of `kinds[e]` for `e` from
    `ends[p - 1]` to `ends[p]`. All sizes but the sentinels' are positive.
    """
    width = 2
    while width < len(sizes):
        width *= 2
    tree = np.empty(width, np.int64)
    down = np.empty(len(sizes), np.int64)
    up = np.empty(len(sizes), np.int64)
    spare = np.empty(len(sizes), np.int64)  # counts, less what the bin under trial holds
    trial = np.empty(2 * MOST_STEPS, np.int64)
    pair = np.empty(2, np.int64)
    for kind in range(width):
        tree[kind] = 0
    last = len(sizes) - 1
    total = tokens = 0
    for kind in range(len(sizes)):
        gone = 0 < kind < last and counts[kind] == 0
        down[kind], up[kind], spare[kind] = kind - gone, kind + gone, counts[kind]
        if counts[kind]:
            _adjust(tree, kind, counts[kind])
            total += counts[kind]
            tokens += counts[kind] * sizes[kind]

    patterns = 0
    start = 0
    while total and patterns < len(ends) and start + MOST_STEPS + 2 <= len(kinds):
        longest = _live(down, last - 1)
        # Once bins run out of places about as fast as of room, an empty place is waste too.
        crowded = total / max_items > 0.8 * tokens / capacity
        fine = capacity // max_items * crowded
        best_slack = 2 * capacity + 1
        entries = 0
        for _ in range(_TRIES):
            room, places, steps = capacity, max_items, 0
            kind = longest
            drawn = False
            while kind:
                # Where a bin holds very many items, take them by the handful.
                handful = max(1, room // sizes[kind] // max(1, 16 - steps // 4))
                take = min(handful, spare[kind], max(1, places - 2))
                trial[2 * steps], trial[2 * steps + 1] = kind, take
                steps += 1
                spare[kind] -= take
                room -= take * sizes[kind]
                places -= take
                kind = 0
                if places > 2 and steps < MOST_STEPS and room > 2 * sizes[_live(up, 1)]:
                    seed = draw(seed)
                    kind = _kind_at(tree, min(total - 1, int(seed / PERIOD * total)))
                    if sizes[kind] > room or not spare[kind]:
                        kind = _longest_within(sizes, down, room * (seed & 255) >> 8)
                        while kind and not spare[kind]:
                            kind = _live(down, kind - 1)
                    drawn = True
                if kind and room > 2 * sizes[longest]:
                    continue
                slack = _best_closing(sizes, spare, down, up, room, places, fine, pair)
                if slack < best_slack:
                    best_slack = slack
                    for step in range(steps):
                        kinds[start + step] = trial[2 * step]
                        copies[start + step] = trial[2 * step + 1]
                    entries = steps
                    for closing in pair:
                        kinds[start + entries], copies[start + entries] = closing, 1
                        entries += 1 if closing else 0
                    if slack == 0:
                        break
            for step in range(steps):
                spare[trial[2 * step]] += trial[2 * step + 1]
            if best_slack == 0 or not drawn:
                break

        end = start + entries
        for entry in range(start, end):
            spare[kinds[entry]] -= copies[entry]
        most = total
        for entry in range(start, end):
            kind = kinds[entry]
            most = min(most, counts[kind] // (counts[kind] - spare[kind]))
        # Only part of what is possible, or the scarce kinds would all be gone early.
        repeat = (most + 3) // 4
        for entry in range(start, end):
            kind = kinds[entry]
            used = repeat * copies[entry]
            counts[kind] -= used
            spare[kind] = counts[kind]
            total -= used
            tokens -= used * sizes[kind]
            _adjust(tree, kind, -used)
            if counts[kind] == 0:
                down[kind], up[kind] = kind - 1, kind + 1
        ends[patterns], repeats[patterns] = end, repeat
        patterns += 1
        start = end
    return patterns


@kernel
def deal(
    ends: Int64s, repeats: Int64s, kinds: Int64s, copies: Int64s, cursors: Int64s, bins: Int64s
) -> None:
    """Write the patterns out: the next item of a kind is `cursors[kind]`, and gets `bins[item]`."""
    first = 0
    start = 0
    for pattern in range(len(ends)):
        for entry in range(start, ends[pattern]):
            item = cursors[kinds[entry]]
            for b in range(first, first + repeats[pattern]):
                for _ in range(copies[entry]):
                    bins[item] = b
                    item += 1
            cursors[kinds[entry]] = item
        first += repeats[pattern]
        start = ends[pattern]
