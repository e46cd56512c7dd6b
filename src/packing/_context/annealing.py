"""Runs the annealing, and keeps the best plan that it meets.

A large plan is annealed in parts, each a random choice of slots that is drawn anew in every round.
A part fits the cache, and its moves find partners as often as those of a small plan do.
"""

import math
from typing import NamedTuple

import numpy as np

from packing._context.groups import CROWD, Group, Sharding
from packing._core.loads import max_by, members, sum_by
from packing._core.types import FloatRows, Int64s
from packing._kernels.regrouping import COUNT, HEAD, LEVEL, SLOT, Board, anneal, fill
from packing._kernels.rng import PERIOD, random_order

_ROUNDS = 60
_BASE_MOVES, _MOVES_AN_ITEM, _MOST_MOVES_A_CALL = 1_000_000, 400, 4_000_000
_ITEMS_A_PART, _SLOTS_A_PART = 4096, 8  # at least
_CLOSE_ENOUGH = 1.001
_HEAT, _COOLING = 0.15, 0.1  # at first, in an item's mean share of the step; lost in each round
_SQUARINGS = range(4, 9)  # the power mean comes ever closer to the maximum


class Grouping(NamedTuple):
    group_of: Int64s  # by item
    levels: Int64s  # by group, as are the slots
    slots: Int64s


def annealed(sharding: Sharding, plan: list[list[Group]], best_possible: float) -> Grouping:
    count, times = len(sharding.loads), sharding.times / (best_possible or 1)
    head_of, level_of, slot_of = state = np.empty((3, count), np.int64)  # a head names its group
    for slot, planned in enumerate(plan):
        for group in planned:
            state[:, group.items] = [[group.items[0]], [group.level], [slot]]
    parts = max(min(count // _ITEMS_A_PART, len(plan) // _SLOTS_A_PART), 1)
    budget = max(min(_BASE_MOVES, 500 * (count + 2) ** 2), _MOVES_AN_ITEM * count)
    rounds = max(_ROUNDS, budget // parts // _MOST_MOVES_A_CALL)
    held = np.empty(count + 4, np.int64)
    place = np.empty(count, np.int64)  # by item: its index within its part
    best_time, heat = math.inf, _HEAT / count
    for turn in range(rounds + 1):
        spent = sum_by(head_of, times[np.arange(count), level_of], count)
        if (time := math.fsum(max_by(slot_of, spent, len(plan)))) < best_time:
            best_time, best = time, state.copy()
        if best_time <= _CLOSE_ENOUGH or turn == rounds:
            break
        slot_of[:] = random_order(len(plan), turn)[slot_of]
        squarings = _SQUARINGS[len(_SQUARINGS) * turn // (rounds + 1)]
        for part, own in enumerate(members(slot_of % parts)):
            place[own] = np.arange(len(own))
            board = _board(sharding, own, times[own], -(-(len(plan) - part) // parts), squarings)
            groups, group_of = board.groups, board.group_of
            group_of[:] = place[head_of[own]]
            groups[group_of, LEVEL], groups[group_of, SLOT] = level_of[own], slot_of[own] // parts
            fill(board)
            mates = int(groups[group_of, COUNT].sum()) // len(own)  # a move may walk a whole group
            moves = budget * len(own) // count // rounds // (1 + mates // CROWD)
            anneal(board, moves, heat, 48_271 * (turn * parts + part + 1) ** 3 % PERIOD, held)
            head_of[own], level_of[own] = own[groups[group_of, HEAD]], groups[group_of, LEVEL]
            slot_of[own] = groups[group_of, SLOT] * parts + part
        heat *= 1 - _COOLING * _ROUNDS / rounds
    heads, numbers = np.unique(best[0], return_inverse=True)
    return Grouping(numbers, best[1, heads], best[2, heads])


def _board(sharding: Sharding, own: Int64s, times: FloatRows, slots: int, squarings: int) -> Board:
    """For the items `own`, with their groups still to fill in."""
    count, sizes = len(own), np.array(sharding.sizes)
    scales, sums, means = np.empty((3, slots))
    return Board(
        loads=sharding.loads[own],
        times=times,
        shares=sizes / sharding.ranks,
        doubles=np.append(sizes[1:] == 2 * sizes[:-1], 0).astype(np.int64),
        capacity=sharding.capacity,
        max_items=sharding.max_items,
        group_of=np.empty(count, np.int64),
        following=np.empty(count, np.int64),
        groups=np.zeros((count, 5), np.int64),
        spent=np.empty(count),
        unused=np.empty(count + 1, np.int64),
        scales=scales,
        sums=sums,
        means=means,
        squarings=squarings,
    )
