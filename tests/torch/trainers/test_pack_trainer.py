"""Each trainer's own loop gives the weights and the logs that it gives without `pack_trainer`."""

import dataclasses
import functools
import inspect
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from accelerate.utils import send_to_device
from torch.nn.functional import cross_entropy

from packing import PackingError
from packing.torch import (
    PackedCollator,
    disable_packing,
    enable_packing,
    pack_trainer,
    packing_stats,
)
from packing.torch._model.core.state import CACHES
from packing.torch._step.heads import flat_targets
from packing.torch._step.rows import TARGETS, forms, read_rows
from packing.torch._trainers.kinds import KINDS
from tests.loopback import ROOT, on_two_ranks
from tests.support.architectures import image_sample, leaky, padded_images, small
from tests.support.comparing import traces
from tests.support.models import VIDEO, tiny_vision_model
from tests.support.sizes import tiny
from tests.support.trainers import (
    PAIRS,
    build,
    check_same,
    compare,
    dpo,
    grpo,
    kto,
    plain,
    reward,
    rloo,
    sft,
    tokens_with_gradients,
    weights,
)

pytestmark = pytest.mark.versions

ALL = [grpo, rloo, dpo, kto, reward, sft, plain]
MOE = {"name": "qwen3_moe", "changes": {"router_aux_loss_coef": 0.5}}


def lora():
    return {"peft_config": peft.LoraConfig(init_lora_weights=False, target_modules="all-linear")}


@pytest.mark.parametrize("make", ALL)
@pytest.mark.old_torch
def test_the_same_weights_and_logs_from_fewer_tokens(make):
    trainer, stats = compare(make)
    in_the_model = build(make)
    enable_packing(in_the_model.model, share_prefixes=True)
    in_the_model.train()
    before = packing_stats(in_the_model.model)
    assert stats["computed_tokens"] < 0.85 * before["computed_tokens"]
    assert [stats[name] for name in ("padded_tokens", "real_tokens")] == list(before.values())[:2]
    assert 0.2 < trainer.state.log_history[0]["packing/saved_share"] < 1


@pytest.mark.parametrize("make", ALL)
@pytest.mark.slow_in_interpreter
def test_a_small_cap_holds_in_training_and_in_evaluation(make):
    evaluated = {"eval_strategy": "steps", "eval_steps": 3}
    if make in (grpo, rloo):
        evaluated["given"] = {"eval_dataset": PAIRS.select_columns("prompt").take(2)}
    trainer, _ = compare(make, {"capacity": 52}, **evaluated)
    assert any("eval_loss" in each for each in trainer.state.log_history)
    if make is plain:  # its evaluation keeps the logits, and so its own batches
        trainer.args.eval_strategy = "no"
    seen = []
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        model.base_model.layers[0].register_forward_pre_hook(
            lambda _, given, call: seen.append(
                given[0].shape[:2].numel() * all(call.get(name) is None for name in CACHES)
            ),
            with_kwargs=True,
        )
    trainer.train()
    assert 0 < max(seen) <= 52


@pytest.mark.parametrize("make", [grpo, dpo])
def test_a_row_over_the_cap_runs_alone(make):
    _, stats = compare(make, {"capacity": 8})
    assert stats["computed_tokens"] >= stats["real_tokens"]


def test_the_default_cap_is_the_trainers_largest_batch():
    untouched = build(grpo, beta=0.1)  # so that every row has a gradient
    trainer = pack_trainer(build(grpo, beta=0.1), share_prefixes=False)
    theirs, ours = tokens_with_gradients(untouched), tokens_with_gradients(trainer)
    untouched.train(), trainer.train()
    assert max(ours) <= max(theirs)
    assert packing_stats(trainer.model)["computed_tokens"] == sum(ours) < sum(theirs)


@pytest.mark.parametrize(
    "loss_type", ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
)
def test_every_loss_of_grpo(loss_type):
    compare(grpo, {"capacity": 60}, loss_type=loss_type, num_iterations=2, max_steps=2)


def with_tools(prompts, trainer):
    prompts = [trainer.processing_class(each).input_ids for each in prompts]
    responses = [torch.randint(3, 45, (4 + at,)).tolist() for at in range(len(prompts))]
    masks = [[int(at % 3 != 1) for at in range(len(each))] for each in responses]
    return {"prompt_ids": prompts, "completion_ids": responses, "logprobs": None, "env_mask": masks}


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (grpo, {"beta": 0.2, "activation_checkpointing": False, "temperature": 0.7}),
        (grpo, {"beta": 0.2, "given": lora()}),
        (grpo, {"steps_per_generation": 2, "name": "gpt2", "disable_dropout": True}),
        (grpo, {"steps_per_generation": 6, "importance_sampling_level": "sequence"}),
        (grpo, {"top_entropy_quantile": 0.4}),
        (grpo, {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0}),
        (grpo, {"given": {"rollout_func": with_tools}}),
        (grpo, {"mask_truncated_completions": True, "max_completion_length": 24}),
        (grpo, MOE),
        (rloo, MOE),
        (sft, MOE),
        (plain, {**MOE, "changes": {**MOE["changes"], "output_router_logits": True}}),
        (dpo, {"given": lora(), "loss_type": ["aot", "sft"]}),
        (dpo, {"precompute_ref_log_probs": True, "ld_alpha": 0.5, "given": lora()}),
        (sft, {"padding_free": True, "max_length": None, "loss_type": "dft"}),
        (sft, {"packing": True, "max_length": 90, "per_device_train_batch_size": 1}),
        (sft, {"completion_only_loss": False}),
        (plain, {"side": "left"}),
        (plain, {"average_tokens_across_devices": False, "name": "cohere2"}),
    ],
    ids=lambda each: getattr(each, "__name__", None) or "-".join(each),
)
def test_settings(make, settings):
    compare(make, {"capacity": 60}, **settings)


def test_a_mixture_of_experts_is_regrouped():
    _, stats = compare(grpo, **MOE)
    assert stats["computed_tokens"] < 0.5 * stats["real_tokens"]


def test_in_bfloat16():
    compare(sft, tolerance=0.05, bf16=True)


@pytest.mark.long
def test_with_a_compiled_model():
    def make(*arguments):
        trainer = sft(*arguments, max_steps=1, activation_checkpointing=False)
        trainer.model_wrapped = torch.compile(trainer.model, backend="eager")
        return trainer

    compare(make)
    torch.compiler.reset()


def test_a_wrong_guess_is_corrected(monkeypatch):
    hopeful = dataclasses.replace(KINDS["GRPOTrainer"], is_additive=lambda trainer: True)
    monkeypatch.setitem(KINDS, "GRPOTrainer", hopeful)
    compare(grpo, {"capacity": 50}, top_entropy_quantile=0.4)


def test_a_second_pass_has_the_first_ones_dropout():
    trainer = build(sft, "qwen3_moe", {**MOE["changes"], "attention_dropout": 0.5}, max_steps=1)
    outputs, layer = {True: [], False: []}, pack_trainer(trainer, capacity=50).model.model.norm
    layer.register_forward_hook(
        lambda *all: outputs[torch.is_grad_enabled()].append(all[2].detach())
    )
    trainer.train()
    assert outputs[False]
    torch.testing.assert_close(outputs[False], outputs[True][1:])


@pytest.mark.long
def test_a_second_pass_has_every_devices_dropout():
    command = [sys.executable, "-m", "tests.torch.trainers.on_two_devices"]
    assert "passed" in subprocess.check_output(command, cwd=ROOT, text=True)


def image_rows(name, images):
    def collate(samples):
        batch = padded_images(samples)
        ignored = (batch["attention_mask"] == 0) | (batch["input_ids"] >= VIDEO)
        return {**batch, "labels": batch["input_ids"].masked_fill(ignored, -100)}

    rows = [image_sample(name, each, [5, 6] * 40, [7 + at] * 2) for at, each in enumerate(images)]
    given = {"train_dataset": rows, "data_collator": collate}
    return {"name": functools.partial(tiny_vision_model, name), "given": given}


@pytest.mark.parametrize("name", ["llava", "qwen3_vl"])
def test_images(name):
    _, stats = compare(plain, **image_rows(name, [1, 2, None, 1] * 4))
    assert stats["computed_tokens"] < 0.6 * stats["real_tokens"]


class Processor:
    """Each image is the seed of its pixels."""

    def apply_chat_template(self, *_, **__):
        return ""

    def __call__(self, images, **_):
        return padded_images([image_sample("qwen3_vl", seed) for (seed,) in images])


class WithImages(trl.GRPOTrainer):
    """Its rollouts are those of a processor and of vLLM, which gives each token's support."""

    def _generate_and_score_completions(self, inputs):
        prompts = padded_images(
            [image_sample("qwen3_vl", at // 4, [5, 6] * 30, []) for at in range(8)]
        )
        responses, mask = torch.randint(3, 40, (8, 5)), torch.arange(5) <= torch.arange(8)[:, None]
        batch = {name: prompts[name] for name in ("pixel_values", "image_grid_thw")}
        batch["num_images"] = [1] * 8
        batch["mm_token_type_ids"] = torch.nn.functional.pad(prompts["mm_token_type_ids"], (0, 5))
        if hasattr(self, "_get_image_inputs"):  # from TRL 1.21, each call processes its images
            batch, self.processing_class = {"images": [[at // 4] for at in range(8)]}, Processor()
        if (
            "sampling_mask"
            in inspect.signature(trl.GRPOTrainer._get_per_token_logps_and_entropies).parameters
        ):
            supports = [responses, responses + 1, responses * 0 - 1]
            batch["sampling_mask"] = torch.stack(supports, dim=2)
        ids = torch.cat([prompts["input_ids"], responses], dim=1)
        masks = torch.cat([prompts["attention_mask"], mask], dim=1)
        moved = functools.partial(send_to_device, device=self.accelerator.device)
        with torch.no_grad():
            score = self._get_per_token_logps_and_entropies
            old = score(self.model, *moved([ids, masks]), 5, 2, **moved(batch))[0]
        batch.update(prompt_ids=prompts["input_ids"], prompt_mask=prompts["attention_mask"])
        batch.update(completion_ids=responses, completion_mask=mask.long(), old_per_token_logps=old)
        return moved({"advantages": torch.randn(8), **batch, "num_items_in_batch": mask.sum()})


def test_candidate_sets_of_other_widths_are_regrouped():
    class Nucleus(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            ids = batch["completion_ids"]
            sets = [(ids + at) % 50 for at in range(2 + self._step % 3)]
            return {**batch, "sampling_mask": torch.stack(sets, dim=2)}

    compare(grpo, kind=Nucleus, steps_per_generation=2)
    rows = [
        dataclasses.replace(row, targets={**row.targets, "support_ids": np.ones((1, at + 1), int)})
        for at, row in enumerate(
            read_rows({"input_ids": torch.ones(2, 1)}, {TARGETS: torch.ones(2, 1)})
        )
    ]
    assert len(forms(rows)) == 1
    assert flat_targets(rows, 1)[1]["support_ids"].tolist() == [[1, -1], [1, 1]]


@pytest.mark.parametrize("has_callback", [False, True])
def test_the_head_scores_only_targets_however_a_step_runs(has_callback, monkeypatch):
    class Watching(transformers.TrainerCallback):
        def on_substep_end(self, *_, **__):
            pass

    function, scored = trl.trainer.utils._ChunkedLogProbFunction, []
    apply = function.apply
    monkeypatch.setattr(function, "apply", lambda *x: scored.append(len(x[0])) or apply(*x))
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    settings["given"] = {"callbacks": [Watching()] * has_callback}
    compare(grpo, tells="a callback" if has_callback else None, **settings)
    assert max(scored[3:]) <= 4 * 6
    if hasattr(trl.trainer.utils, "_use_triton"):  # before that, its head ran only as on a GPU
        assert min(scored[:3]) > 4 * 20


def test_grpo_with_images_and_supports():
    _, stats = compare(grpo, name=functools.partial(tiny_vision_model, "qwen3_vl"), kind=WithImages)
    assert stats["computed_tokens"] < 0.6 * stats["real_tokens"]


@pytest.mark.parametrize("make", [grpo, dpo])
@pytest.mark.parametrize("packs_first", [True, False])
def test_resuming_in_either_direction(make, packs_first):
    def resumed(before, after):
        first = before(build(make, save_strategy="steps", save_steps=1))
        first.train()
        second = after(build(make))
        second.train(f"{first.args.output_dir}/checkpoint-1")
        return second

    steps = (pack_trainer, disable_packing)[:: 1 if packs_first else -1]
    check_same(resumed(*steps), resumed(disable_packing, disable_packing), weights(build(make)))


class Centred(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        advantages = inputs["advantages"] - inputs["advantages"].mean() + 0.1
        return super()._compute_loss(model, {**inputs, "advantages": advantages})


class Renamed(trl.GRPOTrainer):
    def _generate(self, prompts):
        return super()._generate(prompts)


@pytest.mark.parametrize(
    ("make", "settings", "cause"),
    [
        (grpo, {"kind": Centred, "beta": 0.1}, None),
        (grpo, {"kind": Renamed}, None),
        (plain, {"label_smoothing_factor": 0.1}, "smooths labels"),
        (
            sft,
            {
                "given": {
                    "peft_config": peft.PromptTuningConfig(
                        task_type="CAUSAL_LM", num_virtual_tokens=2
                    )
                },
                "learning_rate": 1.0,
            },
            "adds tokens",
        ),
    ],
)
def test_what_cannot_be_regrouped_says_so_once(make, settings, cause):
    _, stats = compare(make, tells=cause, **settings)
    assert stats["saved_tokens"] > 0


def test_a_hook_may_change_a_models_loss():
    def scale(_, __, output):
        output["loss"] = output.loss * 1.01

    def make(model, *arguments):
        model.register_forward_hook(scale)
        return plain(model, *arguments)

    compare(make, tells="hook that sees each batch")


class Wrapped(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, input_ids, attention_mask, labels):
        return self.inner(input_ids, attention_mask, labels=labels)[:2]


class Skipping(transformers.Qwen2ForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **others):
        labels = labels if labels is None else labels.masked_fill(labels == 30, -100)
        return super().forward(input_ids, attention_mask, labels=labels, **others)


def weighted(model):
    @functools.wraps(model.loss_function)
    def loss(logits, labels, num_items_in_batch, **_):
        weights = 1 + 4.0 * (torch.arange(logits.shape[-1]) > 30)
        total = cross_entropy(logits[:, :-1].mT, labels[:, 1:], weights, reduction="sum")
        return total / num_items_in_batch

    model.loss_function = loss
    return model


@pytest.mark.parametrize(
    "change", [Wrapped, weighted, lambda model: Skipping.from_pretrained(model.name_or_path)]
)
def test_a_model_with_code_of_its_own_is_not_regrouped(change):
    _, stats = compare(
        lambda model, folder: plain(change(model), folder), tells="not transformers'"
    )
    assert stats["saved_tokens"] > 0


def test_a_plain_trainer_with_lora_in_bfloat16_is_regrouped():
    def make(model, folder):
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        torch.manual_seed(0)
        return plain(peft.get_peft_model(model, config), folder, bf16=True)

    compare(make, tolerance=0.05)


def own_loss(output, labels, num_items_in_batch=None):
    return cross_entropy(output.logits[:, :-1].mT, labels[:, 1:])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"label_smoothing_factor": 0.1}, "smooths labels"),
        ({"given": {"compute_loss_func": own_loss}}, "compute_loss_func"),
    ],
)
def test_labels_that_the_trainer_keeps_after_left_padding(settings, cause):
    _, stats = compare(plain, tells=cause, side="left", eval_strategy="epoch", **settings)
    assert stats["saved_tokens"] > 0


@pytest.mark.parametrize("make", [plain, reward])
def test_predictions_are_the_untouched_ones(make):
    trainers = build(make), pack_trainer(build(make))
    found = [each.predict(each.eval_dataset).predictions for each in trainers]
    torch.testing.assert_close(*found)
    assert (packing_stats(trainers[1].model)["saved_tokens"] > 0) is (make is reward)


def test_predictions_keep_collated_samples_apart():
    trainer = pack_trainer(build(plain, name=lambda: tiny("lfm2")))
    trainer.data_collator = PackedCollator()
    expected = trainer.evaluate()["eval_loss"]
    assert trainer.predict(trainer.eval_dataset).metrics["test_loss"] == pytest.approx(expected)


def test_a_batch_with_no_labels_is_logged_as_before():
    def make(model, *arguments):
        trainer = plain(model, *arguments, per_device_train_batch_size=1)
        trainer.model_accepts_loss_kwargs, collate = False, trainer.data_collator

        def collator(samples):
            batch = collate(samples)
            batch["labels"][:, :] += -100 - batch["labels"] if batch["labels"].numel() % 2 else 0
            return batch

        trainer.data_collator = collator
        return trainer

    compare(make, {"capacity": 99})


def test_disabling_undoes_it_all():
    trainer = build(dpo)
    before = traces(trainer.model), traces(trainer.ref_model), sorted(vars(trainer))
    assert disable_packing(pack_trainer(pack_trainer(trainer), capacity=9)) is trainer
    assert (traces(trainer.model), traces(trainer.ref_model), sorted(vars(trainer))) == before
    assert type(trainer) is trl.DPOTrainer


def test_a_model_made_anew_for_each_run():
    def make(model, folder):
        return plain(None, folder, given={"model_init": lambda: small("qwen2")})

    assert compare(make)[1]["saved_tokens"] > 0


@pytest.mark.slow_in_interpreter
def test_on_two_ranks(tmp_path):
    from tests.torch.trainers.two_ranks import CHECKS

    output = on_two_ranks("-m", "tests.torch.trainers.two_ranks", tmp_path)
    assert output.count("passed ") == 2 * len(CHECKS)


def test_bad_input():
    trainer = build(plain)
    for options, message in [({"capacity": 0}, "capacity"), ({"share_prefixes": "no"}, "share_")]:
        with pytest.raises(PackingError, match=message):
            pack_trainer(trainer, **options)
    with pytest.raises(PackingError, match="trainer is a Qwen2ForCausalLM"):
        pack_trainer(trainer.model)
    leaky(trainer.model)
    with pytest.raises(PackingError, match="see each other"):
        pack_trainer(trainer)
    assert type(trainer) is transformers.Trainer
