"""verl's command and its worker on two ranks, with and without us. See `make bench-verl`."""

import contextlib
import json
import re
import sys
import time
from importlib.util import find_spec

import numpy as np
import pytest

from bench.measure import run_once
from bench.workloads import load_tree, make_sequences
from packing import PrefixTree
from tests.loopback import on_two_ranks

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("verl"), reason="needs verl")]
NO_GAIN = "nothing shared"
CASES = [("rl_video", "Qwen2"), ("rl_video", "Qwen3.5"), ("rl_dapo", "Qwen2"), (NO_GAIN, "Qwen2")]
GROUPS = {"rl_video": 4, "rl_dapo": 16, NO_GAIN: 8}
LIBRARIES = (None, "packing.verl", "packing.verl.whole_groups")
MINI_BATCHES = (4, 8)
GROUP, SHRINK, VOCABULARY = 8, 8, 1024


def real_pairs(name, groups):
    """The first rows of step 0's first groups. What they all share is their prompt."""
    tree, pairs = load_tree(name), []
    sequences = make_sequences(tree, VOCABULARY, SHRINK)
    for rows in (np.flatnonzero(tree["group"] == group)[:GROUP] for group in range(groups)):
        cut = max(int(tree["shared"][rows[1:]].min()) // SHRINK, 1)
        pairs += [(sequences[at][:cut].tolist(), sequences[at][cut:].tolist()) for at in rows]
    return pairs


def real_samples(name):
    random = np.random.default_rng(0)
    if name == NO_GAIN:
        rows = random.integers(VOCABULARY, size=(GROUPS[name] * GROUP, 256)).tolist()
        pairs = [([at], row) for at, row in enumerate(rows)]
    else:
        pairs = real_pairs(name, GROUPS[name])
    samples = [{"prompt": x, "response": y, "advantage": random.normal()} for x, y in pairs]
    # `make_batch` deals them in turn. Each rank's rows are shuffled, as balancing leaves them.
    order = [random.permutation(len(samples) // 2) * 2 + rank for rank in range(2)]
    return [samples[at] for at in np.stack(order).T.flatten()]


def load_model(family):
    """verl patches Qwen3.5 only in its form with a vision tower."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    from bench.training.models import make_model

    if family == "Qwen2":
        return make_model("padded")
    text = make_model("padded", "qwen3_5_text").config.to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": text["hidden_size"]}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config)


def measure(name, family, turns):
    """On each rank. The first turn counts tokens, and is not timed. The third has no audit."""
    import torch
    import torch.distributed as dist

    from tests.verl.attention import attend_by_sample
    from tests.verl.workers import counting, make_batch, make_worker, policy_loss

    samples, model = real_samples(name), load_model(family)
    settings = {"enable_gradient_checkpointing": False}
    workers = {
        x: make_worker(model, x == "ours", settings, strategy="fsdp2") for x in ("verl", "ours")
    }
    attend_by_sample(workers["verl"].engine.module)
    least = {kind: dict.fromkeys(workers, np.inf) for kind in ("infer_batch", "train_batch")}
    distinct = PrefixTree([each["prompt"] + each["response"] for each in samples]).tokens()
    excess, split = {}, {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": GROUP}
    for turn in range(1 + turns):
        for kind in least:
            for way, worker in workers.items():
                worker.set_loss_fn(policy_loss("gpg"))
                data = make_batch(samples, compute_loss=False, **split)
                dist.barrier()
                # A new hook would bring on an audit in every turn.
                with contextlib.nullcontext([]) if turn else counting(worker) as tokens:
                    start = time.perf_counter()
                    getattr(worker, kind)(data)
                    found = torch.tensor([time.perf_counter() - start, sum(tokens)])
                dist.all_reduce(found, dist.ReduceOp.MAX)
                least[kind][way] = min(least[kind][way], found[0].item()) if turn else np.inf
                if not turn:
                    excess[way] = found[1].item() / (distinct / 2)
    theirs, ours = (each.gradient for each in workers.values())
    return {
        "least": least,
        "excess": excess,
        "gap": ((ours - theirs).norm() / theirs.norm()).item(),
    }


@pytest.mark.parametrize(("name", "family"), CASES)
def test_two_ranks(benchmark, name, family):
    real_samples(name)  # skips here if the data is absent
    command = "-m", "bench.test_verl", name, family, 2 if family == "Qwen3.5" else 5
    info = {"kind": "verl", "workload": name, "family": family}
    output = run_once(benchmark, lambda: on_two_ranks(*command), **info)
    benchmark.extra_info.update(json.loads(re.search(r"found (.*)", output)[1]))
    # Without flash-linear-attention, verl's Qwen3.5 carries a little state between samples.
    assert benchmark.extra_info["gap"] < 1e-3


@pytest.mark.parametrize("mini_batches", MINI_BATCHES)
def test_main_ppo(benchmark, mini_batches, tmp_path):
    """The second step of verl's own command, on 16 of `rl_video`'s groups a step."""
    from bench.training.models import make_model
    from tests.verl.main_ppo.command import END, STEPS, main_ppo

    pairs = real_pairs("rl_video", 16 * STEPS)
    groups = [
        (pairs[start][0], [[[*response, END]] for _, response in pairs[start : start + GROUP]])
        for start in range(0, len(pairs), GROUP)
    ]

    def run(library):
        folder = tmp_path / str(library)
        model = make_model("padded", "llama")  # for a Qwen, verl would need Qwen's own tokenizer
        found = main_ppo(folder, model, groups, library, mini_batches)
        passes = [ranks[0] for ranks in found.passes[len(found.passes) // STEPS :]]
        return {
            "excess": found.excess(1),
            "update": sum(each["seconds"] for each in passes if each["trains"]),
            "scoring": sum(each["seconds"] for each in passes if not each["trains"]),
        }

    info = {"kind": "main_ppo", "mini_batches": mini_batches}
    ways = run_once(benchmark, lambda: {x or "verl": run(x) for x in LIBRARIES}, **info)
    benchmark.extra_info["ways"] = ways


if __name__ == "__main__":
    from torch import distributed

    distributed.init_process_group("gloo")
    figures = measure(*sys.argv[1:3], int(sys.argv[3]))
    if distributed.get_rank() == 0:
        print("found", json.dumps(figures), flush=True)
    distributed.destroy_process_group()
