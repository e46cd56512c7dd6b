"""Recurrent and convolution layers, sparse attention, chunks, and masks with image blocks."""

import functools
import gc
import inspect
import pickle
import weakref

import peft
import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module

from packing import PackingError, PrefixTree
from packing.torch import (
    PackedCollator,
    check_isolation,
    disable_packing,
    enable_packing,
    packing_stats,
    token_logprobs,
)
from packing.torch._model.core.families import FAMILIES
from tests import sweep
from tests.support.architectures import padded_batch, small
from tests.support.comparing import (
    check_alike,
    every_mode,
    outputs_and_gradients,
    saved_bytes,
    traces,
)
from tests.support.models import IMAGE
from tests.support.sizes import tiny
from tests.support.trainers import compare, grpo

FORKING = sorted(name for name, family in FAMILIES.items() if family.forks)
SAMPLE = "gemma2 gpt_oss llama4_text gemma3 gemma4 jamba minimax glm_moe_dsa inkling_text zaya"


def without_holes(width=24):
    batch = padded_batch(width)
    batch["attention_mask"][2] = 1
    return batch


def widths_seen(module):
    seen = []
    module.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[:2].numel()))
    return seen


@pytest.mark.parametrize("name", [*SAMPLE.split(), "qwen3_5_text", "nemotron_h", "lfm2"])
def test_a_sample_of_the_sweep(name):
    assert sweep.verdict(name, sweep.build(name), share=True) == sweep.EXACT


@pytest.mark.parametrize("name", FORKING)
def test_forking_computes_each_token_once(name):
    model, batch = sweep.build(name), without_holes(24 * 6)
    expected = outputs_and_gradients(model, batch, use_cache=False)
    enable_packing(model, share_prefixes=True)
    mixer = model.base_model._packing.mixers[0]
    seen = widths_seen(next(each for each in mixer.modules() if isinstance(each, torch.nn.Linear)))
    assert sweep.gap(outputs_and_gradients(model, batch, use_cache=False), expected) < 2e-4
    assert set(seen) == {packing_stats(model)["computed_tokens"]}


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid"])
@pytest.mark.parametrize("seed", range(3))
def test_random_trees(name, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(3, 5, (int(n),), generator=generator) for n in torch.arange(1, 200, 13)]
    rows += [torch.cat([each[: len(each) // 2], rows[at]]) for at, each in enumerate(rows[::-1])]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    batch = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    stats = check_alike(sweep.build(name), batch, share=True, use_cache=False)
    assert stats["computed_tokens"] == PrefixTree(rows).tokens()


@pytest.mark.parametrize(
    ("name", "changes"),
    [("lfm2", {"conv_bias": True}), ("llama4_text", {"attn_scale": 2.0}), ("jamba", {})],
)
def test_rows_that_differ_in_their_left_padding_alone(name, changes):
    tokens = torch.tensor([[0, 0, 0, *range(3, 12)], [0, *range(3, 12), 0, 0]]).repeat(2, 1)
    mask, model = (tokens > 0).long(), tiny(name, **changes)
    for each in model.parameters():
        each.data += 0.1 * (not each.any())
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    check_alike(
        model, {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}, True
    )


@pytest.mark.parametrize("name", ["qwen3_5_text", "falcon_h1", "jamba"])
def test_a_label_after_left_padding(name):
    model, batch = sweep.build(name), without_holes()
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    expected = model(**batch, use_cache=False).loss
    found = enable_packing(model, share_prefixes=True)(**batch, use_cache=False).loss
    torch.testing.assert_close(found, expected)
    assert packing_stats(model)["saved_tokens"] > 0


@pytest.mark.filterwarnings("ignore:this call runs unpacked")
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "doge", "inkling_text"])
def test_the_gradient_of_a_label_after_left_padding(name):
    model, batch, found = sweep.build(name), without_holes(), []
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for each in (model, enable_packing(sweep.build(name), share_prefixes=True)):
        each(**batch, use_cache=False).loss.backward()
        found.append(
            [torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None])]
        )
    assert sweep.gap(*found) < 2e-4


def test_a_multimodal_config_that_asks_for_a_cache():
    model, batch = sweep.build("gemma4").eval(), without_holes()
    model.config.use_cache = True
    check_alike(model, batch, share=True)
    with torch.no_grad():
        cache = model(**batch).past_key_values
        with pytest.raises(PackingError, match="keeps no cache"):
            model(batch["input_ids"][:, :1], past_key_values=cache)
        assert model(batch["input_ids"][:1]).past_key_values.get_seq_length() == 24


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text", "jamba", "glm_moe_dsa"])
def test_a_dropped_result_frees_its_graph(name):
    model, batch, seen = enable_packing(sweep.build(name), share_prefixes=True), padded_batch(), []
    model.get_input_embeddings().register_forward_hook(
        lambda _, __, output: seen.append(weakref.ref(output.untyped_storage()))
    )
    model(**batch, use_cache=False)
    token_logprobs(model, **batch)
    gc.collect()
    assert {each() for each in seen} == {None}


class NextYears(torch.nn.Module):
    """A mixer that no one has told us of. Its layer hands it nothing but the hidden states."""

    def __init__(self):
        super().__init__()
        self.recurrence = torch.nn.GRU(32, 32, batch_first=True)

    def forward(self, states):
        return self.recurrence(states)[0]


@every_mode
@pytest.mark.parametrize("reentrant", [True, False])
def test_an_unknown_mixer_under_checkpointing(share, reentrant):
    model, (tokens, mask) = small("llama").train(), padded_batch().values()
    model.model.layers[0].mlp = NextYears()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    with pytest.raises(PackingError, match="outputs differ"):  # it reads left padding
        enable_packing(model)
    batch = {"input_ids": tokens[[0, 1, 6, 7]], "attention_mask": mask[[0, 1, 6, 7]]}
    expected = outputs_and_gradients(model, batch)
    found = outputs_and_gradients(enable_packing(model, share_prefixes=share, check=False), batch)
    assert sweep.gap(found, expected) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5_text", "jamba"])
def test_a_shared_prompt_is_saved_once(name):
    def saved(rows):
        responses = torch.arange(128).view(rows, -1) % 47 + 3
        tokens = torch.cat([torch.arange(512).expand(rows, -1) % 40 + 3, responses], dim=1)
        return saved_bytes(model, lambda: model.model(tokens, use_cache=False))

    model = enable_packing(sweep.build(name), share_prefixes=True)
    assert saved(2) < 1.15 * saved(1)


def test_a_layer_that_goes_around_the_functions_runs_whole_paths(monkeypatch):
    model = sweep.build("lfm2")
    names = inspect.unwrap(type(model.model.layers[0].conv).forward).__globals__
    kernel = names["causal_conv1d_fn"]
    monkeypatch.setitem(
        names, "causal_conv1d_forward", lambda conv, x, *_, **__: kernel(x, conv.weight[:, 0])
    )
    with pytest.warns(UserWarning, match="whole path, which is slower"):
        check_alike(model, without_holes(), share=True, use_cache=False)
    assert names["causal_conv1d_fn"] is kernel


def test_a_layer_whose_forward_is_reset_or_wrapped_later(tmp_path):
    sweep.build("qwen3_5_text").save_pretrained(tmp_path)
    plain, model = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in "12")
    expected, before = outputs_and_gradients(plain, without_holes()), traces(model)
    enable_packing(model, share_prefixes=True)
    for change in (
        model.train,
        model.eval,
        lambda: add_hook_to_module(model.model.layers[0].linear_attn, ModelHook()),
    ):
        change()
        assert sweep.gap(outputs_and_gradients(model, without_holes()), expected) < 1e-4
    assert traces(disable_packing(enable_packing(plain).train().eval())) == before


def test_with_lora_and_after_pickling():
    config = peft.LoraConfig(init_lora_weights=False, target_modules="all-linear")
    model = peft.get_peft_model(sweep.build("qwen3_5_text"), config)
    check_alike(model, without_holes(), share=True, use_cache=False)
    packed = enable_packing(sweep.build("lfm2"), share_prefixes=True)
    found = (
        outputs_and_gradients(x, without_holes())
        for x in (pickle.loads(pickle.dumps(packed)), packed)
    )
    assert sweep.gap(*found) == 0


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h", "gpt_oss"])
def test_through_pack_trainer(name):
    _, stats = compare(grpo, name=functools.partial(sweep.build, name), max_steps=2)
    assert stats["computed_tokens"] < 0.6 * stats["real_tokens"]


def test_check_isolation_gives_a_verdict():
    model = sweep.build("qwen3_5_text")
    with pytest.warns(UserWarning, match=r"carries state.*enable_packing"):
        assert not check_isolation(model)
    assert check_isolation(enable_packing(model))


def test_gemma_4_with_shared_keys():
    changes = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = small("gemma4_text", num_kv_shared_layers=2, **changes)
    check_alike(model.double(), padded_batch(), share=True)  # its float32 error nears the tolerance
    assert model(**padded_batch(), logits_to_keep=3).logits.shape[:2] == (8, 3)


def gemma_with_images():
    vision = {"image_size": 4, "patch_size": 2}
    marks = {"image_token_index": IMAGE, "mm_tokens_per_image": 4}
    model = tiny("gemma3", transformers.AutoModelForImageTextToText, vision_config=vision, **marks)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    tokens = torch.tensor([[5, 6, *[IMAGE] * 4, 7, 8, 9, at + 3, 4, 0] for at in range(4)])
    pixels = torch.randn(2, 3, 4, 4)[[0, 0, 1, 0]]
    kinds = (tokens == IMAGE).long()
    batch = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    return model, {**batch, "pixel_values": pixels, "token_type_ids": kinds}


@every_mode
def test_an_images_tokens_see_each_other(share):
    stats = check_alike(*gemma_with_images(), share)
    assert stats["computed_tokens"] == (2 + 2 * 7 + 4 * 2 if share else 44)


def test_images_that_begin_alike_share_no_token():
    model, batch = gemma_with_images()
    embeddings = torch.randn(1, 12, 32).repeat(4, 1, 1)
    embeddings[1, 5] += 1
    given = {name: batch[name] for name in ("attention_mask", "token_type_ids")}
    assert check_alike(model, {**given, "inputs_embeds": embeddings}, True)["computed_tokens"] == 20


def test_image_blocks_in_a_collated_row_and_in_a_call_that_runs_unpacked():
    model, batch = gemma_with_images()
    whole = {name: each[1:3, :11] if each.ndim == 2 else each[1:3] for name, each in batch.items()}
    expected = model(**whole).logits
    torch.testing.assert_close(enable_packing(model)(**whole).logits, expected)
    samples = [
        {k: v[at] if v.ndim == 2 else v[at, None] for k, v in whole.items()} for at in (0, 1)
    ]
    torch.testing.assert_close(model(**PackedCollator()(samples)).logits[0], expected.flatten(0, 1))


@pytest.mark.parametrize("options", [{}, {"align": 4, "pad_to_multiple": 32}])
@every_mode
def test_image_blocks_in_a_collated_row(share, options):
    model, image, samples, alone = gemma_with_images()[0].eval(), [IMAGE] * 4, [], []
    for ids in ([5, 6, *image, 7, 8], [7, 8, 9, 10, 11, 12, 13], [5, 6, 9, *image], [*image, 3]):
        sample = {"input_ids": ids, "token_type_ids": [int(each == IMAGE) for each in ids]}
        pixels = {"pixel_values": torch.randn(1, 3, 4, 4)} if IMAGE in ids else {}
        samples.append(sample | pixels)
        alone.append(model(**{k: torch.tensor([v]) for k, v in sample.items()}, **pixels).logits[0])
    with pytest.warns(UserWarning, match="misplace the images"):
        assert not check_isolation(model)
    assert check_isolation(enable_packing(model, share_prefixes=share))
    collator = PackedCollator(image_token_ids=IMAGE, **options)
    batch = collator(samples)
    found = collator.split(model(**batch).logits, batch)
    torch.testing.assert_close(found, alone, atol=1e-4, rtol=1e-4)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), pytest.raises(PackingError, match="would not be kept apart"):
            model(**{**batch, "use_cache": True})
