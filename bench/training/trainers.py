"""TRL's trainers on recorded rollouts, and their steps' times when they take turns."""

import math
import os
import tempfile
import time
import warnings
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from bench.training.memory import watch_memory
from bench.training.models import DEVICE, VOCABULARY

GROUP = 8


@dataclass
class Measured:
    seconds: float = math.inf
    whole: float = math.inf  # with generation
    peak: int = 0
    gradient: torch.Tensor | None = None


def generated(prompt, response, groups=8):
    """Each group's prompt and responses, with log-normal lengths around these medians."""
    rng = np.random.default_rng(0)

    def tokens(median, spread):
        return rng.integers(VOCABULARY, size=math.ceil(median * rng.lognormal(0, spread))).tolist()

    return [
        (tokens(prompt, 0.2), [tokens(response, 0.5) for _ in range(GROUP)]) for _ in range(groups)
    ]


def arguments(rows, batch):
    return {
        "output_dir": tempfile.mkdtemp(dir=_FOLDER.name),
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": rows // batch // int(os.environ.get("WORLD_SIZE", 1)),
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 0.0,  # so that every run has the same weights
        "max_grad_norm": 0.0,
        "use_cpu": DEVICE == "cpu",
        "bf16": DEVICE != "cpu",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


_FOLDER = tempfile.TemporaryDirectory()


def tokenizer():
    words = Tokenizer(models.WordLevel({str(at): at for at in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    pad, eos = (AddedToken(each, single_word=True) for each in "01")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=pad, eos_token=eos
    )


class GRPO(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        start = _now()
        batch = super()._generate_and_score_completions(inputs)
        self.generating = _now() - start
        return batch


def _drawn(completion_ids, **_):
    return [sum(each) % 97 / 97 for each in completion_ids]


def grpo(model, groups, batch=8, kind=GRPO, reward=None):
    def recorded(prompts, _):
        rows = [(groups[int(each)], at % GROUP) for at, each in enumerate(prompts)]
        return {
            "prompt_ids": [prompt for (prompt, _), _ in rows],
            "completion_ids": [responses[at] for (_, responses), at in rows],
            "logprobs": None,
        }

    config = trl.GRPOConfig(num_generations=GROUP, **arguments(GROUP * len(groups), batch))
    prompts = Dataset.from_dict({"prompt": list(map(str, range(len(groups))))})
    tokenizers = {"processing_class": tokenizer(), "reward_processing_classes": tokenizer()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using 'rollout_func'")
        return kind(model, reward or _drawn, config, prompts, rollout_func=recorded, **tokenizers)


def sampling(model, groups, response, batch=8):
    """GRPO on the groups' prompts, with TRL's own generation of up to `response` tokens."""
    settings = arguments(GROUP * len(groups), batch)
    config = trl.GRPOConfig(num_generations=GROUP, max_completion_length=response, **settings)
    prompts = Dataset.from_dict({"prompt": [" ".join(map(str, each)) for each, _ in groups]})
    return GRPO(model, _drawn, config, prompts, processing_class=tokenizer())


def sft(model, groups, batch=8, **settings):
    """The same rows, with a loss on the responses."""
    rows = [
        {"input_ids": prompt + each, "labels": [-100] * len(prompt) + each}
        for prompt, responses in groups
        for each in responses
    ]
    config = trl.SFTConfig(max_length=None, **arguments(len(rows), batch), **settings)
    return trl.SFTTrainer(
        model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer()
    )


class _Watch(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer, self.found = trainer, Measured()
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(self)

    def on_step_begin(self, *_, **__):
        self.peak, self.start = watch_memory(DEVICE), _now()

    def on_optimizer_step(self, *_, model, **__):
        whole, peak = _now() - self.start, self.peak()
        update = whole - getattr(self.trainer, "generating", 0)
        gradients = [
            each.grad.flatten().cpu() for each in model.parameters() if each.grad is not None
        ]
        self.found = Measured(
            min(update, self.found.seconds),
            min(whole, self.found.whole),
            peak,
            torch.cat(gradients),
        )


def _now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def skipping_head():
    """On a GPU, TRL's head skips prompts and padding. That saving is not ours, so all get it."""
    return mock.patch("trl.trainer.utils._use_triton", lambda device: True)


def measure(trainers, turns=3):
    """Each trainer's least time, its peak memory and its gradient. They take turns."""
    watches = {name: _Watch(trainer) for name, trainer in trainers.items()}
    with skipping_head():
        for _ in range(turns):
            for trainer in trainers.values():
                transformers.set_seed(0)  # so that all shuffle their rows alike
                trainer.train()
    return {name: watch.found for name, watch in watches.items()}


def difference(ours, theirs):
    return float((ours.gradient - theirs.gradient).float().norm() / theirs.gradient.float().norm())
