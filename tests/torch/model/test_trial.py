"""The trial that `enable_packing` and `check_isolation` share."""

import pytest
import torch

from packing import PackingError
from packing.torch import (
    check_isolation,
    disable_packing,
    enable_packing,
    packing_stats,
    token_logprobs,
)
from packing.torch._model.checks.trial import Trial
from packing.torch._model.core.families import FAMILIES
from packing.torch._model.core.state import find_packing
from tests import sweep
from tests.support import kernels
from tests.support.architectures import leaky, padded_batch, small
from tests.support.comparing import by_logits, check_alike, traces
from tests.support.models import tiny_model

pytestmark = pytest.mark.old_torch


@pytest.mark.parametrize("share", [0.07, 1e-4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_hides_no_leak(dtype, share):
    model = leaky(small("llama").train().to(dtype), share)
    before, state = traces(model), torch.get_rng_state()
    with pytest.raises(PackingError, match=r"trial differs.*see each other"):
        enable_packing(model)
    with pytest.warns(UserWarning, match="see each other"):
        assert not check_isolation(model)
    assert (traces(model), model.training) == (before, True)
    assert torch.get_rng_state().equal(state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_model_with_no_backward_pass_is_tried_by_its_outputs():
    with torch.inference_mode():
        sound, faulty = small("llama").bfloat16(), leaky(small("llama").bfloat16())
    enable_packing(sound, share_prefixes=True)
    with pytest.raises(PackingError, match="see each other"):
        enable_packing(faulty)


def test_weights_that_are_not_loaded_yet_are_tried_at_the_first_call():
    with torch.device("meta"):
        models = small("llama"), leaky(small("llama"))
    for model in models:
        enable_packing(model).to_empty(device="cpu").init_weights()
    models[0](**padded_batch())
    assert packing_stats(models[0])["padded_tokens"] == 8 * 24
    for _ in range(2):
        with pytest.raises(PackingError, match=r"see each other.*disable_packing"):
            models[1](**padded_batch())
    assert disable_packing(models[1])(**padded_batch()).logits.isfinite().all()


def test_flash_attention_is_tried_once_it_can_run(monkeypatch):
    model = enable_packing(kernels.with_flash(leaky(small("llama")), monkeypatch))
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(PackingError, match="each other"):
        model(**padded_batch())


@pytest.mark.parametrize("name", ["llama", "mistral", "mixtral", "gemma2", "lfm2"])
def test_another_default_device(name):
    batch, model = padded_batch(), sweep.build(name)
    expected = by_logits(model, **batch)
    with torch.device("meta"):
        enable_packing(model, share_prefixes=True)
        assert not find_packing(model).needs_trial
        found = token_logprobs(model, **batch)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("check", [enable_packing, check_isolation])
def test_nan_in_the_embeddings_is_named(check):
    model = small("llama")
    model.get_input_embeddings().weight.data[Trial(model).samples[0][3]] = torch.nan
    with pytest.raises(PackingError, match=r"untouched model gives NaN.*embed_tokens.weight"):
        check(model)


def test_offloaded_weights():
    from accelerate import cpu_offload

    batch, model = padded_batch(), small("llama")
    real, expected = batch["attention_mask"] > 0, model(**batch).logits
    enable_packing(cpu_offload(model, torch.device("cpu")), share_prefixes=True)
    torch.testing.assert_close(model(**batch).logits[real], expected[real], atol=1e-4, rtol=1e-4)
    assert packing_stats(model)["saved_tokens"] and check_isolation(model)


def test_a_refusal_keeps_the_settings_from_before():
    model = small("llama")
    check_alike(model, padded_batch(), share=True)
    before = packing_stats(model)
    with pytest.raises(PackingError):
        enable_packing(leaky(model))
    assert packing_stats(model) == before


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_a_model_that_refuses_collated_rows_gets_a_verdict(name):
    kinds = ["conv" if name == "lfm2" else "linear_attention", "full_attention"]
    with pytest.warns(UserWarning, match="carries state"):
        assert check_isolation(small(name, layer_types=kinds)) is False


def test_an_unlisted_llama_4_is_not_passed_by_a_short_trial(monkeypatch):
    monkeypatch.delitem(FAMILIES, "llama4_text")
    with pytest.raises(PackingError, match="counts a row's columns"):
        enable_packing(tiny_model("llama4_text", floor_scale=8192))


def scaled_far_along(module, count):
    """Doubles the module's output from column 100 on, which is beyond the trial's rows."""

    def scale(_, __, output):
        return output * (1 + (count(output.shape[1]) >= 100))[:, None]

    module.register_forward_hook(scale)


@pytest.mark.filterwarnings("ignore:.*whole path")
@pytest.mark.parametrize("count", [torch.arange, lambda n: torch.ones(n).cumsum(0)])
@pytest.mark.parametrize("share", [False, True])
def test_attention_that_scales_by_column_is_exact(count, share):
    model = small("llama")
    scaled_far_along(model.model.layers[0].self_attn.q_proj, count)
    check_alike(model, padded_batch(24 * 6), share)


def test_scaling_by_column_outside_attention_is_refused():
    model = small("llama")
    scaled_far_along(model.model.layers[0].mlp, torch.arange)
    with pytest.raises(PackingError, match="counts a row's columns"):
        enable_packing(model)


@pytest.mark.parametrize("name", ["llama", "gpt2", "opt", "gemma3_text", "mixtral", "gpt_oss"])
def test_ordinary_families_keep_our_attention(name):
    assert not find_packing(enable_packing(small(name, attention="eager"))).attends_by_paths
