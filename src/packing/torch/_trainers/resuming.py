"""Saves the sampler's place with a `Trainer`'s checkpoints, and goes on from it.

Trainer finds its place, its end and its learning rate by dividing the step by an epoch's steps.
Under another plan, a `Timeline` takes the place of that.
"""

import math
import warnings
from pathlib import Path
from typing import Any

from packing.torch._data.sampler import cursor_of
from packing.torch._trainers.checkpoints import Timeline, load_position, save_position
from packing.torch._trainers.hooks import TrainerPart


class Resuming(TrainerPart):
    _timeline: Timeline | None = None
    _served = (0, 0)  # the epoch, and how many of its batches

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        from transformers.trainer_utils import get_last_checkpoint

        folder, sampler = resume_from_checkpoint, self.batch_sampler
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        self._timeline, self._served = None, (0, 0)
        if folder:
            self._timeline, position = load_position(
                Path(folder), sampler, self._given_sampler, self.args
            )
            self._served = sampler.epoch, position
        elif (cursor := cursor_of(sampler)).start or cursor.epoch.skipped:
            cursor.begin(0)  # the place is left over from an earlier call
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, labels = super().get_batch_samples(*args, **kwargs)
        epoch, served = self._served
        now = self.batch_sampler.epoch
        self._served = now, served * (epoch == now) + len(batches)
        return batches, labels

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        self._correct_epoch()
        if output_dir and self.is_in_train and self.args.should_save:
            accumulation = self.args.gradient_accumulation_steps
            save_position(Path(output_dir), self.batch_sampler, self._served[1], accumulation)

    def log(self, *args: Any, **kwargs: Any) -> None:
        self._correct_epoch()
        super().log(*args, **kwargs)

    def _correct_epoch(self) -> None:
        if self._timeline and self._timeline.epoch == self.batch_sampler.epoch:
            self.state.epoch = self._timeline.epochs_at(self.state.global_step)

    def set_initial_training_values(self, args: Any, *rest: Any, **kwargs: Any) -> Any:
        epochs, *between, steps = super().set_initial_training_values(args, *rest, **kwargs)
        if self._timeline and args.max_steps > 0:
            epochs = math.ceil(self._timeline.epochs_at(steps))
        elif self._timeline:
            steps = self._timeline.step_at(args.num_train_epochs)
        return epochs, *between, steps

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        timeline = self._timeline
        if timeline is None or self.args.max_steps > 0:
            return super().create_scheduler(num_training_steps, *args, **kwargs)
        if self.lr_scheduler is not None:
            warnings.warn(
                f"under the new plan training ends at step {num_training_steps:,}; make sure that "
                "your own learning-rate scheduler does too",
                stacklevel=2,
            )
            return self.lr_scheduler
        pace = timeline.steps_an_epoch
        whole = math.ceil(self.args.num_train_epochs * pace)
        scheduler = super().create_scheduler(whole, *args, **kwargs)
        if hasattr(scheduler, "lr_lambdas"):
            scheduler.lr_lambdas = [
                lambda step, rate=rate: rate(timeline.epochs_at(step) * pace)
                for rate in scheduler.lr_lambdas
            ]
        return scheduler

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        place = super()._init_training_state(*args, **kwargs)
        return (self._timeline.epoch, 0) if self._timeline else place

    def _run_epoch(self, **arguments: Any) -> Any:
        if self._timeline and self._timeline.epoch == arguments["epoch"]:
            arguments["steps_in_epoch"] = self._timeline.batches_left
            arguments["num_update_steps_per_epoch"] = self._timeline.steps_left
        return super()._run_epoch(**arguments)
