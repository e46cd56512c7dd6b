"""`compare=N` measures the first steps, and training reaches the same weights."""

import functools
import itertools
import random
import re

import numpy as np
import peft
import pytest
import torch

from packing import PackingError
from packing.torch import pack_trainer
from packing.torch._trainers.fused_head import FusedHead
from tests.support.models import tiny_vision_model
from tests.support.trainers import build, compare, dpo, grpo, kto, logs, plain, reward, sft, weights
from tests.torch.trainers.test_computing_less import distillation, rewarded
from tests.torch.trainers.test_own_code import MOE, clamp_weights, penalty, prepared, with_loss
from tests.torch.trainers.test_pack_trainer import WithImages, lora

pytestmark = [pytest.mark.gpu, pytest.mark.versions]

KEYS = {f"packing/{name}" for name in ("speed", "memory", "gradient_difference", "rounding")}


def compared(trainer):
    entries = [each for each in trainer.state.log_history if KEYS & each.keys()]
    assert all(each.keys() >= KEYS for each in entries)
    return [{name.removeprefix("packing/"): each[name] for name in KEYS} for each in entries]


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (
            grpo,
            {
                "beta": 0.1,
                "steps_per_generation": 2,
                "entropy_coef": 0.1,
                "use_adaptive_entropy": True,
            },
        ),
        (grpo, {"name": functools.partial(tiny_vision_model, "qwen3_vl"), "kind": WithImages}),
        (dpo, {"given": lora()}),
        (kto, {}),
        (reward, {}),
        (
            sft,
            {
                "name": "gpt2",
                "changes": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0),
            },
        ),
        (plain, {"side": "left", **MOE}),
    ],
)
@pytest.mark.slow_in_interpreter
def test_the_first_steps_are_compared_and_trained_on_once(make, settings, capsys):
    trainer, _ = compare(make, {"compare": 2}, **settings)
    found = compared(trainer)
    assert len(found) == 2 == capsys.readouterr().out.count("times the speed")
    for each in found:
        assert 0 < each["gradient_difference"] < 1e-4 and 0 < each["rounding"] < 1e-4
        assert each["speed"] > 0 and 0.01 < each["memory"] < 3


def test_a_run_is_the_same_to_the_last_bit_with_dropout_and_a_loss_that_keeps_state():
    def change(trainer, model, inputs, stock):
        trainer.seen = [*getattr(trainer, "seen", []), torch.rand(()).item()]
        return stock() * sum(trainer.seen) + penalty(model)

    trainers = []
    for steps in (0, 2):
        trainers.append(build(sft, "gpt2", kind=with_loss(sft, change)))
        pack_trainer(trainers[-1], compare=steps).train()
    assert torch.equal(*map(weights, trainers)) and logs(trainers[0]) == logs(trainers[1])
    assert trainers[0].seen == trainers[1].seen


@pytest.mark.parametrize("make", [grpo, sft])
def test_in_bfloat16_rounding_is_the_yardstick(make):
    trainer = pack_trainer(build(make, bf16=True, logging_steps=500), compare=3)
    trainer.train()
    assert len(found := compared(trainer)) == 3
    assert all(
        1e-3 < x["rounding"] < 0.2 and x["gradient_difference"] < 3 * x["rounding"] for x in found
    )


def test_a_wrong_gradient_shows(monkeypatch, capsys):
    run = FusedHead.run

    def doubled(*arguments):
        values = run(*arguments)
        return {**values, "log_probs": 2 * values["log_probs"] - values["log_probs"].detach()}

    monkeypatch.setattr(FusedHead, "run", doubled)
    trainer = pack_trainer(build(sft, max_steps=1), compare=1)
    trainer.train()
    assert compared(trainer)[0]["gradient_difference"] == pytest.approx(1, abs=1e-4)
    assert "Verdict: the gradient differs by more than rounding" in capsys.readouterr().out


def test_no_state_of_a_loss_changes_and_no_weight_outside_the_model():
    def add_weight(trainer):
        trainer.scale = torch.nn.Parameter(torch.ones(()))
        trainer.optimizer = torch.optim.SGD([trainer.scale, *trainer.model.parameters()], 0.05)
        trainer.calls, trainer.means = itertools.count(1), np.ones(1)

    def change(trainer, model, inputs, stock):
        trainer.means += random.random()
        return stock() * trainer.scale / next(trainer.calls) / trainer.means[0]

    trainer, _ = compare(prepared(sft, add_weight), {"compare": 2}, kind=with_loss(sft, change))
    assert len(compared(trainer)) == 2


def test_dropout_is_off_and_the_verdict_is_in_words(capsys):
    config = peft.LoraConfig(init_lora_weights=False, lora_dropout=0.05)
    trainer = pack_trainer(build(sft, given={"peft_config": config}), compare=1)
    trainer.train()
    assert compared(trainer)[0]["gradient_difference"] < 1e-4
    assert re.search("(?s)dropout off.*Verdict: the same gradient", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("make", "settings"), [(distillation, {}), (sft, {"padding_free": True, "max_length": None})]
)
def test_every_kind_of_batch_has_a_yardstick(make, settings):
    trainer, _ = compare(make, {"compare": 1}, tells=..., **settings)
    (found,) = compared(trainer)
    assert found["gradient_difference"] < 1e-4 and 0 < found["rounding"] < 1e-4


def test_it_waits_for_a_step_that_has_a_gradient():
    steps = itertools.count()
    make = rewarded(lambda **_: [at * (next(steps) >= 8) for at in range(8)])
    trainer = pack_trainer(build(make), compare=1)
    trainer.train()
    assert [each["step"] for each in trainer.state.log_history if KEYS & each.keys()] == [2]


def test_batches_that_only_a_loss_of_ones_own_can_read_are_not_measured():
    def rename(trainer):
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: {"pair": dict(collate(rows))}

    kind = with_loss(plain, lambda _, __, inputs, stock: stock(inputs["pair"]))
    trainer = pack_trainer(build(prepared(plain, rename), kind=kind), compare=1)
    with pytest.warns(UserWarning, match="not measured"):
        trainer.train()
    assert trainer.state.global_step == 3 and not compared(trainer)


def test_a_trainer_that_keeps_its_microbatches_is_compared():
    trainer, _ = compare(plain, {"compare": 1}, "smooths labels", label_smoothing_factor=0.1)
    assert compared(trainer)[0]["gradient_difference"] < 1e-4


@pytest.mark.filterwarnings("ignore:.*own micro-batches")
def test_bad_input():
    with pytest.raises(PackingError, match="compare"):
        pack_trainer(build(sft), compare=-1)
    with pytest.raises(PackingError, match="cannot run twice"):
        pack_trainer(build(prepared(sft, clamp_weights)), compare=1).train()
