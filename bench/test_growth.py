"""Calls whose time should follow the size of the job, each beside a smaller or a plainer one."""

from functools import partial

import numpy as np
import pytest

from bench.measure import run_in_turns
from bench.test_schedule import COST
from bench.workloads import load
from packing import best_fit_decreasing, context_schedule, schedule


def compare(benchmark, name, base, call, turns=3):
    run_in_turns(benchmark, {"base": base, "call": call}, turns, kind="against", name=name)
    call().validate()


@pytest.mark.parametrize(
    "plan", [best_fit_decreasing, partial(schedule, ranks=8)], ids=["bins", "ranks"]
)
def test_classes(benchmark, plan):
    call = partial(plan, *load("long tail", 40_000))
    classes = np.random.default_rng(1).permutation(40_000) % 2000
    name = getattr(plan, "func", plan).__name__
    compare(benchmark, f"classes, {name}", call, partial(call, classes=classes))


def test_context(benchmark):
    small, large = (
        partial(context_schedule, load("long tail", items)[0], 8192, ranks=64, cost=COST)
        for items in (4096, 40_960)
    )
    compare(benchmark, "context_schedule", small, large, 2)
