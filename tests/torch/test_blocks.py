"""A tree from hashes of blocks never counts fewer tokens than the real one, and few more."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from packing import PrefixTree
from packing.torch._step.blocks import hash_blocks, tree_of

ROWS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=7)


@given(ROWS, st.integers(1, 5), st.data())
def test_against_the_tree_of_the_tokens(rows, size, data):
    blocks = [hash_blocks(np.array(row), size) for row in rows]
    tree = tree_of(blocks, list(map(len, rows)), size)
    chosen = data.draw(st.lists(st.sampled_from(range(len(rows))), min_size=1, unique=True))
    exact = PrefixTree(rows).tokens(chosen)
    assert exact <= tree.tokens(chosen) <= exact + (size - 1) * (len(chosen) - 1)
