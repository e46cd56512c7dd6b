"""Finds which sequences begin alike, reading their tokens where they lie.

A token belongs to the first sequence that has it. A sequence's *parent* owns the last token that
it shares, and `shared` says how many those are.
"""

import numpy as np

from packing._core.types import Int64s
from packing._kernels.jit import allocating_kernel, kernel, word_at

_BLOCK = 256  # words that are compared without a branch


@kernel
def _equal_words(a: int, b: int, most: int) -> int:
    at = 0
    while at + _BLOCK <= most:
        different = 0
        for word in range(at, at + _BLOCK):
            different |= word_at(a, word) ^ word_at(b, word)
        if different:
            break
        at += _BLOCK
    while at < most and word_at(a, at) == word_at(b, at):
        at += 1
    return at


@kernel
def find_parents(
    addresses: Int64s,
    lengths: Int64s,
    width: int,
    first: int,
    table: Int64s,
    parents: Int64s,
    shared: Int64s,
) -> None:
    """Add the sequences from `first` on, whose tokens are `width` bytes each.

    `table` hashes a branch (its parent, depth and first token) to its sequence, or to -1.
    """
    words, mask = width // 4, len(table) - 1
    for s in range(first, len(lengths)):
        parent, depth = -1, 0
        while depth < lengths[s]:
            token = addresses[s] + depth * width
            key = word_at(token, 0) * 1_000_003 + word_at(token, words - 1) * 8191
            key = (key + parent * 524_287 + depth * 131_071) & 0x7FFFFFFF
            slot = key * 1_540_483_477 >> 24 & mask
            branch = table[slot]
            while branch >= 0 and not (
                parents[branch] == parent
                and shared[branch] == depth
                and _equal_words(token, addresses[branch] + depth * width, words) == words
            ):
                slot = slot + 1 & mask
                branch = table[slot]
            if branch < 0:
                table[slot] = s
                break
            most = (min(lengths[s], lengths[branch]) - depth) * words
            depth += _equal_words(token, addresses[branch] + depth * width, most) // words
            parent = branch
        parents[s], shared[s] = parent, depth


@allocating_kernel
def find_owners(parents: Int64s, shared: Int64s) -> int:
    """Replace each parent with the ancestor that owns the last shared token.

    Returns a sequence that is its own ancestor, or -1. Jump pointers keep each climb logarithmic.
    """
    count = len(parents)
    heights, jumps = np.empty(count, np.int64), np.empty(count, np.int64)
    stack = np.empty(count, np.int64)
    for s in range(count):
        heights[s] = -1
    for start in range(count):
        waiting, s = 0, start
        while s >= 0 and heights[s] == -1:
            stack[waiting], heights[s] = s, -2
            waiting += 1
            s = parents[s]
        if s >= 0 and heights[s] == -2:
            return int(s)
        for at in range(waiting - 1, -1, -1):
            s = stack[at]
            owner = parents[s] if shared[s] else -1
            while owner >= 0 and shared[owner] >= shared[s]:
                owner = jumps[owner] if shared[jumps[owner]] >= shared[s] else parents[owner]
            parents[s], heights[s], jumps[s] = owner, 0, s
            if owner >= 0:
                far = jumps[owner]
                even = heights[owner] - heights[far] == heights[far] - heights[jumps[far]]
                heights[s], jumps[s] = heights[owner] + 1, jumps[far] if even else owner
    return -1


@kernel
def walk(children: Int64s, firsts: Int64s, stack: Int64s, order: Int64s) -> None:
    """List the sequences depth first. Those of `s` are `children[firsts[s + 1]:firsts[s + 2]]`."""
    height, s = 0, -1
    for place in range(len(order)):
        for at in range(firsts[s + 2] - 1, firsts[s + 1] - 1, -1):
            stack[height] = children[at]
            height += 1
        height -= 1
        s = order[place] = stack[height]
