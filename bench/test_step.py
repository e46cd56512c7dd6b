"""What the step itself costs: runs of the loss, time on the host, bytes, and memory."""

import pickle
import statistics
import time
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from bench.measure import run_once
from bench.workloads import load_tree, make_sequences

pytest.importorskip("trl")

import transformers
from datasets import Dataset
from trl.trainer.utils import FusedCausalLMOutput

from bench.training.models import VOCABULARY
from bench.training.trainers import GROUP, GRPO, generated, grpo, measure, sft, skipping_head
from packing.torch import pack_trainer
from packing.torch._step.blocks import block_size
from packing.torch._step.entries import Place, entry_of
from packing.torch._step.rows import read_rows
from packing.torch._trainers import packer
from packing.torch._trainers.fused_head import FusedHead
from tests.support import trainers as tiny
from tests.support.architectures import small
from tests.support.models import tiny_vision_model
from tests.torch.trainers.test_pack_trainer import image_rows

pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.slow]
ROWS = (4096, 40960)


def _model():
    return small("qwen2", vocab_size=VOCABULARY, max_position_embeddings=4096)


@pytest.mark.parametrize("make", [sft, grpo])
def test_runs_of_the_loss(benchmark, make):
    groups = generated(128, 32, 32)
    trainer = pack_trainer(make(_model(), groups))
    with mock.patch.object(packer, "quiet", wraps=packer.quiet) as copies, skipping_head():
        run_once(benchmark, trainer.train, kind="loss_runs", trainer=make.__name__)
    trusted = sum(not call.kwargs for call in copies.call_args_list)
    benchmark.extra_info["runs"] = 1 + trusted / len(groups)


class _LoadingOnce(GRPO):
    """TRL loads all of a step's prompts for each of its micro-batches, which takes minutes here."""

    def get_batch_samples(self, batches, count, device):
        return [next(batches)] * count, None


def _stubbed(groups, *, packs):
    """The model's calls return at once, so the update's time is the host's own."""
    trainer = grpo(_model(), groups, kind=_LoadingOnce)
    weight = trainer.model.model.norm.weight

    def values(*shape):
        return weight[0] * torch.full(shape, -1.0)

    def forward(labels, **_):
        found = values(len(labels), labels.shape[1] - 1)
        return FusedCausalLMOutput(log_probs=found, entropy=found.detach())

    def run(head, batch, rows, routes):
        found = values(sum(len(row.sources) for row in rows))
        return {"log_probs": found, "entropy": found.detach()}

    if packs:
        pack_trainer(trainer, check=False)
        trainer._packer.run.auditor.head_fault = lambda *_: None
    else:
        trainer.model.forward = forward
    with mock.patch.object(FusedHead, "run", run):
        return measure({"": trainer}, turns=3 if len(groups) < 1000 else 1)[""].seconds


def test_host_time(benchmark):
    def seconds():
        few, many = (generated(256, 48, rows // GROUP) for rows in ROWS)
        return _stubbed(few, packs=False), _stubbed(few, packs=True), _stubbed(many, packs=True)

    theirs, ours, larger = run_once(benchmark, seconds, kind="host")
    benchmark.extra_info.update(over_the_trainers=ours / theirs, growth=larger / ours)


def test_bytes_for_planning(benchmark):
    """What each rank receives for 8,192 rollouts. The recorded ones are used over again."""

    def received():
        sequences = make_sequences(load_tree("rl_deepcoder"), VOCABULARY, 1)
        chosen = np.arange(8192) % len(sequences)
        block = block_size(sum(len(sequences[at]) for at in chosen))
        rows = (read_rows({"input_ids": torch.tensor(each)[None]}, {})[0] for each in sequences)
        sizes = [len(pickle.dumps(entry_of(row, Place(0, 0, 0), block))) for row in rows]
        return int(np.take(sizes, chosen).sum())

    benchmark.extra_info["bytes"] = run_once(benchmark, received, kind="planning_bytes")


def test_late_steps_with_no_log_between(benchmark):
    seconds = []

    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.start)

    given = {"train_dataset": Dataset.from_list(list(tiny.PAIRS)[:16]), "callbacks": [Timing()]}
    trainer = pack_trainer(tiny.build(tiny.dpo, given=given, max_steps=205, logging_steps=1000))
    run_once(benchmark, trainer.train, kind="late_steps")
    early, late = (statistics.median(each) for each in (seconds[4:15], seconds[194:]))
    benchmark.extra_info["ratio"] = late / early


@pytest.mark.parametrize("rows", ["images", "a long tail of text"])
def test_memory_with_a_vision_model(benchmark, rows):
    settings = image_rows("qwen3_vl", [1 + at // 8 for at in range(32)])
    if rows != "images":
        lengths = np.random.default_rng(0).lognormal(3.5, 1.2, 256).astype(int) + 2
        text = [{"input_ids": np.random.default_rng(n).integers(3, 45, n)} for n in lengths]
        settings = {
            "name": partial(tiny_vision_model, "qwen3_vl"),
            "given": {"train_dataset": text},
        }
    build = partial(tiny.build, tiny.plain, gradient_accumulation_steps=32, **settings)

    def peaks():
        return tiny.peak_bytes(pack_trainer(build())) / tiny.peak_bytes(build())

    benchmark.extra_info["ratio"] = run_once(benchmark, peaks, kind="vision_memory", rows=rows)
