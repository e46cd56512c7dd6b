"""Prefixes after any left padding, each image once, no needless backward pass, and every model."""

import functools
import random
import re
import warnings

import pytest
import transformers
import trl
from datasets import Dataset
from trl.experimental.gkd import GKDConfig, GKDTrainer

from packing.torch import disable_packing, pack_trainer, packing_stats
from tests.support.architectures import small
from tests.support.models import images_encoded, tiny_tokenizer, tiny_vision_model
from tests.support.trainers import (
    PROMPTS,
    SETTINGS,
    build,
    compare,
    evens,
    grpo,
    plain,
    rloo,
    tokens_with_gradients,
)
from tests.torch.trainers.test_own_code import prepared, with_loss
from tests.torch.trainers.test_pack_trainer import WithImages, image_rows

pytestmark = [pytest.mark.gpu, pytest.mark.versions]

RATIO = "packing/computed_over_distinct"
SYSTEM = " ".join(map(str, random.Random(1).choices(range(3, 45), k=90)))
QUESTIONS = {
    "train_dataset": Dataset.from_dict({"prompt": [SYSTEM + " 7" * n for n in range(1, 9)]})
}


def ratios(trainer):
    return [each[RATIO] for each in trainer.state.log_history]


def by_row(completion_ids, **_):
    return [float(at) ** 0.5 for at in range(len(completion_ids))]


def rewarded(reward, make=grpo):
    return prepared(make, lambda trainer: trainer.reward_funcs.__setitem__(0, reward))


@pytest.mark.parametrize(
    ("name", "shares"), [("qwen2", True), ("gemma3_text", True), ("gpt2", False)]
)
def test_a_system_prompt_is_shared_whatever_the_left_padding(name, shares):
    settings = {"given": QUESTIONS, "gradient_accumulation_steps": 8, "disable_dropout": True}
    trainer, _ = compare(rewarded(by_row), {"capacity": 999}, name=name, **settings)
    assert all(each == 1 if shares else each > 2 for each in ratios(trainer))


@pytest.mark.parametrize("make", [grpo, rloo])
@pytest.mark.parametrize("idle_groups", [1, 2])
@pytest.mark.parametrize("is_own", [False, True])
def test_equal_rewards_get_no_backward_pass(make, idle_groups, is_own, monkeypatch):
    # On a GPU, so few rows would not be worth a call of their own.
    monkeypatch.setattr("packing.torch._step.planning._GPU_CALL_RANGE", (64, 64))

    def reward(completion_ids, **_):
        return [at**0.5 * (at // 4 >= idle_groups) for at in range(8)]

    counts = []
    counted = prepared(rewarded(reward, make), lambda x: counts.append(tokens_with_gradients(x)))
    # Adam decays a weight whose gradient is zero, and not one that has none.
    settings = {"optim": "adamw_torch", "weight_decay": 0.5, "adam_epsilon": 1e-2, "beta": 0.0}
    if is_own and make is grpo:
        settings["kind"] = with_loss(grpo, lambda *given: 2 * given[3]())
    compare(counted, **settings)
    assert len(counts[1]) == 3 and max(counts[1]) <= (1 if idle_groups == 2 else 40 + 4 * 6)


def test_an_idle_row_gets_the_gradient_that_a_loss_of_ones_own_gives_it():
    def shifted(trainer, model, inputs, stock):
        return stock({**inputs, "advantages": inputs["advantages"] + 0.5})

    compare(rewarded(lambda **_: [0.0] * 4 + [0, 1, 2, 4]), kind=with_loss(grpo, shifted))


@pytest.mark.parametrize(("name", "size"), [("llava", 1), ("qwen2_5_vl", 24), ("qwen3_vl", 24)])
def test_each_image_is_encoded_once(name, size):
    seen = []
    make = prepared(plain, lambda trainer: seen.append(images_encoded(trainer.model)))
    trainer, _ = compare(make, **image_rows(name, [1, 2, None, 1] * 2))
    assert sum(seen[0]) == 6 * size and sum(seen[1]) == 2 * size
    assert ratios(trainer) == [1, 1]


def test_each_image_is_encoded_once_in_each_pass_of_grpo():
    seen = []
    make = prepared(grpo, lambda trainer: seen.append(images_encoded(trainer.model)))
    name = functools.partial(tiny_vision_model, "qwen3_vl")
    compare(make, name=name, kind=WithImages, max_steps=1)
    assert [sum(each) // 24 for each in seen] == [16, 4]


def with_reward_model(name):
    def make(model, folder, **settings):
        kind = transformers.AutoModelForSequenceClassification
        attention = "eager" if name == "bloom" else "sdpa"
        reward = small(name, kind, attention, num_labels=1, pad_token_id=0)
        config = trl.GRPOConfig(folder, **SETTINGS, num_generations=4, max_completion_length=6)
        config.max_steps = 2
        rows, tokenizer = (
            Dataset.from_dict({"prompt": [f"{x} " for x in PROMPTS] * 2}),
            tiny_tokenizer(),
        )
        classes = {"processing_class": tokenizer, "reward_processing_classes": [tokenizer, None]}
        return trl.GRPOTrainer(model, [reward, evens], config, rows, **classes)

    return make


def test_a_reward_model_is_packed():
    trainer, _ = compare(with_reward_model("qwen2"))
    stats = packing_stats(trainer.reward_funcs[0])
    assert stats["computed_tokens"] < 0.45 * stats["real_tokens"]
    assert "_packing" not in vars(disable_packing(trainer).reward_funcs[0])


def test_a_reward_model_that_cannot_be_packed_is_left_alone():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pack_trainer(build(with_reward_model("bloom"))).train()
    told = [str(each.message) for each in caught if "left as it is" in str(each.message)]
    assert len(told) == 1 and "BloomForSequenceClassification" in told[0]


def distillation(model, folder):
    settings = {**SETTINGS, "max_completion_length": 6, "max_steps": 2}
    teacher = small("qwen2", initializer_range=0.3)
    given = {**QUESTIONS, "processing_class": tiny_tokenizer()}
    return trl.DistillationTrainer(
        model, teacher, trl.DistillationConfig(folder, **settings), **given
    )


def gkd(model, folder):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    turns = [(SYSTEM + " 7" * n, "8 9 " * n) for n in range(1, 9)]
    rows = [[{"role": "user", "content": x}, {"role": "assistant", "content": y}] for x, y in turns]
    given = {"train_dataset": Dataset.from_dict({"messages": rows}), "processing_class": tokenizer}
    config = GKDConfig(folder, **SETTINGS, max_new_tokens=4)
    return GKDTrainer(model, small("qwen2", initializer_range=0.3), config, **given)


@pytest.mark.parametrize("make", [distillation, gkd])
def test_a_teacher_is_packed(make):
    trainer, stats = compare(make, tells=...)
    teacher = getattr(trainer, "teacher_models", None) or {"": trainer.teacher_model}
    for each in map(packing_stats, teacher.values()):
        assert each["computed_tokens"] < 0.7 * each["real_tokens"]
        # The student makes the same calls, and on an older TRL some more to generate.
        assert stats["saved_tokens"] > 0.3 * each["real_tokens"]
    assert all(1 < each < 6 for each in ratios(trainer)), ratios(trainer)


def test_the_log_counts_what_a_hook_does_in_a_short_run_too():
    rows = [{"input_ids": [*range(3, 33), *[at] * 4]} for at in range(33, 41)]
    trainer = pack_trainer(
        build(plain, given={"train_dataset": rows}, logging_steps=500), capacity=46
    )
    seen = tokens_with_gradients(trainer)
    trainer.train()
    assert ratios(trainer) == [sum(seen) / (30 + 8 * 4)]
    assert packing_stats(trainer) == packing_stats(trainer.model)


def test_a_cap_that_forces_recomputing_gets_advice_that_works():
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    make = rewarded(by_row)
    with pytest.warns(UserWarning, match="computed many times") as caught:
        trainer = pack_trainer(build(make, given=QUESTIONS, **settings))
        trainer.train()
    (advice,) = [str(each.message) for each in caught if "many times" in str(each.message)]
    assert min(ratios(trainer)) > 3
    capacity = int(re.search(r"capacity=(\d+)", advice)[1])
    trainer, _ = compare(make, {"capacity": capacity}, given=QUESTIONS, **settings)
    assert max(ratios(trainer)) <= 1.05 and capacity < 250


def test_an_encoder_that_a_trainer_holds_is_left_alone():
    trainer = build(grpo)
    trainer.encoder = small("bert", transformers.AutoModel)
    with pytest.warns(UserWarning, match="BertModel is left as it is"):
        pack_trainer(trainer)
    assert "_packing" not in vars(trainer.encoder)


@pytest.mark.parametrize("name", ["bert", "distilbert"])
def test_a_classifier_under_a_plain_trainer_is_packed_inside_the_model(name):
    kind = transformers.AutoModelForSequenceClassification
    rates = {"bert": ["hidden_dropout_prob", "attention_probs_dropout_prob"]}
    rates["distilbert"] = ["dropout", "attention_dropout", "seq_classif_dropout"]
    rows = [{"input_ids": list(range(3, 8 + at * 7 % 16)), "label": at % 2} for at in range(16)]
    given = {"train_dataset": rows, "data_collator": None}
    model = functools.partial(small, name, kind, **dict.fromkeys(rates[name], 0.0))
    trainer, stats = compare(plain, tells="not a causal language model's", name=model, given=given)
    assert stats["saved_tokens"] > 0 and min(ratios(trainer)) >= 1
