"""`Trainer` and Accelerate in one process. `two_ranks.py` has the rest."""

import itertools
import json
import math

import datasets
import pytest
import torch
from accelerate import Accelerator, ParallelismConfig
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForTokenClassification,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

from packing import PackingError, PrefixTree
from packing.datasets import pack_dataset
from packing.torch import (
    PackedBatchSampler,
    PackedCollator,
    PackedTrainerMixin,
    enable_packing,
    packing_stats,
    prepare_loader,
)
from tests.support.models import lengths_of, rollouts, tiny_model, tiny_tokenizer, tiny_vision_model
from tests.torch.distributed.two_ranks import PackedTrainer

pytestmark = pytest.mark.versions

SAMPLES = rollouts(21)
EVEN = [{"input_ids": [5] * 16, "index": index} for index in range(40)]
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
ONE_STEP = {
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 1.0,
    "max_grad_norm": 0,
    "save_strategy": "no",
}


def make_trainer(
    folder, capacity=50, seed=0, samples=SAMPLES, model=None, collator=None, **settings
):
    settings = {"num_train_epochs": 2, "save_steps": 1, "logging_steps": 1, **QUIET, **settings}
    trainer = PackedTrainer(
        model or tiny_model(),
        TrainingArguments(folder, **settings),
        collator,
        train_dataset=samples,
        batch_sampler=PackedBatchSampler(lengths_of(samples), capacity, seed=seed),
    )
    trainer.seen = []
    return trainer


def joined(batches):
    return list(itertools.chain(*batches))


def rates(trainer):
    return [entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    trainer = make_trainer(tmp_path_factory.mktemp("first"), 64, samples=EVEN)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    "other",
    [
        {"capacity": 128},
        {"capacity": 80},
        {"capacity": 32},
        {"capacity": 64, "seed": 1},
        {"capacity": 64, "gradient_accumulation_steps": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize("step", [6, 10, 13])
def test_resuming_under_another_plan(first_run, tmp_path, other, step):
    resumed = make_trainer(tmp_path, samples=EVEN, **other)
    resumed.train(f"{first_run.args.output_dir}/checkpoint-{step}")
    served = joined(first_run.seen[:step] + resumed.seen)
    assert [sorted(served[:40]), sorted(served[40:])] == [list(range(40))] * 2
    state = resumed.state
    assert (state.global_step, state.epoch) == (state.max_steps, 2)
    assert state.global_step == len(rates(resumed))
    assert rates(resumed)[: step + 1] == pytest.approx(rates(first_run)[: step + 1])
    assert all(a > b > 0 for a, b in itertools.pairwise(rates(resumed)))
    assert resumed.lr_scheduler.get_last_lr()[0] == pytest.approx(0)


def test_a_resumed_run_resumes_exactly_and_under_a_third_plan(first_run, tmp_path):
    second = make_trainer(tmp_path, 32, samples=EVEN)
    second.train(f"{first_run.args.output_dir}/checkpoint-6")
    for step in (9, 17):
        again = make_trainer(tmp_path / "again", 32, samples=EVEN)
        again.train(f"{tmp_path}/checkpoint-{step}")
        assert again.seen == second.seen[step - 6 :]
        assert rates(again) == pytest.approx(rates(second))
    third = make_trainer(tmp_path / "third", 112, samples=EVEN)
    third.train(f"{tmp_path}/checkpoint-9")
    served = joined(first_run.seen[:6] + second.seen[:3] + third.seen)
    assert [sorted(served[:40]), sorted(served[40:])] == [list(range(40))] * 2


@pytest.mark.parametrize("capacity", [32, 64, 128])
def test_ignore_data_skip_begins_the_epoch_again_and_skips_nothing(first_run, tmp_path, capacity):
    resumed = make_trainer(tmp_path, capacity, samples=EVEN, ignore_data_skip=True)
    resumed.train(f"{first_run.args.output_dir}/checkpoint-6")
    assert sorted(joined(resumed.seen)) == sorted([*range(40)] * 2)


def test_max_steps_stays_the_budget(first_run, tmp_path):
    resumed = make_trainer(tmp_path, 128, samples=EVEN, max_steps=18)
    resumed.train(f"{first_run.args.output_dir}/checkpoint-6")
    assert (resumed.state.global_step, len(joined(resumed.seen))) == (18, 16 + 80)


def test_checkpoints_that_cannot_be_followed(first_run, tmp_path):
    with pytest.raises(PackingError, match=r"other lengths.*ignore_data_skip"):
        make_trainer(tmp_path).train(f"{first_run.args.output_dir}/checkpoint-6")
    plain = make_trainer(tmp_path, max_steps=1)
    plain.train()
    saved = tmp_path / "checkpoint-1" / "packed_sampler.json"
    plain.batch_sampler.load_state_dict(json.loads(saved.read_text()))
    assert sorted(joined([*plain.seen, *plain.batch_sampler])) == list(range(21))
    saved.unlink()
    with pytest.raises(PackingError, match=r"no packed_sampler\.json"):
        make_trainer(tmp_path).train(True)
    resumed = make_trainer(tmp_path, samples=EVEN, ignore_data_skip=True)
    resumed.train(True)
    assert len(joined(resumed.seen)) == 80


class Watched(PackedTrainerMixin, SFTTrainer):
    def training_step(self, model, inputs, *rest):
        self.seen += inputs["seq_lengths"].tolist()
        assert inputs["input_ids"].numel() <= 64
        return super().training_step(model, inputs, *rest)


@pytest.mark.parametrize("given", ["capacity", "batch_sampler"])
def test_lengths_come_from_the_prepared_dataset(tmp_path, given):
    lengths = [60] * 10 + [4] * 40
    data = datasets.Dataset.from_dict({"text": [" ".join(["7"] * n) for n in lengths]})
    trainer = Watched(
        tiny_model(),
        SFTConfig(tmp_path, bf16=False, num_train_epochs=1, shuffle_dataset=True, **QUIET),
        train_dataset=data,
        processing_class=tiny_tokenizer(),
        **{given: 64 if given == "capacity" else PackedBatchSampler(lengths, 64)},
    )
    trainer.seen = []
    trainer.train()
    assert sorted(trainer.seen) == sorted(n + 1 for n in lengths)  # with an end token


def test_the_plan_charges_for_the_collators_padding(tmp_path):
    trainer = make_trainer(tmp_path, 50, collator=PackedCollator(align=8, pad_to_multiple=16))
    assert {batch["input_ids"].numel() for batch in trainer.get_train_dataloader()} <= {16, 32, 48}


def test_a_real_row_over_the_cap_is_refused(tmp_path):
    class Growing(torch.utils.data.Dataset):
        def __len__(self):
            return 21

        def __getitem__(self, index):
            return {"input_ids": SAMPLES[index]["input_ids"] * 2}

    trainer = make_trainer(tmp_path)
    trainer.train_dataset = Growing()
    with pytest.raises(PackingError, match="over the capacity of 50"):
        trainer.train()


def test_setups_that_cannot_be_served(tmp_path, monkeypatch):
    def refused(message, trainer):
        with pytest.raises(PackingError, match=message):
            trainer.train()

    trainer = make_trainer(tmp_path)
    trainer.train_dataset = rollouts(40)
    refused("40 rows, but batch_sampler has 21", trainer)
    trainer.train_dataset = datasets.Dataset.from_list(SAMPLES).to_iterable_dataset()
    refused("is a stream", trainer)
    trainer.train_dataset = [{"input_ids": [sample["input_ids"]]} for sample in SAMPLES]
    refused("flat sequence", trainer)
    trainer.train_dataset = SAMPLES[::-1]
    trainer.batch_sampler = PackedBatchSampler(lengths_of(SAMPLES), 50, together=range(21))
    refused("reordered.*together", trainer)
    trainer.batch_sampler = PackedBatchSampler(lengths_of(SAMPLES), 50, num_replicas=2, rank=0)
    refused("num_replicas=1, rank=0", trainer)
    refused(
        "attention lets packed samples", make_trainer(tmp_path, model=tiny_model("bloom", "eager"))
    )
    trainer = make_trainer(tmp_path)
    trainer.args._n_gpu = 2
    refused("torchrun", trainer)
    trainer = make_trainer(tmp_path)
    monkeypatch.setattr(Accelerator, "parallelism_config", ParallelismConfig(cp_size=2))
    refused("context and sequence parallelism", trainer)


@pytest.mark.parametrize("hook", ["get_batch_samples", "_run_epoch"])
def test_a_version_that_lacks_a_hook_is_refused(tmp_path, monkeypatch, hook):
    monkeypatch.delattr(Trainer, hook)  # the mixin's override stays, and would never be called
    with pytest.raises(PackingError, match=f"transformers .* has no {hook} in"):
        make_trainer(tmp_path)


def test_the_mixin_needs_a_trainer_behind_it():
    with pytest.raises(PackingError, match="derive it from a Trainer"):
        PackedTrainerMixin(capacity=50)


def weights_after_one_step(folder, make_model, samples, capacity):
    accumulation = len(PackedBatchSampler(lengths_of(samples), capacity))
    trainer = make_trainer(
        folder,
        capacity,
        samples=samples,
        model=make_model(),
        gradient_accumulation_steps=accumulation,
        **ONE_STEP,
    )
    trainer.train()
    return trainer.model.state_dict()


def token_classifier():
    config = tiny_model().config
    config.num_labels, config.classifier_dropout = 50, 0.0
    return AutoModelForTokenClassification.from_config(config)


@pytest.mark.parametrize(
    "make_model", [tiny_model, lambda: tiny_vision_model("qwen3_vl"), token_classifier]
)
def test_the_gradient_does_not_depend_on_the_split(tmp_path, make_model):
    tokens = torch.randint(5, 40, (3, 30), generator=torch.Generator().manual_seed(0)).tolist()
    samples = [
        {"input_ids": ids, "labels": [-100] * (30 - count) + ids[30 - count :], "index": count}
        for ids, count in zip(tokens, (2, 28, 0), strict=True)
    ]
    one_row, three = (
        weights_after_one_step(tmp_path, make_model, samples, cap) for cap in (90, 30)
    )
    unpacked = make_model()
    labels = torch.tensor([sample["labels"] for sample in samples])
    unpacked(torch.tensor(tokens), labels=labels).loss.backward()
    torch.optim.SGD(unpacked.parameters(), lr=1).step()
    for weights in (one_row, three):
        torch.testing.assert_close(weights, unpacked.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_step_with_no_labels_changes_nothing(tmp_path, name):
    model = tiny_model(name)
    model.config.output_router_logits = name == "mixtral"
    samples = [{"input_ids": [5, 6], "labels": [-100] * 2, "index": 0}]
    trainer = make_trainer(
        tmp_path, samples=samples, model=model, logging_nan_inf_filter=False, **ONE_STEP
    )
    assert trainer.train().training_loss == 0
    torch.testing.assert_close(model.state_dict(), tiny_model(name).state_dict(), atol=0, rtol=0)


@pytest.fixture
def rows():
    return datasets.Dataset.from_dict({"input_ids": [[11, 12, 13], [21, 22]]})


def test_packed_rows_stay_apart_under_a_default_trainer(tmp_path, rows):
    arguments = TrainingArguments(tmp_path, **QUIET)
    trainer = Trainer(tiny_model(), arguments, PackedCollator(), pack_dataset(rows, 5))
    (batch,) = trainer.get_train_dataloader()
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]


@pytest.mark.parametrize("form", ["whole", "as released", "streamed", "named"])
def test_packed_rows_are_evaluated_by_sample(tmp_path, rows, form):
    trainer = make_trainer(tmp_path, label_names=["labels"])
    packed = pack_dataset(rows, 5, position_ids=form != "as released")
    packed = packed.to_iterable_dataset() if form == "streamed" else packed
    trainer.eval_dataset = {"a": packed} if form == "named" else packed
    loss = next(value for name, value in trainer.evaluate().items() if name.endswith("loss"))
    assert math.isclose(loss, trainer.evaluate(rows)["eval_loss"], rel_tol=1e-6)
    assert len(trainer.predict(packed).predictions) == 2


@pytest.mark.parametrize("epochs_are_set", [False, True])
def test_a_state_saved_at_the_last_batch_goes_on_with_whole_epochs(tmp_path, epochs_are_set):
    def prepared():
        accelerator = Accelerator(cpu=True)
        loader = DataLoader(range(12), batch_sampler=PackedBatchSampler([3] * 12, 9))
        return accelerator, prepare_loader(accelerator, loader)

    accelerator, loader = prepared()
    for step, _ in enumerate(loader, 1):
        if step == 4:
            accelerator.save_state(tmp_path)
    accelerator, loader = prepared()
    accelerator.load_state(tmp_path)
    for epoch in range(step // len(loader), 3):
        if epochs_are_set:
            loader.set_epoch(epoch)
        assert len(list(loader)) == 4


@pytest.mark.parametrize("by_accelerate", [False, True])
def test_a_loop_that_stops_at_the_last_batch_ends_the_pass(by_accelerate):
    sampler = PackedBatchSampler(lengths_of(SAMPLES), 50, loss_tokens=lengths_of(SAMPLES))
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


def one_step(folder, model, samples, sampler, collator=None):
    arguments = TrainingArguments(
        folder, gradient_accumulation_steps=len(sampler), **QUIET, **ONE_STEP
    )
    trainer = PackedTrainer(
        model, arguments, collator, train_dataset=samples, batch_sampler=sampler
    )
    trainer.seen = []
    trainer.train()
    return model.state_dict()


def test_a_tree_trains_as_its_lengths_do(tmp_path):
    samples = [{"input_ids": [3 + at % 3] * 20 + [10 + at] * 4, "index": at} for at in range(12)]
    tree = PrefixTree(each["input_ids"] for each in samples)
    sampler, model = PackedBatchSampler(tree, 36), enable_packing(tiny_model(), share_prefixes=True)
    plain = one_step(tmp_path, tiny_model(), samples, PackedBatchSampler(tree.lengths, 36))
    assert len(sampler) == 3
    torch.testing.assert_close(one_step(tmp_path, model, samples, sampler), plain)
    for other in (tiny_model(), enable_packing(tiny_model())):
        torch.testing.assert_close(one_step(tmp_path, other, samples, sampler), plain)
        assert packing_stats(other)["computed_tokens"] == 3 * 36
    with pytest.raises(PackingError, match=r"counts a shared prefix once.*tree\.lengths"):
        one_step(tmp_path, tiny_model("bloom", "eager"), samples, sampler)
    with pytest.raises(PackingError, match="over the capacity of 36"):
        one_step(tmp_path, model, samples[1:2] + samples[:1] + samples[2:], sampler)


@pytest.mark.parametrize("multiple_of", [1, 24])
def test_a_model_that_cannot_pack_trains_on_rectangles(tmp_path, multiple_of):
    plain, collator = tiny_model("mamba", "eager"), DataCollatorForSeq2Seq(tiny_tokenizer())
    samples = [{name: each[name] for name in ("input_ids", "labels", "index")} for each in SAMPLES]
    plain(**collator(samples)).loss.backward()
    torch.optim.SGD(plain.parameters(), 1.0).step()
    options = {"padded": True, "multiple_of": multiple_of, "shortfall": "empty"}
    sampler = PackedBatchSampler(lengths_of(samples), 60, **options)
    ours = one_step(tmp_path, tiny_model("mamba", "eager"), samples, sampler, collator)
    torch.testing.assert_close(ours, plain.state_dict(), atol=1e-4, rtol=1e-4)


def test_each_epochs_plan_is_logged(tmp_path):
    trainer = make_trainer(tmp_path, save_strategy="no")
    trainer.train()
    logged = [entry for entry in trainer.state.log_history if "packing/lockstep" in entry]
    assert [entry["packing/samples"] for entry in logged] == [21, 21]
    assert logged[1]["packing/utilization"] == trainer.batch_sampler.plan.utilization


def test_a_padding_collator_gets_only_the_models_columns(tmp_path):
    rows = [{"input_ids": s["input_ids"], "labels": s["input_ids"], "text": "a"} for s in SAMPLES]
    trainer = make_trainer(
        tmp_path, samples=rows, collator=DataCollatorForSeq2Seq(tiny_tokenizer())
    )
    trainer.batch_sampler = PackedBatchSampler(lengths_of(rows), 50, padded=True)
    assert sum(len(batch["labels"]) for batch in trainer.get_train_dataloader()) == len(rows)


def test_errors_give_a_way_out_that_the_mixin_has(tmp_path):
    class Sft(PackedTrainerMixin, SFTTrainer):
        pass

    with pytest.raises(PackingError, match="set packing=False"):
        Sft(tiny_model(), SFTConfig(tmp_path, packing=True, bf16=False, **QUIET), capacity=50)
    arguments = TrainingArguments(tmp_path, **QUIET)
    with pytest.raises(PackingError, match="give a batch_sampler with oversize"):
        PackedTrainer(tiny_model(), arguments, train_dataset=SAMPLES, capacity=2).train()


def test_rows_of_only_text_keep_a_vision_models_four_axes(tmp_path):
    samples = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
    trainer = make_trainer(tmp_path, samples=samples, model=tiny_vision_model("qwen2_5_vl"))
    assert trainer.data_collator(samples)["position_ids"].shape == (4, 1, 5)
