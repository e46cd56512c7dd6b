"""Which rank this process is, with or without a process group."""

import os

import torch.distributed as dist

from packing import PackingError
from packing._core.inputs import whole_number


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_rank(num_replicas: int | None, rank: int | None) -> tuple[int, int | None]:
    """The number of replicas, and the rank if it can be known yet."""
    own: int | None
    if has_group():
        world = dist.get_world_size()
        own = dist.get_rank()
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
