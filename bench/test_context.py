"""Context-parallel groups beside one fixed size, and the order of a pipeline. All is modelled."""

from functools import partial

import numpy as np
import pytest

from bench.measure import run_once, run_timed
from bench.test_schedule import COST
from bench.workloads import STEPS, load_steps
from packing import context_schedule, schedule

# The file, items per step, ranks, and one rank's capacity.
CONTEXTS = (
    ("mooncake_conversation", 512, 32, 16_384),
    ("mooncake_conversation", 128, 64, 8192),
    ("rl_deepcoder_14b_16k", 128, 16, 8192),
    ("rl_dapo_qwen25_32b", 768, 16, 4096),
    ("rl_video_qwen25_vl_7b", 512, 16, 8192),
    ("azure_2023_conv", 512, 16, 4096),
    ("mooncake_conversation", 4096, 256, 16_384),
)
PRICES = (0, 1024, 4096)
PIPELINES = ((2, 4), (2, 8), (4, 4), (4, 8))  # data-parallel ranks, stages


def static_lockstep(lengths, capacity, ranks, price):
    """`schedule` over groups of one size: the smallest that holds the longest sample."""
    size = 1
    while lengths.max() > capacity * size:
        size *= 2
    unit = 2 * size if size > 1 else 1
    padded = -(-lengths // unit) * unit
    times = (COST(padded) + price * padded * (size - 1)) / size
    plan = schedule(padded, capacity * size, ranks=ranks // size, cost=times)
    return plan.costs.max(axis=0).sum() / (COST(lengths).sum() / ranks)


@pytest.mark.parametrize("price", PRICES)
@pytest.mark.parametrize(("name", "items", "ranks", "capacity"), CONTEXTS)
def test_groups(benchmark, name, items, ranks, capacity, price):
    steps = load_steps(name, items, STEPS if items < 4096 else 1)
    plan_step = partial(context_schedule, ranks=ranks, cost=COST, communication=price)
    info = {"kind": "context", "workload": name, "items": items, "price": price}
    plans = run_timed(benchmark, lambda: [plan_step(step, capacity) for step in steps], **info)
    benchmark.extra_info.update(
        steps=len(steps),
        slots=np.mean([plan.num_microbatches for plan in plans]),
        lockstep=np.mean([plan.lockstep for plan in plans]),
        bound=np.mean([plan.lockstep_bound for plan in plans]),
        static=np.mean([static_lockstep(step, capacity, ranks, price) for step in steps]),
    )
    for plan in plans:
        plan.validate()


def one_forward_one_backward(costs, stages):
    """When a 1F1B pipeline ends, if a backward pass costs twice its forward pass."""
    count, queues = len(costs), []
    for stage in range(stages):
        ahead = min(stages - stage - 1, count)
        steady = [job for at in range(ahead, count) for job in ((1, at), (2, at - ahead))]
        draining = [(2, at) for at in range(count - ahead, count)]
        queues.append([*((1, at) for at in range(ahead)), *steady, *draining])
    clocks, ends = [0.0] * stages, {}
    while any(queues):
        for stage, queue in enumerate(queues):
            while queue:
                weight, at = queue[0]
                source = stage - 1 if weight == 1 else stage + 1
                if 0 <= source < stages and (source, weight, at) not in ends:
                    break
                start = max(clocks[stage], ends.get((source, weight, at), 0))
                clocks[stage] = ends[stage, weight, at] = start + weight * costs[at]
                del queue[0]
    return max(clocks)


@pytest.mark.parametrize(("ranks", "stages"), PIPELINES)
def test_pipeline_order(benchmark, ranks, stages):
    assert one_forward_one_backward([1] * 10, stages) == 3 * (10 + stages - 1)
    steps = load_steps("mooncake_conversation", 512)

    def step_time(lengths, order):
        costs = schedule(lengths, 131_072, ranks=ranks, cost=COST, order=order).costs
        slowest = max(one_forward_one_backward(rank, stages) for rank in costs)
        return slowest / (3 * costs.sum(axis=1).mean())

    def simulate():
        orders = ("costliest", "pipeline")
        return {order: np.mean([step_time(step, order) for step in steps]) for order in orders}

    benchmark.extra_info.update(
        run_once(benchmark, simulate, kind="pipeline", ranks=ranks, stages=stages)
    )
