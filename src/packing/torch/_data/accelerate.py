"""`prepare_loader`, for Accelerate, which is not imported until it is used.

`accelerator.prepare` deals a loader's batches out to the ranks. Our sampler has done that already,
so a second deal would drop most of them. This keeps Accelerate's other services: moving batches to
the device, and saving the position.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, cast

from torch.optim.lr_scheduler import SequentialLR
from torch.utils.data import DataLoader

from packing import PackingError
from packing._private_names import require
from packing.torch._data.sampler import PackedBatchSampler, cursor_of

if TYPE_CHECKING:
    from accelerate import Accelerator

_BATCH_SIZE = "train_micro_batch_size_per_gpu"


def _check_ranks(accelerator: "Accelerator", sampler: PackedBatchSampler, peers: int) -> None:
    """Raise unless the sampler serves this replica, whose `peers` ranks split one model."""
    sizes = getattr(accelerator, "parallelism_config", None)
    if sizes is not None and sizes.cp_size * getattr(sizes, "sp_size", 1) > 1:
        raise PackingError(
            "Accelerate's context and sequence parallelism attend over the whole row, so packed "
            "samples would see each other; set cp_size and sp_size to 1"
        )
    peers = max(peers, 1 if sizes is None else sizes.tp_size)
    replicas = accelerator.num_processes // peers
    rank = accelerator.process_index // peers
    if (sampler.plan.ranks, sampler.rank) != (replicas, rank):
        why = f" of {peers} tensor-parallel peers" * (peers > 1)
        raise PackingError(
            f"the sampler serves rank {sampler.rank} of {sampler.num_replicas}, but this is "
            f"data-parallel rank {rank} of {replicas}{why}; make the sampler with "
            f"num_replicas={replicas}, rank={rank}"
        )


def without_sharding(accelerator: "Accelerator", loader: DataLoader[Any], peers: int = 1) -> Any:
    """Accelerate's loader around one whose sampler already serves this rank alone."""
    from accelerate.data_loader import prepare_data_loader

    sampler = cast(PackedBatchSampler, loader.batch_sampler)
    _check_ranks(accelerator, sampler, peers)
    sampler._is_prepared = True
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    if plugin and plugin.deepspeed_config.get(_BATCH_SIZE) == "auto":
        plugin.deepspeed_config[_BATCH_SIZE] = 1  # a packed batch is one row
    return prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=accelerator.device_placement,
        dispatch_batches=False,
    )


def _refuse_spent_schedulers(accelerator: "Accelerator") -> None:
    """A prepared scheduler steps once for each rank, so one sized by `len(loader)` ends early."""
    ranks = accelerator.num_processes
    for prepared in accelerator._schedulers if ranks > 1 else ():
        steps_for_each_rank = getattr(prepared, "step_with_optimizer", False)
        if steps_for_each_rank and not prepared.split_batches and _is_spent(prepared.scheduler):
            raise PackingError(
                "the learning-rate schedule has ended, and training goes on. Accelerate steps a "
                f"prepared scheduler once for each of the {ranks} ranks, while len(loader) counts "
                "one rank's batches; give it accelerator.num_processes times the steps"
            )


def _is_spent(scheduler: Any) -> bool:
    """Whether it has been stepped past the end that it was made for."""
    if phases := getattr(scheduler, "_schedulers", None):
        # `SequentialLR` runs its phases in turn, and `ChainedScheduler` all at once.
        is_sequential = isinstance(scheduler, SequentialLR)
        return _is_spent(phases[-1]) if is_sequential else all(map(_is_spent, phases))
    step = getattr(scheduler, "last_epoch", 0)
    if rates := getattr(scheduler, "lr_lambdas", None):
        settings = getattr(rates[0], "keywords", {})  # transformers makes it a partial
        end = settings.get("num_training_steps")
        if "num_stable_steps" in settings:
            end = sum(settings[f"num_{phase}_steps"] for phase in ("warmup", "stable", "decay"))
        is_zero = step > 1 and rates[0](step - 1) <= 0 and rates[0](step) <= 0
        has_begun = is_zero and any(rates[0](earlier) > 0 for earlier in range(step))
        return bool(has_begun if end is None else step > end)
    # `LinearLR` is also used to warm up, and then its end is not the schedule's.
    decays = getattr(scheduler, "end_factor", 0) < getattr(scheduler, "start_factor", 1)
    has_end = decays and not hasattr(scheduler, "factor")
    end = getattr(scheduler, "T_max", getattr(scheduler, "total_iters", None) if has_end else None)
    return end is not None and bool(step > end)


class _PreparedLoader:
    def __init__(
        self, accelerator: "Accelerator", prepared: Any, sampler: PackedBatchSampler
    ) -> None:
        self._accelerator = accelerator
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
        # The last loop stopped at its last batch, or the state was saved there.
        cursor = cursor_of(self.batch_sampler)
        if cursor.is_done:
            return iter(())
        if cursor.tracked_to_end or cursor.loaded_at_end:
            self.set_epoch(cursor.number + 1)
        return self._batches(self.batch_sampler.track(self._prepared))

    def _batches(self, tracked: Iterator[Any]) -> Iterator[Any]:
        # Accelerate sets the sampler's epoch from this counter, over any state just loaded.
        epoch = self._prepared.iteration = self.batch_sampler.epoch
        for batch in tracked:
            _refuse_spent_schedulers(self._accelerator)
            yield batch
        self.set_epoch(epoch + 1)


def prepare_loader(accelerator: "Accelerator", loader: DataLoader[Any]) -> _PreparedLoader:
    """In place of `accelerator.prepare(loader)`, which would shard the batches a second time.

    Batches arrive on the accelerator's device, and each full pass moves on to the next epoch.
    `accelerator.save_state` and `load_state` save and restore the position.

    `len()` counts one rank's batches even before this call, while a prepared learning-rate
    scheduler steps once for each rank: give it `accelerator.num_processes` times the steps.
    The loader raises if such a scheduler ends before training does.
    """
    if not isinstance(loader.batch_sampler, PackedBatchSampler):
        raise PackingError("prepare_loader needs a DataLoader(batch_sampler=PackedBatchSampler)")
    require("prepare_loader")
    accelerator.register_for_checkpointing(loader.batch_sampler)
    return _PreparedLoader(accelerator, without_sharding(accelerator, loader), loader.batch_sampler)
