"""Models whose weights are sharded, and how to call one outside its training loop."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from packing import PackingError
from packing.torch._model.core.inspection import outermost


class CannotRun(PackingError):
    """The untouched model fails, so there is nothing to compare with."""


def is_fsdp(module: Module) -> bool:
    kinds = {kind.__name__ for kind in type(module).__mro__}
    return bool(kinds & {"FSDPModule", "FullyShardedDataParallel"})


def is_fsdp1(module: Module) -> bool:
    """Whether it is a wrapper, where FSDP2 changes the module itself."""
    return type(module).__name__ == "FullyShardedDataParallel"


def is_sharded(model: Module) -> bool:
    by_deepspeed = any(hasattr(parameter, "ds_id") for parameter in model.parameters())
    return by_deepspeed or any(hasattr(m, "_is_fsdp_managed_module") for m in model.modules())


def runs_in_pieces(module: Module) -> bool:
    """Not if each call of it gathers weights, since ranks would make different numbers of calls."""
    by_deepspeed = any(hasattr(each, "ds_id") for each in module.parameters())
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
