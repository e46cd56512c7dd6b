"""What a loss, a recurrent layer and a trainer ask of the simulated GPU: ours, and untouched."""

import sys
from unittest import mock

import torch
import transformers
from datasets import Dataset

from packing.torch import enable_packing, pack_trainer
from tests.support import second_device
from tests.support.counting import Count
from tests.support.sizes import tiny
from tests.support.trainers import build, sft


def groups(prompts, rows, prompt, response):
    """Each row is a prompt and its own response, of up to `response` tokens."""
    generator = torch.Generator().manual_seed(0)

    def draw(count):
        return torch.randint(3, 45, (count,), generator=generator).tolist()

    starts = [draw(prompt) for _ in range(prompts)]
    return [(x, [3 + at, *draw(response * (at + 1) // rows)]) for x in starts for at in range(rows)]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(x + y) for x, y in rows], batch_first=True)
    return {"input_ids": ids.cuda(), "attention_mask": (ids > 0).long().cuda()}


@mock.patch.object(second_device.state, "hollow_above", None)  # which `hollow` sets
def peak_of_a_loss():
    """Two layers and the head of Qwen2.5-0.5B, with 8 rows on a prompt of 1,500 tokens."""
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14}
    config = transformers.Qwen2Config(num_hidden_layers=2, num_key_value_heads=2, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    second_device.hollow(model)
    batch, peaks = padded(groups(1, 8, 1500, 256)), []
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for packs in (False, True):
        if packs:
            enable_packing(model, share_prefixes=True, check=False)
            model._packing.ignores_left_padding = False  # a hollow model has no values to try
        model.zero_grad()
        with (
            Count() as count,
            mock.patch("packing.torch._model.heads.logits._are_copies", lambda *_: True),
        ):
            model(**batch).loss.backward()
        peaks.append(count.peak)
    return peaks[::-1]


def scans_in_a_layer():
    """Qwen3.5 on 4 prompts with 8 responses each: the calls, and the levels of the tree."""
    model = enable_packing(tiny("qwen3_5_text").cuda(), share_prefixes=True)
    module = sys.modules[type(model).__module__]
    rows = [([3 + at // 8, *x], y) for at, (x, y) in enumerate(groups(4, 8, 100, 300))]
    batch, scan = padded(rows), module.torch_chunk_gated_delta_rule
    with mock.patch.object(module, "torch_chunk_gated_delta_rule", wraps=scan) as counted:
        for _ in range(2):  # the first call tries the kernel
            counted.reset_mock()
            model(**batch)
    return counted.call_count / len(model._packing.mixers), 2


def waits_in_a_step(step=3):
    """A step of 16 micro-batches of SFT, in bfloat16. The third is the first with no audit."""

    class Counting(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.count = Count().__enter__()

        def on_pre_optimizer_step(self, *_, **__):
            self.count.__exit__()

    rows = [{"input_ids": x + y, "labels": [-100] * len(x) + y} for x, y in groups(8, 8, 40, 24)]
    waits = []
    for packs in (pack_trainer, lambda trainer: trainer):
        counting = Counting()
        given = {"train_dataset": Dataset.from_list(rows), "callbacks": [counting]}
        settings = {"gradient_accumulation_steps": 16, "per_device_train_batch_size": 4}
        packs(build(sft, given=given, bf16=True, max_steps=step, **settings)).train()
        waits.append(counting.count.totals()["syncs"])
    return waits
