"""TRL's own trainers reach the weights that they reach without us."""

import random

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from packing.torch import enable_packing, packing_stats
from tests.architectures import small
from tests.models import tiny_tokenizer

RNG = random.Random(0)


def text(most):
    return " ".join(str(RNG.randint(3, 49)) for _ in range(RNG.randint(2, most)))


PAIRS = Dataset.from_list(
    [{"prompt": text(12), "chosen": f" {text(9)}", "rejected": f" {text(9)}"} for _ in range(16)]
)
SETTINGS = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
SETTINGS.update(max_steps=2, optim="sgd", learning_rate=0.1, save_strategy="no")


def evens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in each) / len(each) for each in completion_ids]


def grpo(model, folder):
    arguments = trl.GRPOConfig(
        folder, num_generations=4, max_completion_length=12, beta=0.1, **SETTINGS
    )
    return trl.GRPOTrainer(
        model, evens, arguments, PAIRS.select_columns("prompt"), processing_class=tiny_tokenizer()
    )


def dpo(model, folder):
    return trl.DPOTrainer(
        model,
        args=trl.DPOConfig(folder, **SETTINGS),
        train_dataset=PAIRS,
        processing_class=tiny_tokenizer(),
    )


def reward(model, folder):
    return trl.RewardTrainer(
        model,
        trl.RewardConfig(folder, **SETTINGS),
        train_dataset=PAIRS,
        processing_class=tiny_tokenizer(),
    )


def sft(model, folder):
    rows = PAIRS.select_columns(["prompt", "chosen"]).rename_column("chosen", "completion")
    arguments = trl.SFTConfig(folder, **SETTINGS)
    rows = rows.map(lambda row, at: {"prompt": PAIRS[at % 2]["prompt"]}, with_indices=True)
    return trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tiny_tokenizer())


def rloo(model, folder):
    arguments = trl.RLOOConfig(folder, num_generations=4, max_completion_length=12, **SETTINGS)
    return trl.RLOOTrainer(
        model, evens, arguments, PAIRS.select_columns("prompt"), processing_class=tiny_tokenizer()
    )


@pytest.mark.filterwarnings("error:the loss reads outputs at padding")
@pytest.mark.parametrize("make_trainer", [grpo, dpo, reward, sft, rloo])
def test_the_same_weights(tmp_path, make_trainer):
    kind = AutoModelForSequenceClassification if make_trainer is reward else AutoModelForCausalLM
    start = small("qwen2", kind, num_labels=1)
    start.save_pretrained(tmp_path)
    plain, packed, shared = (kind.from_pretrained(tmp_path) for _ in range(3))
    for model in (plain, enable_packing(packed), enable_packing(shared, share_prefixes=True)):
        make_trainer(model, tmp_path).train()
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=2e-6, rtol=1e-4)
    assert not torch.allclose(plain.model.norm.weight, start.model.norm.weight, atol=1e-4)
    assert 0 < packing_stats(packed)["saved_tokens"] < packing_stats(shared)["saved_tokens"]
