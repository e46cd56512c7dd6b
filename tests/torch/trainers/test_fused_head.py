"""TRL's head on regrouped rows, which have more targets than any of the trainer's batches."""

import pytest
from datasets import Dataset

from packing.torch import pack_trainer
from tests.support.trainers import PROMPTS, build, check_same, peak_bytes, sft, text, weights

pytestmark = pytest.mark.versions


@pytest.mark.parametrize("words", [64, 9000])
@pytest.mark.slow_in_interpreter
def test_its_buffer_does_not_grow_with_the_targets(monkeypatch, words):
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: True, raising=False)
    rows = [{"prompt": " ".join(PROMPTS * 4), "completion": f" {text(20, 20)}"} for _ in range(16)]
    settings = {"given": {"train_dataset": Dataset.from_list(rows)}, "max_length": None}
    settings |= {"changes": {"vocab_size": words}, "gradient_accumulation_steps": 8}
    ours, theirs = pack_trainer(build(sft, **settings)), build(sft, **settings)
    start = weights(theirs)
    assert peak_bytes(ours) <= peak_bytes(theirs)
    check_same(ours, theirs, start)
