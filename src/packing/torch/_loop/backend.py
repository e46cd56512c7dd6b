"""What a loop's model is wrapped in: its ranks, its device and its backward pass.

The user gives only the model. DDP, FSDP and DeepSpeed each know their own process group, and each
has its own way to hold a reduction back until the step's last backward pass.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from packing._core.errors import bad_argument
from packing.torch._distributed.exchange import Group, Ranks
from packing.torch._model.core.inspection import outermost
from packing.torch._model.core.sharding import (
    defers_gradients,
    find_ddp,
    is_deepspeed,
    is_fsdp,
    is_fsdp1,
    is_sharded,
)
from packing.torch._step.backend import reaching, synchronising

Backward = Callable[[Tensor], object]


def ranks_of(model: Any, group: Group) -> Ranks:
    """Those of `group`, or else those that the model's wrapper spans, or else this one alone."""
    device = _device_of(model)
    group = group or _group_of(model)
    if group is None:
        return Ranks(1, 0, device)
    found = Ranks.of(group)
    return Ranks(found.count, found.rank, device, group)


def _group_of(model: Any) -> Any:
    if ddp := find_ddp(model):
        return ddp.process_group
    if is_deepspeed(model):
        return model.data_parallel_group
    root: Any = next(filter(is_fsdp, model.modules()), None)
    if root is None:
        return None
    if is_fsdp1(root):  # under hybrid sharding, its own group holds only one replica
        is_hybrid = "HYBRID" in root.sharding_strategy.name
        return dist.group.WORLD if is_hybrid else root.process_group
    meshes = {weight.device_mesh for weight in model.parameters() if hasattr(weight, "device_mesh")}
    if len(meshes) == 1 and (mesh := meshes.pop()):
        if mesh.ndim == 1:
            return mesh.get_group()
        if mesh.size() == dist.get_world_size() and "tp" not in (mesh.mesh_dim_names or ()):
            return dist.group.WORLD
    raise bad_argument(
        "group", "cannot be told from the model's mesh", "pass the ranks that hold different rows"
    )


def _device_of(model: Any) -> torch.device:
    """Where its inputs go. A sharded model may keep its weights on the CPU between calls."""
    weight = outermost(model).get_input_embeddings().weight
    uses_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    if is_sharded(model) and weight.is_cpu and uses_cuda:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if weight.is_meta else torch.device(weight.device)


class LoopBackend:
    """One call's backward passes. Together they act as the one pass of a plain loop.

    Within the loop's own `no_sync`, the last pass reduces nothing either. FSDP reduces after every
    pass, as it does by default, so that no layer keeps a whole gradient.
    """

    holds_graphs = True

    def __init__(self, model: Any, backward: Backward | None, device: torch.device) -> None:
        self._engine = model if is_deepspeed(model) else None
        self._ddp = find_ddp(model)
        self._device = device
        self._backward = backward or (model.backward if self._engine else Tensor.backward)
        self.steps_in_backward = self._engine is not None
        self.is_collective = is_sharded(model) or self._engine is not None
        self.is_deferred = defers_gradients(model)

    def unsynced(self) -> contextlib.AbstractContextManager[object]:
        return self._ddp.no_sync() if self._ddp else contextlib.nullcontext()

    def backward(self, loss: Tensor, *, syncs: bool, weights: Collection[Tensor] = ()) -> None:
        ddp = self._ddp
        # A static graph counts each weight's gradients between two reductions.
        if ddp and not self.is_deferred and (syncs or ddp.static_graph):
            loss = synchronising(ddp, reaching(loss, weights))
        with self._at_boundary(syncs), torch.autocast(self._device.type, enabled=False):
            self._backward(loss)

    @contextlib.contextmanager
    def _at_boundary(self, syncs: bool) -> Iterator[None]:
        """DeepSpeed counts a step's passes, and must take only our last for the loop's own."""
        engine = self._engine
        if engine is None or syncs:
            yield
            return
        before = engine._is_gradient_accumulation_boundary
        engine.set_gradient_accumulation_boundary(False)
        try:
            yield
        finally:
            engine.set_gradient_accumulation_boundary(before)
