"""Several capacities, and padded batches."""

from functools import partial

import numpy as np
import pytest

from bench.measure import run_in_turns, run_timed
from bench.test_schedule import COST
from bench.workloads import load_images, load_steps
from packing import ALGORITHMS, fewest_bins, first_fit, schedule

# The data, the cap on tokens, and the cap on tiles or image tokens.
LIMITED = (
    ("internvl_sft", 4096, 9),
    ("internvl_sft", 4096, 14),
    ("internvl_sft", 8192, 28),
    ("servegen_mm_image", 8192, 4096),
    ("servegen_mm_image", 8192, 4608),
)
ITEMS = 10_000
# name: items per step, capacity
PADDED = {
    "mooncake_conversation": (512, 131_072),
    "rl_deepcoder_14b_16k": (128, 24_576),
    "rl_dapo_qwen25_32b": (768, 12_288),
    "rl_video_qwen25_vl_7b": (512, 20_480),
    "azure_2023_conv": (512, 16_384),
}


@pytest.mark.parametrize(("name", "capacity", "cap"), LIMITED)
def test_several_capacities(benchmark, name, capacity, cap):
    tokens, amounts = load_images(name, capacity, cap)[:, :ITEMS]
    limits = {"images": (amounts, cap)}
    info = {"kind": "limits", "workload": name, "capacity": capacity, "cap": cap}
    plan = run_timed(benchmark, lambda: fewest_bins(tokens, capacity, limits=limits), **info)
    blind = fewest_bins(tokens, capacity)
    benchmark.extra_info.update(
        bins=len(plan),
        bound=plan.lower_bound,
        first_fit=len(first_fit(tokens, capacity, limits=limits)),
        broken=np.mean(np.bincount(blind.bin_of, amounts) > cap),
    )
    plan.validate()


@pytest.mark.parametrize("method", ALGORITHMS)
@pytest.mark.parametrize(("name", "capacity", "cap"), LIMITED[1::3])
def test_growth_under_several_capacities(benchmark, name, capacity, cap, method):
    drawn = np.random.default_rng(0).choice(load_images(name, capacity, cap), 10 * ITEMS, axis=1)
    calls = {
        size: partial(ALGORITHMS[method], tokens, capacity, limits={"images": (amounts, cap)})
        for size, (tokens, amounts) in (("small", drawn[:, :ITEMS]), ("large", drawn))
    }
    run_in_turns(benchmark, calls, kind="limits growth", method=method)
    calls["large"]().validate()


@pytest.mark.parametrize("name", PADDED)
def test_padded_budget(benchmark, name):
    items, capacity = PADDED[name]
    steps = load_steps(name, items)
    plan_step = partial(schedule, capacity=capacity, ranks=8, align=64, cost=COST, padded=True)
    plans = run_timed(benchmark, lambda: list(map(plan_step, steps)), kind="padded", workload=name)
    ideals = [COST(step).sum() / 8 for step in steps]
    benchmark.extra_info.update(
        microbatches=np.mean([plan.num_microbatches for plan in plans]),
        padding=np.mean([plan.loads.sum() / plan.total_tokens for plan in plans]),
        lockstep=np.mean(np.divide([plan.costs.max(axis=0).sum() for plan in plans], ideals)),
    )
    assert all(plan.loads.max() <= capacity for plan in plans)
