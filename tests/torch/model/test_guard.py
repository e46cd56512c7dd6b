"""A collated row on a model that nobody prepared: its samples stay apart, or the call raises."""

import peft
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from packing import PackingError
from packing.torch import PackedCollator, microbatches, packing_stats
from tests.support.architectures import small
from tests.support.models import IMAGE, rollouts, tiny_model
from tests.support.trainers import SETTINGS
from tests.torch.model.test_hybrids import gemma_with_images

SAMPLES = [{"input_ids": each["input_ids"]} for each in rollouts(4)]


def qwen3_5():
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    kinds = ["linear_attention", "full_attention"]
    return small("qwen3_5_text", layer_types=kinds, linear_num_value_heads=2, **sizes)


def mamba():
    return tiny_model("mamba", "eager")


def bloom():
    return tiny_model("bloom", "eager")


def with_lora(model, layer):
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=[layer])
    )


def check_apart(model, samples=SAMPLES, batch=None, **extra):
    tensors = [
        {k: v if torch.is_tensor(v) else torch.tensor([v]) for k, v in each.items()}
        for each in samples
    ]
    alone = [model(**each).logits[0] for each in tensors]
    batch = batch or PackedCollator()(samples)
    found = PackedCollator().split(model(**{**batch, **extra}).logits, batch)
    torch.testing.assert_close(found, alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        mamba,
        qwen3_5,
        lambda: with_lora(mamba(), "x_proj"),
        lambda: small("roberta", is_decoder=True),
    ],
)
def test_a_model_that_would_go_wrong_is_packed(make):
    check_apart(make())


def test_a_model_that_goes_wrong_far_along_a_row():
    model = tiny_model("llama4_text", attention_chunk_size=64, floor_scale=64)
    check_apart(model, SAMPLES[:2])
    check_apart(model, SAMPLES * 3)


def test_a_model_that_keeps_samples_apart_is_tried_once_and_left_alone():
    model, calls = tiny_model(), []
    check_apart(model)
    model.model.register_forward_hook(lambda *_: calls.append(1))
    model(**PackedCollator()(SAMPLES))
    assert calls == [1]
    with pytest.raises(PackingError, match="does not pack"):
        packing_stats(model)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: with_lora(model, "dense"),
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_a_model_that_cannot_be_packed_raises_at_every_row(wrap):
    model = wrap(bloom())
    for _ in range(2):
        with pytest.raises(PackingError, match=r"see each other.*AttentionInterface.*padded=True"):
            model(**PackedCollator()(SAMPLES))


def test_a_mask_or_a_cache_does_not_join_the_samples():
    model, batch = tiny_model(), PackedCollator()(SAMPLES)
    check_apart(model)
    check_apart(model, attention_mask=torch.ones_like(batch["input_ids"]))
    check_apart(tiny_model(), use_cache=None)
    with pytest.raises(PackingError, match="would not be kept apart"):
        tiny_model()(**{**batch, "use_cache": True})


def test_gemmas_images():
    rows = [5, 6, *[IMAGE] * 4, 7], [*[IMAGE] * 4, 3]
    samples = [
        {
            "input_ids": ids,
            "token_type_ids": [int(each == IMAGE) for each in ids],
            "pixel_values": torch.randn(1, 3, 4, 4),
        }
        for ids in rows
    ]
    check_apart(gemma_with_images()[0].eval(), samples)


def test_a_token_classifier_keeps_its_first_labels():
    model = small("llama", transformers.AutoModelForTokenClassification, num_labels=3)
    samples = [
        {"input_ids": [5, 6, 7], "labels": [2, 0, 1]},
        {"input_ids": [8, 9], "labels": [1, 0]},
    ]
    logits = torch.cat([model(torch.tensor([each["input_ids"]])).logits[0] for each in samples])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([2, 0, 1, 1, 0]))
    torch.testing.assert_close(model(**PackedCollator(align=4)(samples)).loss, expected)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_rows_from_a_loaders_worker():
    (batch,) = DataLoader(SAMPLES, len(SAMPLES), collate_fn=PackedCollator(), num_workers=1)
    check_apart(mamba(), batch=batch)


def test_a_plain_trainer(tmp_path):
    def trained(model, collator):
        settings = {**SETTINGS, "gradient_accumulation_steps": 1}
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        transformers.Trainer(model, arguments, collator, SAMPLES).train()
        return model.state_dict()

    def padded(samples):
        rows = [torch.tensor(each["input_ids"]) for each in samples]
        labels = torch.nn.utils.rnn.pad_sequence(rows, True, -100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}

    found, expected = trained(mamba(), PackedCollator()), trained(mamba(), padded)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(PackingError, match="see each other"):
        trained(bloom(), PackedCollator())


def test_an_unpacked_reference_keeps_the_cap_of_parts_that_share_prefixes():
    model, seen = small("llama"), []
    ids = torch.cat([torch.arange(3, 33).repeat(6, 1), torch.arange(33, 39)[:, None]], dim=1)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    expected = model(**batch).logits.detach()
    model.model.norm.register_forward_hook(lambda _, x, __: seen.append(x[0].shape[:2].numel()))
    (part,) = parts = microbatches(batch, 36, share_prefixes=True)
    with torch.no_grad():
        torch.testing.assert_close(parts.restore([model(**part).logits]), expected)
    assert seen == [36] and "_packing" not in vars(model)
    with pytest.raises(PackingError, match="it is not packed"):
        model(**part)
