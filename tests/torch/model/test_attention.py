"""Each attention back end, through real models."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AutoModel, AutoModelForCausalLM

from packing import PackingError
from packing.torch import PackedCollator, check_isolation, enable_packing
from packing.torch._model.attention import operator, tiles, varlen
from packing.torch._model.attention.pattern import Pattern
from tests.support import kernels
from tests.support.architectures import image_sample, padded_batch, small
from tests.support.comparing import check_alike, every_mode, saved_bytes
from tests.support.models import tiny_vision_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real kernels run instead")
HAS_VARLEN = torch.__version__ >= "2.11"
needs_varlen = pytest.mark.skipif(not HAS_VARLEN, reason="this torch lacks the kernel")
if HAS_VARLEN:
    kernels.register_varlen_on_the_cpu()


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
@pytest.mark.parametrize("has_kernel", [True, False], ids=["fused", "by run"])
@pytest.mark.parametrize("name", ["gemma3_text", "gemma2", "gpt_oss"])
def test_random_trees(name, has_kernel, monkeypatch):
    monkeypatch.setattr("packing.torch._model.attention.pattern.BLOCK", 6)
    if not has_kernel:
        monkeypatch.delitem(operator.KERNELS, "cpu")
    layers = {"layer_types": ["sliding_attention", "full_attention"]}
    capped = {"attn_logit_softcapping": 0.5} if name == "gemma2" else {}
    for seed in range(6):
        model = small(name, attention="eager", **layers, **capped)
        check_alike(model, random_tree(seed), share=True)


@every_mode
def test_dropout_in_attention_is_drawn(share):
    model = small("llama", attention_dropout=0.5).train()
    batch, real = padded_batch(), padded_batch()["attention_mask"] > 0
    spread = (model(**batch).logits - model(**batch).logits)[real].std()
    enable_packing(model, share_prefixes=share)
    found = (model(**batch).logits - model(**batch).logits)[real].std()
    assert found.item() == pytest.approx(spread.item(), rel=0.2)


@needs_varlen
@pytest.mark.parametrize("name", ["qwen2", "mistral", "deepseek_v3", "gpt_oss", "modernbert"])
def test_torchs_variable_length_kernel(name, monkeypatch):
    monkeypatch.setitem(operator.KERNELS, "cpu", varlen)
    is_causal, batch = name != "modernbert", padded_batch()
    batch["attention_mask"][2] = 1  # on a GPU, a window over a hole takes another back end
    kind = AutoModelForCausalLM if is_causal else AutoModel
    model = small(name, kind, "eager", initializer_range=0.05).bfloat16()
    check_alike(model, batch, is_causal, tolerance=0.05)
    query, key = kernels.CALLS[-1]
    assert query[0] > 24 and (name != "qwen2" or key[1] < query[1])


@needs_varlen
def test_a_kernel_that_attends_otherwise_is_not_used(monkeypatch):
    class TopLeft:
        backward = varlen.backward

        def forward(query, key, value, pattern, window, scale):
            return varlen.forward(query, key, value, pattern, [window[0], 1], scale)

    monkeypatch.setitem(operator.KERNELS, "cpu", TopLeft)
    with pytest.warns(UserWarning, match="sample by sample.*gives other values"):
        check_alike(small("qwen2", initializer_range=0.1).bfloat16(), padded_batch(), True, 0.03)
    assert kernels.CALLS[-1][0][0] < 24


def test_a_kernel_that_raises_is_reported_once_with_its_error(monkeypatch):
    class Missing:
        def forward(*_):
            raise RuntimeError("no such keyword")

    monkeypatch.setitem(operator.KERNELS, "cpu", Missing)
    with pytest.warns(UserWarning, match="sample by sample.*no such keyword") as caught:
        model = enable_packing(small("qwen2"))  # its trial is the first to find out
        for _ in range(2):
            model(**padded_batch())
    assert sum("sample by sample" in str(each.message) for each in caught) == 1


@pytest.mark.filterwarnings("error:packed attention runs")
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
        saved = [query, key, key, *tiles.forward(query, key, key, pattern, [-1, 0], 1.0)]
        tiles.backward(query, saved, pattern, [-1, 0], 1.0)
    assert seen == {True}


@every_mode
@pytest.mark.parametrize("name", ["llama", "mistral", "falcon", "nemotron", "stablelm", "gemma2"])
def test_flash_attention(name, share, monkeypatch):
    """Some of these drop their keywords, and FlashAttention counts a window in tokens."""
    model = small(name, attention="eager", initializer_range=0.1)
    kernels.with_flash(model, monkeypatch)
    with torch.autocast("cpu", torch.bfloat16):
        check_alike(model, padded_batch(), share, tolerance=0.03)
    tokens = padded_batch()["attention_mask"].sum()
    assert share or kernels.CALLS[-1][0][0] == tokens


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


@pytest.mark.parametrize(
    "way",
    ["tiles", pytest.param("varlen", marks=needs_varlen), "sdpa", "dropout", "eager", "flash"],
)
def test_what_is_saved_does_not_grow_with_the_rows_that_share_it(way, monkeypatch):
    options = {"attention_dropout": 0.1} if way == "dropout" else {}
    model = small("gemma2" if way == "eager" else "qwen2", attention="eager", **options)
    model = model.train().bfloat16()
    if way == "varlen":
        monkeypatch.setitem(operator.KERNELS, "cpu", varlen)
    if way == "sdpa":
        monkeypatch.delitem(operator.KERNELS, "cpu")
    if way == "flash":
        kernels.with_flash(model, monkeypatch)
    enable_packing(model, share_prefixes=True)

    def saved(rows):
        tokens = torch.full((rows, 96 + 32 // rows), 5)
        tokens[:, 96] = torch.arange(rows) + 6
        return saved_bytes(model, lambda: model.model(tokens, use_cache=False))

    assert saved(32) <= 1.02 * saved(2)
