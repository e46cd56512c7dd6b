"""Saves the sampler's place with a `Trainer`'s checkpoints, and goes on from it.

Trainer finds its place, its end and its learning rate by dividing the step by an epoch's steps.
Under another plan, a `Timeline` takes the place of that.
"""

import math
from pathlib import Path
from typing import Any

from packing.torch._data.fields import Fields
from packing.torch._data.sampler import cursor_of
from packing.torch._trainers.base import TrainerPart
from packing.torch._trainers.mixin.checkpoints import Timeline, load_position, save_position
from packing.torch._trainers.mixin.pacing import PacedScheduler, paced


class Resuming(TrainerPart):
    _timeline: Timeline | None = None
    lr_scheduler: object
    _served = (0, 0)  # the epoch, and how many of its batches

    def _inner_training_loop(self, batch_size: int | None = None, **kwargs: Any) -> object:
        folder = kwargs.get("resume_from_checkpoint")
        sampler = self.batch_sampler
        self._timeline = None
        self._served = (0, 0)
        cursor = cursor_of(sampler)
        cursor.done_epochs = 0
        if folder:
            self._timeline, position = load_position(
                Path(folder), sampler, self._given_sampler, self.args
            )
            self._served = sampler.epoch, position
        elif cursor.start or cursor.epoch.skipped:
            cursor.begin(0)  # the place is left over from an earlier call
        return super()._inner_training_loop(batch_size, **kwargs)

    def get_batch_samples(self, *args: object, **kwargs: object) -> tuple[list[Fields], object]:
        batches, labels = super().get_batch_samples(*args, **kwargs)
        epoch, served = self._served
        now = self.batch_sampler.epoch
        self._served = now, served * (epoch == now) + len(batches)
        return batches, labels

    def save_model(self, output_dir: str | None = None, *args: object, **kwargs: object) -> None:
        super().save_model(output_dir, *args, **kwargs)
        self._correct_epoch()
        if output_dir and self.is_in_train and self.args.should_save:
            accumulation = self.args.gradient_accumulation_steps
            pace = self._timeline.pace if self._timeline and self.args.max_steps <= 0 else None
            save_position(Path(output_dir), self.batch_sampler, self._served[1], accumulation, pace)

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        self._correct_epoch()
        super().log(logs, *args, **kwargs)

    def _correct_epoch(self) -> None:
        if self._timeline and self._timeline.epoch == self.batch_sampler.epoch:
            self.state.epoch = self._timeline.epochs_at(self.state.global_step)

    def set_initial_training_values(self, args: Any, *rest: object, **kwargs: object) -> object:
        epochs, *between, steps = super().set_initial_training_values(args, *rest, **kwargs)
        if self._timeline and args.max_steps > 0:
            epochs = math.ceil(self._timeline.epochs_at(steps))
        elif self._timeline:
            steps = self._timeline.step_at(args.num_train_epochs)
        return epochs, *between, steps

    def _prepare_for_training(self, max_steps: int, *args: object, **kwargs: object) -> object:
        """Has the scheduler made and loaded as in the first run, whoever makes it."""
        if isinstance(self.lr_scheduler, PacedScheduler):  # from an earlier call
            self.lr_scheduler = self.lr_scheduler.scheduler
        timeline = self._timeline
        if timeline is None or self.args.max_steps > 0:
            return super()._prepare_for_training(max_steps, *args, **kwargs)
        self.state.max_steps = math.ceil(self.args.num_train_epochs * timeline.pace)
        prepared = super()._prepare_for_training(self.state.max_steps, *args, **kwargs)
        self.state.max_steps = max_steps
        self.lr_scheduler = paced(self.lr_scheduler, timeline, self._created_lr_scheduler)
        return prepared

    def _init_training_state(self, *args: object, **kwargs: object) -> object:
        place = super()._init_training_state(*args, **kwargs)
        return (self._timeline.epoch, 0) if self._timeline else place

    def _run_epoch(self, **arguments: object) -> object:
        if self._timeline and self._timeline.epoch == arguments["epoch"]:
            arguments["steps_in_epoch"] = self._timeline.batches_left
            arguments["num_update_steps_per_epoch"] = self._timeline.steps_left
        return super()._run_epoch(**arguments)
