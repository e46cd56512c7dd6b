"""Plans are good for every seed, and steps are well mixed."""

import itertools
import random

import numpy as np
import pytest

from bench.workloads import REAL, data_path, load
from packing import Cost, PackingError, fewest_bins, pack_histogram, partition, schedule
from packing.torch import PackedBatchSampler
from tests.support import naive

COST = Cost(24_576, 1)
SEEDS = (None, 0, 1, 2)
every_objective = pytest.mark.parametrize("objective", ["lockstep", "total"])


def step_time(plan, objective):
    return plan.costs.max(axis=0).sum() if objective == "lockstep" else plan.costs.sum(axis=1).max()


def least_total(costs, slots):
    if not costs:
        return 0
    return min(
        max(
            costs[0] + sum(costs[i] for i in mates),
            least_total([c for i, c in enumerate(costs) if i and i not in mates], slots),
        )
        for mates in itertools.combinations(range(1, len(costs)), slots - 1)
    )


@every_objective
def test_every_seed_is_close_to_brute_force(objective):
    rng = random.Random(0)
    for _ in range(60):
        ranks, cost = rng.choice([2, 3]), rng.choice([Cost(), Cost(30, 1)])
        lengths = [rng.randint(1, rng.choice([50, 100])) for _ in range(rng.randint(4, 8))]
        options = {"ranks": ranks, "multiple_of": rng.choice([1, 2]), "shortfall": "empty"}
        plans = [
            schedule(lengths, 100, cost=cost, objective=objective, seed=s, **options) for s in SEEDS
        ]
        slots = plans[0].num_microbatches
        times = []
        for parts in naive.splits(lengths, min(ranks * slots, len(lengths))):
            if max(map(sum, parts)) <= 100:
                costs = [sum(cost.linear * n + cost.quadratic * n * n for n in p) for p in parts]
                costs = [0] * (ranks * slots - len(parts)) + sorted(costs)
                lockstep = sum(costs[ranks - 1 :: ranks])
                times.append(lockstep if objective == "lockstep" else least_total(costs, slots))
        assert max(step_time(plan, objective) for plan in plans) <= 1.02 * min(times)


@every_objective
@pytest.mark.parametrize("name", ["long tail", *REAL])
def test_every_seed_is_close_to_the_best_seed(name, objective):
    lengths, capacity = load(name, 5000)
    rng = random.Random(name)
    for items, ranks in itertools.product([32, 128, 512], [2, 8, 16]):
        first = rng.randrange(len(lengths) - items)
        options = {"ranks": ranks, "cost": COST, "objective": objective, "shortfall": "empty"}
        plans = [
            schedule(lengths[first : first + items], capacity, seed=s, **options) for s in SEEDS
        ]
        times = [step_time(plan, objective) for plan in plans]
        assert max(times) <= 1.02 * min(times)
        assert len({plan.num_microbatches for plan in plans}) == 1


def test_a_seed_does_not_spoil_the_totals():
    assert (
        schedule([9, 9, 1, 1], 9, ranks=2, multiple_of=2, objective="total", seed=0).imbalance == 1
    )


def test_two_slots_of_real_rollouts():
    lengths = load("rl_dapo_qwen25_32b")[0][256:768]
    assert schedule(lengths, 12_288, ranks=32, cost=COST).lockstep <= 1.01


def test_a_plan_keeps_its_count_under_its_own_owners():
    lengths = load("rl_search_r1_qwen25_7b")[0][8129:8641]
    owners = schedule(lengths, 6477, ranks=16).rank_of
    assert schedule(lengths, 6477, ranks=16, owners=owners).num_microbatches == 7


def test_too_many_slots_are_refused_before_any_rank_is_packed(monkeypatch):
    monkeypatch.delattr("packing._balance.counting.Counting.pack")
    with pytest.raises(PackingError, match="empty slots"):
        schedule([1], 10, ranks=10**6, multiple_of=11, shortfall="empty", owners=[0])


def test_histograms_of_few_lengths():
    counts = {18: 15_000, 17: 15_000, 13: 3000, 20: 8000, 15: 14_000}
    listed = np.repeat(list(counts), list(counts.values()))
    assert max(pack_histogram(counts, 50).num_bins, len(fewest_bins(listed, 50))) <= 1.01 * 19_250


def test_wikipedia_under_an_item_limit():
    rows = np.loadtxt(
        data_path("lengths/wikipedia_bert_512.hist.csv"), int, delimiter=",", skiprows=1
    )
    result = pack_histogram(dict(rows.tolist()), 512, max_items=3)
    assert result.lower_bound <= 8_143_829 <= result.num_bins <= 1.01 * 8_143_829


def test_equal_size_finds_what_the_free_partition_finds():
    lengths = [
        322,
        144,
        50,
        711,
        339,
        193,
        368,
        534,
        140,
        191,
        541,
        98,
        281,
        224,
        319,
        495,
        611,
        439,
    ]
    assert list(map(len, partition(lengths, 6, capacity=1000, equal_size=True))) == [3] * 6


@pytest.mark.parametrize("count", [5000, 20_000, 100_000])
def test_steps_vary_no_more_than_under_random_dealing(count):
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(600), 1, count).clip(1, 2048).astype(int)
    plan = PackedBatchSampler(lengths, 2048, num_replicas=8, rank=0).plan
    plan.validate()
    samples = np.diff(plan.offsets)
    dealt = np.mean([rng.permutation(samples).reshape(8, -1).sum(axis=0).std() for _ in range(20)])
    assert samples.reshape(8, -1).sum(axis=0).std() <= 1.15 * dealt
    assert plan.lockstep <= 1.005


@pytest.mark.parametrize("options", [{"cost": COST}, {"objective": "total"}, {"max_items": 3}])
def test_long_shuffled_plans_sort_only_locally(options):
    lengths, capacity = load("long tail", 30_000)
    plan = schedule(lengths, capacity, ranks=4, seed=1, **options)
    plan.validate()
    assert plan.num_microbatches == schedule(lengths, capacity, ranks=4, **options).num_microbatches
    assert np.diff(plan.offsets).all()
    assert (plan.imbalance if "objective" in options else plan.lockstep) < 1.02
    tenths = [part.mean() for part in np.array_split(np.diff(plan.offsets).reshape(4, -1), 10, 1)]
    assert max(tenths) < 1.2 * min(tenths)
