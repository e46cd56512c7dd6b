"""`partition` and `schedule`."""

import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from packing import (
    Cost,
    InfeasibleError,
    OversizeError,
    PackingError,
    fewest_bins,
    partition,
    schedule,
)
from packing._balance.starts import by_differencing
from tests.conftest import jitted_only
from tests.support import naive
from tests.support.strategies import problems

pytestmark = [pytest.mark.uncompiled, pytest.mark.planners]

SQUARED = Cost(0, 1)
whole_items = problems(max_size=24, policies=("error", "alone", "drop"))
costs = st.sampled_from([None, SQUARED, Cost(10, 1), Cost(0, 0), Cost(1e-300, 1e200)])


def contents(bins, lengths):
    return sorted(sorted((lengths[i] for i in each), reverse=True) for each in bins)


def check_bins(bins, lengths, capacity, options):
    """The invariants again, without the library's help. Gives the number of pieces."""
    align = options.get("align", 1)
    pieces = naive.make_pieces(
        lengths, capacity, options.get("oversize", "error"), align, options.get("together")
    )
    groups = [{index for index, _, _ in piece} for piece in pieces]
    assert sorted(i for each in bins for i in each) == sorted(i for g in groups for i in g)
    assert all(any(group <= set(each) for each in bins) for group in groups)
    for each in bins:
        assert len(each) <= options.get("max_items", len(each))
        load = sum(naive.round_up(lengths[i], align) for i in each)
        assert load <= capacity or set(each) in groups
    return len(pieces)


@given(whole_items, costs, st.data())
def test_partition_succeeds_from_the_fewest_bins_up(problem, cost, data):
    lengths, capacity, options = problem
    fewest = fewest_bins(lengths, capacity, **options)
    assume(len(fewest))
    pieces = check_bins(fewest.tolist(), lengths, capacity, options)
    k = data.draw(st.just(len(fewest)) | st.integers(len(fewest), pieces))
    result = partition(lengths, k, capacity=capacity, cost=cost, **options)
    result.validate()
    check_bins(result.tolist(), lengths, capacity, options)
    assert len(result) == k
    assert all(result)
    assert 1 <= result.imbalance <= k + 1e-9
    for impossible in {fewest.lower_bound - 1, pieces + 1} - {0}:
        with pytest.raises(InfeasibleError, match="proven impossible"):
            partition(lengths, impossible, capacity=capacity, **options)


@given(st.integers(1, 40), st.integers(1, 9), st.randoms(use_true_random=True))
def test_partition_is_at_least_as_good_as_karmarkar_karp(count, k, rng):
    assume(k <= count)
    lengths = [rng.randint(1, 10**9) for _ in range(count)]
    loads = sorted(sum(lengths[i] for i in part) for part in naive.karmarkar_karp(lengths, k))
    ours = by_differencing(np.array(lengths), k, equal_size=False)
    assert sorted(np.bincount(ours, lengths)) == loads
    for capacity in (None, loads[-1]):
        assert partition(lengths, k, capacity=capacity).loads.max() <= loads[-1]


@given(whole_items, costs, st.integers(1, 6))
def test_equal_size(problem, cost, k):
    lengths, capacity, options = problem
    options.pop("together", None)
    try:
        result = partition(lengths, k, capacity=capacity, cost=cost, equal_size=True, **options)
    except InfeasibleError:
        assume(False)
    check_bins(result.tolist(), lengths, capacity, options)
    counts = [len(b) for b, load in zip(result, result.loads, strict=True) if load <= capacity]
    assert max(counts, default=0) - min(counts, default=0) <= 1


@given(
    whole_items,
    costs,
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(0, 3),
    st.sampled_from(["lockstep", "total"]),
    st.none() | st.integers(0, 2**64 - 1),
)
def test_schedule(problem, cost, ranks, multiple_of, least, objective, seed):
    lengths, capacity, options = problem
    settings = {"ranks": ranks, "multiple_of": multiple_of, "min_microbatches": least}
    settings.update(options, cost=cost, objective=objective, seed=seed)
    plan = schedule(lengths, capacity, shortfall="empty", **settings)
    plan.validate()
    bins = [each for rank in plan for each in rank]
    pieces = check_bins(bins, lengths, capacity, options)
    needed = max(-(-len(fewest_bins(lengths, capacity, **options)) // ranks), least)
    assert [len(rank) for rank in plan] == [naive.round_up(needed, multiple_of)] * ranks
    assert sum(map(bool, bins)) == min(pieces, len(bins))
    assert 1 <= plan.imbalance <= plan.lockstep + 1e-9
    assert plan.restore(plan.indices, fill=-1).tolist() == [
        i if rank >= 0 else -1 for i, rank in enumerate(plan.rank_of)
    ]
    assert pickle.loads(pickle.dumps(plan)) == plan
    if pieces >= len(bins):
        assert schedule(lengths, capacity, **settings) == plan
    else:
        with pytest.raises(InfeasibleError, match="shortfall='empty'"):
            schedule(lengths, capacity, **settings)


@given(whole_items, costs, st.integers(1, 4), st.randoms(use_true_random=True))
def test_subset_and_owners(problem, cost, ranks, rng):
    lengths, capacity, options = problem
    subset = sorted(rng.sample(range(len(lengths)), rng.randint(0, len(lengths))))
    settings = {"ranks": ranks, "cost": cost, "shortfall": "empty", **options}
    plan = schedule(lengths, capacity, subset=subset[::-1], **settings)
    plan.validate()
    inner = dict(settings)
    if "together" in options:
        inner["together"] = [options["together"][i] for i in subset]
    alone = schedule([lengths[i] for i in subset], capacity, **inner)
    assert plan.tolist() == [[[subset[i] for i in each] for each in rank] for rank in alone]
    assert plan.dropped.tolist() == [subset[i] for i in alone.dropped]

    settings.update(oversize="alone", seed=rng.choice([None, 1]))
    again = schedule(
        lengths, -(-capacity // 2), owners=plan.rank_of, subset=plan.rank_of >= 0, **settings
    )
    again.validate()
    assert again.rank_of.tolist() == plan.rank_of.tolist()


@pytest.mark.parametrize(
    ("lengths", "k", "options", "expected"),
    [
        ([8, 3, 3, 3, 3], 2, {"capacity": 11, "cost": SQUARED}, [[3, 3, 3], [8, 3]]),
        ([6, 6, 4, 4, 4], 2, {"capacity": 12}, [[4, 4, 4], [6, 6]]),
        ([2, 2, 2, 2], 3, {"capacity": 10}, [[2], [2], [2, 2]]),
        (np.array([50000, 50000, 10, 10], np.int32), 2, {"cost": SQUARED}, [[50000, 10]] * 2),
        ([13, 4, 5], 2, {"capacity": 10, "oversize": "alone"}, [[5, 4], [13]]),
        ([1, 2, 3, 4], 2, {"cost": [9, 1, 4, 4]}, [[1], [4, 3, 2]]),
    ],
)
def test_small_partitions(lengths, k, options, expected):
    assert contents(partition(lengths, k, **options), lengths) == expected


def test_an_item_limit_with_no_cap():
    with pytest.raises(InfeasibleError, match="proven impossible"):
        partition([1] * 5, 2, max_items=2)
    result = partition([2**48, 1, 1, 1, 1, 1], 2, max_items=3, together=[0, 1, 1, 2, 2, 3])
    assert list(map(len, result)) == [3, 3]


def test_counts():
    equal = partition([9, 8, 4, 3, 2, 1, 1], 3, equal_size=True)
    assert (sorted(map(len, equal)), equal.loads.max()) == ([2, 2, 3], 10)
    assert sorted(partition([0, 0, 0], 2).indices) == [0, 1, 2]
    assert schedule([9, 9, 9, 9, 2, 2], 10, multiple_of=3).num_microbatches == 6
    assert sorted(len(each) for (each,) in schedule([1] * 5, 64, ranks=4)) == [1, 1, 1, 2]
    with pytest.raises(InfeasibleError, match="proven impossible: there are 3 items"):
        schedule([9, 9, 9], 10, ranks=2)
    short = schedule([9, 9, 9], 10, ranks=2, shortfall="empty")
    assert sorted(short.loads.tolist()) == [[9, 0], [9, 9]]
    with pytest.raises(InfeasibleError, match="proven impossible: no split into 2 bins"):
        partition([9, 1, 3, 3, 3, 1], 2, capacity=10, equal_size=True)


def test_figures():
    plan = schedule(
        [6, 2, 5, 3, 99],
        6,
        ranks=2,
        owners=[0, 0, 1, 1, -1],
        oversize="drop",
        loss_tokens=[1, 2, 3, 0, 50],
    )
    assert plan.tolist() == [[[0], [1]], [[2], [3]]]
    assert (plan.lockstep, plan.imbalance) == (9 / 8, 1)
    assert (plan.total_tokens, plan.total_samples, plan.total_loss_tokens) == (16, 4, 6)
    assert (plan.dropped.tolist(), plan.lost_tokens) == ([4], 99)
    assert schedule([1], 1).total_loss_tokens is None
    assert schedule([5, 3], 16, align=4, cost=SQUARED).costs.tolist() == [[80]]


@jitted_only
def test_the_same_plan_in_another_process():
    """That one runs uncompiled, so the plan cannot depend on the processor's code either."""
    lengths = np.random.default_rng(0).lognormal(7, 1, 600).clip(1, 8000).astype(int).tolist()
    call = f"schedule({lengths}, 8192, ranks=8, cost=Cost(0.3, 1e-5)).fingerprint"
    output = subprocess.check_output(
        [sys.executable, "-c", f"from packing import *; print({call})"],
        env={**os.environ, "PYTHONHASHSEED": "7", "NUMBA_DISABLE_JIT": "1"},
        text=True,
    )
    assert output.strip() == schedule(lengths, 8192, ranks=8, cost=Cost(0.3, 1e-5)).fingerprint


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": [1, -1, 1]}, "item 1 of cost is -1"),
        ({"cost": np.array([1, 1, np.nan])}, "item 2 of cost is nan"),
        ({"cost": [1, "1", None]}, "item 1 of cost is '1'"),
        ({"cost": [1, 1]}, "cost has 2 values for 3 items"),
        ({"ranks": 0}, "ranks is 0"),
        ({"ranks": 10**7}, "from 1 to 1,000,000"),
        ({"multiple_of": 0}, "multiple_of is 0"),
        ({"min_microbatches": 10**12, "shortfall": "empty"}, "past the limit"),
        ({"objective": "fast"}, "objective is 'fast'"),
        ({"shortfall": "pad"}, "shortfall is 'pad'"),
        ({"oversize": "split"}, "choose from 'error', 'alone', 'drop'"),
        ({"loss_tokens": [1]}, "loss_tokens has 1 values for 3 items"),
        ({"subset": [0, 3]}, "subset has the index 3"),
        ({"subset": [1, 1]}, "more than once"),
        ({"subset": [True]}, "as a mask, has 1 values"),
        ({"owners": [0, 2, 0], "ranks": 2}, "item 1 of owners is 2"),
        ({"owners": [0, 0, 0], "ranks": 2}, "rank 1 owns 0 items"),
        ({"owners": [0, 1, 0], "ranks": 2, "together": [5, 5, 6]}, "another rank owns"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(PackingError, match=re.escape(message)):
        schedule([1, 2, 3], 10, **options)


def test_errors_in_a_subset_name_the_callers_index():
    with pytest.raises(OversizeError) as caught:
        schedule([99, 1, 50], 10, subset=[1, 2])
    assert caught.value.index == 2
