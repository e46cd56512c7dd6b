import pytest
import torch
from torch._dynamo.testing import CompileCounter
from transformers import TrainingArguments

from packing import PackingError, layout
from packing.torch import PackedBatchSampler, PackedCollator, enable_packing
from tests.support.models import lengths_of, rollouts, tiny_model
from tests.torch.distributed.two_ranks import PackedTrainer
from tests.torch.trainers.test_mixin import QUIET

SAMPLES = rollouts(21)


@pytest.mark.parametrize(
    ("lengths", "offsets"),
    [([], [0, 8, 8, 8]), ([3], [0, 4, 8, 8]), ([4, 4], [0, 4, 8, 8]), ([1, 0], [0, 2, 2, 8])],
)
def test_every_layout_has_one_shape(lengths, offsets):
    row = layout(lengths, align=2, fixed_shape=(8, 2))
    assert (row.cu_seqlens_padded.tolist(), row.max_seqlen) == (offsets, 8)
    assert len(row.position_ids) == len(row.seq_idx) == 8
    assert len(row.token_indices) == row.cu_seqlens[-1] == sum(lengths)


@pytest.mark.parametrize(
    ("lengths", "shape", "message"),
    [
        ([9], (8, 2), "a row of 10 tokens and 1 samples passes"),
        ([1, 1, 1], (8, 2), "3 samples passes"),
        ([], 8, r"give \(capacity, max_items\)"),
        ([], (9, 2), "give a multiple of 2"),
    ],
)
def test_what_does_not_fit_is_refused(lengths, shape, message):
    with pytest.raises(PackingError, match=message):
        layout(lengths, align=2, pad_to_multiple=2, fixed_shape=shape)


def test_one_compiled_graph_serves_an_epoch():
    model, counter = tiny_model(), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=False)
    collator = PackedCollator(
        fixed_shape=(64, 6), sample_fields=["index", "loss_tokens"], token_fields=["labels"]
    )
    sampler = PackedBatchSampler(lengths_of(SAMPLES), 64, max_items=6)
    for indices in [*sampler, []]:
        samples = [SAMPLES[i] for i in indices]
        batch, plain = collator(samples), PackedCollator()(samples)
        output = compiled(**batch)
        torch.testing.assert_close(output.loss, model(**plain).loss)
        assert [len(each) for each in collator.split(output.logits, batch)] == lengths_of(samples)
        assert batch["index"].tolist() == indices + [0] * (6 - len(indices))
    assert counter.frame_count == 1


def test_a_packing_model_takes_such_rows():
    batch = PackedCollator(fixed_shape=(64, 6))(SAMPLES[:2])
    torch.testing.assert_close(
        enable_packing(tiny_model())(**batch).loss, tiny_model()(**batch).loss
    )


def test_the_trainer_plans_for_the_shape(tmp_path):
    arguments = TrainingArguments(tmp_path, num_train_epochs=1, save_strategy="no", **QUIET)
    collator = PackedCollator(fixed_shape=(64, 2))
    trainer = PackedTrainer(tiny_model(), arguments, collator, train_dataset=SAMPLES, capacity=70)
    trainer.seen = []
    assert trainer.train().global_step == 11
    assert trainer.evaluate(SAMPLES)["eval_loss"] > 0
