"""Models whose weights are sharded, and how to call one outside its training loop.

Under FSDP and DeepSpeed's ZeRO-3, each layer gathers its weights from all ranks as it runs. So
every rank must make the same calls, in the same order, or they hang.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from packing import PackingError
from packing.torch._model.core.inspection import outermost
from packing.torch._model.core.patching import overriding


class CannotRun(PackingError):
    """The untouched model fails, so there is nothing to compare with."""


def is_fsdp(module: Module) -> bool:
    kinds = {kind.__name__ for kind in type(module).__mro__}
    return bool(kinds & {"FSDPModule", "FullyShardedDataParallel"})


def is_fsdp1(module: Module) -> bool:
    """Whether it is a wrapper, where FSDP2 changes the module itself."""
    return type(module).__name__ == "FullyShardedDataParallel"


def is_deepspeed(model: Module) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__)


def find_ddp(model: Module) -> DistributedDataParallel | None:
    inner = getattr(model, "_orig_mod", model)
    return inner if isinstance(inner, DistributedDataParallel) else None


def is_sharded(model: Module) -> bool:
    by_deepspeed = any(hasattr(parameter, "ds_id") for parameter in model.parameters())
    return by_deepspeed or any(
        hasattr(module, "_is_fsdp_managed_module") for module in model.modules()
    )


def local(tensor: Tensor) -> Tensor:
    """This rank's part of it."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def defers_gradients(model: Module) -> bool:
    """Whether the model is within DDP's or FSDP's `no_sync`."""
    if ddp := find_ddp(model):
        return not ddp.require_backward_grad_sync
    return not all(getattr(holder, names[0]) for holder, names in _reduction_switches(model))


@contextlib.contextmanager
def reducing_gradients(model: Module) -> Iterator[None]:
    """Undoes FSDP's `no_sync` for the block, so that no layer keeps a whole gradient."""
    with contextlib.ExitStack() as stack:
        for holder, names in _reduction_switches(model):
            stack.enter_context(overriding(holder, **dict.fromkeys(names, True)))
        yield


def _reduction_switches(model: Module) -> Iterator[tuple[object, tuple[str, ...]]]:
    """The attributes that FSDP's `no_sync` turns off, and the objects that hold them."""
    for module in filter(is_fsdp, model.modules()):
        if is_fsdp1(module):
            yield module, ("_sync_gradients",)
            continue
        state = module._get_fsdp_state()  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None)  # older releases have only one
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            yield group, ("reduce_grads", "all_reduce_grads")


def runs_in_pieces(module: Module) -> bool:
    """Not if each call of it gathers weights, since ranks would make different numbers of calls."""
    by_deepspeed = any(hasattr(weight, "ds_id") for weight in module.parameters())
    return not by_deepspeed and not any(map(is_fsdp, list(module.modules())[1:]))


@contextlib.contextmanager
def entry_point(model: Module, otherwise: Module) -> Iterator[Any]:
    """The module to call: FSDP's root, which must come first and is reset afterwards."""
    root: Any = next(filter(is_fsdp, model.modules()), None)
    if root is None or not any(module is outermost(model) for module in root.modules()):
        if is_sharded(model):
            raise CannotRun("its weights are sharded, and the outermost wrapper was not given")
        yield otherwise
        return
    try:
        yield root
    finally:
        if hasattr(root, "reset_iter_state"):
            root.reset_iter_state()
        elif is_fsdp1(root):  # an error leaves it in the middle of a pass
            root.training_state = type(root.training_state).IDLE
        for module in root.modules():
            if is_fsdp(module) and hasattr(type(module), "reshard"):
                module.reshard()
