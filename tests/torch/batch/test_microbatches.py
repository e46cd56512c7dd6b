import collections

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from tensordict import TensorDict
from transformers import BatchEncoding

from packing import InfeasibleError, OversizeError, PackingError, PrefixTree
from packing.torch import (
    PackedBatchSampler,
    PackedCollator,
    disable_packing,
    enable_packing,
    loss_scale,
    microbatches,
    packing_stats,
)
from tests.support.architectures import image_sample, padded_batch, padded_images, small
from tests.support.models import VISION_MODELS, tiny_vision_model

ROWS = 8


@pytest.mark.parametrize("form", [dict, BatchEncoding, lambda fields: TensorDict(fields, ROWS)])
def test_every_row_once_in_the_same_form(form):
    batch = form({**padded_batch(), "row": torch.arange(ROWS), "responses": torch.ones(ROWS, 5)})
    parts = microbatches(batch, 45, multiple_of=2)
    assert len(parts) == parts.plan.num_microbatches == 4
    for part in parts:
        assert type(part) is type(batch)
        assert part["attention_mask"].sum() <= 45
        assert {key: part[key].shape[1:] for key in list(part.keys())} == {
            key: each.shape[1:] for key, each in batch.items()
        }
    assert parts.restore(part["row"] for part in parts).tolist() == list(range(ROWS))
    torch.testing.assert_close(parts.restore(parts), dict(batch.items()))


def test_fields_that_are_not_tensors():
    positions = torch.arange(3 * ROWS * 24).view(3, ROWS, 24)
    batch = {**padded_batch(), "uid": np.array(list("abcdefgh"), object), "text": list("ABCDEFGH")}
    batch.update(
        temperature=0.7, name="step", extra={"n": list(range(ROWS))}, position_ids=positions
    )
    parts = microbatches(batch, 45)
    for part, rows in zip(parts, parts.plan[0], strict=True):
        assert (part["temperature"], part["name"], part["extra"]) == (0.7, "step", {"n": rows})
        assert part["position_ids"].equal(positions[:, rows])
    assert parts.restore(part["text"] for part in parts) == batch["text"]
    assert parts.restore(part["uid"] for part in parts).tolist() == list("abcdefgh")


@pytest.mark.parametrize("capacity", [24, 60, 1000])
def test_the_callers_mean_loss_gives_the_whole_batchs_gradient(capacity):
    batch, plain, packed = padded_batch(), small("llama"), enable_packing(small("llama"))
    follows_a_token = batch["attention_mask"] * batch["attention_mask"].roll(1, 1) > 0
    batch["labels"] = batch["input_ids"].where(follows_a_token, -100)
    plain(**batch).loss.backward()
    parts = microbatches(batch, capacity)
    for part, weight in zip(parts, parts.loss_weights(), strict=True):
        (packed(**part).loss * weight).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (packed, plain)))


def test_totals():
    batch = padded_batch()
    parts = microbatches(batch, 45, loss_tokens="attention_mask")
    assert parts.total_loss_tokens == parts.total_tokens == batch["attention_mask"].sum()
    assert loss_scale(parts, "sample") == 1 / ROWS
    assert sum(parts.loss_weights("sample")) == pytest.approx(1)
    with pytest.raises(PackingError, match="needs loss_tokens"):
        microbatches(batch, 45).loss_weights()


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        ({}, {"capacity": 23}, OversizeError, "item 0 has length 24"),
        ({"pixel_values": torch.ones(11, 3)}, {}, PackingError, "'pixel_values' has 11 rows"),
        ({"text": ["a"]}, {}, PackingError, "'text' has 1 rows"),
        ({"attention_mask": torch.ones(ROWS)}, {}, PackingError, "is not .rows, tokens"),
        ({}, {"min_microbatches": 9}, InfeasibleError, "8 rows is too few"),
        ({}, {"ranks": 2}, PackingError, "pass group"),
        ({}, {"loss_tokens": "mask"}, PackingError, "the batch's keys are"),
    ],
)
def test_bad_batches(change, options, error, message):
    with pytest.raises(error, match=message):
        microbatches({**padded_batch(), **change}, **{"capacity": 45, **options})


def test_restore_needs_every_row():
    with pytest.raises(PackingError, match="one value per row"):
        microbatches(padded_batch(), 1000).restore([torch.tensor(0.5)])


def computed(model, part):
    model(**{name: part[name] for name in list(part.keys()) if name != "tiles"})
    return packing_stats(model, reset=True)["computed_tokens"]


@pytest.mark.parametrize("with_positions", [False, True])
@pytest.mark.parametrize("capacity", [24, 30, 45, 200])
def test_with_sharing_the_cap_bounds_what_the_decoder_computes(capacity, with_positions):
    absolute, rotary = (enable_packing(small(x), share_prefixes=True) for x in ("gpt2", "llama"))
    batch = padded_batch()
    for name, rows in batch.items():  # the same tokens, two columns on
        batch[name] = torch.cat([rows, rows[1:2].roll(2, 1)])
    if with_positions:
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    parts = microbatches(batch, capacity, share_prefixes=True)
    assert [computed(absolute, part) for part in parts] == parts.plan.loads[0].tolist()
    assert ([computed(rotary, part) for part in parts] <= parts.plan.loads[0]).all()
    assert parts.plan.saved_tokens > 0


def test_rows_with_other_images_are_not_taken_to_share():
    model = enable_packing(tiny_vision_model("llava"), share_prefixes=True)
    batch = padded_images([image_sample("llava", image) for image in (1, 2, 1, 2)])
    parts = microbatches(batch, 9, share_prefixes=True)
    assert sorted(parts.plan[0]) == [[0, 2], [1, 3]]
    assert [computed(model, part) for part in parts] == [9, 9]
    listed = {**batch, "pixel_values": [{"pixels": each.numpy()} for each in batch["pixel_values"]]}
    assert sorted(microbatches(listed, 9, share_prefixes=True).plan[0]) == [[0, 2], [1, 3]]


def test_a_row_of_only_padding_has_its_place():
    batch = padded_batch()
    batch["attention_mask"][[0, -1]] = 0
    assert microbatches(batch, 45, share_prefixes=True).total_samples == ROWS


def test_limits_classes_and_rectangles():
    batch = {**padded_batch(), "tiles": torch.arange(ROWS), "kind": list("abababab")}
    for options in ({"share_prefixes": True}, {"padded": True}):
        parts = microbatches(batch, 60, limits={"tiles": ("tiles", 8)}, classes="kind", **options)
        assert all(part["tiles"].sum() <= 8 and len(set(part["kind"])) == 1 for part in parts)
    assert all(len(p["kind"]) * p["attention_mask"].sum(1).max() <= 60 for p in parts)


@pytest.mark.parametrize(
    "column",
    [
        range(ROWS),
        collections.deque(range(ROWS)),
        pd.Series(range(ROWS), range(ROWS, 0, -1)),
        pa.array(range(ROWS)),
    ],
)
def test_other_columns_follow_their_rows(column):
    parts = microbatches({**padded_batch(), "reward": column}, 45)
    assert [np.asarray(part["reward"]).tolist() for part in parts] == parts.plan[0]


def test_loss_tokens_are_counted_only_from_what_counts_them():
    batch = {**padded_batch(), "counts": torch.arange(ROWS), "labels": torch.ones(ROWS, 1)}
    assert microbatches(batch, 45, loss_tokens="counts").total_loss_tokens == 28
    assert microbatches(batch, 45).total_loss_tokens is None
    with pytest.raises(PackingError, match="no mask"):
        microbatches({**batch, "ids": torch.full((ROWS, 24), -100)}, 45, loss_tokens="ids")


def test_a_tensordict_keeps_rows_first_with_as_many_rows_as_axes():
    ones = torch.ones(3, 5, dtype=torch.long)
    positions = torch.arange(5) + torch.arange(3)[:, None, None].expand(3, 3, 1)
    batch = TensorDict({"input_ids": ones, "attention_mask": ones, "position_ids": positions}, 3)
    assert microbatches(batch, 15, share_prefixes=True).plan.saved_tokens == 0


def test_images_in_a_mapping_of_their_own():
    batch = padded_images([image_sample("llava", image) for image in (1, 2, 1, 2)])
    batch["multi_modal_inputs"] = {"pixel_values": batch.pop("pixel_values")}
    assert sorted(microbatches(batch, 9, share_prefixes=True).plan[0]) == [[0, 2], [1, 3]]


def test_several_results_go_in_a_dict():
    parts = microbatches({"attention_mask": torch.ones(4, 2), "at": torch.arange(4)}, 4)
    with pytest.raises(PackingError, match="as a dict"):
        parts.restore((part["at"], -part["at"]) for part in parts)
    both = parts.restore({"at": part["at"], "minus": -part["at"]} for part in parts)
    assert both["minus"].tolist() == [0, -1, -2, -3]


@pytest.mark.parametrize("share", [False, True])
def test_a_packing_model_runs_an_empty_part(share):
    model, batch = enable_packing(small("llama"), share_prefixes=share), padded_batch()
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"].roll(1, 1) == 0, -100)
    batch["labels"][batch["attention_mask"] == 0] = -100
    expected = torch.autograd.grad(model(**batch).loss, list(model.parameters()))
    parts = microbatches(batch, 50, multiple_of=9, shortfall="empty")
    for part, weight in zip(parts, parts.loss_weights(), strict=True):
        (model(**part).loss * weight).backward()
    torch.testing.assert_close([each.grad for each in model.parameters()], list(expected))
    assert parts.restore(model(**part).logits for part in parts).shape[:2] == (8, 24)


def check_whole_loss(model, batch, capacity, **options):
    loss = model(**batch).loss
    expected = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    enable_packing(model, share_prefixes=options.get("share_prefixes", False))
    parts, total = microbatches(batch, capacity, **options), 0
    for part, weight in zip(parts, parts.loss_weights(), strict=True):
        total = total + model(**part).loss * weight
        assert packing_stats(model, reset=True)["computed_tokens"] <= capacity
    found = torch.autograd.grad(total, list(model.parameters()), materialize_grads=True)
    torch.testing.assert_close((total, found), (loss, expected), atol=1e-5, rtol=1e-3)
    assert len(parts) > 1


def labelled_batch():
    batch = {name: rows[[0, 1, 3, 4, 5, 6, 7]] for name, rows in padded_batch().items()}
    return {**batch, "labels": batch["input_ids"].where(batch["attention_mask"] > 0, -100)}


@pytest.mark.parametrize("options", [{}, {"share_prefixes": True}, {"padded": True}])
@pytest.mark.parametrize("capacity", [24, 37, 48])
def test_left_padding_and_rows_with_no_labels(capacity, options):
    batch = labelled_batch()
    batch["labels"][:2] = -100
    check_whole_loss(small("gpt2"), batch, capacity, **options)


@pytest.mark.parametrize("count", [300, torch.tensor(77)])
def test_a_count_of_items_and_shifted_labels_give_the_whole_batchs_loss(count):
    batch = labelled_batch()
    check_whole_loss(small("llama"), {**batch, "num_items_in_batch": count}, 40)
    shifted = batch["labels"].where(batch["input_ids"] % 3 > 0, -100)
    check_whole_loss(small("llama"), {**batch, "shift_labels": shifted}, 40)


def test_a_sample_with_no_loss_has_no_weight():
    parts = microbatches({"attention_mask": torch.ones(3, 2)}, 4, loss_tokens=[2, 0, 1])
    counted = [len(set(rows) - {1}) / 2 for rows in parts.plan[0]]
    assert parts.loss_weights("sample") == counted
    weight, total = min(parts.loss_weights()), torch.zeros((), requires_grad=True)
    assert (total * weight).requires_grad and weight * (total + 1) == 0
    for weigh in (lambda mean: mean * weight, lambda mean: weight * mean):
        with pytest.raises(PackingError, match="no loss tokens"):
            weigh(total / 0)


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("name", VISION_MODELS)
def test_rows_get_their_own_images_in_the_processors_layout(name, marked, share):
    first, second = image_sample(name, 0), image_sample(name, 1)
    both = {
        key: torch.cat([value, second[key]]) if torch.is_tensor(value) else value + second[key]
        for key, value in first.items()
    }
    batch = padded_images([both, image_sample(name, 2), image_sample(name, None)][::-1])
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"] > 0, -100)
    if not marked:
        kinds = batch.pop("mm_token_type_ids", None)
        parts = microbatches(batch, batch["input_ids"].shape[1], max_items=1)
        found = {
            rows[0]: part.get("pixel_values")
            for part, rows in zip(parts, parts.plan[0], strict=True)
        }
        assert found[0] is None and found[2].equal(both["pixel_values"])
        batch.update({} if kinds is None else {"mm_token_type_ids": kinds})
    model = tiny_vision_model(name)
    check_whole_loss(model, batch, batch["input_ids"].shape[1], share_prefixes=share)


def test_images_that_a_projector_maps_alike_keep_their_own_gradients():
    model = tiny_vision_model("llava")
    torch.nn.init.zeros_(model.model.multi_modal_projector.linear_2.weight)
    batch = padded_images([image_sample("llava", image) for image in (1, 2, 1, 2)])
    batch["labels"] = batch["input_ids"] + torch.arange(4)[:, None] * (batch["input_ids"] < 40)
    batch["labels"][:, 0] = -100
    check_whole_loss(model, batch, 16, share_prefixes=True, min_microbatches=2)
    model.zero_grad()
    found = torch.autograd.grad(
        model(**batch).loss, model.model.multi_modal_projector.linear_2.weight
    )
    assert packing_stats(model)["computed_tokens"] == 16
    plain = disable_packing(model)
    expected = torch.autograd.grad(
        plain(**batch).loss, plain.model.multi_modal_projector.linear_2.weight
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("form", [dict, lambda fields: TensorDict(fields, ROWS)])
@pytest.mark.parametrize("side", ["left", "right"])
def test_rectangles_are_trimmed_and_restored(side, form):
    rows = [torch.arange(3, 3 + length) for length in (2, 20, 3, 9, 4, 8, 2, 10)]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, True, padding_side=side)
    positions = torch.arange(20).repeat(ROWS, 1)
    batch = form(
        {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "position_ids": positions}
    )
    parts, model = microbatches(batch, 20, padded=True), small("gpt2")
    for part in parts:
        assert part["input_ids"].numel() <= 20
        assert part["input_ids"].shape[1] == part["attention_mask"].sum(1).max()
    assert parts.restore(parts)["input_ids"].equal(tokens)
    assert parts.restore(part["input_ids"][:, 1:].numpy() for part in parts).shape == (ROWS, 19)
    found = parts.restore(model(**part).logits for part in parts)
    torch.testing.assert_close(found[tokens > 0], model(**batch).logits[tokens > 0])


def test_trimming_keeps_responses_lined_up_with_the_end_of_the_row():
    batch = {**padded_batch(), "position_ids": torch.arange(24).repeat(ROWS, 1)}
    batch["responses"] = batch["input_ids"][:, -6:]
    for part in microbatches(batch, 42, padded=True):
        assert part["input_ids"].numel() <= 42
        assert part["input_ids"][:, -6:].equal(part["responses"])


@pytest.mark.filterwarnings("ignore:this call runs unpacked")
@pytest.mark.parametrize(
    ("share", "change", "cause"),
    [
        (False, lambda part: {}, "does not share"),
        (True, lambda part: {"use_cache": True}, "use_cache"),
        (True, lambda part: {"output_attentions": True}, "output_attentions"),
        (True, lambda part: {"attention_mask": part["attention_mask"][:, None, None] > 0}, "mask"),
    ],
)
def test_a_model_refuses_to_pass_a_planned_cap(share, change, cause):
    model = enable_packing(small("llama"), share_prefixes=share)
    batch = {name: rows[[0, 1, 3, 6, 7]] for name, rows in padded_batch().items()}
    with pytest.raises(PackingError, match=f"cap of 30 tokens.*{cause}"):
        for part in microbatches(batch, 30, share_prefixes=True):
            part = {name: each.clone() for name, each in part.items()}  # as on the way to a GPU
            model(**{**part, **change(part)})
    for part in microbatches(batch, 48, padded=True):
        assert model(**{**part, **change(part)}).logits.isfinite().all()


def test_a_sampler_on_a_tree_needs_a_model_that_shares():
    samples = [[*range(3, 15), 20 + at] for at in range(4)]
    (rows,) = PackedBatchSampler(PrefixTree(samples), 16)
    batch = PackedCollator()([samples[at] for at in rows])
    model = enable_packing(small("llama"))
    with pytest.raises(PackingError, match=r"cap of 16 tokens.*compute 52.*share_prefixes=True"):
        model(**batch)
    enable_packing(model, share_prefixes=True)(**batch)
    assert packing_stats(model)["computed_tokens"] == 16


def test_a_token_classifiers_labels_are_not_counted_as_a_causal_models():
    ids = torch.tensor([[5, 6, 7], [8, 9, 0]])
    labels = (ids % 2).masked_fill(ids == 0, -100)
    batch = {"input_ids": ids, "attention_mask": ids > 0, "labels": labels}
    with pytest.raises(PackingError, match="loss_tokens"):
        microbatches(batch, 3).loss_weights()
    parts = microbatches(batch, 3, loss_tokens=(labels != -100).sum(dim=1))
    assert sorted(parts.loss_weights()) == pytest.approx([2 / 5, 3 / 5])
