"""The most valuable pattern at given prices, by dynamic programming in exact integers."""

from packing._core.types import Bools, Int64s
from packing._kernels.jit import kernel


@kernel
def _stage(before: Int64s, shifted: Int64s, value: int, after: Int64s, taken: Bools) -> None:
    # A function of its own, on plain slices, so that the loop is vectorised.
    for room in range(len(after)):
        with_it = shifted[room] + value
        taken[room] = with_it > before[room]
        after[room] = max(with_it, before[room])


@kernel
def _copy(source: Int64s, target: Int64s) -> None:
    for at in range(len(target)):
        target[at] = source[at]


@kernel
def best_patterns(
    sizes: Int64s,
    weights: Int64s,
    values: Int64s,
    reaches: Int64s,
    capacity: int,
    max_items: int,
    tables: Int64s,
    taken: Bools,
    worths: Int64s,
) -> None:
    """Set `worths[lot]` to the best value of a bin that holds `lot` and any of the earlier lots.

    With no item limit, `max_items` and the weights are 0. `reaches[lot]` is the most room that a
    later lot leaves. `tables` holds two tables of (max_items + 1) x (capacity + 1) zeros, and
    `taken` one a lot, for `trace_patterns`.
    """
    width = capacity + 1
    cells = (max_items + 1) * width
    before, after = tables[:cells], tables[cells:]
    for lot in range(len(sizes)):
        size, weight, reach = sizes[lot], weights[lot], reaches[lot] + 1
        worths[lot] = values[lot] + before[(max_items - weight) * width + capacity - size]
        if size >= reach:
            continue
        for places in range(max_items + 1):
            row = places * width
            fits = size if places >= weight else reach
            _copy(before[row:], after[row : row + fits])
            if fits < reach:
                _stage(
                    before[row + size :],
                    before[row - weight * width :],
                    values[lot],
                    after[row + size : row + reach],
                    taken[lot * cells + row + size :],
                )
        before, after = after, before


@kernel
def trace_patterns(
    sizes: Int64s,
    weights: Int64s,
    capacity: int,
    max_items: int,
    taken: Bools,
    last_lots: Int64s,
    chosen: Bools,
) -> None:
    """Mark the lots behind `worths[last_lots[p]]` in row `p` of `chosen`."""
    width = capacity + 1
    cells = (max_items + 1) * width
    for p in range(len(last_lots)):
        room, places = capacity, max_items
        for lot in range(last_lots[p], -1, -1):
            if lot == last_lots[p] or (
                sizes[lot] <= room
                and weights[lot] <= places
                and taken[lot * cells + places * width + room]
            ):
                chosen[p * len(sizes) + lot] = True
                room -= sizes[lot]
                places -= weights[lot]
