"""Losses, hooks, callbacks and layers of a user's own give the untouched weights, or an error."""

import functools
import inspect
import textwrap

import peft
import pytest
import torch
import transformers
import trl
from torch.nn.functional import cross_entropy
from transformers.models.qwen3_moe import modeling_qwen3_moe
from trl.experimental.gmpo import GMPOConfig, GMPOTrainer

from packing import PackingError
from packing.torch import pack_trainer
from packing.torch._trainers import stock as stock_code
from tests.support.trainers import (
    build,
    check_same,
    compare,
    dpo,
    grpo,
    kto,
    online,
    plain,
    reward,
    sft,
    tokens_with_gradients,
    weights,
)

pytestmark = pytest.mark.versions

CAP = {"capacity": 60}
MOE = {"name": "qwen3_moe", "changes": {"router_aux_loss_coef": 0.5, "output_router_logits": True}}
STOCK = {
    grpo: trl.GRPOTrainer,
    dpo: trl.DPOTrainer,
    kto: trl.KTOTrainer,
    reward: trl.RewardTrainer,
    sft: trl.SFTTrainer,
    plain: transformers.Trainer,
}


def with_loss(make, change):
    """A subclass whose loss is `change(trainer, model, inputs, stock)`."""

    class Mine(STOCK[make]):
        def compute_loss(self, model, inputs, *rest, **options):
            stock = super().compute_loss
            return change(self, model, inputs, lambda given=inputs: stock(model, given, **options))

    return Mine


def prepared(make, prepare):
    """`make`, with `prepare` called on each trainer."""

    def made(*arguments, **settings):
        trainer = make(*arguments, **settings)
        prepare(trainer)
        return trainer

    return made


def penalty(model):
    return 0.01 * sum(each.square().sum() for each in model.parameters())


@pytest.mark.parametrize("make", list(STOCK))
def test_a_loss_of_ones_own_is_regrouped_and_runs_once_for_each_microbatch(make):
    seen = []

    def change(trainer, model, inputs, stock):
        loss = stock()
        seen.append((getattr(trainer, "_step", 0), trainer.accelerator.sync_gradients, loss.item()))
        return loss + loss.square() + penalty(model) * torch.rand(())

    kind = with_loss(make, change)
    trainer, _ = compare(make, kind=kind)
    theirs, ours = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
    counts = []
    for each in (pack_trainer(build(make)), pack_trainer(build(make, kind=kind))):
        counts.append(tokens_with_gradients(each))
        each.train()
    assert sum(counts[1]) <= 1.3 * sum(counts[0]) and trainer.state.global_step == 3


def test_a_log_of_ones_own_is_no_loss_of_ones_own():
    class Mine(trl.DPOTrainer):
        def log(self, *arguments):
            super().log(*arguments)

    assert compare(dpo, kind=Mine)[1] == compare(dpo)[1]


def test_gmpo_computes_each_prompt_once():
    make = functools.partial(online, GMPOConfig, GMPOTrainer)
    compare(make, beta=0.1, num_iterations=2)
    counts = []
    for each in (make, grpo):
        trainer = pack_trainer(build(each, max_steps=1))
        counts.append(tokens_with_gradients(trainer))
        trainer.train()
    assert sum(counts[0]) == sum(counts[1])


@pytest.mark.parametrize("make", [grpo, sft, plain])
@pytest.mark.parametrize("wraps", [True, False])
def test_a_penalty_that_is_patched_onto_the_class(make, wraps, monkeypatch):
    stock, calls = STOCK[make].compute_loss, []

    def patched(self, model, *arguments, **options):
        calls.append(self)
        return stock(self, model, *arguments, **options) + penalty(model)

    patched = functools.wraps(stock)(patched) if wraps else patched
    monkeypatch.setattr(STOCK[make], "compute_loss", patched)
    trainer, _ = compare(make)
    assert 2 * calls.count(trainer) == len(calls)


def test_a_loss_that_is_patched_onto_the_instance():
    def patch(trainer):
        stock = trainer.compute_loss
        trainer.compute_loss = lambda model, *a, **k: stock(model, *a, **k).exp() + penalty(model)

    compare(prepared(sft, patch), CAP)


@pytest.mark.parametrize(
    "addition",
    [
        "loss = loss + model(**inputs, fused_lm_head=True).entropy.mean()",
        "self.means.append(loss.item()); loss = loss / (sum(self.means) / len(self.means))",
    ],
)
def test_a_stock_loss_of_a_later_release(addition, monkeypatch):
    source = textwrap.dedent(inspect.getsource(trl.SFTTrainer.compute_loss))
    start, end = source.rsplit("    return ", 1)
    names = {}
    exec(f"{start}    {addition}\n    return {end}", vars(trl.trainer.sft_trainer), names)
    monkeypatch.setattr(trl.SFTTrainer, "compute_loss", names["compute_loss"])
    monkeypatch.setattr(stock_code, "_as_written", lambda kind: kind)
    monkeypatch.setattr(stock_code, "_quiet_class", stock_code._quiet_class.__wrapped__)
    compare(prepared(sft, lambda trainer: setattr(trainer, "means", [])), CAP)


def test_a_new_formula_for_the_routers_loss(monkeypatch):
    old = modeling_qwen3_moe.load_balancing_loss_func

    def by_layer(logits, *rest):
        return logits and sum(old((each,), *rest) for each in logits) / len(logits)

    monkeypatch.setattr(modeling_qwen3_moe, "load_balancing_loss_func", by_layer)
    compare(plain, tells="router's usual loss", **MOE)
    compare(plain, tells="router's usual loss", tolerance=0.03, bf16=True, **MOE)


class Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx, states, loss):
        return states.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(())


class Balancing(torch.nn.Module):
    def __init__(self, block, counts, attaches):
        super().__init__()
        self.block, self.counts, self.attaches, self.tokens = block, counts, attaches, 0
        self.register_buffer("load", torch.zeros(32), persistent=False)

    def forward(self, states):
        output = self.block(states)
        if self.training and self.counts == "buffer":
            self.load += torch.bincount(states.argmax(-1).flatten(), minlength=32)
        self.tokens += states.shape[:2].numel() * (self.training and self.counts == "number")
        if self.training and self.attaches:
            output = Attached.apply(output, 0.1 * output.square().mean())
        return output


@pytest.mark.parametrize(
    ("counts", "attaches", "cause"),
    [("buffer", False, "counts or"), ("number", False, "counts or"), (None, True, "of its own")],
)
@pytest.mark.parametrize("check", [True, False])
def test_a_block_that_acts_only_in_training(counts, attaches, cause, check):
    blocks = []

    def change(trainer):
        layer = trainer.model.model.layers[0]
        layer.mlp = Balancing(layer.mlp, counts, attaches)
        blocks.append(layer.mlp)

    compare(prepared(sft, change), {"check": check}, tells=cause)
    assert blocks[0].tokens == blocks[1].tokens and torch.equal(blocks[0].load, blocks[1].load)


def test_a_layer_that_mixes_rows_only_in_training():
    def centre(layer, _, output):
        return output - output.mean(dim=(0, 1)) * layer.training

    def change(trainer):
        trainer.model.model.layers[0].mlp.register_forward_hook(centre)

    compare(prepared(plain, change), tells="other outputs in training")


def test_a_training_step_beneath_the_stock_one():
    class Base(transformers.Trainer):
        def training_step(self, model, *arguments):
            loss = super().training_step(model, *arguments)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            return loss

    class Mine(trl.SFTTrainer, Base):
        pass

    compare(sft, tells="its own training_step", kind=Mine)


def two_adapters(model, *arguments, **settings):
    config = peft.LoraConfig(init_lora_weights=False, target_modules="all-linear")
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", config)
    trainer = plain(model, *arguments, **settings)
    trained = [each for name, each in model.named_parameters() if "lora" in name]
    trainer.optimizer = torch.optim.SGD(trained, 0.05)
    return trainer


def switch(model):
    model.set_adapter("other" if model.active_adapter == "default" else "default")


def test_a_callback_that_switches_adapters():
    class Switching(transformers.TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            switch(model)

    compare(two_adapters, tells="a callback", given={"callbacks": [Switching()]})


def test_a_loss_that_switches_adapters():
    def change(trainer, model, inputs, stock):
        model.set_adapter("other" if inputs["input_ids"].shape[1] % 2 else "default")
        return stock()

    compare(two_adapters, tells=..., kind=with_loss(plain, change))


def test_a_loss_that_calls_a_reference_of_its_own():
    def change(trainer, model, inputs, stock):
        with model.disable_adapter(), torch.no_grad():
            reference = stock()
        return (stock() - reference).square() + stock()

    compare(two_adapters, kind=with_loss(plain, change))


@pytest.mark.parametrize("make", [sft, plain])
def test_a_hook_that_masks_labels(make):
    def mask(_, arguments, options):
        labels = options["labels"]
        return arguments, {**options, "labels": labels.masked_fill(labels % 2 == 0, -100)}

    def change(trainer):
        trainer.model.register_forward_pre_hook(mask, with_kwargs=True)

    compare(prepared(make, change), tells="hook that sees each batch")


def clamp_weights(trainer):
    for each in trainer.model.parameters():
        each.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


def step_at_once(trainer):
    def step(weight):
        weight.data -= 0.05 * weight.grad.sign() * weight.grad.abs().sqrt()
        weight.grad = None

    for each in trainer.model.model.layers.parameters():
        each.register_post_accumulate_grad_hook(step)


def clamp_states(trainer):
    layer = trainer.model.model.layers[1].mlp
    layer.register_full_backward_hook(lambda _, given, __: (given[0].clamp(-1e-3, 1e-3),))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (clamp_weights, "each one's gradient"),
        (step_at_once, "each one's gradient"),
        (clamp_states, "changes the gradients"),
    ],
)
def test_hooks_on_gradients(change, cause):
    compare(prepared(sft, change), CAP, tells=cause, tolerance=2e-3)


def test_a_hook_that_is_added_in_the_middle_of_a_run():
    class Late(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 1:
                layer = model.model.layers[0].mlp
                layer.register_forward_hook(
                    lambda _, __, output: output - output.mean(dim=1)[:, None]
                )

    compare(sft, tells="other outputs", given={"callbacks": [Late()]})


@pytest.mark.parametrize("detaches", [True, False])
def test_a_loss_that_reads_a_layer_through_a_hook(detaches):
    def watch(trainer):
        trainer.kept = []
        trainer.model.model.layers[0].register_forward_hook(
            lambda _, __, output: trainer.kept.append(output.detach() if detaches else output)
        )

    def change(trainer, model, inputs, stock):
        loss, (states,) = stock(), trainer.kept
        trainer.kept.clear()
        return loss * (1 + states.square().mean())

    settings = {"kind": with_loss(sft, change), "activation_checkpointing": False}
    compare(prepared(sft, watch), tells="what a hook or a layer keeps", **settings)


@pytest.mark.filterwarnings("ignore:this call runs unpacked")
def test_a_loss_that_adds_a_hook_for_its_call():
    def change(trainer, model, inputs, stock):
        kept = []
        with model.model.layers[0].register_forward_hook(lambda *given: kept.append(given[2])):
            return stock() + kept[0].square().mean()

    compare(sft, tells="more than the stock", kind=with_loss(sft, change))


def test_a_hook_that_counts_tokens_changes_nothing():
    _, stats = compare(
        prepared(grpo, tokens_with_gradients), kind=with_loss(grpo, lambda *given: given[3]())
    )
    assert stats["computed_tokens"] < 0.7 * stats["real_tokens"]


def reads_logits(trainer, model, inputs, stock):
    output = model(**inputs)
    return output.loss + 0.1 * cross_entropy(
        output.logits[:, :-1].mT, inputs["labels"][:, 1:] // 2 * 2
    )


def takes_the_labels(trainer, model, inputs, stock):
    labels = inputs.pop("labels")
    return cross_entropy(model(**inputs).logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.1)


def changes_the_rows(trainer, model, inputs, stock):
    return stock({**inputs, "labels": inputs["labels"].masked_fill(inputs["labels"] > 30, -100)})


@pytest.mark.parametrize("change", [reads_logits, takes_the_labels, changes_the_rows])
def test_a_call_that_was_not_predicted_simply_runs(change):
    compare(plain, tells="more than the stock", kind=with_loss(plain, change))


def test_a_loss_with_a_field_of_its_own_is_regrouped():
    def add_field(trainer):
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: {**collate(rows), "weight": torch.rand(())}

    def change(trainer, model, inputs, stock):
        return inputs.pop("weight") * stock()

    compare(prepared(plain, add_field), kind=with_loss(plain, change))


def test_a_loss_that_takes_a_gradient_itself():
    def change(trainer, model, inputs, stock):
        loss = stock()
        (gradient,) = torch.autograd.grad(loss, model.lm_head.weight, retain_graph=True)
        return loss / gradient.norm()

    compare(plain, tells="takes or reads gradients", kind=with_loss(plain, change))


class Library:
    def norm(self, loss, model):
        return torch.autograd.grad(loss, model.lm_head.weight, allow_unused=True)[0].norm()


def edits_weights(trainer, model, inputs, stock):
    for each in model.parameters():
        each.data *= 0.99 if trainer.accelerator.sync_gradients else 1
    return stock()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _, model, __, stock: Library().norm(stock(), model), "takes a gradient by itself"),
        (edits_weights, "weights changed between two micro-batches"),
    ],
)
def test_what_only_shows_in_the_middle_of_a_step_is_an_error(change, cause):
    with pytest.raises(PackingError, match=cause):
        pack_trainer(build(plain, kind=with_loss(plain, change))).train()


def test_grpo_trains_again_after_an_error_in_the_middle_of_a_step():
    def change(trainer, model, inputs, stock):
        if trainer._step == 5 and not hasattr(trainer, "has_failed"):
            trainer.has_failed = True
            raise ArithmeticError
        return stock()

    trainers = []
    for packs in (pack_trainer, lambda trainer: trainer):
        trainers.append(packs(build(grpo, kind=with_loss(grpo, change))))
        with pytest.raises(ArithmeticError):
            trainers[-1].train()
        trainers[-1].train()
    check_same(*trainers, weights(build(grpo)))


def test_a_step_that_is_broken_off_keeps_its_gradients():
    def change(trainer, model, inputs, stock):
        trainer.calls = getattr(trainer, "calls", 0) + 1
        trainer.control.should_epoch_stop = trainer.calls == 6
        return stock()

    compare(sft, kind=with_loss(sft, change), num_train_epochs=2)
