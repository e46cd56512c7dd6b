"""`PackedTrainerMixin`: gives a `Trainer` our sampler and our collator.

Unlike `pack_trainer`, this changes the batches: each holds as many samples as fit the cap. Its base
classes mend what `Trainer` assumes of batches of one size, in the loss, in evaluation and in
checkpoints. transformers is not imported until it is used.
"""

from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from packing import PackingError
from packing._core.inputs import whole_number
from packing._private_names import require
from packing.torch._data.accelerate import without_sharding
from packing.torch._data.collator import PackedCollator
from packing.torch._data.sampler import PackedBatchSampler, config_of
from packing.torch._model.core.state import find_packing
from packing.torch._model.guard import trust
from packing.torch._trainers.mixin.evaluation import PaddedEvaluation
from packing.torch._trainers.mixin.fitting import fitted, for_model, lowered, new_sampler
from packing.torch._trainers.mixin.resuming import Resuming
from packing.torch._trainers.mixin.unpacked import AsUnpacked
from packing.torch._trainers.mixin.validation import CappedCollator, check_model, pack_model


class PackedTrainerMixin(Resuming, AsUnpacked, PaddedEvaluation):
    """Makes a `Trainer` pack its batches: `class Mine(PackedTrainerMixin, Trainer)`.

    `data_collator` defaults to a `PackedCollator`, and training keeps all of the dataset's columns.
    The model gets `enable_packing` as training begins, unless that refuses it.
    The loss is the mean over a whole step's labels. Evaluation gets one padded row per sample.
    Resuming serves the samples that are left, under any cap and number of ranks.

    Args:
        capacity: the most tokens in a batch. The lengths come from the prepared dataset.
        batch_sampler: in place of `capacity`, for the sampler's other options.
        check: try at the start whether the model keeps packed samples apart.
    """

    def __init__(
        self,
        *args: Any,
        batch_sampler: PackedBatchSampler | None = None,
        capacity: int | None = None,
        check: bool = True,
        **kwargs: object,
    ) -> None:
        from transformers import Trainer

        if not isinstance(self, Trainer):
            raise PackingError(
                "the mixin is no trainer by itself; derive it from a Trainer, as in "
                "class Mine(PackedTrainerMixin, Trainer)"
            )
        require("mixin")
        if (batch_sampler is None) == (capacity is None):
            raise PackingError("give the trainer either capacity or batch_sampler")
        settings = args[1] if len(args) > 1 else kwargs.get("args")
        has_collator = (args[2] if len(args) > 2 else kwargs.get("data_collator")) is not None
        for name in ("packing", "padding_free"):
            if getattr(settings, name, False) and not has_collator:
                raise PackingError(f"the mixin packs the batches itself; set {name}=False")
        if not has_collator and len(args) > 2:
            args = (*args[:2], PackedCollator(), *args[3:])
        elif not has_collator:
            kwargs["data_collator"] = PackedCollator()
        self._capacity = 0 if capacity is None else whole_number(capacity, "capacity")
        self._given_sampler = batch_sampler
        self._checks = check
        self._is_checked = False
        self._fitted: tuple[object, PackedBatchSampler] | None = None  # with its dataset
        self._logged = ""  # the fingerprint of the last plan that was logged
        super().__init__(*args, **kwargs)
        if isinstance(self.data_collator, PackedCollator):
            self.data_collator = for_model(self.data_collator, self.model)

    @property
    def batch_sampler(self) -> PackedBatchSampler:
        """The sampler in use. It is not the one given if the real lengths or padding differ."""
        if self._fitted is None or self._fitted[0] is not self.train_dataset:
            if self._given_sampler is None:
                sampler = new_sampler(self, self._capacity)
            else:
                sampler = fitted(self._given_sampler, self.train_dataset, self.data_collator)
            self._fitted = self.train_dataset, sampler
        return self._fitted[1]

    @batch_sampler.setter
    def batch_sampler(self, sampler: PackedBatchSampler) -> None:
        self._given_sampler = sampler
        self._fitted = None

    def get_train_dataloader(self) -> Any:
        if self.args.n_gpu > 1:
            raise PackingError(
                f"Trainer would divide a packed row among {self.args.n_gpu} GPUs; start one "
                "process per GPU with torchrun, or show it one GPU with CUDA_VISIBLE_DEVICES"
            )
        config = config_of(self.batch_sampler)
        collator = self.data_collator
        if config.options["padded"] and not isinstance(collator, PackedCollator):
            collator = super()._get_collator_with_removed_columns(collator, "training")
        loader = DataLoader(
            self.train_dataset,
            batch_sampler=self.batch_sampler,
            collate_fn=CappedCollator(collator, self.batch_sampler, self.train_dataset),
            num_workers=self.args.dataloader_num_workers,
            pin_memory=self.args.dataloader_pin_memory,
            persistent_workers=self.args.dataloader_persistent_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
        )
        prepared = without_sharding(self.accelerator, loader, super().get_tp_size())
        pack_model(self.model, self.data_collator, shares=config.tree is not None)
        self._check(self.model, can_wait=True)
        return prepared

    def _check(self, model: nn.Module, *, can_wait: bool) -> None:
        if self._checks and not self._is_checked and isinstance(self.data_collator, PackedCollator):
            capacity = self.batch_sampler.plan.capacity
            self._is_checked = check_model(model, self.data_collator, capacity, can_wait=can_wait)
        if not self._checks and find_packing(model) is None:
            trust(model)

    def training_step(self, model: nn.Module, *args: object, **kwargs: object) -> object:
        self._check(model, can_wait=False)
        return super().training_step(model, *args, **kwargs)

    def _inner_training_loop(self, batch_size: Any = None, **kwargs: Any) -> object:
        """One attempt. After running out of memory, Trainer tries a smaller `batch_size`."""
        self._logged = ""
        self._is_checked = False  # `model_init` makes a new model
        if self.args.auto_find_batch_size and batch_size < self.args.train_batch_size:
            self._fitted = None
            share = batch_size / self.args.train_batch_size
            sampler = lowered(self.batch_sampler, share, self.data_collator)
            self._fitted = self.train_dataset, sampler
        return super()._inner_training_loop(batch_size, **kwargs)

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        if logs.keys() & {"loss", "train_loss"} and self._logged != self.batch_sampler.fingerprint:
            plan = self.batch_sampler.plan  # once for each epoch's plan
            logs.update({f"packing/{name}": value for name, value in plan.metrics().items()})
            self._logged = plan.fingerprint
        super().log(logs, *args, **kwargs)
