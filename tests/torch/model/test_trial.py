"""The trial that `enable_packing` and `check_isolation` share."""

import pytest
import torch

from packing import PackingError
from packing.torch import check_isolation, disable_packing, enable_packing, packing_stats
from tests.support import kernels
from tests.support.architectures import leaky, padded_batch, small
from tests.support.comparing import check_alike, traces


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
