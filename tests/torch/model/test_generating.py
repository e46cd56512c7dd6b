"""`generate` computes each distinct prompt once, and gives the samples that it gave."""

import pytest
import torch

from packing.torch import disable_packing, enable_packing
from tests.support.architectures import image_sample, padded_images, small
from tests.support.comparing import traces
from tests.support.models import VISION_MODELS, images_encoded, tiny_vision_model
from tests.support.sizes import tiny
from tests.torch.loop.plain import padded, samples

pytestmark = pytest.mark.versions


def prompts(rows=(0, 1, 0, 2, 1, 0)):
    batch = padded(samples(3), "left")
    return {name: batch[name][list(rows)] for name in ("input_ids", "attention_mask")}


def first_rows(model, batch, **options):
    """The rows that the first call computes, packed. The samples must be the untouched ones."""
    options = {"do_sample": True, "max_new_tokens": 6, "pad_token_id": 0, **options}
    torch.manual_seed(0)
    expected = model.generate(**batch, **options)
    seen, before = [], traces(model)
    enable_packing(model, share_prefixes=True)
    model.get_decoder().layers[-1].register_forward_pre_hook(lambda _, x: seen.append(len(x[0])))
    torch.manual_seed(0)
    assert model.generate(**batch, **options).equal(expected)
    assert traces(disable_packing(model)) == before
    return seen[0]


@pytest.mark.filterwarnings("ignore:.*whole path")
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_moe", "qwen3_5_text", "lfm2"])
def test_with_left_padding(name):
    assert first_rows(tiny(name).eval(), prompts()) == 3


@pytest.mark.parametrize("options", [{"num_return_sequences": 3}, {"num_beams": 2}])
def test_copies_that_generate_makes(options):
    assert first_rows(small("llama").eval(), prompts([0, 1]), **options) == 2


@pytest.mark.parametrize("name", VISION_MODELS)
def test_with_images(name):
    rows = [image_sample(name, image, response=[9]) for image in (1, 2, 1, 1)]
    model = tiny_vision_model(name).eval()
    encoded = images_encoded(model)
    assert first_rows(model, padded_images(rows)) == 2
    assert encoded[0] == 2 * encoded[-1]


def test_what_cannot_be_shared_runs_as_before():
    assert first_rows(small("llama").eval(), prompts(), cache_implementation="static") == 6
    assert first_rows(small("llama", attention_dropout=0.5).train(), prompts()) == 6
    assert first_rows(small("llama").eval(), prompts([0, 1, 2])) == 3
