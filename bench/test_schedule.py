"""`schedule` beside today's planners on real rollouts, and as the job grows."""

import tracemalloc

import numpy as np
import pytest

from bench.measure import run_timed
from bench.planners import figures, first_fit_round_robin, uncapped_karmarkar_karp
from bench.workloads import load, load_steps
from packing import Cost, schedule

COST = Cost(24_576, 1)
# name: items a batch, batches, capacity, ranks
JOBS = {
    "rl_deepcoder_14b_16k": (128, 5, 24_576, 8),
    "rl_dapo_qwen25_32b": (768, 6, 12_288, 16),
    "rl_search_r1_qwen25_7b": (2048, 5, 16_384, 8),
    "rl_video_qwen25_vl_7b": (512, 10, 20_480, 8),
    "vidur_arxiv_summarization": (256, 10, 9216, 4),
    "mooncake_conversation": (512, 10, 131_072, 16),
}
GROWTH = ((64, 4), (512, 8), (2048, 16), (10_000, 128), (100_000, 1024))
OBJECTIVES = ("lockstep", "total")


def ours(objective):
    def plan(lengths, costs, capacity, ranks):
        return schedule(lengths, capacity, ranks=ranks, cost=COST, objective=objective).tolist()

    return plan


PLANNERS = {
    "first-fit, round-robin": first_fit_round_robin,
    "Karmarkar-Karp, no cap": uncapped_karmarkar_karp,
    "`schedule`": ours("lockstep"),
    '`schedule`, `"total"`': ours("total"),
}


def real_batches(name):
    items, count, _, _ = JOBS[name]
    return load_steps(name, items, count).tolist()


@pytest.mark.parametrize("method", PLANNERS)
@pytest.mark.parametrize("name", JOBS)
def test_real_rollouts(benchmark, name, method):
    _, count, capacity, ranks = JOBS[name]
    batches = [(lengths, COST(lengths).tolist(), capacity) for lengths in real_batches(name)]
    info = {"kind": "schedule", "workload": name, "method": method, "batches": count}
    plans = run_timed(benchmark, lambda: [PLANNERS[method](*b, ranks) for b in batches], **info)
    rows = [figures(plan, *batch) for plan, batch in zip(plans, batches, strict=True)]
    benchmark.extra_info.update({key: np.mean([row[key] for row in rows]) for key in rows[0]})
    for plan, (lengths, _, _) in zip(plans, batches, strict=True):
        assert sorted(i for rank in plan for each in rank for i in each) == [*range(len(lengths))]


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(("items", "ranks"), GROWTH)
def test_growth(benchmark, items, ranks, objective):
    lengths, capacity = load("long tail", items)

    def call():
        return schedule(lengths, capacity, ranks=ranks, cost=COST, objective=objective)

    plan = run_timed(benchmark, call, kind="schedule growth", items=items, objective=objective)
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    score = plan.lockstep if objective == "lockstep" else plan.imbalance
    benchmark.extra_info.update(bytes=peak / items, score=score)
    plan.validate()
