import pickle
import random

import numpy as np
import pyarrow as pa
import pytest
import torch

from packing import Cost, OversizeError, PackingError, PrefixTree, fewest_bins, schedule
from tests.conftest import jitted_only
from tests.packers.test_rules import random_sequences

pytestmark = pytest.mark.planners

SEQUENCES = [[1, 2, 3], [], [1, 2], [1, 2, 3], [1, 2, 4, 5], [9], []]


def prefixes(sequences):
    return {tuple(each[: end + 1]) for each in sequences for end in range(len(each))}


@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        lambda rows: [np.array(each, np.uint16) for each in rows],
        lambda rows: [np.array(each, np.int32).repeat(2)[::2] for each in rows],
        lambda rows: [torch.tensor(each, dtype=torch.int32) for each in rows],
        lambda rows: [np.array(each, f"i{4 << at % 2}") for at, each in enumerate(rows)],
        pa.array,
        lambda rows: pa.array([[7], *rows], pa.large_list(pa.int32()))[1:],
        lambda rows: pa.chunked_array([rows[:3], rows[3:]]),
    ],
)
def test_every_form_gives_one_tree(form):
    tree = PrefixTree(form(SEQUENCES))
    assert (len(tree), tree.tokens(), tree.lengths.tolist()) == (7, 6, [3, 0, 2, 3, 4, 1, 0])
    assert fewest_bins(tree, 5) == fewest_bins(PrefixTree(SEQUENCES), 5)


def test_rows_of_a_matrix():
    assert PrefixTree(torch.tensor([[1, 2], [1, 3]])).tokens() == 3
    assert PrefixTree(np.array([[1, 1], [2, 3]]).T).tokens() == 3
    assert PrefixTree([]).tokens() == 0


def tokens_and_layouts_match_a_set_of_prefixes(rng):
    sequences = random_sequences(rng, rng.randint(1, 14), rng.choice([3, 12, 90]))
    tree = pickle.loads(pickle.dumps(PrefixTree(sequences)))
    chosen = rng.sample(range(len(tree)), rng.randint(0, len(tree)))
    distinct = prefixes(sequences[index] for index in chosen)
    row = tree.layout(chosen)
    assert tree.tokens(chosen) == len(row) == len(distinct)

    held = [
        tuple(sequences[s][: at + 1])
        for s, at in zip(row.sample_ids, row.position_ids, strict=True)
    ]
    assert set(held) == distinct
    for index, path in zip(chosen, row.paths, strict=True):
        assert [held[at] for at in path] == sorted(prefixes([sequences[index]]))
    for run in range(len(row.cu_seqlens_q) - 1):
        keys = row.key_indices[slice(*row.cu_seqlens_k[run : run + 2])].tolist()
        for query in range(*row.cu_seqlens_q[run : run + 2]):
            seen = keys[: len(keys) - (row.cu_seqlens_q[run + 1] - 1 - query)]
            assert [held[key] for key in seen] == sorted(prefixes([held[query]]))


def parents_give_the_tree_of_the_tokens(rng):
    count, sequences, parents, shared = rng.randint(1, 14), [], [], []
    for index in range(count):
        parents.append(rng.randint(-1, index - 1))
        above = [*sequences, []][parents[-1]]
        shared.append(rng.randint(0, len(above)))
        sequences.append(above[: shared[-1]] + [index] * rng.randint(0, 4))
    order = rng.sample(range(count), count)  # a parent may come after its child
    tree = PrefixTree.from_parents(
        [len(sequences[at]) for at in order],
        [order.index(parents[at]) if parents[at] >= 0 else -1 for at in order],
        [shared[at] for at in order],
    )
    chosen = rng.sample(range(count), rng.randint(0, count))
    assert tree.tokens(chosen) == len(prefixes(sequences[order[at]] for at in chosen))


def a_distinct_token_costs_by_its_depth(rng):
    sequences, cost = random_sequences(rng, 12, 10), Cost(3, 1, window=rng.choice([None, 4]))
    plan = schedule(PrefixTree(sequences), 20, ranks=2, cost=cost)
    for rank, costs in zip(plan, plan.costs, strict=True):
        depths = [[len(each) for each in prefixes(sequences[i] for i in items)] for items in rank]
        by_depth = np.diff(cost(range(11)), prepend=0)
        assert costs.tolist() == pytest.approx([by_depth[each].sum() for each in depths])


PROPERTIES = [
    tokens_and_layouts_match_a_set_of_prefixes,
    parents_give_the_tree_of_the_tokens,
    a_distinct_token_costs_by_its_depth,
]


@pytest.mark.parametrize("holds", PROPERTIES)
def test_on_random_trees(holds):
    for seed in range(60):
        holds(random.Random(seed))


def test_marks_keep_images_apart():
    sequences = [[1, 7, 7, 2]] * 4
    tree = PrefixTree(sequences, marks=[{1: "cat"}, {1: "dog"}, {1: "cat"}, None])
    assert (tree.tokens([0, 2]), tree.tokens([0, 1]), tree.tokens()) == (4, 7, 10)


@jitted_only
def test_any_depth():
    count = 100_000
    chain = PrefixTree.from_parents(np.arange(count) + 1, np.arange(count) - 1, np.arange(count))
    assert fewest_bins(chain, count).loads.tolist() == [count]
    comb = PrefixTree([np.append(np.zeros(at, int), 1) for at in range(3000)])
    assert comb.tokens() == 5999
    schedule(comb, 3500, ranks=2).validate()


def test_groups_stay_whole_when_that_costs_no_bin():
    sequences = [[group] * 50 + [100 + each] * 5 for each in range(8) for group in range(8)]
    plan = schedule(PrefixTree(sequences), 180, ranks=4)
    assert (plan.loads.tolist(), plan.saved_tokens) == ([[180]] * 4, 8 * 7 * 50)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PrefixTree([3, 4]), "item 0 of sequences is 3, .* use PrefixTree.from_parents"),
        (lambda: PrefixTree([[1], [1.5]]), "item 1 of sequences"),
        (lambda: PrefixTree([[1], "ab"]), "item 1 of sequences"),
        (lambda: PrefixTree([[[1, 2]]]), "not a flat sequence"),
        (lambda: PrefixTree(pa.array([[1], None])), "item 1 of sequences"),
        (lambda: PrefixTree(pa.array([[1], [2, None]])), "item 1 of sequences"),
        (lambda: PrefixTree(np.array(5)), "sequences is"),
        (lambda: PrefixTree([[1]], marks=5), "marks is 5"),
        (lambda: PrefixTree([[1]], marks=[{0: ("a", [1])}]), "item 0 of marks has the key"),
        (lambda: PrefixTree([[1]], marks=[{0: ("a", torch.ones(1))}]), "has the key"),
        (lambda: PrefixTree([[1]], marks=[{1: "a"}]), "a position in item 0 of marks is 1"),
        (lambda: PrefixTree.from_parents([3, 3], [-1, 2], [0, 1]), "item 1 of parents is 2"),
        (lambda: PrefixTree.from_parents([3, 5], [-1, 0], [0, 4]), "past its parent's length"),
        (lambda: PrefixTree.from_parents([5, 3], [-1, 0], [0, 4]), "past its own length"),
        (lambda: PrefixTree.from_parents([3], [-1], [1]), "it has no parent"),
        (lambda: PrefixTree.from_parents([3, 3], [1, 0], [1, 1]), "leads back to that item"),
        (lambda: PrefixTree([[1]]).tokens([1]), "has the index 1"),
        (lambda: PrefixTree([[1]]).layout([0, 0]), "more than once"),
        (
            lambda: schedule(PrefixTree([[1]]), 5, cost=[1.0]),
            "PrefixTree cannot be combined with one cost an item",
        ),
    ],
)
def test_faults_are_named(make, message):
    with pytest.raises(PackingError, match=message):
        make()


def test_a_sample_over_the_cap():
    with pytest.raises(OversizeError, match="item 4 has length 4"):
        fewest_bins(PrefixTree(SEQUENCES), 3)
