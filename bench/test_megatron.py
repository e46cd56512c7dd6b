"""slime's own training step on Megatron, with and without us. See `make bench-megatron`."""

import importlib.util
import json
import os
import re
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from bench.measure import run_once
from bench.workloads import load_tree, make_sequences
from packing import PrefixTree
from packing.compat._sharing import INIT_PATH
from packing.compat.slime import build_dp_schedule
from tests.loopback import on_ranks

pytestmark = pytest.mark.slow
NO_GAIN = "nothing shared"
GROUPS = {"rl_video": 8, "tau_airline_turns": 1}
CAP, SHRINK, VOCABULARY, RANKS = 9216, 8, 1024, 8


@pytest.mark.parametrize("name", GROUPS)
def test_tokens_of_the_plan(benchmark, name):
    """A whole step at its real lengths. slime's own plan computes every token."""
    sequences = make_sequences(load_tree(name))
    tree, lengths = PrefixTree(sequences), list(map(len, sequences))
    args = SimpleNamespace(use_dynamic_batch_size=True, max_tokens_per_gpu=CAP, balance_data=False)
    args.custom_megatron_init_path = INIT_PATH
    config = {"dp_size": RANKS, "cp_size": 1, "vpp_size": 1}
    options = {"global_batch_size": len(lengths), "rollout_indices": range(len(lengths))}

    def plan():
        return build_dp_schedule(args, config, lengths, tokens=sequences, **options)

    partitions, bins, *_ = run_once(benchmark, plan, kind="megatron_plan", workload=name)
    ranks = zip(partitions, bins, strict=True)
    ours = sum(tree.tokens(np.take(own, each)) for own, batches in ranks for each in batches)
    theirs = sum(lengths)
    benchmark.extra_info.update(ours=ours / tree.tokens(), theirs=theirs / tree.tokens())


def pairs_of(name):
    """A row's prompt is what it shares with its parent, or else with the next row."""
    if name == NO_GAIN:
        rows = np.random.default_rng(0).integers(VOCABULARY, size=(32, 256))
        return [([at], row.tolist()) for at, row in enumerate(rows)]
    tree = load_tree(name)
    sequences = make_sequences(tree, VOCABULARY, SHRINK)
    shared = np.where(tree["parent"] < 0, np.roll(tree["shared"], -1), tree["shared"]) // SHRINK
    rows = np.flatnonzero(tree["group"] < GROUPS[name])
    cuts = (min(max(shared[at], 1), len(sequences[at]) - 1) for at in rows)
    return [np.split(sequences[at], [cut]) for at, cut in zip(rows, cuts, strict=True)]


def measure(name):
    from tests.megatron.checkouts import Checkout, arguments, sample_of

    # isort: split
    import torch

    from packing.torch._step.measuring import measuring
    from tests.megatron.models import make_chunks, parallel
    from tests.support.closeness import assert_close

    torch.distributed.init_process_group("gloo")
    checkout = Checkout("slime")
    samples = [sample_of(*pair, at % 3 - 1.0) for at, pair in enumerate(pairs_of(name))]
    shape = {"hidden_size": 256, "ffn_hidden_size": 1024, "init_method_std": 0.02}
    least, peaks, gradients = {"slime": np.inf, "ours": np.inf}, {}, {}
    with parallel():
        models = {way: make_chunks(VOCABULARY, **shape) for way in least}
        for turn, way in ((turn, way) for turn in range(4) for way in least):
            args = arguments(
                max_tokens_per_gpu=CAP // SHRINK, data_pad_size_multiplier=128 // SHRINK
            )
            args.custom_megatron_init_path = INIT_PATH if way == "ours" else None
            checkout.start_worker(args)
            data = checkout.share_of(args, samples, tokens=way == "ours")
            if turn == 0:
                with measuring(models[way][0], {torch.device("cpu")}) as found:
                    gradients[way] = checkout.train(args, models[way], data)[1]
                peaks[way] = found.peak
                continue
            start = time.perf_counter()
            checkout.train(args, models[way], data)
            least[way] = min(least[way], time.perf_counter() - start)
    assert_close(gradients["ours"], gradients["slime"], 1e-3)
    return {"least": least, "peaks": peaks}


@pytest.mark.skipif("PACKING_SLIME" not in os.environ, reason="set PACKING_SLIME to a checkout")
@pytest.mark.parametrize("name", [*GROUPS, NO_GAIN])
@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="run make bench-megatron")
def test_update(benchmark, name):
    pairs_of(name)  # skips here if the data is absent
    command = "-m", "bench.test_megatron", name
    output = run_once(benchmark, lambda: on_ranks(1, *command), kind="megatron", workload=name)
    benchmark.extra_info.update(json.loads(re.search(r"found (.*)", output)[1]))


if __name__ == "__main__":
    print("found", json.dumps(measure(sys.argv[1])), flush=True)
