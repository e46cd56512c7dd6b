import pickle
import random

import numpy as np
import pytest

from packing import Cost, InfeasibleError, OversizeError, PackingError, context_schedule, schedule
from packing.compat.megatron import DefaultDynamicCPScheduler
from tests.conftest import UNJITTED, jitted_only
from tests.support import naive

pytestmark = pytest.mark.planners


def padded(length, size, align=1):
    return naive.round_up(length, int(np.lcm(align, 2 * size if size > 1 else 1)))


def plans_keep_the_contract(rng):
    ranks, capacity = rng.choice([1, 2, 3, 4, 6, 8, 12, 24]), rng.choice([8, 30, 100])
    sizes = [each for each in sorted({1, 2, 4, 8, ranks}) if ranks % each == 0]
    low, high = sorted(rng.choices(sizes, k=2)) if rng.random() < 0.4 else (1, ranks)
    align, multiple, price = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2]), rng.choice([0, 5])
    longest = capacity * high // rng.choice([1, 2, 8])
    lengths = [
        rng.randint(0, rng.choice([longest, capacity // 2])) for _ in range(rng.randint(1, 30))
    ]
    settings = {"ranks": ranks, "min_cp": low, "max_cp": high, "multiple_of": multiple}
    settings.update(align=align, cost=Cost(7, 1), communication=price, oversize="drop")
    most = settings["max_items"] = rng.choice([None, None, 3])
    try:
        plan = context_schedule(lengths, capacity, **settings)
    except InfeasibleError:
        # Only a lack of items may stand in the way.
        context_schedule(lengths + [0] * 40 * ranks, capacity, **{**settings, "max_items": None})
        return
    plan.validate()
    assert (
        pickle.loads(pickle.dumps(plan)) == plan == context_schedule(lengths, capacity, **settings)
    )
    assert plan.num_microbatches % multiple == 0

    seen, step = [], 0
    for at, slot in enumerate(zip(*plan, strict=True)):
        times = []
        for rank, items in enumerate(slot):
            group = [peer for peer in range(ranks) if slot[peer] == items]
            size = len(group)
            assert 0 < len(items) <= (most or len(items))
            assert (
                group
                == list(plan.group(rank, at))
                == list(range(rank - rank % size, group[-1] + 1))
            )
            assert low <= size == plan.cp_sizes[rank, at] <= high
            assert size == ranks or size.bit_count() == 1
            tokens = [padded(lengths[item], size, align) for item in items]
            own = plan.layout(rank, at).cp_indices(plan.cp_ranks[rank, at])
            assert sum(tokens) // size == len(own) == plan.loads[rank, at] <= capacity
            times.append(sum(7 * p + p * p + price * p * (size - 1) for p in tokens) / size)
            seen += items * (rank == group[0])
        step += max(times)
    assert sorted([*seen, *plan.dropped]) == list(range(len(lengths)))
    assert all(padded(lengths[item], high, align) > high * capacity for item in plan.dropped)
    assert (plan.total_samples, plan.total_tokens) == (len(seen), sum(lengths[i] for i in seen))
    assert plan.restore(plan.indices, fill=-1)[seen].tolist() == seen
    if ideal := sum(7 * lengths[item] + lengths[item] ** 2 for item in seen) / ranks:
        assert plan.lockstep == pytest.approx(step / ideal)
        assert plan.lockstep_bound <= plan.lockstep * (1 + 1e-9)


def test_on_random_cases():
    for seed in range(15 if UNJITTED else 200):
        plans_keep_the_contract(random.Random(seed))


def test_padding_counts_against_the_cap():
    """Unpadded, 5 + 11 tokens would fit two ranks of 8."""
    assert context_schedule([5, 11], 8, ranks=2).num_microbatches == 2


def test_one_sample_takes_all_ranks():
    assert context_schedule([5], 8, ranks=12).cp_sizes.ravel().tolist() == [12] * 12


@jitted_only
def test_dividing_a_long_sample_shortens_the_step():
    lengths, cost = [4000, *[250] * 48], Cost(1000, 1)
    whole = schedule(lengths, 4096, ranks=4, cost=cost)
    divided = context_schedule(lengths, 4096, ranks=4, cost=cost, communication=50)
    assert divided.lockstep < 1.2 < 2 < whole.lockstep


@jitted_only
def test_groups_of_thousands_are_even():
    lengths = np.random.default_rng(0).integers(1, 90, 20_000)
    assert context_schedule(lengths, 400_000, ranks=8).lockstep < 1.001


def test_subset_and_loss_tokens():
    plan = context_schedule([16, 3, 8, 8], 8, ranks=4, subset=[0, 2, 3], loss_tokens=[1, 2, 4, 8])
    assert (plan.total_loss_tokens, plan.rank_of.tolist()) == (13, [0, -1, 2, 3])


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        ([1, 33], {}, OversizeError, "item 1 has length 33, .* 4 x 8 tokens of the largest group"),
        ([17] * 4, {"max_cp": 2}, OversizeError, "2 x 8 tokens"),
        ([1], {"min_cp": 3}, PackingError, "min_cp is 3, .* choose from 1, 2, 4"),
        ([1], {"ranks": 12, "max_cp": 8}, PackingError, "max_cp is 8, but must divide"),
        ([1], {"min_cp": 4, "max_cp": 2}, PackingError, "max_cp is 2"),
        ([1], {"max_cp": 2}, InfeasibleError, "proven impossible: there are 1 items"),
        ([1], {"multiple_of": 9_000_000}, InfeasibleError, "proven impossible: there are 1 items"),
        ([1], {"min_cp": 8, "max_cp": 4}, PackingError, "min_cp is 8, but must divide"),
        ([1], {"ranks": 2**19, "align": 2**48 - 1}, PackingError, "align is .* int64"),
        ([1], {"communication": -1}, PackingError, "^communication is -1"),
        ([1], {"cost": [1.0]}, PackingError, "give a Cost"),
    ],
)
def test_faults_are_named(lengths, options, error, message):
    with pytest.raises(error, match=message):
        context_schedule(lengths, 8, **{"ranks": 4, **options})


def test_megatrons_scheduler():
    pairs = [(f"id{at}", length) for at, length in enumerate([30, 2, 9, 4, 4, 1, 7, 3])]
    slots = DefaultDynamicCPScheduler(8, 2, 2, 2, max_num_seqs=2).get_groups_and_subsamples(pairs)
    assert len(slots) % 2 == 0
    assert all(len(slot) == 4 and all(0 < len(ids) <= 2 for ids in slot) for slot in slots)
    groups = [ids for slot in slots for ids in set(map(tuple, slot))]
    assert sorted(each for ids in groups for each in ids) == sorted(dict(pairs))
    assert DefaultDynamicCPScheduler(8, 2, 2, None).get_groups_and_subsamples([]) == []


def test_a_pipeline_has_its_cheapest_at_both_ends():
    lengths = [10, 9, 8, 7, 6] * 2
    plan = schedule(lengths, 10, ranks=2, order="pipeline")
    assert plan.loads[0].tolist() in ([6, 8, 10, 9, 7], [7, 9, 10, 8, 6])
    assert plan.lockstep == 1


@pytest.mark.parametrize("communication", [0, 0.05])
def test_a_large_plan_is_annealed_in_parts(monkeypatch, communication):
    lengths = np.random.default_rng(0).lognormal(5, 1, 900).astype(int).clip(1, 3000)
    options = {"ranks": 8, "cost": Cost(1, 0.001), "communication": communication, "max_items": 9}
    whole = context_schedule(lengths, 512, **options)
    monkeypatch.setattr("packing._context.annealing._ITEMS_A_PART", 200)
    plan = context_schedule(lengths, 512, **options)
    plan.validate()
    assert plan != whole
    assert plan == context_schedule(lengths, 512, **options)
    assert plan.num_microbatches == whole.num_microbatches
    assert plan.lockstep < whole.lockstep * 1.005
