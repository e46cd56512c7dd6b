"""What must hold from transformers 5.10 on. This file also runs in verl's environment."""

import copy

import pytest
import torch

from packing import PrefixTree
from packing.torch import (
    enable_packing,
    microbatches,
    token_logprobs,
)
from packing.torch._model.core.inspection import transformers_is_before
from tests.support.architectures import image_sample, padded_batch, padded_images
from tests.support.comparing import DEVICE, by_logits, check_alike, moved
from tests.support.models import VISION_MODELS, tiny_vision_model
from tests.support.sizes import tiny

pytestmark = [pytest.mark.versions, pytest.mark.verl]

never_slow = pytest.mark.filterwarnings("error:.*(whole path|runs unpacked)")
TEXT_MODELS = ["llama", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "qwen3_5_text"]


def without_holes():
    batch = padded_batch()
    batch["attention_mask"][2] = 1
    return batch


def model_and_batch(name):
    if name in VISION_MODELS:
        images = enumerate([1, 2, None, 1])
        samples = [image_sample(name, x, response=[9, 10 + at, *[3] * at]) for at, x in images]
        return tiny_vision_model(name).to(DEVICE), moved(padded_images(samples))
    return tiny(name).to(DEVICE), moved(without_holes())


def gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


@never_slow
@pytest.mark.parametrize("name", [*TEXT_MODELS, *VISION_MODELS])
def test_log_probabilities_and_their_gradient_from_microbatches(name):
    plain, batch = model_and_batch(name)
    model = enable_packing(copy.deepcopy(plain), share_prefixes=True)
    for each in (plain, model):
        each.train().gradient_checkpointing_enable()
    expected = by_logits(plain, **batch).sum()
    expected.backward()
    losses = [token_logprobs(model, **each).sum() for each in microbatches(batch, 30)]
    sum(losses).backward()
    assert len(losses) > 1
    torch.testing.assert_close(sum(losses), expected)
    assert (gradient(model) - gradient(plain)).norm() < 1e-4 * gradient(plain).norm()


@never_slow
@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_recurrent_layers_compute_each_distinct_token_once(name):
    model, batch, seen = tiny(name), without_holes(), []
    mixer = model.model.layers[0].linear_attn
    mixer.out_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[:2].numel()))
    before = dict(vars(mixer))
    stats = check_alike(model, batch, share=True, use_cache=False)
    rows = [ids[mask > 0] for ids, mask in zip(*batch.values(), strict=True)]
    assert seen[-1] == stats["computed_tokens"] == PrefixTree(rows).tokens()
    assert all(vars(mixer)[key] is value for key, value in before.items())


@never_slow
def test_a_recurrent_layer_masks_the_padding_that_predicts_a_label():
    model, batch = tiny("qwen3_5_text").to(DEVICE), moved(without_holes())
    torch.nn.init.normal_(model.get_input_embeddings().weight)  # the padding's too
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    expected = model(**batch, use_cache=False).loss
    found = enable_packing(model, share_prefixes=True)(**batch, use_cache=False).loss
    torch.testing.assert_close(found, expected)


@pytest.mark.filterwarnings("ignore:.*whole path")
@pytest.mark.parametrize("name", ["lfm2", "olmo_hybrid", "granitemoehybrid"])
@pytest.mark.parametrize("rows", [slice(None), [0, 3, 3]], ids=["many", "one_padded"])
def test_other_recurrent_layers_are_exact(name, rows):
    batch = {key: each[rows] for key, each in without_holes().items()}
    is_renamed = name == "granitemoehybrid" and transformers_is_before(5, 11)
    model = tiny(name, **{"layer_types": ["mamba", "attention"]} if is_renamed else {})
    for each in model.parameters():  # a bias makes the masks matter
        each.data += 0.1 * (not each.any())
    check_alike(model, batch, share=True, use_cache=False)


@pytest.mark.filterwarnings("ignore:.*whole path")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["mamba2", "falcon_h1"])
def test_a_checkpointed_layer_that_is_passed_no_keywords(name, reentrant):
    model = tiny(name).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_alike(model, without_holes(), share=True, use_cache=False)
