"""`prepare_loader`, for Accelerate, which is not imported until it is used."""

from collections.abc import Iterator
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from packing import PackingError
from packing.torch._sampler import PackedBatchSampler


def without_sharding(accelerator: Any, loader: DataLoader[Any]) -> Any:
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
        self.dataset = prepared.dataset
        self.batch_sampler = sampler
        self.set_epoch = sampler.set_epoch
        self.state_dict = sampler.state_dict
        self.load_state_dict = sampler.load_state_dict

    @property
    def sampler(self) -> NoReturn:
        raise AttributeError(
            "this loader has only a batch_sampler; it needs no skip_first_batches, because "
            "accelerator.load_state restores its position"
        )

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        if self.batch_sampler._tracked_to_end:  # the last loop stopped at its last batch
            self.set_epoch(self.batch_sampler.epoch + 1)
        return self._batches(self.batch_sampler.track(self._prepared))

    def _batches(self, tracked: Iterator[Any]) -> Iterator[Any]:
        # Accelerate sets the sampler's epoch from this counter, over any state just loaded.
        epoch = self._prepared.iteration = self.batch_sampler.epoch
        yield from tracked
        self.set_epoch(epoch + 1)


def prepare_loader(accelerator: Any, loader: DataLoader[Any]) -> _PreparedLoader:
    """In place of `accelerator.prepare(loader)`, which would shard the batches a second time.

    Batches arrive on the accelerator's device, and each full pass moves on to the next epoch.
    `accelerator.save_state` and `load_state` save and restore the position.

    `len()` counts one rank's batches even before this call, while a prepared learning-rate
    scheduler steps once for each rank: give it `accelerator.num_processes` times the steps.
    """
    if not isinstance(loader.batch_sampler, PackedBatchSampler):
        raise PackingError("prepare_loader needs a DataLoader(batch_sampler=PackedBatchSampler)")
    accelerator.register_for_checkpointing(loader.batch_sampler)
    return _PreparedLoader(without_sharding(accelerator, loader), loader.batch_sampler)
