"""With default settings, a `Trainer` on packed rows trains and logs as one on padded batches."""

import itertools
import math

import datasets
import peft
import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

from packing import PackingError
from packing.datasets import pack_dataset
from packing.torch import (
    PackedBatchSampler,
    PackedCollator,
    PackedTrainerMixin,
    enable_packing,
    packing_stats,
)
from packing.torch._model.core.inspection import transformers_is_before
from tests.support.architectures import small
from tests.support.models import rollouts, tiny_model, tiny_tokenizer
from tests.torch.distributed.two_ranks import PackedTrainer
from tests.torch.trainers.test_mixin import EVEN, ONE_STEP, QUIET, joined, rates

pytestmark = pytest.mark.versions

SAMPLES = [{name: each[name] for name in ("input_ids", "labels")} for each in rollouts(8)]


class Packed(PackedTrainerMixin, Trainer):
    pass


class PackedSFT(PackedTrainerMixin, SFTTrainer):
    pass


def one_step(folder, **settings):
    return TrainingArguments(folder, **QUIET, **ONE_STEP, **settings)


def check_weights(trainer, plain):
    trainer.train()
    plain.train()
    weights = trainer.model.state_dict(), plain.model.state_dict()
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)


def padded(folder, model, samples=SAMPLES):
    return Trainer(model, one_step(folder), DataCollatorForSeq2Seq(tiny_tokenizer()), samples)


@pytest.fixture
def unpackable(monkeypatch):
    """A model that keeps samples apart by itself, and that `enable_packing` refuses."""

    def refuse(*_):
        raise PackingError("planted")

    monkeypatch.setattr("packing.torch._model.core.inspection.refuse_by_structure", refuse)


@pytest.mark.parametrize("field", ["completion_mask", "shift_labels"])
def test_masks_and_shifted_labels_count_in_training_and_evaluation(tmp_path, field):
    def convert(labels):
        return [*labels[1:], -100] if field == "shift_labels" else [n != -100 for n in labels]

    rows = [{"input_ids": each["input_ids"], field: convert(each["labels"])} for each in SAMPLES]
    arguments = one_step(tmp_path, gradient_accumulation_steps=4)
    trainer = Packed(tiny_model(), arguments, PackedCollator(align=8), rows, capacity=64)
    plain = padded(tmp_path, tiny_model())
    losses = trainer.evaluate(rows)["eval_loss"], plain.evaluate(SAMPLES)["eval_loss"]
    assert math.isclose(*losses, rel_tol=1e-5)
    check_weights(trainer, plain)
    assert packing_stats(trainer.model)["real_tokens"] > 0


def with_router():
    return tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)


def test_the_routers_loss_leaves_out_the_padding(tmp_path):
    collator = PackedCollator(align=8, pad_to_multiple=256)
    trainer = Packed(with_router(), one_step(tmp_path), collator, SAMPLES, capacity=256)
    check_weights(trainer, padded(tmp_path, with_router()))


def test_a_router_that_cannot_be_told_of_the_padding(tmp_path, unpackable):
    arguments = one_step(tmp_path)
    with pytest.raises(PackingError, match=r"router's loss.*without align"):
        Packed(with_router(), arguments, PackedCollator(align=8), SAMPLES, capacity=256).train()
    trainer = Packed(with_router(), arguments, None, SAMPLES, capacity=256)
    check_weights(trainer, padded(tmp_path, with_router()))


@pytest.mark.parametrize("packs", [True, False])
def test_neftune_is_as_loud(tmp_path, request, packs):
    packs or request.getfixturevalue("unpackable")
    model, noise = tiny_model(), []

    def listen(_, inputs):
        if model.training:
            noise.append((inputs[0] - model.model.embed_tokens.weight[5]).abs().max().item())

    model.model.layers[0].register_forward_pre_hook(listen)
    Packed(model, one_step(tmp_path, neftune_noise_alpha=5), None, EVEN, capacity=640).train()
    assert noise == [pytest.approx(5 / math.sqrt(16 * 16), rel=0.01)]


def test_the_logged_figures(tmp_path):
    def logged(kind, collator=None, accumulation=1, **options):
        arguments = SFTConfig(
            tmp_path,
            bf16=False,
            logging_steps=1,
            gradient_accumulation_steps=accumulation,
            include_num_input_tokens_seen="non_padding",
            **QUIET,
            **ONE_STEP,
        )
        rows = datasets.Dataset.from_list(SAMPLES)
        trainer = kind(tiny_model(), arguments, collator, rows, None, tiny_tokenizer(), **options)
        trainer.train()
        names = "loss", "entropy", "mean_token_accuracy", "num_tokens", "num_input_tokens_seen"
        return {name: trainer.state.log_history[0][name] for name in names}

    ours = logged(PackedSFT, PackedCollator(align=8, pad_token_id=3), 6, capacity=40)
    assert ours == pytest.approx(logged(SFTTrainer), rel=1e-5)


@pytest.mark.parametrize(
    "label",
    [
        lambda at: {"labels": at % 2},
        lambda at: {"label": at % 2},
        lambda at: {"labels": [at % 2 / 1, 1.0]},
    ],
)
def test_a_classifier_scores_each_sample(tmp_path, label):
    def model():
        config = tiny_model(pad_token_id=0).config
        return AutoModelForSequenceClassification.from_config(config)

    rows = [
        {"input_ids": [n or 1 for n in each["input_ids"]], **label(at)}
        for at, each in enumerate(SAMPLES)
    ]
    arguments = one_step(tmp_path, gradient_accumulation_steps=3)
    trainer = Packed(model(), arguments, None, rows, capacity=64)
    plain = Trainer(model(), one_step(tmp_path), None, rows, None, tiny_tokenizer())
    check_weights(trainer, plain)
    torch.testing.assert_close(trainer.predict(rows)[:2], plain.predict(rows)[:2])


def test_a_token_classifier_keeps_its_first_labels(tmp_path):
    def model():
        return small("qwen2", AutoModelForTokenClassification, classifier_dropout=0.0)

    rows = [{**each, "labels": [n % 2 for n in each["input_ids"]]} for each in SAMPLES]
    arguments = one_step(tmp_path, gradient_accumulation_steps=3)
    check_weights(
        Packed(model(), arguments, None, rows, capacity=64), padded(tmp_path, model(), rows)
    )


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_a_soft_prompt_is_refused_for_collated_rows(tmp_path, kind):
    def model():
        return peft.get_peft_model(tiny_model(), kind(task_type="CAUSAL_LM", num_virtual_tokens=2))

    with pytest.raises(PackingError, match="soft prompt"):
        Packed(model(), one_step(tmp_path), None, SAMPLES, capacity=64).train()
    with pytest.raises(PackingError, match="would not be kept apart"):
        enable_packing(model())(**PackedCollator()(SAMPLES))
    sampler = PackedBatchSampler([len(each["input_ids"]) for each in SAMPLES], 999, padded=True)
    collator = DataCollatorForSeq2Seq(tiny_tokenizer())
    trainer = Packed(model(), one_step(tmp_path), collator, SAMPLES, batch_sampler=sampler)
    check_weights(trainer, padded(tmp_path, model()))


def test_sharing_stays_on_and_a_new_model_is_packed_too(tmp_path):
    model = enable_packing(tiny_model(), share_prefixes=True)
    Packed(model, one_step(tmp_path), None, EVEN, capacity=64).train()
    assert packing_stats(model)["computed_tokens"] == 16
    trainer = Packed(
        None, one_step(tmp_path), None, EVEN, model_init=lambda: tiny_model(), capacity=64
    )
    trainer.train()
    assert packing_stats(trainer.model)["computed_tokens"] == 64


@pytest.mark.filterwarnings("ignore:Bloom")
@pytest.mark.parametrize(
    ("name", "ever_runs", "message"),
    [("bloom", True, "see each other"), ("bloom", False, "check=False"), ("llama", True, None)],
)
def test_a_trial_that_cannot_run_yet_runs_at_the_first_step(tmp_path, name, ever_runs, message):
    model = tiny_model(name, "eager")
    trainer = Packed(model, one_step(tmp_path), None, SAMPLES, capacity=64)

    def not_loaded(*_):
        if not model.training and not (ever_runs and trainer.optimizer):
            raise RuntimeError("'weight' must be 2-D")

    model.get_input_embeddings().register_forward_pre_hook(not_loaded)
    if message is None:
        assert trainer.train().global_step == 1
        return
    with pytest.raises(PackingError, match=message):
        trainer.train()
    torch.testing.assert_close(model.state_dict(), tiny_model(name, "eager").state_dict())
    assert Packed(model, trainer.args, None, SAMPLES, capacity=64, check=False).train().global_step


def test_running_out_of_memory_lowers_the_cap(tmp_path):
    class Small(PackedTrainer):
        def training_step(self, model, inputs, *rest):
            if inputs["input_ids"].numel() > 90:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, *rest)

    arguments = TrainingArguments(
        tmp_path, auto_find_batch_size=True, num_train_epochs=1, save_strategy="no", **QUIET
    )
    trainer = Small(tiny_model(), arguments, None, EVEN, capacity=128)
    trainer.seen = []
    trainer.train()
    assert trainer.batch_sampler.plan.capacity == 80
    assert sorted(joined(trainer.seen)) == list(range(40))


def cosine(done):
    return (1 + math.cos(math.pi * done)) / 2


SCHEDULERS = {
    "stateful": CosineAnnealingLR,
    "closure": lambda optimizer, steps: LambdaLR(optimizer, lambda at: cosine(at / steps)),
}


def scheduled(folder, capacity, make):
    class Own(PackedTrainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = make(self.optimizer, num_training_steps)
            return self.lr_scheduler

    settings = {"num_train_epochs": 1, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-3}
    arguments = TrainingArguments(folder, **settings, **QUIET)
    trainer = Own(tiny_model(), arguments, None, EVEN[:24], capacity=capacity)
    trainer.seen = []
    return trainer


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_subclasss_scheduler_follows_the_data_through_two_other_caps(tmp_path, kind):
    checkpoint, sizes = None, []
    for capacity, step in ((64, 2), (32, 4), (96, None)):
        trainer = scheduled(tmp_path / str(capacity), capacity, SCHEDULERS[kind])
        trainer.train(checkpoint)
        shares = [done / 24 for done in itertools.accumulate(map(len, sizes + trainer.seen))]
        if kind == "stateful":  # it moves by the first run's six steps
            shares = [int(6 * share + 1e-6) / 6 for share in shares]
        assert rates(trainer) == pytest.approx([1e-3 * cosine(x) for x in [0, *shares[:-1]]])
        checkpoint = f"{trainer.args.output_dir}/checkpoint-{step}"
        sizes = (sizes + trainer.seen)[:step]


def test_a_scheduler_that_cannot_follow_is_refused(tmp_path):
    def for_steps(steps):
        return lambda optimizer, _: SCHEDULERS["closure"](optimizer, steps)

    scheduled(tmp_path, 64, for_steps(6)).train()
    resumed = scheduled(tmp_path / "again", 32, for_steps(10))
    with pytest.raises(PackingError, match=r"cannot follow.*max_steps"):
        resumed.train(f"{tmp_path}/checkpoint-2")
    resumed.args.max_steps = 10
    resumed.train(f"{tmp_path}/checkpoint-2")
    assert (len(joined(resumed.seen)), min(rates(resumed)) > 0) == (16, True)


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.skipif(transformers_is_before(5, 10), reason="its Trainer counts first labels too")
def test_packed_rows_under_a_plain_trainer(tmp_path, has_mask):
    tokens = [[11, 12, 13], [21, 22], [31, 32, 33, 34], [41]]
    samples = [{"input_ids": each, "labels": each} for each in tokens]
    rows = datasets.Dataset.from_list(samples)
    if has_mask:
        rows = rows.add_column("attention_mask", [[1] * len(each) for each in tokens])
    packed = pack_dataset(rows, 5, progress=False)
    for collator in (None, PackedCollator()):
        trainer = Trainer(tiny_model(), one_step(tmp_path), collator, packed)
        check_weights(trainer, padded(tmp_path, tiny_model(), samples))
    with pytest.raises(ValueError, match="attention_mask"):  # the default collator now pads
        Trainer(tiny_model(), one_step(tmp_path), None, packed, None, tiny_tokenizer()).train()


def test_padded_samples_are_not_packed():
    rows = datasets.Dataset.from_dict(
        {"input_ids": [[5], [6, 0], [7]], "attention_mask": [[1], [1, 0], [1]]}
    )
    with pytest.raises(PackingError, match="row 1 of 'attention_mask' has zeros"):
        pack_dataset(rows, 4)
    assert len(pack_dataset(rows.select([0, 2]), 4)) == 1
    assert len(pack_dataset(rows.remove_columns("attention_mask"), 4)) == 1


def test_the_routers_loss_in_a_loop_of_ones_own():
    model, padding = enable_packing(with_router()), PackedCollator(align=8, pad_to_multiple=256)
    losses = [model(**collate(SAMPLES)).loss for collate in (padding, PackedCollator())]
    torch.testing.assert_close(*losses)
    assert model(**padding([])).loss == 0
