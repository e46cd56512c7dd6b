"""Collectives that also work with no process group, and that leave no rank waiting."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from packing import PackingError
from packing.torch._distributed.ranks import has_group

Result = TypeVar("Result")


def size_and_rank(group: Any) -> tuple[int, int]:
    if not has_group():
        return 1, 0
    if dist.get_rank(group) < 0:
        raise PackingError(f"rank {dist.get_rank()} is not in the group; only its ranks may call")
    return dist.get_world_size(group), dist.get_rank(group)


def all_gather(value: Any, group: Any) -> list[Any]:
    values = [value] * size_and_rank(group)[0]
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


def on_all_ranks(step: Callable[[], Result], group: Any) -> Result:
    """Run `step` on every rank. If it raises on any, raise on all, so that none is left waiting."""
    try:
        result, failure = step(), None
    except Exception as error:
        failure = error
    # The library's own errors travel as they are; another might not unpickle.
    report = failure
    if failure is not None and not isinstance(failure, PackingError):
        report = PackingError(f"rank {size_and_rank(group)[1]} failed: {failure!r}")
    for each in all_gather(report, group):
        if each is not None:
            raise each from (None if failure is report else failure)
    return result


def largest(number: int, group: Any) -> int:
    """The maximum over the group's ranks."""
    if size_and_rank(group)[0] == 1:
        return number
    on_cpu = "gloo" in dist.get_backend(group)
    shared = torch.tensor(
        [number], device="cpu" if on_cpu else torch.accelerator.current_accelerator()
    )
    dist.all_reduce(shared, op=dist.ReduceOp.MAX, group=group)
    return int(shared)
