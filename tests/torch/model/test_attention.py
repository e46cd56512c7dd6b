"""Each attention back end, through real models. It runs on a GPU where there is one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
)

from packing import PackingError
from packing.torch import PackedCollator, check_isolation, enable_packing
from packing.torch._model.attention import tiles, varlen
from packing.torch._model.attention.kernels import KERNELS
from packing.torch._model.attention.pattern import Pattern, Settings
from tests.support import kernels
from tests.support.architectures import image_sample, padded_batch, small
from tests.support.comparing import (
    DEVICE,
    check_alike,
    every_mode,
    moved,
    outputs_and_gradients,
    saved_bytes,
)
from tests.support.models import tiny_vision_model

pytestmark = [pytest.mark.gpu, pytest.mark.old_torch]

on_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="tests/gpu runs it on the simulated GPU")
never_slow = pytest.mark.filterwarnings("error:packed attention runs")


class Missing:
    def forward(*_):
        raise RuntimeError("no such keyword")


def without_kernels(monkeypatch):
    for name in KERNELS:
        monkeypatch.setitem(KERNELS, name, Missing)


def long_prompts(rows=28):
    """Two prompts after one system prompt, with short responses, some of which begin alike."""
    tokens = torch.randint(3, 6, (rows, 64), generator=torch.Generator().manual_seed(0))
    tokens[:, :9], tokens[::2, 9:60], tokens[1::2, 9:60] = 7, tokens[0, 9:60], tokens[1, 9:60]
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def random_tree(seed, rows=7, width=20):
    """Rows that branch off earlier ones anywhere, with padding anywhere."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, 6, (rows, width), generator=generator)
    mask = (torch.rand(rows, width, generator=generator) < 0.85).long()
    for row in range(1, rows):
        parent, shared = (int(torch.randint(n, (), generator=generator)) for n in (row, width + 1))
        tokens[row, :shared], mask[row, :shared] = tokens[parent, :shared], mask[parent, :shared]
    return {"input_ids": tokens, "attention_mask": mask}


@pytest.mark.filterwarnings("ignore:packed attention runs")
@pytest.mark.parametrize("has_kernel", [True, False], ids=["fused", "buckets"])
@pytest.mark.parametrize("name", ["gemma3_text", "gemma2", "gpt_oss"])
def test_random_trees(name, has_kernel, monkeypatch):
    monkeypatch.setattr("packing.torch._model.attention.pattern.BLOCK", 6)
    monkeypatch.setattr("packing.torch._model.attention.buckets.BLOCK", 6)
    for device in ("CPU", "GPU"):
        monkeypatch.setattr(f"packing.torch._model.attention.buckets._{device}_CALL", 40)
    if not has_kernel:
        without_kernels(monkeypatch)
    layers = {"layer_types": ["sliding_attention", "full_attention"]}
    capped = {"attn_logit_softcapping": 0.5} if name == "gemma2" else {}
    for seed in range(6 if DEVICE == "cpu" else 2):
        model = small(name, attention="eager", **layers, **capped)
        check_alike(model, random_tree(seed), share=True)


@every_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_in_attention_is_drawn(dtype, share):
    model = small("llama", attention_dropout=0.5).train().to(DEVICE, dtype)
    batch = moved(padded_batch())
    real = batch["attention_mask"] > 0
    spread = (model(**batch).logits - model(**batch).logits)[real].std()
    enable_packing(model, share_prefixes=share)
    found = (model(**batch).logits - model(**batch).logits)[real].std()
    assert found.item() == pytest.approx(spread.item(), rel=0.2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch", [padded_batch, long_prompts])
def test_a_checkpoint_draws_the_same_dropout(batch, dtype):
    def run(model):
        torch.manual_seed(0)
        return outputs_and_gradients(model, batch())

    model = small("llama", attention_dropout=0.5).train().to(DEVICE, dtype)
    expected = run(enable_packing(model, share_prefixes=True, check=False))
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for ours, theirs in zip(run(model), expected, strict=True):
            assert (ours - theirs).norm() <= 0.01 * theirs.norm()


@on_a_gpu
@never_slow
@pytest.mark.parametrize("name", ["qwen2", "mistral", "deepseek_v3", "gpt_oss", "modernbert"])
def test_torchs_flash_kernel(name):
    is_causal, batch = name != "modernbert", padded_batch()
    batch["attention_mask"][2] = 1  # on a GPU, a window over a hole takes another back end
    kind = AutoModelForCausalLM if is_causal else AutoModel
    model = small(name, kind, "eager", initializer_range=0.05).bfloat16()
    check_alike(model, batch, is_causal, tolerance=0.05)


@on_a_gpu
@never_slow
@pytest.mark.parametrize("name", ["qwen2", "deepseek_v3", "bert"])
def test_torchs_efficient_kernel(name):
    check_alike(small(name, AutoModelForTokenClassification), padded_batch(), name != "bert")


@on_a_gpu
@never_slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("qwen2", torch.float32), ("qwen2", torch.float16), ("gpt_oss", torch.bfloat16)],
)
def test_long_prompts_are_merged_by_their_log_sum_exp(name, dtype):
    model = small(name, attention="eager", initializer_range=0.05).to(dtype)
    stats = check_alike(model, long_prompts(), True, 1e-4 if dtype == torch.float32 else 0.05)
    assert stats["real_tokens"] > 6 * stats["computed_tokens"]


class TopLeft(varlen.Flash):
    def attend(self, tensors, runs, settings):
        return super().attend(tensors, runs, settings._replace(ahead=1))


class Forgetful(varlen.Flash):
    def gradients(self, tensors, state, runs, settings):
        return super().gradients(tensors, state, runs, settings._replace(dropout=0.0))


class ByRun(varlen.Flash):
    """Its log-sum-exps have a dimension for the runs."""

    def attend(self, *arguments):
        output, lse, state = super().attend(*arguments)
        return output, lse[None], state


@on_a_gpu
@pytest.mark.parametrize(
    ("kernel", "dropout", "message"),
    [
        (TopLeft, 0.0, "slower efficient kernel.*gives other values"),
        (ByRun, 0.0, "slower efficient kernel.*gives other values"),
        (Forgetful, 1e-9, "padded batches.*same dropout"),
    ],
)
def test_a_kernel_that_attends_otherwise_is_not_used(kernel, dropout, message, monkeypatch):
    monkeypatch.setitem(KERNELS, "flash", kernel())
    monkeypatch.setattr("packing.torch._model.core.warning._told", set())
    model = small("qwen2", initializer_range=0.1, attention_dropout=dropout).bfloat16().train()
    with pytest.warns(UserWarning, match=message):
        check_alike(model, padded_batch(), True, 0.03)


def test_a_kernel_that_raises_is_reported_once_with_its_error(monkeypatch):
    without_kernels(monkeypatch)
    monkeypatch.setattr("packing.torch._model.core.warning._told", set())
    with pytest.warns(UserWarning, match="padded batches.*no such keyword") as caught:
        model = enable_packing(small("qwen2").to(DEVICE))  # its trial is the first to find out
        for _ in range(2):
            model(**moved(padded_batch()))
    assert sum("padded batches" in str(each.message) for each in caught) == 1


@pytest.mark.skipif(DEVICE != "cpu", reason="it is about the CPU")
def test_a_compiled_model_draws_the_same_dropout():
    def gradients(model):
        torch.manual_seed(0)
        loss = model(**long_prompts()).logits.square().mean()
        return torch.autograd.grad(loss, [*model.parameters()])

    model = small("qwen2", attention_dropout=0.5, num_hidden_layers=1).train()
    compiled = torch.compile(enable_packing(model, share_prefixes=True), backend="aot_eager")
    torch.testing.assert_close(gradients(compiled), gradients(model))


@never_slow
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_the_cpu_kernel_never_gets_fewer_key_heads_than_query_heads(key_heads):
    """Before torch 2.9 it would write out of bounds."""
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "flash_attention_for_cpu" in str(function):
                seen.add(args[0].shape[:2] == args[2].shape[:2])
            return function(*args, **kwargs or {})

    check_alike(small("qwen2", num_key_value_heads=key_heads), padded_batch(), share=True)
    depths = torch.arange(5)
    pattern = Pattern.of(torch.stack([depths * 0 + 5, depths, depths * 0, depths]))
    query, key = torch.ones(5, 4, 8), torch.ones(5, key_heads, 8)
    with Watch():
        *found, state = tiles.forward(query, key, key, pattern, Settings(-1, 0, 1.0))
        tiles.backward(query, [query, key, key, *found], state, pattern, Settings(-1, 0, 1.0))
    assert seen == {True}


@every_mode
@pytest.mark.parametrize("name", ["llama", "mistral", "falcon", "nemotron", "stablelm", "gemma2"])
def test_flash_attention(name, share, monkeypatch):
    """Some of these drop their keywords, and FlashAttention counts a window in tokens."""
    model = small(name, attention="eager", initializer_range=0.1)
    kernels.with_flash(model, monkeypatch)
    with torch.autocast(DEVICE, torch.bfloat16):
        stats = check_alike(model, padded_batch(), share, tolerance=0.03)
    assert kernels.CALLS[-1][0][0] == stats["computed_tokens"]


def test_a_vision_tower_under_flash_attention_gets_none_of_the_texts_boundaries(monkeypatch):
    model = kernels.with_flash(tiny_vision_model("llava").bfloat16(), monkeypatch)
    samples, collate = [image_sample("llava", seed) for seed in (0, 1)], PackedCollator()
    alone = [
        model(torch.tensor([each["input_ids"]]), each["pixel_values"]).logits[0] for each in samples
    ]
    batch = collate(samples)
    found = collate.split(enable_packing(model)(**batch).logits, batch)
    torch.testing.assert_close(found, alone, atol=0.03, rtol=0.03)
    assert check_isolation(model)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("name", ["sdpa", "tree_fa3"])
def test_someone_elses_attention_is_refused_by_name(name, check, monkeypatch):
    def theirs(*args, **kwargs):
        raise AssertionError

    model, early = small("llama"), enable_packing(small("llama"), check=check)
    monkeypatch.setitem(AttentionInterface._global_mapping, name, theirs)
    model.config._attn_implementation = early.config._attn_implementation = name
    with pytest.raises(PackingError, match=f"'{name}' comes from .*test_attention"):
        enable_packing(model, check=check)
    with pytest.raises(PackingError, match=f"'{name}' comes from"):
        early(torch.tensor([[5, 6, 7]]))


def test_context_parallelism_is_refused():
    from accelerate.big_modeling import _attach_context_parallel_hooks

    model = enable_packing(small("llama"))
    _attach_context_parallel_hooks(model)
    with pytest.raises(PackingError, match="context parallelism"):
        model(torch.tensor([[5, 6, 7]]))


@pytest.mark.parametrize("way", ["fused", "sdpa", "dropout", "eager", "flash", "capped flash"])
def test_what_is_saved_does_not_grow_with_the_rows_that_share_it(way, monkeypatch):
    options = {"attention_dropout": 0.1} if way == "dropout" else {}
    model = small(
        "gemma2" if way in ("eager", "capped flash") else "qwen2", attention="eager", **options
    )
    model = model.train().to(DEVICE, torch.bfloat16)
    if way == "sdpa":
        without_kernels(monkeypatch)
    if "flash" in way:
        kernels.with_flash(model, monkeypatch)
    enable_packing(model, share_prefixes=True)

    def saved(rows):
        tokens = torch.full((rows, 96 + 32 // rows), 5)
        tokens[:, 96] = torch.arange(rows) + 6
        return saved_bytes(model, lambda: model.model(tokens.to(DEVICE), use_cache=False))

    assert saved(32) <= 1.02 * saved(2)
