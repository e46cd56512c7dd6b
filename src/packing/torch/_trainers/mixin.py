"""`PackedTrainerMixin`. transformers is not imported until it is used."""

import copy
import functools
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from packing import OversizeError, PackingError
from packing._core.errors import with_context
from packing._core.inputs import whole_number
from packing.torch._data.accelerate import without_sharding
from packing.torch._data.collator import PackedCollator
from packing.torch._data.fields import IGNORED
from packing.torch._data.images import find_rope_index
from packing.torch._data.sampler import PackedBatchSampler
from packing.torch._trainers.evaluation import by_sample, padded_rows
from packing.torch._trainers.resuming import Timeline, load_position, save_position
from packing.torch._trainers.validation import (
    capped,
    fitted,
    measure,
    padding_settings,
    vet_model,
    vet_sharing,
)


class PackedTrainerMixin:
    """Makes a `Trainer` pack its batches: `class Mine(PackedTrainerMixin, Trainer)`.

    `data_collator` defaults to a `PackedCollator`, and training keeps all of the dataset's columns.
    The loss is the mean over a whole step's labels. Evaluation gets one padded row a sample.
    Resuming serves the samples that are left, under any cap and number of ranks.

    Args:
        capacity: the most tokens in a batch. The lengths come from the prepared dataset.
        batch_sampler: in place of `capacity`, for the sampler's other options.
        check: try at the start whether the model keeps packed samples apart.
    """

    args: Any
    state: Any
    model: Any
    accelerator: Any
    train_dataset: Any
    eval_dataset: Any
    data_collator: Any
    lr_scheduler: Any
    is_in_train: bool

    def __init__(
        self,
        *args: Any,
        batch_sampler: PackedBatchSampler | None = None,
        capacity: int | None = None,
        check: bool = True,
        **kwargs: Any,
    ) -> None:
        if (batch_sampler is None) == (capacity is None):
            raise PackingError("give the trainer either capacity or batch_sampler")
        settings = args[1] if len(args) > 1 else kwargs.get("args")
        has_collator = (args[2] if len(args) > 2 else kwargs.get("data_collator")) is not None
        for name in ("packing", "padding_free"):
            if getattr(settings, name, False) and not has_collator:
                raise PackingError(f"the mixin packs the batches itself; set {name}=False")
        if len(args) > 2 and args[2] is None:
            args = (*args[:2], PackedCollator(), *args[3:])
        elif len(args) < 3 and kwargs.get("data_collator") is None:
            kwargs["data_collator"] = PackedCollator()
        self._capacity = 0 if capacity is None else whole_number(capacity, "capacity")
        self._given_sampler, self._unchecked = batch_sampler, check
        self._fitted: tuple[Any, PackedBatchSampler] | None = None
        self._timeline: Timeline | None = None
        self._served = (0, 0)  # the epoch, and how many of its batches
        self._weight_a_label: Any = None
        self._logged = ""
        super().__init__(*args, **kwargs)
        if isinstance(self.data_collator, PackedCollator) and find_rope_index(self.model):
            self.data_collator = copy.copy(self.data_collator)
            self.data_collator._vision_positions = True
        names = [type(module).__name__ for module in self.model.modules()]
        if any(name.endswith(("ForTokenClassification", "ForMaskedLM")) for name in names):
            # These take the step's count of labels, and give a batch's mean all the same.
            self.model_accepts_loss_kwargs = False

    @property
    def _trainer(self) -> Any:
        return super()

    @property
    def batch_sampler(self) -> PackedBatchSampler:
        """The sampler in use. It is not the one given if the real lengths or padding differ."""
        if self._fitted is None or self._fitted[0] is not self.train_dataset:
            if self._given_sampler is None:
                try:
                    sampler = self._new_sampler()
                except OversizeError as error:
                    advice = "raise it, or give a batch_sampler with oversize='alone' or 'drop'"
                    raise with_context(error, advice=advice) from None
            else:
                sampler = fitted(self._given_sampler, self.train_dataset, self.data_collator)
            self._fitted = self.train_dataset, sampler
        return self._fitted[1]

    @batch_sampler.setter
    def batch_sampler(self, sampler: PackedBatchSampler) -> None:
        self._given_sampler, self._fitted = sampler, None

    def _new_sampler(self) -> PackedBatchSampler:
        lengths = measure(self.train_dataset, at_any_cost=True)
        if lengths is None:
            raise PackingError(
                "train_dataset has no input_ids to measure; tokenize it. For a trainer that makes "
                "its own batches, such as DPOTrainer, use enable_packing in place of the mixin"
            )
        settings: dict[str, Any] = {"capacity": self._capacity}
        if isinstance(self.data_collator, PackedCollator):
            settings = padding_settings(self.data_collator, self._capacity)
        return PackedBatchSampler(
            lengths,
            num_replicas=self.accelerator.num_processes,
            rank=self.accelerator.process_index,
            seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
            multiple_of=self.args.gradient_accumulation_steps,
            shortfall="empty",
            **settings,
        )

    def get_train_dataloader(self) -> Any:
        if self.args.n_gpu > 1:
            raise PackingError(
                f"Trainer would divide a packed row among {self.args.n_gpu} GPUs; start one "
                "process a GPU with torchrun, or show it one GPU with CUDA_VISIBLE_DEVICES"
            )
        if self.batch_sampler._tree is not None:
            vet_sharing(self.model, self.data_collator)
        collator = self.data_collator
        if self.batch_sampler._settings.get("padded") and not isinstance(collator, PackedCollator):
            collator = self._trainer._get_collator_with_removed_columns(collator, "training")
        loader = DataLoader(
            self.train_dataset,
            batch_sampler=self.batch_sampler,
            collate_fn=capped(collator, self.batch_sampler, self.train_dataset),
            num_workers=self.args.dataloader_num_workers,
            pin_memory=self.args.dataloader_pin_memory,
            persistent_workers=self.args.dataloader_persistent_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
        )
        prepared = without_sharding(self.accelerator, loader, self._trainer.get_tp_size())
        if self._unchecked and isinstance(self.data_collator, PackedCollator):
            vet_model(self.model, self.data_collator, self.batch_sampler.plan.capacity)
            self._unchecked = False
        return prepared

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(eval_dataset, str):
            dataset = self.eval_dataset[eval_dataset]
        return self._unpacked(self._trainer.get_eval_dataloader, dataset, eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._unpacked(self._trainer.get_test_dataloader, test_dataset, test_dataset)

    def _unpacked(self, make_loader: Callable[[Any], Any], dataset: Any, argument: Any) -> Any:
        collator, own = self.data_collator, self.eval_dataset
        if not isinstance(collator, PackedCollator):
            return make_loader(argument)
        samples = by_sample(dataset, collator)
        self.data_collator = functools.partial(padded_rows, collator)
        try:
            if not isinstance(argument, str):
                return make_loader(samples)
            self.eval_dataset = {argument: samples}  # Trainer keeps loaders under their names
            return make_loader(argument)
        finally:
            self.data_collator, self.eval_dataset = collator, own

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, labels = self._trainer.get_batch_samples(*args, **kwargs)
        epoch, served = self._served
        now = self.batch_sampler.epoch
        self._served = now, served * (epoch == now) + len(batches)
        self._weight_a_label = None
        if labels is not None:  # a step with no labels would divide by zero
            return batches, labels.clamp(min=1) if torch.is_tensor(labels) else max(labels, 1)
        counts = [self._count_labels(batch) for batch in batches]
        if counts and counts[0] is not None and not getattr(self, "loss_is_scaled_for_ga", False):
            # The model gives each batch's mean, and Trainer would take the mean of those.
            own = torch.stack(counts).sum()
            a_rank = self.accelerator.gather(own.to(self.args.device)).float().mean()
            self._weight_a_label = len(batches) / a_rank.clamp(min=1e-9)
        return batches, labels

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        labels = self._count_labels(inputs) if model.training else None
        result = self._trainer.compute_loss(model, inputs, *args, **kwargs)
        if labels is None:
            return result
        loss = result[0] if isinstance(result, tuple) else result
        # With no labels it is NaN, or a router's loss on a dummy row.
        loss = loss.where(labels.to(loss.device) > 0, 0)
        if self._weight_a_label is not None:
            loss = loss * labels * self._weight_a_label
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def _count_labels(self, batch: Any) -> Any:
        """The labels that count in a batch of one a token, or None for any other batch."""
        labels = batch.get("labels")
        if not torch.is_tensor(labels) or labels.ndim != 2 or labels.is_floating_point():
            return None
        shift = int(getattr(self, "_loss_shifts_labels", True))
        return (labels[:, shift:] != IGNORED).sum()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        self._correct_epoch()
        if logs.keys() & {"loss", "train_loss"} and self._logged != self.batch_sampler.fingerprint:
            plan = self.batch_sampler.plan  # once for each epoch's plan
            logs.update({f"packing/{name}": value for name, value in plan.metrics().items()})
            self._logged = plan.fingerprint
        self._trainer.log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        self._trainer.save_model(output_dir, *args, **kwargs)
        self._correct_epoch()
        if output_dir and self.is_in_train and self.args.should_save:
            accumulation = self.args.gradient_accumulation_steps
            save_position(Path(output_dir), self.batch_sampler, self._served[1], accumulation)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        from transformers.trainer_utils import get_last_checkpoint

        folder, sampler = resume_from_checkpoint, self.batch_sampler
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        self._timeline, self._served, self._logged = None, (0, 0), ""
        if folder:
            self._timeline, position = load_position(
                Path(folder), sampler, self._given_sampler, self.args
            )
            self._served = sampler.epoch, position
        elif sampler._start or sampler._epoch.skipped:  # left over from an earlier call
            sampler._begin(0)
        hooks = ("_init_training_state", "_run_epoch")
        if self._timeline and not all(hasattr(self._trainer, hook) for hook in hooks):
            raise PackingError(
                f"{folder} was saved under another plan, which this version of transformers "
                "cannot go on from; resume with the same ranks, cap, seed and accumulation, or "
                "install transformers 5.27"
            )
        return self._trainer.train(resume_from_checkpoint, *args, **kwargs)

    # Trainer finds its place, its end and its learning rate by dividing the step by an epoch's
    # steps. Under another plan, the methods below put the timeline in place of that.

    def _correct_epoch(self) -> None:
        if self._timeline and self._timeline.epoch == self.batch_sampler.epoch:
            self.state.epoch = self._timeline.epochs_at(self.state.global_step)

    def set_initial_training_values(self, args: Any, *rest: Any, **kwargs: Any) -> Any:
        epochs, *between, steps = self._trainer.set_initial_training_values(args, *rest, **kwargs)
        if self._timeline and args.max_steps > 0:
            epochs = math.ceil(self._timeline.epochs_at(steps))
        elif self._timeline:
            steps = self._timeline.step_at(args.num_train_epochs)
        return epochs, *between, steps

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        timeline = self._timeline
        if timeline is None or self.args.max_steps > 0:
            return self._trainer.create_scheduler(num_training_steps, *args, **kwargs)
        if self.lr_scheduler is not None:
            warnings.warn(
                f"under the new plan training ends at step {num_training_steps:,}; make sure that "
                "your own learning-rate scheduler does too",
                stacklevel=2,
            )
            return self.lr_scheduler
        pace = timeline.steps_an_epoch
        whole = math.ceil(self.args.num_train_epochs * pace)
        scheduler = self._trainer.create_scheduler(whole, *args, **kwargs)
        if hasattr(scheduler, "lr_lambdas"):
            scheduler.lr_lambdas = [
                lambda step, rate=rate: rate(timeline.epochs_at(step) * pace)
                for rate in scheduler.lr_lambdas
            ]
        return scheduler

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        place = self._trainer._init_training_state(*args, **kwargs)
        return (self._timeline.epoch, 0) if self._timeline else place

    def _run_epoch(self, **arguments: Any) -> Any:
        if self._timeline and self._timeline.epoch == arguments["epoch"]:
            arguments["steps_in_epoch"] = self._timeline.batches_left
            arguments["num_update_steps_per_epoch"] = self._timeline.steps_left
        return self._trainer._run_epoch(**arguments)
