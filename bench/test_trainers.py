"""`pack_trainer` against the same TRL trainer without it, over a whole optimizer step."""

import json
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from bench.measure import run_once
from bench.workloads import load_tree, make_sequences
from packing import PrefixTree
from tests.loopback import on_two_ranks

pytest.importorskip("trl")

from bench import trainer as command
from bench.training.models import DEVICE, VOCABULARY, make_model
from bench.training.trainers import GROUP, GRPO, difference, generated, grpo, measure, sampling, sft
from packing.torch import pack_trainer, packing_stats
from tests.support.trainers import tokens_with_gradients

pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.slow]
NO_GAIN = "nothing shared or padded"
OWN_LOSS = "qwen2 with a loss of its own"
CASES = [
    ("rl_video", 8, "qwen2"),
    ("rl_video", 2, "qwen2"),
    ("rl_video", 2, OWN_LOSS),
    ("rl_dapo", 8, "qwen2"),
    ("rl_search_r1", 8, "qwen2"),
    (NO_GAIN, 8, "qwen2"),
    ("rl_video", 8, "qwen3_moe"),
    ("rl_video", 8, "qwen3_5_text"),
]
SHAPES = [(256, 48), (32, 128)]  # of prompts and responses
TURNS = 3
_TOLERANCE = 2e-5 if DEVICE == "cpu" else 0.1


class _Own(GRPO):
    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(model, inputs, **options).asinh()


def real_groups(name):
    """The first rows of step 0's first groups. What they all share is their prompt."""
    if name == NO_GAIN:  # the first token differs, in place of a prompt
        tokens = np.random.default_rng(0).integers(VOCABULARY, size=(4, GROUP, 160))
        return [([at], rows.tolist()) for at, rows in enumerate(tokens)]
    tree, shrink = load_tree(name), 8 if DEVICE == "cpu" else 1
    sequences, groups = make_sequences(tree, VOCABULARY, shrink), []
    for rows in (np.flatnonzero(tree["group"] == group)[:GROUP] for group in range(8)):
        cut = max(int(tree["shared"][rows[1:]].min()) // shrink, 1)
        groups.append(
            (sequences[rows[0]][:cut].tolist(), [sequences[at][cut:].tolist() for at in rows])
        )
    return groups


def _record(benchmark, found, **info):
    gaps = {way: difference(each, found["padded"]) for way, each in found.items()}
    benchmark.extra_info.update(
        info,
        device=DEVICE,
        least={way: each.seconds for way, each in found.items()},
        peaks={way: each.peak for way, each in found.items()},
        gaps=gaps,
    )
    assert max(gaps.values()) < _TOLERANCE


@pytest.mark.parametrize(("name", "batch", "family"), CASES)
def test_real_groups(benchmark, name, batch, family):
    groups, kind = real_groups(name), _Own if family == OWN_LOSS else GRPO
    trainers = {
        way: grpo(make_model(mode, family.split()[0]), groups, batch, kind)
        for way, mode in (("padded", "padded"), ("in the model", "shared"), ("ours", "padded"))
    }
    pack_trainer(trainers["ours"])
    tokens = tokens_with_gradients(trainers["ours"])
    # The third step is the first with no audit. Where the gain is small, noise needs more turns.
    turns = {NO_GAIN: 8, "rl_video": TURNS}.get(name, 6)
    found = run_once(benchmark, partial(measure, trainers, turns))
    distinct = PrefixTree([prompt + each for prompt, rest in groups for each in rest]).tokens()
    computed = sum(tokens) / turns
    info = {"workload": name, "batch": batch, "family": family, "excess": computed / distinct}
    _record(benchmark, found, kind="trainer", **info)


@pytest.mark.parametrize(("prompt", "response"), SHAPES)
def test_whole_run(benchmark, prompt, response):
    groups = generated(prompt, response)
    trainers = {way: sampling(make_model("padded"), groups, response) for way in ("padded", "ours")}
    pack_trainer(trainers["ours"])
    found = run_once(benchmark, partial(measure, trainers, TURNS))
    wholes = {way: each.whole for way, each in found.items()}
    _record(benchmark, found, kind="whole", prompt=prompt, response=response, wholes=wholes)


@pytest.mark.parametrize(("prompt", "response"), SHAPES)
@pytest.mark.parametrize(("trainer", "against"), command.CASES)
def test_generated_groups(benchmark, trainer, against, prompt, response):
    """What `python -m bench.trainer` prints."""
    made = command.CASES[trainer, against](make_model("padded"), generated(prompt, response))
    case = {"trainer": trainer, "against": against, "prompt": prompt, "response": response}
    found = run_once(benchmark, partial(command.compare, made, TURNS), kind="command", **case)
    benchmark.extra_info.update(found, device=DEVICE)
    assert found["gradient_difference"] < _TOLERANCE


@pytest.mark.parametrize("make", [sft, grpo], ids=["SFT", "GRPO"])
@pytest.mark.parametrize("name", ["rl_video", "rl_dapo", "rl_search_r1"])
def test_estimate(benchmark, name, make, tmp_path):
    """`packing estimate` on a step's token ids, against what a hook counts in that step."""
    groups = real_groups(name)
    rows = [{"input_ids": prompt + each} for prompt, responses in groups for each in responses]
    log = tmp_path / "step.jsonl"
    log.write_text("\n".join(map(json.dumps, rows)))
    command = [sys.executable, "-m", "packing", "estimate", log, "--json"]
    estimated = json.loads(subprocess.check_output(command))

    def counted(packs):
        trainer = make(make_model("padded"), groups)
        tokens = tokens_with_gradients(pack_trainer(trainer) if packs else trainer)
        trainer.train()
        return sum(tokens)

    case = {"kind": "estimate", "workload": name, "trainer": make.__name__.upper()}
    untouched, packed = run_once(benchmark, lambda: (counted(False), counted(True)), **case)
    benchmark.extra_info.update(
        padded=estimated["padded_tokens"] / untouched,
        sorted=estimated["sorted_tokens"] / untouched,
        shared=estimated["distinct_tokens"] / packed,
    )


def test_two_ranks(benchmark):
    real_groups("rl_search_r1")  # skips here if the data is absent
    output = run_once(benchmark, lambda: on_two_ranks("-m", "bench.test_trainers"), kind="ranks")
    real, computed = np.array(re.findall(r"tokens (\d+) (\d+)\.", output), int).T
    benchmark.extra_info.update(
        before=real.max() / real.mean(), after=computed.max() / computed.mean()
    )
    assert len(real) == 2


if __name__ == "__main__":
    groups = real_groups("rl_search_r1")
    trainer = pack_trainer(grpo(make_model("padded"), groups))
    trainer.train()
    stats = packing_stats(trainer.model)
    print(f"tokens {stats['real_tokens']} {stats['computed_tokens']}.", flush=True)
