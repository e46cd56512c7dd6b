"""Stock trainers on tiny models and data, and a comparison of their runs with and without us."""

import contextlib
import random
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
import trl
from datasets import Dataset, disable_progress_bars

from packing.torch import pack_trainer, packing_stats
from packing.torch._step.measuring import measuring
from tests.support.architectures import small
from tests.support.models import tiny_tokenizer

disable_progress_bars()
transformers.logging.disable_progress_bar()
RNG = random.Random(0)
SETTINGS = {
    "use_cpu": not torch.cuda.is_available(),
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
}
SETTINGS.update(dataloader_pin_memory=False)
SETTINGS.update(optim="sgd", learning_rate=0.05, save_strategy="no", logging_steps=1)
SETTINGS.update(per_device_train_batch_size=2, gradient_accumulation_steps=4, num_train_epochs=1)
NOT_COMPARED = ["time", "second", "packing/"]


def text(least, most):
    return " ".join(str(RNG.randint(3, 45)) for _ in range(RNG.randint(least, most)))


PROMPTS = [text(20, 40) for _ in range(3)]
# 22 samples make a short last step.
PAIRS = Dataset.from_list(
    [
        {"prompt": PROMPTS[at % 3], "chosen": f" {text(2, 9)}", "rejected": f" {text(2, 9)}"}
        for at in range(22)
    ]
)


def evens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in each) / len(each) for each in completion_ids]


def online(config, stock, model, folder, kind=None, given=(), **settings):
    settings = {"num_generations": 4, "max_completion_length": 6, "max_steps": 3, **settings}
    return (kind or stock)(
        model,
        evens,
        config(folder, **{**SETTINGS, **settings}),
        **{
            "train_dataset": Dataset.from_dict({"prompt": PROMPTS * 4}),
            "processing_class": tiny_tokenizer(),
            **dict(given),
        },
    )


def _offline(config, stock, rows, model, folder, kind=None, given=(), **settings):
    return (kind or stock)(
        model,
        args=config(folder, **{**SETTINGS, **settings}),
        **{"train_dataset": rows, "eval_dataset": rows, "processing_class": tiny_tokenizer()}
        | dict(given),
    )


def grpo(*arguments, **settings):
    return online(trl.GRPOConfig, trl.GRPOTrainer, *arguments, **settings)


def rloo(*arguments, **settings):
    return online(trl.RLOOConfig, trl.RLOOTrainer, *arguments, **settings)


def dpo(*arguments, **settings):
    return _offline(trl.DPOConfig, trl.DPOTrainer, PAIRS, *arguments, **settings)


def reward(*arguments, **settings):
    return _offline(trl.RewardConfig, trl.RewardTrainer, PAIRS, *arguments, **settings)


def _completions():
    return PAIRS.select_columns(["prompt", "chosen"]).rename_column("chosen", "completion")


def kto(*arguments, **settings):
    rows = _completions().add_column("label", [at % 3 > 0 for at in range(len(PAIRS))])
    return _offline(trl.KTOConfig, trl.KTOTrainer, rows, *arguments, **settings)


def sft(*arguments, **settings):
    return _offline(trl.SFTConfig, trl.SFTTrainer, _completions(), *arguments, **settings)


def plain(*arguments, side="right", given=(), **settings):
    tokenizer = tiny_tokenizer()
    tokenizer.padding_side = side
    rows = [{"input_ids": tokenizer(row["prompt"] + row["chosen"]).input_ids} for row in PAIRS]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    stock = transformers.TrainingArguments, transformers.Trainer
    given = {"data_collator": collator, **dict(given)}
    return _offline(*stock, rows, *arguments, given=given, **settings)


def build(make, name="qwen2", changes=(), **settings):
    """A trainer whose model is on disk, from where it loads any reference."""
    kind = transformers.AutoModelForCausalLM
    if make is reward:
        kind, changes = transformers.AutoModelForSequenceClassification, {"num_labels": 1}
    if not hasattr(transformers.TrainingArguments, "activation_checkpointing"):  # an older name
        settings = {k.replace("activation_check", "gradient_check"): v for k, v in settings.items()}
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    start = name() if callable(name) else small(name, kind, **dict(changes))
    with mock.patch("torch.distributed.is_initialized", lambda: False):  # or only rank 0 saves
        start.save_pretrained(folder / "model")
    trainer = make(type(start).from_pretrained(folder / "model"), folder, **settings)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


_FOLDER = tempfile.TemporaryDirectory()


def weights(trainer):
    model, gathered = trainer.model, contextlib.nullcontext()
    if any(hasattr(each, "ds_id") for each in model.parameters()):
        gathered = sys.modules["deepspeed"].zero.GatheredParameters(list(model.parameters()))
    elif hasattr(model, "summon_full_params"):
        gathered = model.summon_full_params(model)
    with gathered:
        found = (each.detach() for each in model.parameters())
        return torch.cat(
            [(x.full_tensor() if hasattr(x, "placements") else x).flatten() for x in found]
        ).cpu()


def tokens_with_gradients(trainer):
    """A list that gets the tokens of each forward pass with gradients, by a hook on a layer."""
    seen = []

    def note(_, inputs):
        if torch.is_grad_enabled() and torch._C._current_graph_task_id() < 0:  # not a recomputation
            seen.append(inputs[0].shape[:2].numel())

    name = "layers.0.input_layernorm"
    norms = (each for at, each in trainer.model.named_modules() if at.endswith(name))
    next(norms).register_forward_pre_hook(note)
    return seen


def peak_bytes(trainer):
    """The most that tensors take up at once in its training, beyond those that it had."""
    with measuring(torch.nn.Module(), set()) as found:
        trainer.train()
    return found.peak


def logs(trainer):
    return [
        {name: value for name, value in each.items() if not any(x in name for x in NOT_COMPARED)}
        for each in trainer.state.log_history
    ]


def check_same(ours, theirs, start, tolerance=2e-4, least_move=1e-3):
    moved = (weights(theirs) - start).norm()
    assert moved >= least_move
    assert (gap := (weights(ours) - weights(theirs)).norm() / max(moved, 1e-3)) <= tolerance, gap
    for mine, expected in zip(logs(ours), logs(theirs), strict=True):
        close = pytest.approx(
            expected, rel=min(5 * tolerance, 0.05), abs=min(tolerance, 0.02), nan_ok=True
        )
        assert mine == close, (mine, expected)


def compare(make, options=(), tells=None, tolerance=2e-4, least_move=1e-3, **settings):
    """Trains with and without `pack_trainer`. Returns the former trainer and its token counts.

    `tells` is part of the one warning that it must give, or `...` if it may give any.
    """
    theirs = build(make, **settings)
    start = weights(theirs).clone()
    theirs.train()
    ours = build(make, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pack_trainer(ours, **dict(options)).train()
    told = [str(each.message) for each in caught if "own micro-batches" in str(each.message)]
    if tells is not ...:
        assert [tells in each for each in told] == [True] if tells else not told, told
    check_same(ours, theirs, start, tolerance, least_move)
    return ours, packing_stats(ours)
