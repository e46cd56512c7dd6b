"""Finds what all ranks' rows share, from far fewer bytes than their tokens.

Every rank needs the prefix tree of the whole step. A hash of each token would be gigabytes for a
step of long rollouts, so ranks send one hash for each block of tokens. The tree then rounds each
shared prefix down to whole blocks, which can only overestimate a micro-batch's tokens.
"""

from collections.abc import Sequence

import numpy as np

from packing import PrefixTree
from packing._core.types import Int64s
from packing.torch._batch.hashing import mixed

_MOST_HASHES = 2**22  # for all ranks together. A smaller step has blocks of one token.


def block_size(tokens: int) -> int:
    """For a step of this many tokens on all ranks."""
    return max(-(-tokens // _MOST_HASHES), 1)


def hash_blocks(tokens: Int64s, size: int) -> Int64s:
    """One hash for each whole block."""
    if size == 1:
        return tokens
    blocks = tokens[: len(tokens) - len(tokens) % size].reshape(-1, size)
    places = np.broadcast_to(np.arange(size), blocks.shape)
    hashes: Int64s = mixed(blocks, [places, places]).sum(axis=1)
    return hashes


def tree_of(blocks: Sequence[Int64s], lengths: Sequence[int], size: int) -> PrefixTree:
    """The tree of rows with these hashes. A row's tokens past its last block are its own."""
    # A hash of its own ends each row, so that none is empty or lies wholly inside another.
    ended = [np.append(hashes, -1 - row) for row, hashes in enumerate(blocks)]
    layout = PrefixTree(ended).layout(np.arange(len(ended)))
    firsts = layout.cu_seqlens_q[:-1]
    order = layout.sample_ids[firsts]  # depth first, so each shares most with the one before it
    parents = np.full(len(ended), -1)
    shared = np.zeros(len(ended), np.int64)
    parents[order[1:]] = order[:-1]
    shared[order] = layout.position_ids[firsts] * size
    return PrefixTree.from_parents(lengths, parents, shared)
