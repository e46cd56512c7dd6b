"""Media whose tokens are hard to find, on the real models."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForSeq2SeqLM
from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

from packing.torch import PackedCollator, microbatches
from tests.support.architectures import padded_images
from tests.support.models import IMAGE, VOCABULARY

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {**SIZES, "vocab_size": VOCABULARY, "num_key_value_heads": 2, "initializer_range": 0.2}


def built(name, kind=AutoModelForImageTextToText, **settings):
    torch.manual_seed(0)
    return kind.from_config(AutoConfig.for_model(name, **settings)).eval()


def check_split(model, batch):
    parts = microbatches(batch, batch["input_ids"].shape[1])
    assert len(parts) > 1
    found, real = parts.restore(model(**part).logits for part in parts), batch["attention_mask"] > 0
    torch.testing.assert_close(found[real], model(**batch).logits[real], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("first", [1, 2, 3])
def test_llava_next_with_adjacent_images_of_different_sizes(first, marked):
    grids = [[8, 16], [16, 8], [16, 16], [8, 24]]
    vision = {**SIZES, "model_type": "clip_vision_model", "image_size": 8, "patch_size": 2}
    model = built(
        "llava_next",
        text_config=TEXT | {"model_type": "llama"},
        vision_config=vision,
        image_token_index=IMAGE,
        image_grid_pinpoints=grids,
    )
    sizes, pixels = torch.tensor([[7, 15], [16, 13], [30, 9], [5, 24]]), torch.randn(4, 5, 3, 8, 8)
    for each, size in zip(pixels, sizes, strict=True):
        each[image_size_to_num_patches(size, grids, 8) :] = 0
    counts = list(map(len, model.model.get_image_features(pixels, sizes).pooler_output))
    rows = [5, *[IMAGE] * sum(counts[:first]), 6], [7, 8], [9, *[IMAGE] * sum(counts[first:])]
    batch = padded_images([{"input_ids": each} for each in rows])
    if marked:
        batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE).long()
    check_split(model, {**batch, "pixel_values": pixels, "image_sizes": sizes})


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("between", [[], [6]])
def test_an_audio_clip_of_one_token(between, marked):
    audio = {
        "d_model": 16,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 16,
    }
    audio.update(num_mel_bins=4, max_source_positions=10)
    model = built(
        "qwen2_audio",
        AutoModelForSeq2SeqLM,
        text_config=TEXT | {"model_type": "qwen2"},
        audio_config=audio,
        audio_token_index=IMAGE,
    )
    rows = (
        [5, IMAGE, *between, *[IMAGE] * 3, 7],
        [8, 9],
        [5, *[IMAGE] * 2, 6, IMAGE, *between, *[IMAGE] * 5],
    )
    batch = padded_images([{"input_ids": each} for each in rows])
    if marked:
        batch["mm_token_type_ids"] = 3 * (batch["input_ids"] == IMAGE)
    frames = torch.arange(20) < torch.tensor([4, 13, 8, 5, 20])[:, None]
    check_split(
        model,
        {**batch, "input_features": torch.randn(5, 4, 20), "feature_attention_mask": frames.long()},
    )


def test_the_collator_joins_gemma_4s_images():
    vision = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2}
    vision.update(pooling_kernel_size=2, position_embedding_size=8)
    text = {**TEXT, "head_dim": 8, "global_head_dim": 8, "hidden_size_per_layer_input": 0}
    text.update(use_bidirectional_attention="vision", sliding_window=8)
    model = built("gemma4", text_config=text, vision_config=vision, image_token_id=IMAGE)
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
    samples = []
    for ids in ([5, *[IMAGE] * 4, 6], [7, 8, 9], [*[IMAGE] * 4, 3]):
        image = {"pixel_values": torch.rand(1, 16, 12), "image_position_ids": places}
        kinds = [int(each == IMAGE) for each in ids]
        samples.append(
            {"input_ids": ids, "mm_token_type_ids": kinds} | (image if any(kinds) else {})
        )
    alone = [model(**padded_images([each])).logits[0] for each in samples]
    batch = (collator := PackedCollator())(samples)
    torch.testing.assert_close(
        collator.split(model(**batch).logits, batch), alone, atol=1e-4, rtol=1e-4
    )
