"""Runs the annealing, and keeps the best plan that it meets."""

import math
from typing import NamedTuple

import numpy as np

from packing._context.groups import CROWD, Group, Sharding
from packing._core.loads import max_by
from packing._core.types import Int64s
from packing._kernels.regrouping import COUNT, LEVEL, SLOT, Board, anneal, fill
from packing._kernels.rng import PERIOD

_ROUNDS = 60
_BASE_MOVES, _MOVES_AN_ITEM, _MOST_MOVES_A_CALL = 1_000_000, 400, 4_000_000
_CLOSE_ENOUGH = 1.001
_HEAT, _COOLING = 0.15, 0.1  # at first, in an item's mean share of the step; lost in each round
_SQUARINGS = range(4, 9)  # the power mean comes ever closer to the maximum


class Grouping(NamedTuple):
    group_of: Int64s  # by item
    levels: Int64s  # by group, as are the slots
    slots: Int64s


def annealed(sharding: Sharding, plan: list[list[Group]], best_possible: float) -> Grouping:
    count, sizes = len(sharding.loads), np.array(sharding.sizes)
    group_of, groups = np.empty(count, np.int64), np.zeros((count, 5), np.int64)
    for g, (slot, group) in enumerate(
        (slot, group) for slot, own in enumerate(plan) for group in own
    ):
        group_of[group.items], groups[g, LEVEL], groups[g, SLOT] = g, group.level, slot
    scales, sums, means = np.empty((3, len(plan)))
    board = Board(
        loads=sharding.loads,
        times=sharding.times / (best_possible or 1),
        shares=sizes / sharding.ranks,
        doubles=np.append(sizes[1:] == 2 * sizes[:-1], 0).astype(np.int64),
        capacity=sharding.capacity,
        max_items=sharding.max_items,
        group_of=group_of,
        following=np.empty_like(group_of),
        groups=groups,
        spent=np.empty(count),
        unused=np.empty(count + 1, np.int64),
        scales=scales,
        sums=sums,
        means=means,
        squarings=_SQUARINGS[0],
    )
    budget = max(min(_BASE_MOVES, 500 * (count + 2) ** 2), _MOVES_AN_ITEM * count)
    rounds, held = max(_ROUNDS, budget // _MOST_MOVES_A_CALL), np.empty(count + 4, np.int64)
    best_time, heat = math.inf, _HEAT / count
    for turn in range(rounds + 1):
        board = board._replace(squarings=_SQUARINGS[len(_SQUARINGS) * turn // (rounds + 1)])
        fill(board)
        used = groups[:, COUNT] > 0
        time = math.fsum(max_by(groups[used, SLOT], board.spent[used], len(plan)))
        if time < best_time:
            best_time = time
            best = Grouping((used.cumsum() - 1)[group_of], groups[used, LEVEL], groups[used, SLOT])
        if best_time <= _CLOSE_ENOUGH or turn == rounds:
            break
        mates = int(groups[group_of, COUNT].sum()) // count  # a move may walk a whole group
        moves = budget // rounds // (1 + mates // CROWD)
        anneal(board, moves, heat, 48_271 * (turn + 1) ** 3 % PERIOD, held)
        heat *= 1 - _COOLING * _ROUNDS / rounds
    return best
