"""The loader that reads a sampler. Nothing tells a sampler of it, so it is found on the stack."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data.dataloader import _BaseDataLoaderIter

from packing import PackingError
from packing.torch._distributed.ranks import has_group

USE_PREPARE_LOADER = "use packing.torch.prepare_loader(accelerator, loader)"
_SHARDED_TWICE = (
    "accelerator.prepare would shard this sampler's batches a second time, and lose or repeat "
    f"some; {USE_PREPARE_LOADER}"
)


class BatchIterator:
    """Batches from a generator that gives None past their end, so that it sees every request."""

    def __init__(self, answers: Iterator[list[int] | None]) -> None:
        self._answers = answers

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> list[int]:
        if (batch := next(self._answers)) is None:
            raise StopIteration
        return batch


class Reader(NamedTuple):
    """A loader asks for `ahead` batches at once, and then for one with each that it gives out."""

    is_loader: bool = False
    ahead: int = 0
    in_order: bool = True
    by_accelerate: bool = False
    is_wrapped: bool = False  # something else reads ahead too, by an unknown count
    replays: bool = False  # it resumes by reading on from an earlier state


def _frames(*modules: str) -> Iterator[dict[str, Any]]:
    """The variables of the calls into `modules` that are under way, innermost first."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        if frame.f_globals.get("__name__", "").startswith(modules):
            yield frame.f_locals


def current_reader() -> Reader:
    """The loader whose call is under way. Raises if that does not say how it reads ahead."""
    frames = _frames("torch.utils.data.", "torchdata.", "accelerate.data_loader")
    callers = [names.get("self") for names in frames]
    loader: Any = next(
        (caller for caller in callers if isinstance(caller, _BaseDataLoaderIter)), None
    )
    if loader is None:
        return Reader()
    by_accelerate = any(type(caller).__module__.startswith("accelerate.") for caller in callers)
    try:
        if not loader._num_workers:
            return Reader(is_loader=True, by_accelerate=by_accelerate, is_wrapped=by_accelerate)
        return Reader(
            is_loader=True,
            ahead=loader._num_workers * loader._prefetch_factor,
            in_order=loader._in_order,
            by_accelerate=by_accelerate,
            is_wrapped=by_accelerate or not isinstance(loader._sampler_iter, BatchIterator),
            replays=hasattr(loader, "state_dict") and (loader._snapshot_interval or 1) > 1,
        )
    except AttributeError as error:
        raise PackingError(
            f"cannot tell how far this loader reads ahead ({error}), so a saved state could skip "
            "samples; set num_workers=0, or upgrade packing"
        ) from error


def check_preparing(replicas: int, batches: int) -> bool:
    """Whether Accelerate is preparing a loader. Raises if it would lose or repeat batches."""
    for names in _frames("accelerate."):
        if {"num_processes", "dispatch_batches"} <= names.keys():
            parts = names["num_processes"]
            if parts != 1 and (replicas > 1 or names["dispatch_batches"] or batches % parts):
                raise PackingError(_SHARDED_TWICE)
            return True
    return False


def refuse_sharding() -> None:
    """Raises under a wrapper from Accelerate, in case a change there escapes `check_preparing`."""
    is_wrapped = any(
        hasattr(names.get("self"), "batch_sampler") for names in _frames("accelerate.")
    )
    if is_wrapped and has_group() and dist.get_world_size() > 1:
        raise PackingError(_SHARDED_TWICE)
