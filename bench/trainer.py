"""Times an optimizer step of TRL's trainers with and without `pack_trainer`.

    python -m bench.trainer
    python -m bench.trainer --model Qwen/Qwen3-0.6B --attention flash_attention_2 --prompt 2048

The responses are random tokens, and the time to make and reward them is left out.
"""

import argparse
import functools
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
from datasets import Dataset, disable_progress_bars
from tokenizers import Tokenizer, models, pre_tokenizers

from bench.training.memory import watch_memory
from bench.training.models import DEVICE, VOCABULARY, make_model
from packing.torch import pack_trainer

GROUP = 8


@dataclass
class Measured:
    seconds: float = math.inf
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
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )


class GRPO(trl.GRPOTrainer):
    left_out = 0.0

    def _generate_and_score_completions(self, inputs):
        start = time.perf_counter()
        batch = super()._generate_and_score_completions(inputs)
        self.left_out = time.perf_counter() - start
        return batch


def grpo(model, groups, batch=8, kind=GRPO, reward=None):
    def recorded(prompts, _):
        rows = [(groups[int(each)], at % GROUP) for at, each in enumerate(prompts)]
        return {
            "prompt_ids": [prompt for (prompt, _), _ in rows],
            "completion_ids": [responses[at] for (_, responses), at in rows],
            "logprobs": None,
        }

    def drawn(completion_ids, **_):
        return [sum(each) % 97 / 97 for each in completion_ids]

    config = trl.GRPOConfig(num_generations=GROUP, **arguments(GROUP * len(groups), batch))
    prompts = Dataset.from_dict({"prompt": list(map(str, range(len(groups))))})
    tokenizers = {"processing_class": tokenizer(), "reward_processing_classes": tokenizer()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using 'rollout_func'")
        return kind(model, reward or drawn, config, prompts, rollout_func=recorded, **tokenizers)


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
        seconds = _now() - self.start - getattr(self.trainer, "left_out", 0)
        peak = self.peak()
        gradients = [
            each.grad.flatten().cpu() for each in model.parameters() if each.grad is not None
        ]
        self.found = Measured(min(seconds, self.found.seconds), peak, torch.cat(gradients))


def _now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(trainers, turns=3):
    """Each trainer's least time, its peak memory and its gradient. They take turns."""
    watches = {name: _Watch(trainer) for name, trainer in trainers.items()}
    # On a GPU, TRL's head skips prompts and padding. That saving is not ours, so all get it.
    with mock.patch("trl.trainer.utils._use_triton", lambda device: True):
        for _ in range(turns):
            for trainer in trainers.values():
                trainer.train()
    return {name: watch.found for name, watch in watches.items()}


def difference(ours, theirs):
    return float((ours.gradient - theirs.gradient).float().norm() / theirs.gradient.float().norm())


def compare(name, load, groups, batch, turns):
    """One trainer's measurements, by way of batching. TRL's GRPO has no padding-free one."""
    make = functools.partial({"GRPO": grpo, "SFT": sft}[name], groups=groups, batch=batch)
    trainers = {"padded": make(load())}
    if name == "SFT":
        trainers["padding-free"] = make(load(), padding_free=True)
    return measure({**trainers, "pack_trainer": pack_trainer(make(load()))}, turns)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a name or folder; by default, a small random Qwen2")
    parser.add_argument("--attention", default=None, help="such as flash_attention_2")
    for name, default, meaning in [
        ("prompt", 256, "the median tokens in a prompt"),
        ("response", 48, "the median tokens in a response"),
        ("prompts", 8, f"the prompts in a step, each with {GROUP} responses"),
        ("batch", 8, "the rows in one of the trainer's micro-batches"),
        ("turns", 3, "the runs of each step"),
    ]:
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} ({default})")
    options = parser.parse_args(argv)
    torch.set_num_threads(1 if options.model is None else torch.get_num_threads())
    disable_progress_bars()
    transformers.logging.set_verbosity_error()
    load = functools.partial(make_model, "padded")
    if options.model:
        load = functools.partial(
            transformers.AutoModelForCausalLM.from_pretrained,
            options.model,
            attn_implementation=options.attention,
            dtype=torch.float32 if DEVICE == "cpu" else torch.bfloat16,
            device_map=DEVICE,
        )
    groups = generated(options.prompt, options.response, options.prompts)
    line = "{:9}{:14}{:>9}{:>8}{:>10}{:>22}".format
    print(line("Trainer", "Batches", "Seconds", "Speed", "Peak MB", "Gradient difference"))
    for name in ("GRPO", "SFT"):
        found = compare(name, load, groups, options.batch, options.turns)
        for way, each in found.items():
            speed, gap = found["padded"].seconds / each.seconds, difference(each, found["padded"])
            cells = f"{each.seconds:.2f}", f"{speed:.1f}x", f"{each.peak / 1e6:,.0f}", f"{gap:.0e}"
            print(line(name, way, *cells), flush=True)


if __name__ == "__main__":
    main()
