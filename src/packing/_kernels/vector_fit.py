"""The four placement rules, for bins with room in several dimensions.

No one order of the bins finds the one to use. So the open bins stand in a treap, where each node
knows the most room below it in every dimension, and the bin below it that the rule likes best. A
search skips a subtree that has too little room or nothing better. Best-fit and worst-fit order the
treap by tokens, which takes O(log N) an item in two dimensions. First-fit orders it along a Z-curve
through all dimensions, so that bins with like room stand together. Bin `b` is node `b + 1`.
"""

from typing import NamedTuple

import numpy as np

from packing._core.types import Int64s, Rows, UInt32s
from packing._kernels.jit import kernel
from packing._kernels.rng import random_order

NEXT, FIRST, BEST, WORST = range(4)
_LEFT, _RIGHT, _PRIORITY, _KEY, _RANK, _LEADER, _ROOM = range(7)
_ITEMS_A_CALL = 2**17  # between these, Ctrl-C gets through


class _Treap(NamedTuple):
    nodes: Rows  # the columns above, then the room and the most room below, by dimension
    path: Int64s
    limits: Int64s
    least: Int64s  # a bin with less room than this is closed
    rule: int


def vector_fit(
    demands: Rows, limits: Int64s, rule: int, bin_of: UInt32s, openings: Int64s | None = None
) -> int:
    """`demands` has a row per item, with the tokens first. Returns the number of bins.

    A bin that item `i` opens has room for `openings[i]` in that first dimension, if given.
    """
    count = len(demands)
    nodes = np.zeros((count + 1, _ROOM + 2 * len(limits)), np.int64)
    nodes[0, _ROOM:] = -1
    treap = _Treap(nodes, np.empty(count + 2, np.int64), limits, demands.min(axis=0), rule)
    priorities = random_order(min(count, 2**16), 0)
    bins, openings = 0, limits[:1].repeat(count) if openings is None else openings
    for at in range(0, count, _ITEMS_A_CALL):
        part = slice(at, at + _ITEMS_A_CALL)
        bins = _place(treap, demands[part], openings[part], priorities, bins, bin_of[part])
    return bins


@kernel
def _ahead(nodes: Rows, column: int, a: int, b: int) -> bool:
    return bool(2 * (nodes[b, column] - nodes[a, column]) + (a < b) > 0)


@kernel
def _covers(nodes: Rows, node: int, column: int, demand: Int64s) -> bool:
    covered = True
    for d in range(len(demand)):
        covered &= nodes[node, column + d] >= demand[d]
    return covered


@kernel
def _summarise(nodes: Rows, path: Int64s, dimensions: int) -> None:
    """Work out again what the nodes on `path` know, from the last up."""
    for at in range(len(path) - 1, -1, -1):
        node = leader = path[at]
        left, right = nodes[node, _LEFT], nodes[node, _RIGHT]
        for room in range(_ROOM, _ROOM + dimensions):
            most = room + dimensions
            nodes[node, most] = max(nodes[node, room], nodes[left, most], nodes[right, most])
        for child in (left, right):
            if child and _ahead(nodes, _RANK, nodes[child, _LEADER], leader):
                leader = nodes[child, _LEADER]
        nodes[node, _LEADER] = leader


@kernel
def _insert(nodes: Rows, path: Int64s, node: int, dimensions: int) -> None:
    """The root hangs on the left of node 0."""
    above, side, depth = 0, _LEFT, 0
    at = nodes[0, _LEFT]
    while at and nodes[at, _PRIORITY] > nodes[node, _PRIORITY]:
        above = path[depth] = at
        side = _LEFT if _ahead(nodes, _KEY, node, at) else _RIGHT
        at = nodes[above, side]
        depth += 1
    nodes[above, side] = path[depth] = node
    depth += 1
    low, low_side, high, high_side = node, _LEFT, node, _RIGHT
    while at:
        path[depth] = at
        depth += 1
        if _ahead(nodes, _KEY, at, node):
            nodes[low, low_side] = at
            low, low_side, at = at, _RIGHT, nodes[at, _RIGHT]
        else:
            nodes[high, high_side] = at
            high, high_side, at = at, _LEFT, nodes[at, _LEFT]
    nodes[low, low_side] = nodes[high, high_side] = 0
    _summarise(nodes, path[:depth], dimensions)


@kernel
def _remove(nodes: Rows, path: Int64s, node: int, dimensions: int) -> None:
    above, side, depth = 0, _LEFT, 0
    while nodes[above, side] != node:
        above = path[depth] = nodes[above, side]
        side = _LEFT if _ahead(nodes, _KEY, node, above) else _RIGHT
        depth += 1
    low, high = nodes[node, _LEFT], nodes[node, _RIGHT]
    while low and high:
        if nodes[low, _PRIORITY] > nodes[high, _PRIORITY]:
            nodes[above, side] = low
            above, side, low = low, _RIGHT, nodes[low, _RIGHT]
        else:
            nodes[above, side] = high
            above, side, high = high, _LEFT, nodes[high, _LEFT]
        path[depth] = above
        depth += 1
    nodes[above, side] = low + high
    _summarise(nodes, path[:depth], dimensions)


@kernel
def _find(nodes: Rows, stack: Int64s, demand: Int64s) -> int:
    """The node that the rule likes best of those that have room, or 0."""
    best, height = 0, 1
    stack[0] = nodes[0, _LEFT]
    while height:
        height -= 1
        node = stack[height]
        leader = nodes[node, _LEADER]
        if not _covers(nodes, node, _ROOM + len(demand), demand):
            continue
        if best and not _ahead(nodes, _RANK, leader, best):
            continue
        if _covers(nodes, leader, _ROOM, demand):
            best = leader
            continue
        if _covers(nodes, node, _ROOM, demand) and (not best or _ahead(nodes, _RANK, node, best)):
            best = node
        first, second = nodes[node, _LEFT], nodes[node, _RIGHT]
        if _ahead(nodes, _RANK, nodes[second, _LEADER], nodes[first, _LEADER]):
            first, second = second, first
        stack[height], stack[height + 1] = second, first
        height += 2
    return best


@kernel
def _z_key(room: Int64s, limits: Int64s) -> int:
    bits = min(60 // len(limits), 12)
    key = 0
    for d in range(len(limits)):
        cell = (room[d] << bits) // (limits[d] + 1)
        for bit in range(bits):
            key |= (cell >> bit & 1) << (bit * len(limits) + d)
    return int(key)


@kernel
def _place(
    treap: _Treap, demands: Rows, openings: Int64s, priorities: Int64s, bins: int, bin_of: UInt32s
) -> int:
    nodes, path, dimensions = treap.nodes, treap.path, len(treap.limits)
    for i in range(len(demands)):
        if treap.rule == NEXT:
            node = bins * _covers(nodes, bins, _ROOM, demands[i])
        else:
            node = _find(nodes, path, demands[i])
            if node:
                _remove(nodes, path, node, dimensions)
        if not node:
            node = bins = bins + 1
            nodes[node, _PRIORITY] = priorities[node % len(priorities)] << 32 | node
            for d in range(dimensions):
                nodes[node, _ROOM + d] = treap.limits[d] if d else openings[i]
        bin_of[i] = node - 1
        room = nodes[node, _ROOM : _ROOM + dimensions]
        for d in range(dimensions):
            room[d] -= demands[i, d]
        if treap.rule == NEXT or not _covers(nodes, node, _ROOM, treap.least):
            continue
        if treap.rule == FIRST:
            nodes[node, _KEY] = _z_key(room, treap.limits)
        else:
            nodes[node, _KEY] = nodes[node, _RANK] = room[0] if treap.rule == BEST else -room[0]
        _insert(nodes, path, node, dimensions)
    return bins
