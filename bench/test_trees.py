"""Plans by prefix tree on real rollouts, and how their time grows."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

from bench.measure import run_in_turns, run_timed
from bench.workloads import load_tree, make_sequences
from packing import PrefixTree, fewest_bins, schedule

TREES = (
    ("rl_video", 32_768),
    ("rl_search_r1", 32_768),
    ("rl_dapo", 32_768),
    ("rl_deepcoder", 32_768),
    ("tau_airline_turns", 32_768),
    ("tau_airline_turns", 16_384),
    ("tau_airline_episodes", 32_768),
    ("mooncake_conversation", 32_768),
)
RANKS = 8
# name: samples, and the mean length of a prompt and of a response
SCALES = {"base": (2048, 500), "samples": (20_480, 500), "tokens": (2048, 5000)}


@pytest.mark.parametrize(("name", "capacity"), TREES)
def test_real_trees(benchmark, name, capacity):
    sequences = make_sequences(load_tree(name))
    info = {"kind": "tree", "workload": name, "capacity": capacity}
    plan = run_timed(benchmark, lambda: fewest_bins(PrefixTree(sequences), capacity), **info)
    tree = PrefixTree(sequences)
    step = schedule(tree, capacity, ranks=RANKS).loads.max(axis=0).sum()
    benchmark.extra_info.update(
        real=int(tree.lengths.sum()),
        distinct=tree.tokens(),
        tokens=int(plan.loads.sum()),
        blind=len(fewest_bins(tree.lengths, capacity)),
        bins=len(plan),
        bound=plan.lower_bound,
        step=step / (tree.tokens() / RANKS),
    )
    plan.validate()


def grouped(samples, length):
    rng, sequences = np.random.default_rng(0), []
    for _ in range(samples // 8):
        prompt, *responses = (
            rng.integers(2**30, size=size, dtype=np.int32)
            for size in rng.integers(1, 2 * length, 9)
        )
        sequences += [np.concatenate([prompt, each]) for each in responses]
    return sequences


@pytest.mark.parametrize(
    "plan", [fewest_bins, partial(schedule, ranks=RANKS)], ids=["few", "ranks"]
)
def test_tree_growth(benchmark, plan):
    def call(sequences, capacity):
        return plan(PrefixTree(sequences), capacity)

    calls = {
        scale: partial(call, grouped(samples, length), 16 * length)
        for scale, (samples, length) in SCALES.items()
    }
    run_in_turns(benchmark, calls, kind="tree growth", method=getattr(plan, "func", plan).__name__)
    tracemalloc.start()
    made = calls["tokens"]()
    benchmark.extra_info.update(bytes=tracemalloc.get_traced_memory()[1] / SCALES["tokens"][0])
    tracemalloc.stop()
    made.validate()
