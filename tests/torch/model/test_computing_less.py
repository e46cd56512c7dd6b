"""`enable_packing` shares across left padding where that is exact, and encodes each image once."""

import pytest
import torch

from packing.torch import enable_packing, packing_stats
from packing.torch._model.core.inspection import transformers_is_before
from tests.support.architectures import image_sample, padded_images, small
from tests.support.comparing import check_alike, moved
from tests.support.models import VISION_MODELS, images_encoded, tiny_vision_model
from tests.support.sizes import tiny

pytestmark = pytest.mark.gpu


def staggered():
    """Three rows that share 12 tokens, after different amounts of left padding."""
    rows = [torch.tensor([*range(3, 15), *[20 + n] * n]) for n in (1, 4, 9)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@pytest.mark.parametrize("name", ["llama", "olmo2", "gemma3_text", "qwen3_5_text", "lfm2", "gptj"])
def test_relative_positions_share_across_left_padding(name):
    if name == "gptj" and transformers_is_before(5, 27):
        pytest.skip("its attention does not go through AttentionInterface there")
    assert check_alike(tiny(name), staggered(), share=True)["computed_tokens"] == 12 + 14


def scaled_far_along(model):
    def scale(_, arguments, options, output):
        return output[0] * (1 + 0.01 * (options["position_ids"] > 2000)[..., None]).to(
            output[0]
        ), *output[1:]

    model.model.layers[0].self_attn.register_forward_hook(scale, with_kwargs=True)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("make", "shares"),
    [
        (lambda: small("llama"), True),
        (lambda: small("gpt2"), False),
        # These scale their queries after the rotation, by weights that start out equal.
        (lambda: tiny("dory"), False),
        (lambda: tiny("hunyuan_v1_dense"), False),
        (lambda: scaled_far_along(small("qwen2")), False),
        (lambda: small("qwen2", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), False),
    ],
)
def test_other_positions_are_kept(make, shares, dtype):
    model = enable_packing(make().to(dtype), share_prefixes=True)
    model.to(moved(staggered())["input_ids"].device)(**moved(staggered()))
    assert (packing_stats(model)["computed_tokens"] == 12 + 14) is shares


@pytest.mark.parametrize("name", VISION_MODELS)
@pytest.mark.parametrize("share", [False, True])
def test_each_image_is_encoded_once(name, share):
    samples = [
        image_sample(name, x, response=[9] * (at + 1)) for at, x in enumerate([1, 2, None, 1, 1, 2])
    ]
    model = tiny_vision_model(name)
    seen = images_encoded(model)
    check_alike(model, padded_images(samples, "left"), share)
    assert seen[0] == 5 * seen[1] // 2 and len(seen) == 2
