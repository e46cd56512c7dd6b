"""The order in which `whole_groups` hands verl a step's rows."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("verl")
from packing.verl._grouping import grouped_order

pytestmark = pytest.mark.verl


def mini_batches(prompts, lengths, size, ranks, seed=0):
    order = grouped_order(prompts, lengths, mini_batch_size=size, ranks=ranks, seed=[seed])
    assert sorted(order) == list(range(len(prompts)))
    return np.reshape(order, (ranks, -1, size // ranks)).transpose(1, 0, 2).reshape(-1, size)


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=12), st.sampled_from([1, 2, 4]), st.randoms()
)
def test_few_groups_are_cut_and_equal_ones_never(sizes, ranks, random):
    for counts in (sizes, [4] * len(sizes)):
        prompts = [prompt for prompt, count in enumerate(counts) for _ in range(count)]
        prompts += [None] * (-len(prompts) % 8)
        random.shuffle(prompts)
        batches = mini_batches(prompts, [random.randint(1, 99) for _ in prompts], 8, ranks)
        places = Counter(x for rows in batches for x in {prompts[row] for row in rows} - {None})
        assert sum(places.values()) <= len(counts) + (2 * len(batches) if counts is sizes else 0)


def test_groups_that_arrive_by_length_are_not_trained_on_by_length():
    prompts = np.arange(512).repeat(4)
    for seed in range(3):
        means = (prompts + 1)[
            mini_batches(prompts.tolist(), (prompts + 1).tolist(), 128, 2, seed)
        ].mean(axis=1)
        assert means.std() < 0.25 * prompts.std()
