"""Whatever a user's code does to a model, training gives the untouched weights or an error."""

import contextlib
import copy
import dataclasses
import gc
import itertools
import random
import types
import warnings
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from transformers.models.qwen2 import modeling_qwen2

from packing.torch import enable_packing, pack_trainer, packing_stats
from packing.torch._model.attention import backends
from packing.torch._step import auditor
from packing.torch._step.regrouping import Regrouping
from tests.support.architectures import small
from tests.support.models import IMAGE, tiny_tokenizer, tiny_vision_model
from tests.support.trainers import (
    PAIRS,
    PROMPTS,
    SETTINGS,
    build,
    check_same,
    compare,
    dpo,
    grpo,
    peak_bytes,
    plain,
    sft,
    weights,
)
from tests.torch.trainers.test_own_code import MOE, prepared, with_loss
from tests.torch.trainers.test_pack_trainer import WithImages, image_rows

pytestmark = pytest.mark.versions
LONGER = {"num_train_epochs": 2}  # six steps, of which the third, fifth and sixth have no audit due


def mlp_of(trainer):
    return trainer.model.model.layers[0].mlp


def saved_shares(trainer):
    return [each["packing/saved_share"] for each in trainer.state.log_history[:-1]]


@contextlib.contextmanager
def steering(trainer, strength):
    trainer.strength = strength
    yield
    trainer.strength = 0


@contextlib.contextmanager
def leaving_the_strength(trainer, strength):
    trainer.strength = strength
    yield


@contextlib.contextmanager
def filling_a_buffer(trainer, strength):
    trainer.model.model.rotary_emb.inv_freq.fill_(strength)
    yield


@contextlib.contextmanager
def patching_a_forward(trainer, strength):
    forward = mlp_of(trainer).forward
    with mock.patch.object(mlp_of(trainer), "forward", lambda x: forward(x) * (1 + strength)):
        yield


@contextlib.contextmanager
def patching_a_class(trainer, strength):
    forward = modeling_qwen2.Qwen2MLP.forward
    with mock.patch.object(modeling_qwen2.Qwen2MLP, "forward", lambda *x: forward(*x) * strength):
        yield


@contextlib.contextmanager
def perturbing_a_weight(trainer, strength):
    weight = trainer.model.model.layers[1].input_layernorm.weight.data
    before = weight.clone()
    weight[3] += strength
    yield
    weight.copy_(before)


@contextlib.contextmanager
def patching_a_function(trainer, strength):
    with mock.patch.object(modeling_qwen2, "rotate_half", lambda x: x * strength):
        yield


def around(change, first_step):
    """A loss that makes a change for its call, from some step on."""

    def loss(trainer, model, inputs, stock):
        if trainer.state.global_step < first_step:
            return stock()
        with change(trainer, 0.5 + inputs["input_ids"].shape[1] % 3 / 4):
            return stock()

    return {"kind": with_loss(sft, loss), "activation_checkpointing": False}


@pytest.mark.parametrize("change", [steering, leaving_the_strength])
@pytest.mark.parametrize("is_silent_when_off", [True, False])
def test_a_loss_that_steers_a_hook(change, is_silent_when_off):
    def add_hook(trainer):
        def steer(_, __, output):
            is_silent = is_silent_when_off and not trainer.strength
            return None if is_silent else output + trainer.strength

        trainer.strength = 0
        mlp_of(trainer).register_forward_hook(steer)

    compare(prepared(sft, add_hook), tells=..., **around(change, 2), **LONGER)


@pytest.mark.parametrize("first_step", [0, 2])
@pytest.mark.parametrize(
    "change", [filling_a_buffer, patching_a_forward, patching_a_class, perturbing_a_weight]
)
def test_a_loss_that_changes_the_model_for_its_call(change, first_step):
    compare(sft, tells=..., **around(change, first_step))


@pytest.mark.parametrize("first_step", [0, 2])
def test_a_loss_that_patches_a_function_which_no_module_holds(first_step):
    compare(sft, tells=..., **around(patching_a_function, first_step), **LONGER)


def reversing_the_gradient(_, output):
    if output.requires_grad:
        output.register_hook(torch.neg)


def steering_one_token(ids, output):
    is_chosen = ids == 44  # the audit's made-up rows lack it
    return output + is_chosen[..., None] if is_chosen.any() else None


@pytest.mark.parametrize("is_switched", [True, False])
@pytest.mark.parametrize("act", [reversing_the_gradient, steering_one_token])
def test_a_hook_whose_effect_made_up_rows_do_not_show(act, is_switched):
    def add_hook(trainer):
        def hook(_, inputs, output):
            return act(inputs[0], output) if trainer.strength or not is_switched else None

        trainer.strength = 0
        trainer.model.get_input_embeddings().register_forward_hook(hook)

    compare(prepared(sft, add_hook), tells=..., **around(steering, 0))


@contextlib.contextmanager
def detaching_the_keys(trainer, strength):
    rotate = modeling_qwen2.apply_rotary_pos_emb

    def detaching(*arguments):
        query, key = rotate(*arguments)
        return query, key.detach()

    with mock.patch.object(modeling_qwen2, "apply_rotary_pos_emb", detaching):
        yield


@pytest.mark.parametrize("change", [detaching_the_keys, patching_a_function])
def test_a_change_for_one_later_microbatch_of_a_step_with_no_audit(change):
    def loss(trainer, model, inputs, stock):
        trainer.calls = getattr(trainer, "calls", 0) + 1
        with change(trainer, 0.5) if trainer.calls == 10 else contextlib.nullcontext():
            return stock()

    compare(sft, tells=..., kind=with_loss(sft, loss), activation_checkpointing=False)


def test_a_loss_that_masks_labels_in_place():
    def loss(trainer, model, inputs, stock):
        inputs["labels"][inputs["labels"] > 30] = -100
        return stock()

    for make in (sft, plain):
        compare(make, tells=..., kind=with_loss(make, loss))


def skipping(loss):
    return loss if loss.isfinite() else torch.zeros((), requires_grad=True)


def test_a_loss_that_skips_a_sample_that_overflows():
    def overflow(trainer):
        trainer.model.get_input_embeddings().weight.data[49] = torch.inf

    rows = [{"input_ids": [*range(3, 20), 49 if at == 5 else 20 + at, 7]} for at in range(16)]
    settings = {
        "kind": with_loss(plain, lambda *x: skipping(x[3]())),
        "given": {"train_dataset": rows},
    }
    theirs, ours = (build(prepared(plain, overflow), **settings) for _ in range(2))
    theirs.train()
    with pytest.warns(UserWarning, match="NaN or infinite"):
        pack_trainer(ours).train()
    torch.testing.assert_close(weights(ours), weights(theirs), atol=1e-5, rtol=1e-4)


def test_adam_stays_still_in_a_step_whose_losses_all_skip():
    def loss(trainer, model, inputs, stock):
        return skipping(stock() * (torch.nan if trainer.state.global_step == 1 else 1))

    settings = {"optim": "adamw_torch", "adam_epsilon": 1e-2, "learning_rate": 0.01}
    compare(sft, kind=with_loss(sft, loss), **settings)


def test_a_loss_that_normalises_states_before_it_masks_them():
    def loss(trainer, model, inputs, stock):
        output = model(**inputs, output_hidden_states=True)
        states = output.hidden_states[-1]
        units = states / states.norm(dim=-1, keepdim=True) * inputs["attention_mask"][..., None]
        return output.loss + units.sum(dim=1).square().mean() / 100

    compare(plain, tells=..., kind=with_loss(plain, loss))


def test_a_loss_that_reads_padding_with_no_gradient():
    def loss(trainer, model, inputs, stock):
        output = model(**inputs)
        return output.loss * output.logits.detach()[:, -1].std() * 10

    compare(plain, tells=..., kind=with_loss(plain, loss))


def test_a_loss_that_masks_its_logits_gains_in_the_way_that_the_warning_names():
    def loss(trainer, model, inputs, stock):
        return (model(**inputs).logits * inputs["attention_mask"][..., None]).square().mean()

    theirs, warned, ours = (build(plain, kind=with_loss(plain, loss)) for _ in range(3))
    start = weights(theirs).clone()
    theirs.train()
    with pytest.warns(UserWarning, match=r"enable_packing\(model, share_prefixes=True\) in place"):
        pack_trainer(warned).train()
    enable_packing(ours.model, share_prefixes=True)
    ours.train()
    check_same(ours, theirs, start)
    assert packing_stats(ours.model)["saved_tokens"] > 0


POOLINGS = {"last column": lambda x: x[:, -1], "mean": lambda x: x.mean(dim=1)}


@pytest.mark.parametrize("pool", POOLINGS.values(), ids=POOLINGS)
def test_a_reward_model_that_reads_padding(pool):
    class Valued(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.causal = small("qwen2")
            self.config = self.causal.config

        def forward(self, **inputs):
            states = self.causal(**inputs, output_hidden_states=True).hidden_states[-1]
            return transformers.modeling_outputs.CausalLMOutput(logits=pool(states)[:, :1])

    def make(model, folder):
        config = trl.GRPOConfig(folder, **SETTINGS, num_generations=4, max_completion_length=6)
        rows = Dataset.from_dict({"prompt": [f"{each} " for each in PROMPTS] * 2})
        tokenizers = dict.fromkeys(
            ("processing_class", "reward_processing_classes"), tiny_tokenizer()
        )
        return trl.GRPOTrainer(model, Valued(), config, rows, **tokenizers)

    compare(make)


@pytest.mark.parametrize("pool", POOLINGS.values(), ids=POOLINGS)
def test_a_loss_that_reads_a_teacher_at_padding(pool):
    def add_teacher(trainer):
        trainer.teacher = small("qwen2", initializer_range=0.3)

    def loss(trainer, model, inputs, stock):
        with torch.no_grad():
            logits = trainer.teacher(inputs["input_ids"], inputs["attention_mask"]).logits
        return stock() * pool(logits).square().mean()

    compare(prepared(plain, add_teacher), kind=with_loss(plain, loss))


def test_a_trainer_that_logs_a_mean_over_padding():
    orpo = pytest.importorskip("trl.experimental.orpo")

    def make(model, folder):
        given = {"train_dataset": PAIRS, "processing_class": tiny_tokenizer()}
        return orpo.ORPOTrainer(model, orpo.ORPOConfig(folder, **SETTINGS), **given)

    compare(make, tells=...)


@pytest.mark.parametrize("doubles_in", ["loss", "collator"])
def test_two_copies_of_a_row_draw_their_own_dropout(doubles_in):
    def doubled(batch):
        return {name: torch.cat([each, each]) for name, each in batch.items()}

    def double_in_collator(trainer):
        collate = trainer.data_collator
        if doubles_in == "collator":
            trainer.data_collator = lambda rows: doubled(collate(rows))

    def loss(trainer, model, inputs, stock):
        inputs = doubled(inputs) if doubles_in == "loss" else inputs
        output = model(**inputs)
        first, second = (output.logits * inputs["attention_mask"][..., None]).chunk(2)
        return output.loss + (first - second).square().mean()

    settings = {"changes": {"attention_dropout": 0.3}, "kind": with_loss(plain, loss)}
    compare(prepared(plain, double_in_collator), tells=..., **settings)


def test_two_copies_of_a_row_draw_their_own_noise_in_a_hook():
    def add_hook(trainer):
        mlp_of(trainer).register_forward_hook(
            lambda mlp, _, output: torch.dropout(output, 0.3, mlp.training)
        )

    def loss(trainer, model, inputs, stock):
        ids = inputs["input_ids"][:, :20].repeat(2, 1)
        first, second = model(ids).logits.chunk(2)
        return (first - second).square().mean() * 100

    compare(prepared(plain, add_hook), tells=..., kind=with_loss(plain, loss))


def at_step(step, act):
    class Acting(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == step:
                act(model)

    return {"callbacks": [Acting()]}


def test_a_callback_that_changes_the_routers_weight():
    given = at_step(2, lambda model: setattr(model, "router_aux_loss_coef", 5.0))
    compare(plain, given=given, **MOE)


@pytest.mark.parametrize("keeps", ["tensor", "counter"])
def test_a_hook_that_counts_loads_for_a_bias(keeps):
    def balance(trainer):
        loads = torch.zeros(32) if keeps == "tensor" else Counter()

        def count(_, __, output):
            for choice in output.argmax(dim=-1).flatten().tolist():
                loads[choice] += 1

        class Biasing(transformers.TrainerCallback):
            def on_step_end(self, *_, model, **__):
                bias = torch.tensor([float(loads[each]) for each in range(32)])
                model.model.norm.weight.data -= 0.1 * (bias > bias.mean())

        mlp_of(trainer).register_forward_hook(count)
        trainer.add_callback(Biasing())

    compare(prepared(plain, balance), tells="what a hook or a layer keeps")


@dataclasses.dataclass(slots=True)
class Slotted:
    loads: object = None


HOLDERS = {
    "class": lambda: type("Counts", (), {}),
    "module": lambda: types.ModuleType("counts"),
    "slots": Slotted,
}


@pytest.mark.parametrize("make_holder", HOLDERS.values(), ids=HOLDERS)
def test_a_hook_that_counts_loads_outside_any_instance_dict(make_holder):
    def balance(trainer):
        holder = make_holder()
        holder.loads = torch.zeros(32)

        def count(_, __, output):
            holder.loads = holder.loads + output.argmax(dim=-1).flatten().bincount(minlength=32)

        class Biasing(transformers.TrainerCallback):
            def on_step_end(self, *_, model, **__):
                model.model.norm.weight.data -= holder.loads / holder.loads.sum()

        mlp_of(trainer).register_forward_hook(count)
        trainer.add_callback(Biasing())

    compare(prepared(plain, balance), tells="what a hook or a layer keeps")


def test_a_hook_that_begins_to_mix_tokens_through_data():
    def add_hook(trainer):
        def mix(_, __, output):
            if trainer.state.global_step >= 2:
                output.data.add_(output.data.mean(dim=1, keepdim=True))

        mlp_of(trainer).register_forward_hook(mix)

    compare(prepared(sft, add_hook), tells="other outputs")


@pytest.mark.parametrize("first_step", [1, 2, 4])
def test_a_hook_that_mixes_tokens_and_warms_up(first_step):
    def add_hook(trainer):
        def mix(_, __, output):
            steps = max(trainer.state.global_step - first_step + 1, 0)
            return output + 0.05 * steps * output.mean(dim=1, keepdim=True)

        mlp_of(trainer).register_forward_hook(mix)

    compare(prepared(sft, add_hook), tells="other outputs", **LONGER)


def test_an_adapter_whose_router_mixes_tokens():
    def make(model, *arguments, **settings):
        torch.manual_seed(0)
        config = peft.LilyConfig(r=8, num_B=4, target_modules=["up_proj"])
        return plain(peft.get_peft_model(model, config), *arguments, **settings)

    changes = {"intermediate_size": 4096}
    compare(make, tells="with packing off", changes=changes, least_move=1e-5, **LONGER)


class Tiled(torch.autograd.Function):
    """As verl's tiled MLP does, it calls `backward` within its own backward pass."""

    @staticmethod
    def forward(ctx, function, states):
        ctx.function = function
        ctx.save_for_backward(states)
        return function(states)

    @staticmethod
    def backward(ctx, gradient):
        states = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(states).backward(gradient)
        return None, states.grad


def tile(trainer):
    mlp_of(trainer).forward = partial(Tiled.apply, mlp_of(trainer).forward)


def test_a_layer_that_calls_backward_by_itself():
    compare(prepared(sft, tile), activation_checkpointing=False)


@pytest.mark.parametrize(("factor", "is_caught"), [(0.5, True), (0.8, True), (1.0, False)])
def test_a_wrong_gradient_in_bfloat16(factor, is_caught, monkeypatch):
    route = backends._route

    def faulty(call, query, key, value):
        if torch.is_autocast_enabled(query.device.type):
            key, value = (x.detach() + factor * (x - x.detach()) for x in (key, value))
        return route(call, query, key, value)

    monkeypatch.setattr(backends, "_route", faulty)
    tells = "other gradients" if is_caught else None
    compare(sft, tells=tells, tolerance=0.05, bf16=True)


def test_audits_come_at_growing_intervals(monkeypatch):
    trainer = pack_trainer(build(sft, gradient_accumulation_steps=1, num_train_epochs=2))
    steps, find = set(), auditor.find_difference

    def noting(*arguments, **options):
        steps.add(trainer.state.global_step + 1)
        return find(*arguments, **options)

    monkeypatch.setattr(auditor, "find_difference", noting)
    trainer.train()
    assert sorted(steps) == [1, 2, 4, 8, 16]


def test_the_gain_comes_back_after_a_step_that_reads_logits():
    def loss(trainer, model, inputs, stock):
        if trainer.state.global_step != 1:
            return stock()
        return model(**inputs).logits[:, 0].square().mean()

    trainer, _ = compare(plain, tells="more than the stock", kind=with_loss(plain, loss), **LONGER)
    stock = pack_trainer(build(plain, kind=with_loss(plain, lambda *x: x[3]()), **LONGER))
    stock.train()
    assert saved_shares(trainer)[2:] == saved_shares(stock)[2:]


def test_a_reward_function_that_calls_the_reference_from_threads():
    def add_reward(trainer):
        def score(ids):
            with torch.no_grad():
                rows = torch.tensor([ids, ids], device=trainer.args.device)
                return trainer.ref_model(rows).logits[0, -1, 5].item()

        def reward(completion_ids, **_):
            with ThreadPoolExecutor(4) as pool:
                return list(pool.map(score, completion_ids))

        trainer.reward_funcs[0] = reward

    compare(prepared(grpo, add_reward), beta=0.1)


def test_a_placeholder_in_a_microbatch_without_images():
    settings = image_rows("llava", [1, 2, None, None] * 2)
    settings["given"]["train_dataset"][2]["input_ids"][-1] = IMAGE
    compare(plain, tells="placeholder", train_sampling_strategy="sequential", **settings)


def test_no_step_outlives_its_turn(monkeypatch):
    alive, deal = weakref.WeakSet(), Regrouping.deal
    monkeypatch.setattr(Regrouping, "deal", lambda rows: alive.add(rows) or deal(rows))
    name = partial(tiny_vision_model, "qwen3_vl")
    trainer = pack_trainer(build(grpo, name, kind=WithImages, num_iterations=2, max_steps=4))
    gc.disable()
    try:
        trainer.train()
        assert not alive
    finally:
        gc.enable()


def test_a_vision_model_on_a_long_tail_of_text_takes_no_more_memory():
    lengths = [1200 if at % 64 == 0 else 12 for at in range(128)]
    rows = [
        {"input_ids": random.Random(at).choices(range(3, 45), k=n)} for at, n in enumerate(lengths)
    ]
    settings = {"given": {"train_dataset": rows}, "gradient_accumulation_steps": 64}
    name = partial(tiny_vision_model, "qwen3_vl")
    theirs, ours = (build(plain, name, **settings) for _ in range(2))
    start = weights(theirs)
    assert peak_bytes(pack_trainer(ours)) <= 1.05 * peak_bytes(theirs)
    check_same(ours, theirs, start)


def test_a_deep_copy_keeps_autocast():
    trainer = pack_trainer(build(plain, bf16=True, max_steps=1))
    trainer.train()
    copied = copy.deepcopy(trainer.model)
    ids = torch.tensor([[5, 6, 7], [5, 6, 0]], device=trainer.args.device)
    expected = trainer.model(ids, ids > 0).logits
    for weight in trainer.model.parameters():
        weight.data.zero_()
    assert torch.equal(copied(ids, ids > 0).logits, expected)


def test_a_warning_says_what_to_do_and_shows_no_source():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pack_trainer(build(plain, label_smoothing_factor=0.1))
    (told,) = [each for each in caught if "micro-batches" in str(each.message)]
    text = warnings.formatwarning(told.message, told.category, told.filename, told.lineno)
    assert text.count("\n") == 1
    assert "gains less speed" in text and "unset label_smoothing_factor" in text


@pytest.mark.parametrize(("make", "most"), [(sft, 4), (grpo, 4), (dpo, 9)])
def test_how_often_the_loss_runs(make, most, monkeypatch):
    from packing.torch._trainers import packer

    runs, quiet = itertools.count(), packer.quiet
    monkeypatch.setattr(packer, "quiet", lambda *x, **y: (y or next(runs), quiet(*x, **y))[1])
    rows = {"given": {"train_dataset": Dataset.from_list(list(PAIRS) * 3)}} if make is dpo else {}
    settings = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 3, "max_steps": 1}
    if make is grpo:
        rows = {"given": {"train_dataset": Dataset.from_dict({"prompt": PROMPTS * 8})}}
    trainer = pack_trainer(build(make, **rows, **settings), capacity=60)
    trainer.train()
    assert packing_stats(trainer)["saved_tokens"] > 0
    assert 1 + next(runs) / 3 <= most


def test_a_hook_draws_the_numbers_that_it_would_have():
    def add_hook(trainer):
        trainer.draws = draws = []
        generator = np.random.default_rng(0)
        mlp_of(trainer).register_forward_hook(lambda *_: draws.append(generator.random()))

    trainer = pack_trainer(build(prepared(sft, add_hook)))
    trainer.train()
    assert trainer.draws == np.random.default_rng(0).random(len(trainer.draws)).tolist()


@pytest.mark.long
def test_a_compiled_model_makes_few_graphs():
    def count_graphs(packs):
        graphs = []
        torch.compiler.reset()
        trainer = build(sft, activation_checkpointing=False, **LONGER)
        trainer.model_wrapped = trainer.model = torch.compile(
            trainer.model, backend=lambda graph, _: graphs.append(graph) or graph.forward
        )
        with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
            packs(trainer).train()
        torch.compiler.reset()
        return sum(len(graph.graph.nodes) > 50 for graph in graphs)

    assert count_graphs(pack_trainer) <= count_graphs(lambda trainer: trainer)
