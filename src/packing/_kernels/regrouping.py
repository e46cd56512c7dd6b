"""Anneals a context-parallel plan: items change groups, and groups merge, split and change slots.

The step takes the sum over slots of the slowest group's time. In its place this minimises each
slot's power mean of the ranks' times, which also feels the groups just under the slowest. Only
arithmetic and square roots are used, so every machine makes the same moves. A *level* is one of the
allowed sizes of a group.
"""

import math
from typing import NamedTuple

from packing._core.types import FloatRows, Floats, Int64s, Rows
from packing._kernels.jit import kernel
from packing._kernels.rng import PERIOD, below, draw

LEVEL, SLOT, LOAD, COUNT, HEAD = range(5)  # a group's columns; an unused one has no items
_TINY = 1e-250


class Board(NamedTuple):
    """Items stand from the longest down."""

    loads: Rows  # by item and level: the tokens on one member
    times: FloatRows  # and its time
    shares: Floats  # by level: the group's share of the ranks
    doubles: Int64s  # by level: whether the next is twice as large
    capacity: int
    max_items: int
    group_of: Int64s
    following: Int64s  # the next item of its group, in a ring
    groups: Rows
    spent: Floats  # by group: its time
    unused: Int64s  # a stack of groups, whose height is the last cell
    scales: Floats  # by slot: one over about its time, which keeps powers in range
    sums: Floats  # by slot: of the groups' terms
    means: Floats
    squarings: int  # the power is 2**squarings


@kernel
def _term(board: Board, slot: int, level: int, time: float) -> float:
    term = time * board.scales[slot]
    for _ in range(board.squarings):
        term *= term
    return float(term * board.shares[level])


@kernel
def _own_term(board: Board, g: int) -> float:
    return _term(board, board.groups[g, SLOT], board.groups[g, LEVEL], board.spent[g])


@kernel
def _mean(board: Board, slot: int, change: float) -> float:
    root = max(board.sums[slot] + change, board.sums[slot] * 1e-14, _TINY)
    for _ in range(board.squarings):
        root = math.sqrt(root)
    return float(root / board.scales[slot])


@kernel
def _agree(board: Board, s: int, first: float, t: int, second: float, allowance: float) -> bool:
    """Change the sums of slots `s` and `t`, unless that lengthens the step by over `allowance`."""
    if s == t:
        first, second = first + second, 0.0
    mean_s = _mean(board, s, first)
    mean_t = board.means[t] if s == t else _mean(board, t, second)
    if not mean_s - board.means[s] + mean_t - board.means[t] <= allowance:
        return False
    board.means[t], board.sums[t] = mean_t, max(board.sums[t] + second, _TINY)
    board.means[s], board.sums[s] = mean_s, max(board.sums[s] + first, _TINY)
    return True


@kernel
def _put(board: Board, item: int, g: int) -> None:
    groups, level = board.groups, board.groups[g, LEVEL]
    head = groups[g, HEAD] if groups[g, COUNT] else item
    board.following[item] = board.following[head] if groups[g, COUNT] else item
    board.following[head], board.group_of[item], groups[g, HEAD] = item, g, item
    groups[g, LOAD] += board.loads[item, level]
    groups[g, COUNT] += 1
    board.spent[g] += board.times[item, level]


@kernel
def _take(board: Board, g: int) -> int:
    """Take out the item after the group's head."""
    groups, level, head = board.groups, board.groups[g, LEVEL], board.groups[g, HEAD]
    item = board.following[head]
    board.following[head] = board.following[item]
    groups[g, LOAD] -= board.loads[item, level]
    groups[g, COUNT] -= 1
    board.spent[g] -= board.times[item, level]
    return int(item)


@kernel
def fill(board: Board) -> None:
    """Work out the totals afresh from `group_of`, and the groups' levels and slots."""
    for g in range(len(board.groups)):
        board.groups[g, LOAD] = board.groups[g, COUNT] = board.spent[g] = 0
    for item in range(len(board.group_of)):
        _put(board, item, board.group_of[item])
    for slot in range(len(board.sums)):
        board.sums[slot], board.scales[slot] = _TINY, 1e30
    board.unused[-1] = 0
    for g in range(len(board.groups)):
        if board.groups[g, COUNT]:
            slot = board.groups[g, SLOT]
            board.scales[slot] = min(board.scales[slot], 1 / max(board.spent[g], 1e-30))
        else:
            board.unused[board.unused[-1]] = g
            board.unused[-1] += 1
    for g in range(len(board.groups)):
        if board.groups[g, COUNT]:
            board.sums[board.groups[g, SLOT]] += _own_term(board, g)
    for slot in range(len(board.sums)):
        board.means[slot] = _mean(board, slot, 0.0)


@kernel
def _trade(
    board: Board, i: int, j: int, giving: int, taking: int, allowance: float, held: Int64s
) -> None:
    """Trade the `giving` items after `i` in its group for the `taking` items after `j` in its."""
    groups, a, b = board.groups, board.group_of[i], board.group_of[j]
    count_a, count_b = groups[a, COUNT] - giving + taking, groups[b, COUNT] + giving - taking
    if giving > groups[a, COUNT] or taking > groups[b, COUNT] or min(count_a, count_b) < 1:
        return
    level_a, level_b = groups[a, LEVEL], groups[b, LEVEL]
    load_a, load_b, time_a, time_b = (
        groups[a, LOAD],
        groups[b, LOAD],
        board.spent[a],
        board.spent[b],
    )
    item = i
    for at in range(giving + taking):
        item = j if at == giving else item
        held[at], sign = item, 1 if at < giving else -1
        load_a, time_a = (
            load_a - sign * board.loads[item, level_a],
            time_a - sign * board.times[item, level_a],
        )
        load_b, time_b = (
            load_b + sign * board.loads[item, level_b],
            time_b + sign * board.times[item, level_b],
        )
        item = board.following[item]
    if max(load_a, load_b) > board.capacity or max(count_a, count_b) > board.max_items:
        return
    s, t = groups[a, SLOT], groups[b, SLOT]
    first = _term(board, s, level_a, time_a) - _own_term(board, a)
    if _agree(
        board, s, first, t, _term(board, t, level_b, time_b) - _own_term(board, b), allowance
    ):
        for at in range(giving + taking):
            g = a if at < giving else b
            while board.following[groups[g, HEAD]] != held[at]:
                groups[g, HEAD] = board.following[groups[g, HEAD]]
            _take(board, g)
        for at in range(giving + taking):
            _put(board, held[at], b if at < giving else a)


@kernel
def _swap_slots(board: Board, a: int, b: int, allowance: float) -> None:
    s, t, level = board.groups[a, SLOT], board.groups[b, SLOT], board.groups[a, LEVEL]
    first = _term(board, s, level, board.spent[b]) - _own_term(board, a)
    if _agree(
        board, s, first, t, _term(board, t, level, board.spent[a]) - _own_term(board, b), allowance
    ):
        board.groups[a, SLOT], board.groups[b, SLOT] = t, s


@kernel
def _merge(board: Board, a: int, b: int, allowance: float) -> None:
    groups, level, slot = board.groups, board.groups[a, LEVEL] + 1, board.groups[a, SLOT]
    load, time = 0, 0.0
    for g in (a, b):
        item = groups[g, HEAD]
        for _ in range(groups[g, COUNT]):
            load, time = load + board.loads[item, level], time + board.times[item, level]
            item = board.following[item]
    change = _term(board, slot, level, time) - _own_term(board, a) - _own_term(board, b)
    fits = load <= board.capacity and groups[a, COUNT] + groups[b, COUNT] <= board.max_items
    if fits and _agree(board, slot, change, slot, 0.0, allowance):
        while groups[b, COUNT]:
            _put(board, _take(board, b), a)
        groups[a, LEVEL], groups[a, LOAD], board.spent[a] = level, load, time
        board.unused[board.unused[-1]] = b
        board.unused[-1] += 1


@kernel
def _split(board: Board, first: int, allowance: float, held: Int64s) -> None:
    """Deal a group's items, from `first` on, each to the half with fewer tokens."""
    groups, a = board.groups, board.group_of[first]
    level, slot, count = groups[a, LEVEL] - 1, groups[a, SLOT], groups[a, COUNT]
    load_a = load_b = 0
    time_a = time_b = 0.0
    item = first
    for at in range(count):
        if at == 0 or (at > 1 and load_a <= load_b):
            load_a, time_a, held[at] = (
                load_a + board.loads[item, level],
                time_a + board.times[item, level],
                item,
            )
        else:
            load_b, time_b, held[at] = (
                load_b + board.loads[item, level],
                time_b + board.times[item, level],
                ~item,
            )
        item = board.following[item]
    change = (
        _term(board, slot, level, time_a) + _term(board, slot, level, time_b) - _own_term(board, a)
    )
    if max(load_a, load_b) <= board.capacity and _agree(board, slot, change, slot, 0.0, allowance):
        board.unused[-1] -= 1
        b = board.unused[board.unused[-1]]
        for g in (a, b):
            groups[g, LEVEL], groups[g, SLOT] = level, slot
            groups[g, LOAD] = groups[g, COUNT] = board.spent[g] = 0
        for item in held[:count]:
            _put(board, item if item >= 0 else ~item, a if item >= 0 else b)


@kernel
def anneal(board: Board, moves: int, heat: float, seed: int, held: Int64s) -> None:
    """A move may lengthen the step by a random amount of about `heat`."""
    groups, count = board.groups, len(board.group_of)
    for _ in range(moves):
        seed = draw(seed)
        i, kind = below(seed, count), seed & 15
        seed = draw(seed)
        i >>= seed >> 4 & 3  # the long items matter most
        j = below(seed, count)
        if seed & 1:  # an item of about the same length
            j = min(max(i + (j - count // 2 >> (seed >> 1 & 7)), 0), count - 1)
        seed = draw(seed)
        chance = seed / PERIOD
        allowance = heat * chance * chance * chance * 4
        a, b = board.group_of[i], board.group_of[j]
        level = groups[a, LEVEL]
        if kind == 0:
            if level and board.doubles[level - 1] and groups[a, COUNT] > 1:
                _split(board, i, allowance, held)
        elif a == b:
            continue
        elif kind > 3 or level != groups[b, LEVEL]:
            giving, taking = 1 + (kind > 11), (kind > 5) + (kind > 14)
            _trade(board, i, j, giving, taking, allowance, held)
        elif groups[a, SLOT] != groups[b, SLOT]:
            _swap_slots(board, a, b, allowance)
        elif board.doubles[level]:
            _merge(board, a, b, allowance)
