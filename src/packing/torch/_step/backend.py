"""What a step needs of a framework: a backward pass that may or may not be the step's last.

A step makes more backward passes than the framework knows of, and only the last one may reduce the
gradients over the ranks. Each adapter says how its framework does that, in a `Backend`.
"""

import contextlib
from collections.abc import Collection
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from packing.torch._model.core.answering import answering
from packing.torch._model.core.patching import overriding


class Backend(Protocol):
    """A framework's way to accumulate gradients.

    Attributes:
        is_collective: all ranks must make the same backward passes, as under FSDP and ZeRO.
        holds_graphs: a graph may live from one of the framework's micro-batches to the next.
        steps_in_backward: the last backward pass steps the optimizer, as under DeepSpeed.
    """

    is_collective: bool
    holds_graphs: bool
    steps_in_backward: bool

    def unsynced(self) -> contextlib.AbstractContextManager[object]:
        """Stands around every pass but the last backward one, as DDP's `no_sync` does."""

    def backward(self, loss: Tensor, *, syncs: bool, weights: Collection[Tensor] = ()) -> None:
        """With `syncs`, it also reduces the gradients of `weights`, which it may not reach."""


def forget_passes(engine: nn.Module) -> None:
    """ZeRO-3 fetches weights ahead in the order of the last pass, which a check must not set."""
    optimizer = getattr(engine, "optimizer", None)
    if zero := getattr(optimizer, "parameter_offload", None):
        zero.empty_partition_cache()
        if not (coordinator := zero.get_param_coordinator()).is_invalid_trace():
            coordinator._invalidate_trace()


def reaching(loss: Tensor, weights: Collection[Tensor]) -> Tensor:
    """`loss`, with a gradient of zero for `weights`. Only what a pass reaches is reduced."""
    for weight in weights:
        loss = loss + weight.flatten()[:0].sum().to(loss)
    return loss


def synchronising(ddp: DistributedDataParallel, loss: Tensor) -> Tensor:
    """`loss` as DDP's own output, since DDP decides in the forward pass whether to reduce."""
    passing_through = answering([ddp.module], lambda _, given: given)
    with overriding(ddp, require_backward_grad_sync=True), passing_through, torch.enable_grad():
        found: Tensor = ddp(loss)
    return found
