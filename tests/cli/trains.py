"""A script for `packing run --capacity 150`. Its last trainer cannot be packed."""

import tempfile
import warnings

import transformers

from packing.torch import PackedTrainerMixin, pack_trainer, packing_stats
from tests.support.architectures import small
from tests.support.models import rollouts, tiny_model
from tests.support.trainers import SETTINGS, plain, sft


class Overrides(transformers.Trainer):
    def train(self):
        return super().train()


class OwnLoop(transformers.Trainer):
    def train(self):
        self.current_gradient_accumulation_steps = 1
        for batch in self.get_train_dataloader():
            self.training_step(self.model, batch)


class Mixed(PackedTrainerMixin, transformers.Trainer):
    pass


warnings.filterwarnings("error", ".*keeps its own micro-batches")
with tempfile.TemporaryDirectory() as folder:
    for make, kind in ((sft, None), (plain, Overrides)):
        trainer = make(small("qwen2"), folder, kind, max_steps=1)
        for _ in range(2):
            trainer.train()
            assert trainer.state.log_history[0]["packing/saved_share"] > 0.2
            assert trainer._packer.run.capacity == 150

    trainer = plain(small("qwen2"), folder, OwnLoop)
    trainer.train()
    assert packing_stats(trainer)["saved_tokens"] > 0

    trainer = pack_trainer(sft(small("qwen2"), folder, max_steps=1), share_prefixes=False)
    trainer.train()
    assert packing_stats(trainer)["computed_tokens"] == packing_stats(trainer)["real_tokens"]

    arguments = transformers.TrainingArguments(folder, **SETTINGS, max_steps=1)
    rows = [{"input_ids": each["input_ids"]} for each in rollouts(16)]
    trainer = Mixed(small("qwen2"), arguments, train_dataset=rows, capacity=64)
    trainer.train()
    assert type(trainer) is Mixed

    print("only the last is left")
    plain(tiny_model("bloom", "eager"), folder).train()
