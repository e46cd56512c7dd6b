"""Helpers for Accelerate and the transformers `Trainer`. Neither is imported until it is used."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from packing import PackingError
from packing.torch._collator import PackedCollator
from packing.torch._sampler import PackedBatchSampler


def _without_sharding(accelerator: Any, loader: DataLoader[Any]) -> Any:
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=accelerator.device_placement,
        dispatch_batches=False,
    )


class _PreparedLoader:
    def __init__(self, prepared: Any, sampler: PackedBatchSampler) -> None:
        self._prepared = prepared
        self.batch_sampler = sampler
        self.set_epoch = sampler.set_epoch
        self.state_dict = sampler.state_dict
        self.load_state_dict = sampler.load_state_dict

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        # Accelerate sets the sampler's epoch from this counter, over any state just loaded.
        epoch = self._prepared.iteration = self.batch_sampler.epoch
        yield from self.batch_sampler.track(self._prepared)
        self.batch_sampler.set_epoch(epoch + 1)


def prepare_loader(accelerator: Any, loader: DataLoader[Any]) -> _PreparedLoader:
    """In place of `accelerator.prepare(loader)`, which would shard the batches a second time.

    Batches arrive on the accelerator's device, and each full pass moves on to the next epoch.
    `accelerator.save_state` and `load_state` save and restore the position.
    """
    if not isinstance(loader.batch_sampler, PackedBatchSampler):
        raise PackingError("prepare_loader needs a DataLoader(batch_sampler=PackedBatchSampler)")
    accelerator.register_for_checkpointing(loader.batch_sampler)
    return _PreparedLoader(_without_sharding(accelerator, loader), loader.batch_sampler)


class PackedTrainerMixin:
    """Makes a `Trainer` take `batch_sampler=`: `class Mine(PackedTrainerMixin, Trainer)`.

    `data_collator` defaults to a `PackedCollator`, and training keeps all of the dataset's columns.
    `Trainer` resumes by counting steps, so it needs the same ranks, cap and seed as before.
    """

    args: Any
    accelerator: Any
    train_dataset: Any
    data_collator: Any

    def __init__(self, *args: Any, batch_sampler: PackedBatchSampler, **kwargs: Any) -> None:
        if len(args) < 3 and kwargs.get("data_collator") is None:
            kwargs["data_collator"] = PackedCollator()
        super().__init__(*args, **kwargs)
        self.batch_sampler = batch_sampler

    def get_train_dataloader(self) -> Any:
        loader = DataLoader(
            self.train_dataset,
            batch_sampler=self.batch_sampler,
            collate_fn=self.data_collator,
            num_workers=self.args.dataloader_num_workers,
            pin_memory=self.args.dataloader_pin_memory,
            persistent_workers=self.args.dataloader_persistent_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
        )
        return _without_sharding(self.accelerator, loader)
