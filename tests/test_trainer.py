"""`Trainer` and Accelerate in one process. `two_ranks.py` has the rest."""

import itertools

import pytest
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from packing import PackingError
from packing.torch import PackedBatchSampler, prepare_loader
from tests.models import lengths_of, rollouts, tiny_model
from tests.two_ranks import PackedTrainer

SAMPLES = rollouts(21)


def make_trainer(folder, capacity=50, seed=0, samples=SAMPLES, **settings):
    arguments = TrainingArguments(
        folder, use_cpu=True, num_train_epochs=2, save_steps=1, report_to="none", **settings
    )
    sampler = PackedBatchSampler(lengths_of(SAMPLES), capacity, seed=seed)
    trainer = PackedTrainer(tiny_model(), arguments, train_dataset=samples, batch_sampler=sampler)
    trainer.seen = []
    return trainer


def test_a_checkpoint_from_another_plan_is_refused(tmp_path):
    whole = make_trainer(tmp_path)
    whole.train()
    steps = len(whole.batch_sampler)
    for other in ({"capacity": 40}, {"seed": 1}, {"gradient_accumulation_steps": 2}):
        with pytest.raises(PackingError, match="ignore_data_skip"):
            make_trainer(tmp_path, **other).train(f"{tmp_path}/checkpoint-{steps + 2}")
    with pytest.raises(PackingError, match="another plan"):
        make_trainer(tmp_path, capacity=40).train(resume_from_checkpoint=True)
    for step, skip in ((steps, {}), (steps + 2, {"ignore_data_skip": True})):
        resumed = make_trainer(tmp_path / "other", seed=1, **skip)
        resumed.train(f"{tmp_path}/checkpoint-{step}")
        served = list(itertools.chain(*resumed.seen))
        assert len(served) == len(set(served))
        assert len(resumed.seen) == 2 * steps - step


def test_the_dataset_must_match_the_sampler(tmp_path):
    with pytest.raises(PackingError, match="40 rows, but batch_sampler has 21"):
        make_trainer(tmp_path, samples=rollouts(40)).train()


@pytest.mark.parametrize("by_accelerate", [False, True])
def test_a_loop_that_stops_at_the_last_batch_ends_the_pass(by_accelerate):
    sampler = PackedBatchSampler(lengths_of(SAMPLES), 50)
    next(iter(sampler))
    sampler.load_state_dict(sampler.state_dict())
    loader = DataLoader(range(21), batch_sampler=sampler, collate_fn=list)
    prepared = prepare_loader(Accelerator(cpu=True), loader)
    for epoch in range(3):
        batches = prepared if by_accelerate else sampler.track(loader)
        pairs = list(zip(sampler.loss_scales("sample"), batches, strict=False))
        assert len(pairs) == len(sampler) - (epoch == 0)
        assert all(scale == 1 / len(batch) for scale, batch in pairs)
        assert sampler.epoch == epoch * by_accelerate
