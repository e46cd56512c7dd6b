"""Which rank this process is, and whether Accelerate is about to divide its batches again."""

import os
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from packing import PackingError
from packing._core.inputs import whole_number

_SHARDED_TWICE = (
    "accelerator.prepare would shard this sampler's batches a second time, and lose or repeat "
    "some; use packing.torch.prepare_loader(accelerator, loader)"
)


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_rank(num_replicas: int | None, rank: int | None) -> tuple[int, int | None]:
    """The number of replicas, and the rank if it can be known yet."""
    own: int | None
    if has_group():
        world, own = dist.get_world_size(), dist.get_rank()
    else:
        # Most launchers set these before the process group exists.
        world = int(os.environ.get("WORLD_SIZE") or 1)
        own = int(os.environ["RANK"]) if os.environ.get("RANK") else None
    replicas = world if num_replicas is None else whole_number(num_replicas, "num_replicas")
    if rank is not None:
        return replicas, whole_number(rank, "rank", 0, replicas - 1)
    if replicas not in (1, world):
        raise PackingError(f"num_replicas is {replicas} in a world of {world}; give rank as well")
    return replicas, 0 if replicas == 1 else own


def _accelerate_frames() -> Iterator[dict[str, Any]]:
    """The variables of the calls into Accelerate that are under way, innermost first."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] == "accelerate":
            yield frame.f_locals
        frame = frame.f_back


def vet_preparing(replicas: int, batches: int) -> bool | None:
    """If Accelerate is preparing a loader, raise unless that is safe. None if it is not."""
    for names in _accelerate_frames():
        if {"num_processes", "dispatch_batches"} <= names.keys():
            parts = names["num_processes"]
            if parts != 1 and (replicas > 1 or names["dispatch_batches"] or batches % parts):
                raise PackingError(_SHARDED_TWICE)
            return True
    return None


def refuse_unvetted() -> None:
    """So that a change in Accelerate makes the guard refuse too much, never too little."""
    callers = (names.get("self") for names in _accelerate_frames())
    if (
        has_group()
        and dist.get_world_size() > 1
        and any(hasattr(c, "batch_sampler") for c in callers)
    ):
        raise PackingError(_SHARDED_TWICE)
