"""Calls whose time should follow the size of the job, each beside a smaller or a plainer one."""

from functools import partial

import numpy as np
import pytest

from bench.measure import run_on_new_inputs
from bench.test_schedule import COST
from bench.workloads import GENERATED, load
from packing import best_fit_decreasing, context_schedule, schedule


def compare(benchmark, name, base, job):
    run_on_new_inputs(benchmark, {"base": base, "job": job}, 5, kind="against", name=name)
    draw, call = job
    call(draw(0)).validate()


@pytest.mark.parametrize(
    "plan", [best_fit_decreasing, partial(schedule, ranks=8)], ids=["bins", "ranks"]
)
def test_classes(benchmark, plan):
    def draw(seed):
        return load("long tail", 40_000, seed)[0]

    call = partial(plan, capacity=GENERATED["long tail"])
    classes = np.random.default_rng(1).permutation(40_000) % 2000
    name = f"classes, {getattr(plan, 'func', plan).__name__}"
    compare(benchmark, name, (draw, call), (draw, partial(call, classes=classes)))


def test_context(benchmark):
    def draw(items, seed):
        lengths = np.random.default_rng(seed).lognormal(8, 1.2, items)
        return lengths.clip(1, 64 * 16_384).astype(np.int64)

    call = partial(context_schedule, capacity=16_384, ranks=64, cost=COST)
    compare(benchmark, "context_schedule", *((partial(draw, n), call) for n in (4096, 40_960)))
