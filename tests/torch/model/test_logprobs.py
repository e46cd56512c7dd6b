"""`token_logprobs` against `log_softmax` and `gather` on the unpacked model's logits."""

import peft
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel, AutoModelForMaskedLM

from packing import PackingError
from packing.torch import PackedCollator, enable_packing, packing_stats, token_logprobs
from tests.support.architectures import image_sample, padded_batch, padded_images, small
from tests.support.comparing import DEVICE, by_logits, moved, saved_bytes
from tests.support.models import VISION_MODELS, tiny_vision_model

pytestmark = pytest.mark.old_torch

every_way = pytest.mark.parametrize("share", [None, False, True], ids=["plain", "packed", "shared"])


def check(model, batch, share, tolerance=1e-4, **options):
    def with_gradients(function):
        found = torch.stack(function(model, **batch, **options, entropy=True))
        weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
        trained = [each for each in model.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(found, trained, weights.to(found), materialize_grads=True)
        return found, torch.cat([each.flatten() for each in gradients])

    model.to(DEVICE)
    batch = moved(batch)
    expected = with_gradients(by_logits)
    if share is not None:
        enable_packing(model, share_prefixes=share)
    for _ in range(2):  # before the tail is known, and after
        found = with_gradients(token_logprobs)
        assert found[0].dtype == torch.float32 and found[0].eq(0).equal(expected[0].eq(0))
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours - theirs).float().norm() <= tolerance * theirs.float().norm()


@every_way
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("phi", {}),
        ("opt", {}),
        ("mixtral", {"output_router_logits": True}),
        ("cohere2", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 4.0}),
        ("gemma3_text", {"final_logit_softcapping": 0.7}),
        ("minicpm3", {"num_key_value_heads": 4}),
    ],
)
def test_heads_and_what_follows_them(name, changes, share):
    batch, model = padded_batch(48), small(name, **changes)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    check(model, batch, share, temperature=0.7, mask=batch["input_ids"] % 5 > 0)
    assert share is None or packing_stats(model)["padded_tokens"] == 2 * 8 * 48


@every_way
def test_a_tail_that_is_not_a_scale_or_a_cap(share):
    model = small("llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + logits.roll(1, -1) / 2)
    check(model, padded_batch(), share)


def test_a_tail_that_changes():
    model = small("gemma3_text", final_logit_softcapping=0.7)
    check(model, padded_batch(), None)
    model.config.final_logit_softcapping = 2.0
    check(model, padded_batch(), None)


@every_way
@pytest.mark.filterwarnings("ignore:Model has `tie_word", "ignore:Setting `save_embedding")
@pytest.mark.parametrize("on_head", ["target_modules", "modules_to_save"])
def test_adapters_on_the_head(on_head, share):
    settings = {"target_modules": ["q_proj"], "modules_to_save": []}
    settings[on_head].append("lm_head")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    check(peft.get_peft_model(small("llama"), config), padded_batch(), share)


@every_way
def test_a_soft_prompt(share):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    check(peft.get_peft_model(small("llama"), config), padded_batch(), share)


@every_way
@pytest.mark.parametrize("name", VISION_MODELS)
def test_images(name, share):
    samples = [
        image_sample(name, 0),
        image_sample(name, 0, response=(7, 20)),
        image_sample(name, 1),
    ]
    check(tiny_vision_model(name), padded_images(samples, "left"), share)


@every_way
def test_autocast_with_checkpointing(share):
    model = small("llama", initializer_range=0.1).train()
    model.activation_checkpointing_enable()
    with torch.autocast(DEVICE, torch.bfloat16):
        check(model, padded_batch(48), share, tolerance=0.03)


def test_a_model_that_cannot_be_packed():
    check(small("bloom", attention="eager"), padded_batch(), None)


def test_a_collated_row():
    samples, model = [[5, 6, 7], [5, 6, 8, 9]], enable_packing(small("llama"), share_prefixes=True)
    alone = torch.cat([token_logprobs(model, torch.tensor([each])) for each in samples], dim=1)
    torch.testing.assert_close(token_logprobs(model, **PackedCollator()(samples)), alone)


@pytest.mark.parametrize("rows", [0, 2])
def test_with_nothing_wanted_every_weight_still_gets_a_gradient(rows):
    model, ids = enable_packing(small("llama")), torch.full((rows, 4), 5)
    found = token_logprobs(model, ids, torch.ones_like(ids), mask=torch.zeros_like(ids))
    found.sum().backward()
    assert found.shape == ids.shape and not found.any()
    assert not any(each.grad.any() for each in model.parameters())


def head_rows(model, function):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        function()
    body = FlopCounterMode(display=False)
    with torch.no_grad(), body:
        model.model(**padded_batch())
    return (counter.get_total_flops() - body.get_total_flops()) / (2 * model.lm_head.weight.numel())


def test_the_head_runs_once_for_each_distinct_position():
    batch, model = padded_batch(), enable_packing(small("llama"), share_prefixes=True)
    rows = [[(c, int(row[c])) for c in row.nonzero()[:, 0].tolist()] for row in batch["input_ids"]]
    prefixes = {tuple(row[: n + 1]) for row in rows for n in range(len(row))}
    predicting = {tuple(row[:n]) for row in rows for n in range(1, len(row))}
    assert head_rows(model, lambda: token_logprobs(model, **batch)) == len(predicting)
    assert head_rows(model, lambda: model(**batch)) == len(prefixes)
    kept = sum(prefix[-1][0] >= 24 - 10 for prefix in prefixes)
    assert head_rows(model, lambda: model(**batch, logits_to_keep=10)) == kept
    assert model(**batch, logits_to_keep=torch.tensor([3, 20])).logits.shape == (8, 2, 50)


def test_no_logits_are_saved():
    def saved(vocabulary):
        model = small("llama", vocab_size=vocabulary)
        return saved_bytes(model, lambda: token_logprobs(model, **padded_batch(), entropy=True))

    assert saved(50) == saved(5000)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: small("llama"), {"mask": torch.ones(8, 23)}, r"mask has shape \[8, 23\]"),
        (lambda: small("llama"), {"attention_mask": [[1]]}, "attention_mask is no tensor"),
        (lambda: small("llama"), {"input_ids": torch.ones(8)}, "input_ids is not"),
        (lambda: small("llama"), {"temperature": 0}, "temperature is 0"),
        (lambda: small("llama"), {"logits_to_keep": 3}, "no logits_to_keep"),
        (lambda: small("llama", AutoModel), {}, "no language head"),
        (lambda: small("bert", AutoModelForMaskedLM), {}, "not causal"),
        (lambda: torch.nn.Linear(2, 2), {}, "give a transformers model"),
    ],
)
def test_bad_input(make, options, message):
    with pytest.raises(PackingError, match=message):
        token_logprobs(make(), **{**padded_batch(), **options})
