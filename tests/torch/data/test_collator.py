import itertools
import pickle
import re

import numpy as np
import pytest
import torch
from accelerate.utils import send_to_device
from hypothesis import given
from hypothesis import strategies as st
from lightning.fabric.utilities import move_data_to_device
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory
from transformers import AutoModelForSequenceClassification, DataCollatorWithFlattening

from packing import PackingError
from packing.torch import PackedBatchSampler, PackedCollator, check_isolation, sum_loss
from tests.support.models import rollouts, tiny_model

every_model = pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3"])
every_attention = pytest.mark.parametrize("attention", ["eager", "sdpa"])


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
@pytest.mark.parametrize("fields", [["input_ids"], ["input_ids", "labels"]])
def test_the_same_row_as_transformers(form, fields):
    samples = [{name: form(sample[name]) for name in fields} for sample in rollouts(5)]
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(samples)
    ours = PackedCollator()(samples)
    for key, value in theirs.items():
        assert type(ours[key]) is type(value)
        torch.testing.assert_close(ours[key], value)


def test_samples_are_not_changed():
    for labels in ([5, 6], np.array([5, 6]), torch.tensor([5, 6])):
        batch = PackedCollator()([{"input_ids": labels, "labels": labels}])
        assert (list(labels), batch["labels"].tolist()) == ([5, 6], [[-100, 6]])


def test_no_label_crosses_a_join():
    assert PackedCollator()([[11, 12, 13], [], [21, 22]])["labels"].tolist() == [
        [-100, 12, 13, -100, 22]
    ]


def test_all_per_token_fields_pad_together():
    samples = [{"input_ids": [7] * n, "mask": [True] * n, "gain": [0.5] * n} for n in (6, 5)]
    batch = PackedCollator(pad_to_multiple=8, pad_token_id=3)(samples)
    assert batch["input_ids"].tolist() == [[7] * 11 + [3] * 5]
    assert batch["labels"][0, 11:].tolist() == [-100] * 5
    assert batch["mask"].tolist() == [[True] * 11 + [False] * 5]
    assert (batch["gain"].sum(), batch["gain"].dtype) == (5.5, torch.float32)
    assert batch["cu_seq_lens_q"].tolist() == [0, 6, 11, 16]


def test_fields_of_every_kind():
    collate = PackedCollator(
        align=2, response_fields="old", sample_fields=["box"], pad_values={"old": 9}
    )
    samples = [
        {"input_ids": [1, 2, 3], "old": [1, 2], "reward": 1, "box": [0, 1], "name": "a"},
        {"input_ids": [], "old": [], "reward": torch.tensor(2), "box": [2], "name": None},
        {"input_ids": [4, 5], "old": [0.5], "reward": np.float32(0.5), "box": [], "name": "c"},
    ]
    for sample in samples:
        count = len(sample["input_ids"])
        sample.update(attention_mask=[1] * count, top=torch.ones(count, 2, dtype=torch.bfloat16))
    batch = collate(samples)
    assert batch["old"].tolist() == [[9, 1, 2, 9, 9, 0.5]]
    assert batch["reward"].tolist() == [1, 2, 0.5]
    assert (batch["box"], batch["name"]) == ([[0, 1], [2], []], ["a", None, "c"])
    assert (batch["top"].shape, batch["top"].dtype) == ((1, 6, 2), torch.bfloat16)
    assert "attention_mask" not in batch
    for values in (batch["input_ids"], batch["input_ids"][0]):
        assert [part.tolist() for part in collate.split(values, batch)] == [[1, 2, 3], [], [4, 5]]
    with pytest.raises(PackingError, match="row of 6 tokens"):
        collate.split(batch["input_ids"][:, 1:], batch)


def test_rows_that_are_already_packed_keep_their_boundaries():
    batch = PackedCollator()([{"input_ids": [1, 2, 3], "seq_lengths": [2, 1], "reward": [0.5, 1]}])
    assert (batch["position_ids"].tolist(), batch["reward"].tolist()) == ([[0, 1, 0]], [0.5, 1])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"input_ids": [1, 2], "mask": [1]}, "field 'mask' of sample 1 has 1 values for 2 tokens"),
        ({"input_ids": [1, 2], "mask": [1, None]}, "field 'mask' of sample 1 is not numbers"),
        ({"input_ids": [1], "mask": None}, "field 'mask' of sample 1 is not a sequence"),
        ({"input_ids": [1]}, "samples 0 and 1 differ in the field 'mask'"),
        ({"input_ids": [1.5], "mask": [1]}, "flat sequence of integers"),
        ({"text": "a"}, "sample 1 needs input_ids"),
    ],
)
def test_bad_samples(second, message):
    with pytest.raises(PackingError, match=re.escape(message)):
        PackedCollator()([{"input_ids": [1], "mask": [1]}, second])


def test_odd_but_ordinary_fields():
    shared = {"input_ids": [1], "attention_mask": None, "id": 2**63 + 5, "name": np.str_("a")}
    shared.update(small=np.ones(1, np.uint8), wide=np.ones(1, np.uint32), whole=[1])
    collate = PackedCollator(align=2, pad_values={"small": -100, "whole": -0.5})
    batch = collate([{**shared, "tags": []}, {**shared, "tags": ["b"]}])
    assert (batch["tags"], batch["name"], batch["id"]) == ([[], ["b"]], ["a"] * 2, [2**63 + 5] * 2)
    assert [batch[name][0, 1] for name in ("small", "wide", "whole")] == [-100, 0, -0.5]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": 1}, "field 'labels' of sample 0 is not a sequence"),
        ({"seq_lengths": [5, -1]}, "which is negative"),
        ({"seq_lengths": [2, 2], "old": [0.1] * 3}, "3 values for a packed row of 4 tokens"),
    ],
)
def test_bad_rows(fields, message):
    with pytest.raises(PackingError, match=message):
        PackedCollator(response_fields=["old"])([{"input_ids": [1, 2, 3, 4], **fields}])


def test_hashes_too_large_for_a_tensor_stay_a_list():
    assert PackedCollator()([{"input_ids": [5, 6], "hashes": [2**63]}])["hashes"] == [[2**63]]


def test_an_empty_sample_is_not_blamed_for_anothers_shape():
    samples = [{"input_ids": [5] * len(w), "w": np.array(w)} for w in ([], [1], [[1]])]
    with pytest.raises(PackingError, match="'w' of sample 2"):
        PackedCollator()(samples)


def test_padded_samples_are_refused():
    with pytest.raises(PackingError, match="sample 0 has zeros"):
        PackedCollator()([{"input_ids": [1, 0], "attention_mask": [1, 0]}])


@every_model
@every_attention
@pytest.mark.parametrize("options", [{}, {"align": 4, "pad_to_multiple": 32}])
def test_packed_logits_equal_separate_ones(name, attention, options):
    model, collate = tiny_model(name, attention).train(), PackedCollator(**options)
    samples = [*rollouts(4), {"input_ids": [3], "labels": [3], "index": 4, "loss_tokens": 0}]
    batch = collate(samples)
    for sample, logits in zip(samples, collate.split(model(**batch).logits, batch), strict=True):
        alone = model(torch.tensor([sample["input_ids"]])).logits[0]
        torch.testing.assert_close(logits, alone, atol=2e-5, rtol=1e-4)
    assert check_isolation(model, collate) is True
    assert model.training


@pytest.mark.filterwarnings("ignore:Bloom")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_check_isolation_finds_a_model_that_leaks(dtype):
    assert check_isolation(tiny_model("bloom", "eager").to(dtype)) is False
    assert check_isolation(tiny_model().to(dtype)) is True


@pytest.mark.filterwarnings("ignore:Bloom")
@pytest.mark.parametrize(("name", "isolated"), [("bloom", False), ("mixtral", True)])
def test_check_isolation_tells_a_faint_leak_from_rounding(name, isolated):
    model = tiny_model(name, "eager", initializer_range=0.02)
    with torch.autocast("cpu", torch.bfloat16):
        assert check_isolation(model) is isolated
    with torch.inference_mode():
        assert check_isolation(model.requires_grad_(False)) is isolated
    assert check_isolation(model.bfloat16()) is isolated
    assert all(parameter.grad is None for parameter in model.parameters())


def test_check_isolation_refuses_a_model_that_pools_the_row():
    model = AutoModelForSequenceClassification.from_config(tiny_model().config)
    with pytest.raises(PackingError, match="base_model"):
        check_isolation(model)
    assert check_isolation(model.base_model)


@every_model
@pytest.mark.parametrize("samples", [[], [[]], [[7], [8]]])
def test_nothing_to_learn_gives_zero_loss_and_gradients(name, samples):
    model = tiny_model(name)
    loss = model(**PackedCollator()(samples)).loss
    loss.backward()
    assert loss == 0
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_a_dummy_row_has_the_named_fields():
    batch = PackedCollator(
        pad_to_multiple=4, token_fields=["a"], response_fields=["b"], sample_fields=["c"]
    )([])
    assert [batch[name].tolist() for name in "abc"] == [[[0] * 4], [[0] * 4], []]
    for by in ("token", "sample"):
        assert sum_loss(torch.full((1, 4), torch.nan), batch["a"], batch, by) == 0


def test_tail_padding_stays_within_the_models_positions():
    assert tiny_model("gpt2")(**PackedCollator(pad_to_multiple=2048)([[5, 6, 7]])).loss > 0


def test_one_label_a_sample():
    samples = [{"input_ids": [1, 2], "labels": 1}, {"input_ids": [3], "labels": 0}]
    assert PackedCollator(sample_fields=["labels"])(samples)["labels"].tolist() == [1, 0]


def test_all_tensors_end_up_on_one_device():
    device = "cuda" if torch.cuda.is_available() else "meta"
    samples = [{"input_ids": [1, 2, 3], "old": torch.ones(3, device=device), "reward": 1.0}]
    batch = PackedCollator(align=2)(samples)
    assert {value.device.type for value in batch.values() if torch.is_tensor(value)} == {device}


def test_check_isolation_needs_none_of_a_subclasss_fields():
    class Weighted(PackedCollator):
        def __call__(self, samples):
            return {**super().__call__(samples), "total": sum(s["weight"] for s in samples)}

    assert check_isolation(tiny_model(), Weighted(align=4, fixed_shape=(8, 1)), row_length=64)


def test_check_isolation_says_why():
    with pytest.warns(UserWarning, match="attention lets packed samples see each other"):
        assert not check_isolation(tiny_model("bloom", "eager"))
    with pytest.warns(UserWarning, match="carries state.*padded=True"):
        assert not check_isolation(tiny_model("mamba", "eager"))
    chunked = tiny_model("llama4_text", attention_chunk_size=64, floor_scale=64)
    assert check_isolation(chunked)
    with pytest.warns(UserWarning, match="far along a row of 100.*positions"):
        assert not check_isolation(chunked, row_length=100)
    assert check_isolation(chunked, row_length=60)
    assert check_isolation(tiny_model(), row_length=1000)


def test_a_sample_with_no_loss_is_left_out_of_the_mean():
    counted = [0] + [1] * 15
    batch = PackedCollator()([{"input_ids": [1, 2], "mask": [0, n]} for n in counted])
    (scale,) = PackedBatchSampler([2] * 16, 32, loss_tokens=counted).loss_scales("sample")
    assert sum_loss(torch.ones(1, 32), batch["mask"], batch, "sample") * scale == pytest.approx(1)


@pytest.mark.parametrize("form", [list, torch.tensor])
@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_default_labels_follow_a_mask(name, form):
    samples = [{"input_ids": form([5, 6, 7]), name: form(m)} for m in ([0, 0, 1], [1, 1, 0])]
    batch = PackedCollator(align=4)(samples)
    assert batch["labels"].tolist() == [[-100, -100, 7, -100, -100, 6, -100, -100]]
    assert batch["input_ids"].tolist() == [[5, 6, 7, 0] * 2]
    response = PackedCollator(response_fields=name)([{**samples[0], name: form([1])}])
    assert response["labels"].tolist() == [[-100, -100, 7]]
    own = PackedCollator()([{**samples[0], "labels": [5, 6, 7]}])
    assert own["labels"].tolist() == [[-100, 6, 7]]


def test_shifted_labels_give_the_unpadded_loss():
    model, collate = tiny_model(), PackedCollator(align=8)
    samples = [{name: each[name] for name in ("input_ids", "labels")} for each in rollouts(4)]
    shifted = [
        {"input_ids": s["input_ids"], "shift_labels": [*s["labels"][1:], -100]} for s in samples
    ]
    torch.testing.assert_close(model(**collate(shifted)).loss, model(**collate(samples)).loss)
    assert model(**collate([{"input_ids": [5, 6], "shift_labels": [-100] * 2}])).loss == 0
    assert "num_items_in_batch" not in collate([{"input_ids": [5], "shift_labels": [6]}])


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_batch_moves_in_every_usual_way(monkeypatch):
    samples = [{"input_ids": [5], "text": "a", "box": torch.ones(n)} for n in (1, 2)]
    collate = PackedCollator(sample_fields="box")
    (from_worker,) = DataLoader(samples, 2, collate_fn=collate, num_workers=1)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    batches = collate(samples), from_worker, pin_memory(from_worker), from_worker.to("cpu")
    for batch in (*batches, pickle.loads(pickle.dumps(collate(samples)))):
        for moved in (
            batch.to("meta"),
            {name: value.to("meta", non_blocking=True) for name, value in batch.items()},
            dict(zip(batch, [value.to("meta") for value in batch.values()], strict=True)),
            send_to_device(batch, "meta"),
            move_data_to_device(batch, "meta"),
        ):
            given = {**moved}
            assert given["input_ids"].is_meta and given["box"][1].is_meta
            assert (type(given["max_length_q"]), given["text"]) == (int, ["a", "a"])
            assert given["use_cache"] is False


@given(
    st.lists(st.lists(st.sampled_from([-100, 0, 7, 2**40]), max_size=4), max_size=4),
    st.sampled_from([list, lambda row: torch.tensor(row, dtype=torch.long)]),
    st.booleans(),
)
def test_the_row_is_the_samples_end_to_end(rows, form, labelled):
    samples = [{"input_ids": form(row)} for row in rows]
    if labelled:
        samples = [{**s, "labels": form(row[::-1])} for s, row in zip(samples, rows, strict=True)]
    batch = PackedCollator()(samples)
    assert [torch.as_tensor(each["input_ids"]).tolist() for each in samples] == rows
    assert batch["seq_lengths"].tolist() == list(map(len, rows))
    rows = [row for row in rows if row]
    labels = [[-100, *(row[::-1] if labelled else row)[1:]] for row in rows]
    assert ("num_items_in_batch" in batch) == all(set(row) == {-100} for row in labels)
    expected = {
        "input_ids": rows or [[0, 0]],  # a dummy row
        "labels": labels or [[-100, -100]],
        "position_ids": [range(len(row)) for row in rows or [[0, 0]]],
    }
    for name, parts in expected.items():
        assert torch.equal(batch[name], torch.tensor([list(itertools.chain(*parts))])), name
