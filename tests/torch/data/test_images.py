"""The collator with images, on small real vision-language models."""

import datasets
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from packing import PackingError
from packing.datasets import pack_dataset
from packing.torch import (
    PackedBatchSampler,
    PackedCollator,
    check_isolation,
    enable_packing,
    vision_position_ids,
)
from tests.support.architectures import image_sample, padded_images
from tests.support.kernels import with_flash
from tests.support.models import IMAGE, VISION_MODELS, lengths_of, tiny_vision_model
from tests.torch.distributed.two_ranks import PackedTrainer
from tests.torch.trainers.test_mixin import ONE_STEP, QUIET

IMAGES = [None, 1, 2, None, 3, None, 4]


def samples_for(name, model=None):
    samples = [
        image_sample(name, image, response=range(7, 9 + at)) for at, image in enumerate(IMAGES)
    ]
    if model is None or name == "llava":
        return samples
    return [{**each, "position_ids": vision_position_ids(model, each)} for each in samples]


@pytest.mark.parametrize("prepare", [lambda model: model, enable_packing])
@pytest.mark.parametrize("name", VISION_MODELS)
def test_packed_logits_equal_separate_ones_under_two_caps(name, prepare):
    model = tiny_vision_model(name).eval()
    alone = [model(**padded_images([each])).logits[0] for each in samples_for(name)]
    samples, model = samples_for(name, model), prepare(model)
    patches = [len(each.get("pixel_values", ())) for each in samples]
    limits = {"patches": (patches, 2 * max(patches))}
    sampler = PackedBatchSampler(lengths_of(samples), 64, limits=limits, align=4)
    collator = PackedCollator(align=4, pad_to_multiple=16, image_token_ids=IMAGE)
    loader = DataLoader(samples, batch_sampler=sampler, collate_fn=collator)
    assert len(loader) == 2
    for batch, indices in [
        *zip(loader, list(sampler), strict=True),
        (collator(samples[:4:3]), [0, 3]),
    ]:
        assert len(batch.get("pixel_values", ())) <= 2 * max(patches)
        logits = collator.split(model(**batch).logits, batch)
        torch.testing.assert_close(logits, [alone[i] for i in indices], atol=1e-4, rtol=1e-4)


def test_text_only_samples_need_nothing_of_their_own():
    model = tiny_vision_model("qwen2_5_vl")
    text, image = samples_for("qwen2_5_vl", model)[:2]
    bare = {"input_ids": text["input_ids"], "pixel_values": None, "image_grid_thw": []}
    collator = PackedCollator(vision_positions=True)
    torch.testing.assert_close(collator([bare, image]), collator([text, image]))
    assert collator([bare])["position_ids"].shape == (4, 1, 4)
    assert collator([])["position_ids"].shape == (4, 1, 2)
    assert check_isolation(model, collator)
    with pytest.warns(UserWarning, match="vision_positions=True"):
        assert not check_isolation(model)
    assert PackedCollator()([bare, image])["position_ids"].ndim == 3
    samples = [image_sample("qwen2_5_vl", None, prompt=(n, 6)) for n in (4, 5)]
    alone = [model(**padded_images([each])).logits[0] for each in samples]
    batch = PackedCollator()(samples)
    torch.testing.assert_close(
        collator.split(model(**batch).logits, batch), alone, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", VISION_MODELS)
def test_flash_attention_keeps_the_texts_offsets_from_the_tower(name, monkeypatch):
    model = tiny_vision_model(name).eval()
    alone = [model(**padded_images([each])).logits[0] for each in samples_for(name)]
    collator = PackedCollator(image_token_ids=IMAGE, pad_to_multiple=16)
    batch = collator(samples_for(name, model))
    with torch.autocast("cpu", torch.float16):
        logits = collator.split(with_flash(model, monkeypatch)(**batch).logits.float(), batch)
    ours, theirs = torch.cat(logits), torch.cat(alone)
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_positions_without_token_kinds():
    model, sample = tiny_vision_model("qwen3_vl"), image_sample("qwen3_vl", 1)
    without = {name: each for name, each in sample.items() if name != "mm_token_type_ids"}
    assert vision_position_ids(model, without).equal(vision_position_ids(model, sample))
    with pytest.raises(PackingError, match="counts positions on one axis"):
        vision_position_ids(tiny_vision_model("llava"), sample)


def test_placeholders_stay_out_of_the_default_labels():
    batch = PackedCollator(image_token_ids=[IMAGE])([image_sample("llava", 1)])
    assert batch["labels"].tolist() == [[-100, 6, -100, -100, -100, -100, 7, 8, 9]]
    assert (batch["input_ids"] == IMAGE).sum() == 4
    marked = PackedCollator(vision_positions=False)([image_sample("qwen3_vl", 1)])
    assert (marked["labels"] == -100)[0, 1:].equal((marked["input_ids"] == IMAGE)[0, 1:])
    sample = image_sample("llava", 1)
    assert PackedCollator()([sample])["labels"].equal(batch["labels"])
    with pytest.raises(PackingError, match=r"sample 0 has pixel_values.*image_token_ids"):
        PackedCollator()([image_sample("llava", 1, response=(7, 7, 7))])
    assert IMAGE in PackedCollator(image_token_ids=())([sample])["labels"]
    assert PackedCollator()([{**sample, "labels": [7] * 9}])["labels"].sum() == 7 * 8 - 100


def test_faults_are_named():
    sample = image_sample("qwen3_vl", 1)
    with pytest.raises(PackingError, match="sample 0 has image_grid_thw, but no position_ids"):
        PackedCollator()([sample])
    assert PackedCollator(vision_positions=False)([sample])["position_ids"].ndim == 2
    with pytest.raises(PackingError, match=r"must have the shape \[3, 13\]"):
        PackedCollator()([{**sample, "position_ids": torch.ones(3, 5)}])
    unlike = [{"input_ids": [1], "pixel_values": torch.ones(1, side)} for side in (2, 3)]
    with pytest.raises(PackingError, match="'pixel_values' of sample 1 cannot be joined"):
        PackedCollator()(unlike)
    assert len(PackedCollator(sample_fields=["pixel_values"])(unlike)["pixel_values"]) == 2


def test_rows_that_pack_dataset_made():
    samples = samples_for("qwen3_vl", tiny_vision_model("qwen3_vl"))
    media = ["pixel_values", "image_grid_thw"]
    rows = [{**dict.fromkeys(media), **each, "index": at} for at, each in enumerate(samples)]
    packed = pack_dataset(
        datasets.Dataset.from_list(rows),
        64,
        sample_columns=[*media, "position_ids"],
        progress=False,
    )
    for row in packed:
        batch = PackedCollator()([row])
        indices = batch.pop("index").tolist()
        torch.testing.assert_close(batch, PackedCollator()([samples[i] for i in indices]))


@pytest.mark.parametrize("name", VISION_MODELS)
def test_the_trainer_reaches_the_weights_of_a_padded_step(name, tmp_path):
    plain, model = tiny_vision_model(name), tiny_vision_model(name)
    batch = padded_images(samples_for(name))
    counted = (batch["attention_mask"] > 0) & (batch["input_ids"] != IMAGE)
    loss = plain(**batch, labels=batch["input_ids"].where(counted, -100)).loss
    loss.backward()
    torch.optim.SGD(plain.parameters(), 1.0).step()

    samples = samples_for(name, model)
    arguments = TrainingArguments(tmp_path, gradient_accumulation_steps=4, **QUIET, **ONE_STEP)
    trainer = PackedTrainer(model, arguments, train_dataset=samples, capacity=40)
    trainer.seen = []
    assert trainer.evaluate(samples)["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)
    trainer.train()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)
