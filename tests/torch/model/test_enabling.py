"""`enable_packing` against the untouched model. It runs on a GPU where there is one."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import _disable_current_modes
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from transformers.integrations.neftune import activate_neftune

from packing import PackingError
from packing.torch import (
    PackedCollator,
    check_isolation,
    disable_packing,
    enable_packing,
    packing_stats,
)
from tests.support.architectures import (
    CAUSAL,
    ENCODERS,
    image_sample,
    padded_batch,
    padded_images,
    small,
)
from tests.support.comparing import (
    DEVICE,
    check_alike,
    every_mode,
    moved,
    outputs_and_gradients,
    traces,
)
from tests.support.models import VISION_MODELS, tiny_vision_model
from tests.support.sizes import tiny

pytestmark = pytest.mark.gpu


@every_mode
@pytest.mark.parametrize("name", CAUSAL)
def test_causal_models(name, share):
    routed = {"output_router_logits": True} if name in ("mixtral", "qwen3_moe", "olmoe") else {}
    check_alike(small(name), padded_batch(), share, **routed)


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders(name):
    check_alike(small(name, AutoModelForTokenClassification), padded_batch())
    right_padded = {key: rows[[0, 1, 7]] for key, rows in padded_batch().items()}
    check_alike(small(name, AutoModelForSequenceClassification), right_padded)
    assert check_isolation(enable_packing(small(name, AutoModel).to(DEVICE)))


@every_mode
@pytest.mark.parametrize(
    "kind", [AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification]
)
def test_reward_models_and_critics(kind, share):
    check_alike(small("qwen2", kind, "eager"), padded_batch(), share)


@every_mode
@pytest.mark.parametrize("window", [None, 100, 700])
@pytest.mark.long
def test_rows_of_several_blocks(window, share):
    check_alike(small("mistral", sliding_window=window), padded_batch(24 * 70), share)


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@every_mode
def test_half_precision(window, weights, share):
    batch = {key: rows[[0, 1, 3, 4, 5, 7]] for key, rows in padded_batch(240).items()}
    model = small("mistral", sliding_window=window, initializer_range=0.1).to(weights)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=weights == torch.float32):
        check_alike(model, batch, share, tolerance=0.03)


def test_what_is_shared_and_how_it_is_counted():
    model = enable_packing(small("gpt2"), share_prefixes=True)
    tokens = torch.tensor([[5, 6, 7, 8], [5, 6, 9, 0], [0, 5, 6, 7]])
    mask = (tokens > 0).long()
    model(tokens, attention_mask=mask)
    counts = {"padded_tokens": 12, "real_tokens": 10, "computed_tokens": 8, "saved_tokens": 4}
    assert packing_stats(model, reset=True) == counts  # the last row stands at other positions
    model(tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    assert packing_stats(model)["computed_tokens"] == 5


def test_positions_of_the_callers_own_and_a_batch_with_no_mask():
    batch = padded_batch()
    check_alike(small("gpt2"), {**batch, "position_ids": batch["attention_mask"].cumsum(1)}, True)
    check_alike(small("gpt2"), {"input_ids": batch["input_ids"]}, True)


def test_a_rope_that_scales_by_the_padded_width():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    batch = {key: rows[[1, 7]] for key, rows in padded_batch().items()}
    model = small("llama", rope_parameters=rope, max_position_embeddings=16)
    expected = copy.deepcopy(model)(**batch).logits
    found = enable_packing(model, check=False)(**batch).logits
    torch.testing.assert_close(
        found[batch["attention_mask"] > 0], expected[batch["attention_mask"] > 0]
    )


@every_mode
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", VISION_MODELS)
def test_rows_share_only_what_comes_before_another_image(name, side, share):
    samples = [
        image_sample(name, 0),
        image_sample(name, 0, response=(7, 20, 21)),
        image_sample(name, 1),
    ]
    samples.append(image_sample(name, None, prompt=(30,)))
    stats = check_alike(tiny_vision_model(name), padded_images(samples, side), share)
    before_image, after = 2 + (name != "llava"), 2
    saved = len(samples[0]["input_ids"]) - after + before_image
    assert stats["real_tokens"] - stats["computed_tokens"] == saved * share


def test_hidden_states_tuples_and_rows_of_only_padding():
    batch, model = padded_batch(), small("mixtral")
    batch["attention_mask"][3] = 0
    real, options = (
        batch["attention_mask"] > 0,
        {"output_hidden_states": True, "output_router_logits": True},
    )
    expected = model(**batch, **options)
    found = enable_packing(model, share_prefixes=True)(**batch, **options)
    assert list(found) == list(expected)
    for ours, theirs in zip(found.hidden_states, expected.hidden_states, strict=True):
        torch.testing.assert_close(ours[real], theirs[real], atol=1e-4, rtol=1e-4)
    for ours, theirs in zip(found.router_logits, expected.router_logits, strict=True):
        torch.testing.assert_close(
            ours[real.flatten()], theirs[real.flatten()], atol=1e-4, rtol=1e-4
        )
    assert model.model(**batch, return_dict=False)[0].shape == (8, 24, 32)
    assert model(batch["input_ids"], torch.zeros(8, 24)).logits.shape == expected.logits.shape


@every_mode
@pytest.mark.parametrize("options", [{}, {"align": 4, "pad_to_multiple": 128}])
def test_collated_rows_attend_by_sample_with_no_mask_over_the_row(options, share, monkeypatch):
    samples = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 12], [13] * 20]
    model, collate = small("mistral").to(DEVICE), PackedCollator(**options)
    alone = [model(torch.tensor([each], device=DEVICE)).logits[0] for each in samples]
    enable_packing(model, share_prefixes=share)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "sdpa", None)
    batch = moved(collate(samples))
    by_positions = {name: batch[name] for name in ("input_ids", "position_ids")}
    for inputs in (batch, by_positions):
        torch.testing.assert_close(
            collate.split(model(**inputs).logits, batch), alone, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("use_cache", [True, False])
def test_generation(use_cache):
    prompts = {key: rows[[0, 3, 5]] for key, rows in padded_batch().items()}
    model, options = (
        small("qwen2"),
        {"max_new_tokens": 5, "do_sample": False, "use_cache": use_cache},
    )
    expected = model.generate(**prompts, **options)
    assert enable_packing(model, share_prefixes=True).generate(**prompts, **options).equal(expected)


def test_decoding_by_hand_needs_use_cache():
    model, batch = enable_packing(small("llama")), padded_batch()
    with pytest.raises(PackingError, match="use_cache=True"):
        model(batch["input_ids"][:, :1], None, None, model(**batch)[1])
    assert model(**batch, use_cache=True)[1].get_seq_length() == 24


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_over_two_batches(reentrant):
    def gradients(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        batches = [moved(padded_batch(width)) for width in (24, 48)]
        losses = [
            model(**each).logits[each["attention_mask"] > 0].square().mean() for each in batches
        ]
        sum(losses).backward()
        return [each.grad for each in model.parameters()]

    plain = small("gemma3_text").train().to(DEVICE)
    packed = enable_packing(copy.deepcopy(plain), share_prefixes=True)
    torch.testing.assert_close(gradients(packed), gradients(plain), atol=1e-5, rtol=1e-3)


def test_peft_before_or_after():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    check_alike(peft.get_peft_model(small("llama"), config), padded_batch(), True)
    model = peft.get_peft_model(enable_packing(small("llama").to(DEVICE)), config)
    ours = outputs_and_gradients(model, padded_batch())
    assert packing_stats(model)["saved_tokens"]
    torch.testing.assert_close(
        ours, outputs_and_gradients(disable_packing(model), padded_batch()), atol=1e-4, rtol=1e-4
    )


def test_copies_run_their_own_weights(tmp_path):
    model, batch = enable_packing(small("llama"), share_prefixes=True), padded_batch()
    expected, saved = model(**batch).logits, io.BytesIO()
    torch.save(model, saved)
    model.save_pretrained(tmp_path)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    copies.append(
        enable_packing(AutoModelForCausalLM.from_pretrained(tmp_path), share_prefixes=True)
    )
    torch.nn.init.zeros_(model.model.layers[0].self_attn.v_proj.weight)
    for each in copies:
        torch.testing.assert_close(each(**batch).logits, expected)
    assert "packing" not in (tmp_path / "config.json").read_text()


def test_under_torch_compile():
    model, batch = enable_packing(small("llama"), share_prefixes=True), padded_batch()
    torch.testing.assert_close(
        torch.compile(model, backend="eager")(**batch).logits, model(**batch).logits
    )


def test_disabling_leaves_no_trace_even_after_an_interrupt():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, batch = small("llama"), padded_batch()
    expected, before = model(**batch).logits, traces(model)
    enable_packing(enable_packing(model), share_prefixes=True)
    with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(**batch)
    assert traces(disable_packing(disable_packing(model))) == before
    assert model(**batch).logits.equal(expected)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: small("bloom", attention="eager"), "AttentionInterface"),
        (lambda: tiny("deepseek_v4"), "ignores position_ids"),
        (lambda: small("t5", AutoModelForSeq2SeqLM, "eager"), "encoder and a decoder"),
        (lambda: small("bert", AutoModel), "both ways"),
    ],
)
@pytest.mark.parametrize("check", [True, False])
def test_refusals(make, cause, check):
    model = make()
    before = traces(model)
    with pytest.raises(PackingError, match=f"cannot be packed: .*{cause}"):
        enable_packing(model, share_prefixes=True, check=check)
    assert traces(model) == before


def test_a_ready_mask_runs_unpacked_and_says_so():
    model, tokens = small("llama"), padded_batch()["input_ids"]
    mask = torch.ones(8, 1, 24, 24, dtype=torch.bool)
    expected = model(tokens, mask).logits
    with pytest.warns(UserWarning, match="runs unpacked"):
        assert enable_packing(model, share_prefixes=True)(tokens, mask).logits.equal(expected)


@pytest.mark.parametrize("options", [{}, {"align": 4}, {"align": 4, "fixed_shape": (32, 5)}])
@pytest.mark.parametrize("samples", [[[5, 6, 7]], [[5, 6, 7, 8, 9], [], [10, 11]]])
def test_an_encoder_on_collated_rows(samples, options):
    model, collate = small("roberta", AutoModel), PackedCollator(**options)
    alone = [model(torch.tensor([each]))[0][0] for each in samples if each]
    batch = collate(samples)
    found = torch.cat(collate.split(enable_packing(model)(**batch)[0], batch))
    torch.testing.assert_close(found, torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_adapters_that_differ_by_row_run_unpacked():
    batch = {key: rows[1:2] for key, rows in padded_batch().items()}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        init_lora_weights=False,
        alora_invocation_tokens=batch["input_ids"][0, 9:11].tolist(),
    )
    model = peft.get_peft_model(small("llama"), config)
    expected = model(**batch).logits
    with pytest.warns(UserWarning, match="runs unpacked, because it has adapters"):
        assert enable_packing(model)(**batch).logits.equal(expected)


def test_neftune_keeps_its_strength():
    batch, model = padded_batch(), enable_packing(small("llama")).train()
    clean = model.model.embed_tokens(batch["input_ids"])
    activate_neftune(model, 5.0)
    noise = model(**batch, output_hidden_states=True).hidden_states[0] - clean
    most = noise[batch["attention_mask"] > 0].abs().max().item()
    assert most == pytest.approx(5 / (24 * 32) ** 0.5, rel=0.01)
    assert model.model.embed_tokens.neftune_noise_alpha == 5


def test_embeddings_that_retain_their_gradient_are_not_merged():
    batch, model = padded_batch(), enable_packing(small("llama"), share_prefixes=True)
    embeddings = model.model.embed_tokens(batch.pop("input_ids"))
    embeddings.retain_grad()
    model(inputs_embeds=embeddings, **batch)
    assert packing_stats(model)["computed_tokens"] == batch["attention_mask"].sum()


def test_a_tuple_holds_no_cache_under_checkpointing():
    model = enable_packing(small("llama", AutoModel)).train()
    model.gradient_checkpointing_enable()
    assert len(model(**padded_batch(), output_hidden_states=True, return_dict=False)[1]) == 3


def test_a_call_with_a_cache_compiles_to_one_graph():
    torch.compiler.reset()  # it remembers the frames that it skipped on the simulated GPU
    model, tokens = enable_packing(small("llama")), padded_batch()["input_ids"]
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad(), _disable_current_modes():  # nothing compiles under the simulated GPU's
        assert compiled(tokens, use_cache=True).logits.equal(model(tokens, use_cache=True).logits)


def test_a_second_thread_is_refused():
    def meanwhile(*_):
        hook.remove()
        with ThreadPoolExecutor() as pool, pytest.raises(PackingError, match="another thread"):
            pool.submit(model, **padded_batch()).result()

    model = enable_packing(small("llama"))
    hook = model.model.norm.register_forward_hook(meanwhile)
    assert model(**padded_batch()).logits.equal(model(**padded_batch()).logits)


def test_embeddings_that_differ_in_one_feature_are_not_merged():
    embeddings = torch.ones(2, 3, 128)
    embeddings[1, 0, 5] = 2
    model = small("llama", hidden_size=128)
    expected = model(inputs_embeds=embeddings).logits
    enable_packing(model, share_prefixes=True)
    torch.testing.assert_close(model(inputs_embeds=embeddings).logits, expected)


def test_equal_embeddings_are_merged_only_if_their_origin_is_the_same():
    def gradients(model):
        prompts = torch.zeros(2, 2, 32, requires_grad=True)
        embeddings = torch.cat([prompts, model.model.embed_tokens(tokens)], dim=1)
        return torch.autograd.grad(model(inputs_embeds=embeddings).logits.square().sum(), prompts)

    model, tokens = small("llama"), torch.tensor([[5, 6, 7], [5, 6, 8]])
    expected = gradients(model)
    torch.testing.assert_close(gradients(enable_packing(model, share_prefixes=True)), expected)
    assert packing_stats(model, reset=True)["saved_tokens"] == 0
    model(inputs_embeds=model.model.embed_tokens(tokens))
    assert packing_stats(model)["saved_tokens"] == 2


def test_neftune_on_a_collated_row_is_as_strong_as_on_the_padded_batch():
    batch, model = PackedCollator()([[5] * 16] * 64), enable_packing(small("llama")).train()
    clean = model.model.embed_tokens(batch["input_ids"])
    activate_neftune(model, 5.0)
    noise = model(**batch, output_hidden_states=True).hidden_states[0] - clean
    assert noise.abs().max().item() == pytest.approx(5 / (16 * 32) ** 0.5, rel=0.01)


@pytest.mark.parametrize("options", [{}, {"align": 4, "fixed_shape": (32, 5)}])
@pytest.mark.parametrize("name", ["qwen2", "roberta"])
def test_a_classifier_scores_each_sample_of_a_collated_row(name, options):
    samples = [[5, 6, 7], [8, 9], [5, 6, 10, 11, 12], [13]]
    model, labels = small(name, AutoModelForSequenceClassification), torch.tensor([1, 0, 0, 1])
    alone = torch.cat([model(torch.tensor([each])).logits for each in samples])
    rows = [{"input_ids": x, "labels": y} for x, y in zip(samples, labels, strict=True)]
    found = enable_packing(model)(**PackedCollator(sample_fields=["labels"], **options)(rows))
    torch.testing.assert_close(found.logits, alone, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found.loss, torch.nn.functional.cross_entropy(alone, labels))
    torch.testing.assert_close(model(**PackedCollator(**options)(samples)).logits, found.logits)


def test_a_collated_row_stays_apart_under_a_mask_of_ones_and_refuses_a_cache():
    model, batch = enable_packing(small("llama")), PackedCollator()([[5, 6, 7], [8, 9]])
    assert model(**batch, attention_mask=torch.ones(1, 5)).logits.equal(model(**batch).logits)
    with pytest.raises(PackingError, match="use_cache=True, so the samples"):
        model(**{**batch, "use_cache": True})


def test_accelerates_autocast_may_come_and_go_around_ours():
    from accelerate import Accelerator

    model, batch = enable_packing(small("llama")), padded_batch()
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    expected = accelerator.prepare(model)(**batch).logits
    assert enable_packing(disable_packing(model))(**batch).logits.equal(expected)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**batch)
    assert packing_stats(model)["padded_tokens"] == 2 * 8 * 24
