"""Losses and poolings that read outputs at padding get the unpacked result, or an error."""

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from packing import PackingError
from packing.torch import enable_packing, packing_stats
from tests.support import kernels
from tests.support.architectures import padded_batch, small
from tests.support.comparing import every_mode

pytestmark = pytest.mark.filterwarnings("ignore:this call runs unpacked")


def check_loss(model, batch, share=False, tolerance=1e-4):
    def run():
        model.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        return loss, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    expected = run()
    enable_packing(model, share_prefixes=share)
    for ours, theirs in zip(run(), expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()
    return packing_stats(model)


def labelled(rows=slice(None)):
    batch = {name: each[rows] for name, each in padded_batch().items()}
    return {**batch, "labels": batch["input_ids"].where(batch["attention_mask"] > 0, -100)}


@every_mode
@pytest.mark.parametrize("name", ["llama", "gpt2", "opt", "mistral", "mixtral"])
def test_a_first_label_is_predicted_from_left_padding(name, share):
    stats = check_loss(small(name), labelled([0, 1, 3, 4, 5, 7]), share)
    assert stats["computed_tokens"] <= stats["real_tokens"] + 3


@every_mode
def test_a_first_label_under_flash_attention(share, monkeypatch):
    model = kernels.with_flash(small("llama", initializer_range=0.1), monkeypatch)
    with torch.autocast("cpu", torch.bfloat16):
        assert check_loss(model, labelled([0, 1, 3, 4]), share, 0.02)["saved_tokens"]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", [AutoModelForCausalLM, AutoModelForTokenClassification])
def test_labels_after_holes_and_on_padding(kind, attention):
    for batch in labelled(), {**padded_batch(), "labels": padded_batch()["input_ids"]}:
        check_loss(small("llama", kind, attention, num_labels=50), batch, share=True)


def test_poolings_that_land_on_padding():
    labels = {"labels": torch.arange(8) % 2}
    other_pad = small("llama", AutoModelForSequenceClassification, pad_token_id=49)
    check_loss(other_pad, padded_batch() | labels)
    check_loss(small("roberta", AutoModelForSequenceClassification), padded_batch() | labels)
    spans = dict.fromkeys(["start_positions", "end_positions"], torch.full((8,), 13))
    check_loss(small("bert", AutoModelForQuestionAnswering), padded_batch() | spans)
    model = small("bert", AutoModel)
    expected = model(**padded_batch()).pooler_output
    torch.testing.assert_close(enable_packing(model)(**padded_batch()).pooler_output, expected)


def test_a_loss_of_ones_own_that_reads_padding_raises():
    batch, model = labelled([0, 3]), enable_packing(small("llama"))
    labels = batch.pop("labels")[:, 1:]

    def backward(labels):
        logits = model(**batch).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels).backward()

    with pytest.raises(PackingError, match="reads outputs at padding"):
        backward(labels)
    backward(labels.where(batch["attention_mask"][:, :-1] > 0, -100))


def test_an_overflow_is_not_taken_for_a_read_of_padding():
    batch, model = padded_batch(), enable_packing(small("llama"))
    masked = model(**batch).logits * batch["attention_mask"][..., None]
    (masked.sum() * torch.inf).backward()
    assert not model.lm_head.weight.grad.isfinite().all()
