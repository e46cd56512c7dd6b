"""Stands in for a module's `forward` or its attention, and leaves no trace afterwards.

We patch instances and never classes, so other models in the process stay as they are. A patched
model must still be copied, pickled, compiled and wrapped by other libraries, and most of the care
here is for that.
"""

import contextlib
import copy
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from packing.torch._model.core.types import Config, Layer


@functools.cache
def argument_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    found = inspect.signature(forward).parameters.values()
    return tuple(
        parameter.name for parameter in found if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    )[1:]


def patch(module: Layer, forward: Callable[..., Any]) -> None:
    """Makes `module` call `forward(module, ...)`, which finds the old one in `_unpacked_forward`.

    Unlike a closure, a partial is copied and pickled with its module, and Accelerate rebinds it.
    """
    if "_unpacked_forward" not in vars(module):
        module._unpacked_forward = module.forward
        module._argument_names = argument_names(type(module).forward)
        module.forward = functools.partial(forward, module)
        vars(module.forward)["__wrapped__"] = module._unpacked_forward  # for its signature
        vars(module)["__getstate__"] = functools.partial(_state_of, module)


def _state_of(module: Layer) -> dict[str, Any]:
    """What to copy or to pickle."""
    state: dict[str, Any] = type(module).__getstate__(module)  # type: ignore[no-untyped-call]
    if isinstance(state.get("forward"), types.FunctionType) and "_original_forward" in state:
        state["forward"] = _InAutocast(state["forward"], state["_original_forward"])
    return state


@dataclass(frozen=True)
class _InAutocast:
    """Accelerate's closure around our `forward`, which would go on calling the original module.

    It fares as on an untouched model: a deep copy keeps autocast, and a pickle loses it.
    """

    closure: Callable[..., Any]
    beneath: Callable[..., Any]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        from accelerate.utils import convert_outputs_to_fp32

        forward = copy.deepcopy(self.beneath, memo)
        for autocast in _autocasts_in(self.closure):
            forward = convert_outputs_to_fp32(autocast(forward))
        return forward

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.beneath], 0)


def _autocasts_in(function: Any) -> Iterator[torch.autocast]:
    """Those that a chain of decorators has put around a partial."""
    while not isinstance(function, functools.partial | None):
        cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
        yield from (value for value in cells if isinstance(value, torch.autocast))
        function = getattr(function, "__wrapped__", None)


def patch_layer(layer: Layer, forward: Callable[..., Any]) -> None:
    """`patch` with a method, since `torch.compile` makes a graph for each partial that it meets.

    Each packed call does this anew. A method is pickled by its name, which must be `forward`, and
    so is lost. The `kernels` library also resets a layer's `forward` at `train()` and `eval()`.
    """
    if not _calls_ours(vars(layer).get("forward"), set()):
        layer._unpacked_forward = layer.forward
        layer.forward = types.MethodType(forward, layer)


def home_of(function: object) -> str:
    """The name of the module that defines a function, or a partial's function."""
    return str(getattr(getattr(function, "func", function), "__module__", ""))


def _is_ours(forward: object) -> bool:
    return home_of(forward).startswith("packing.")


def _calls_ours(forward: object, seen: set[int]) -> bool:
    """Whether it is ours, or another library's wrapper around ours."""
    if not callable(forward) or isinstance(forward, torch.nn.Module) or id(forward) in seen:
        return False
    if _is_ours(forward):
        return True
    seen.add(id(forward))
    inner = [getattr(forward, name, None) for name in ("__wrapped__", "func")]
    inner += [*getattr(forward, "args", ()), *getattr(forward, "keywords", {}).values()]
    inner += [cell.cell_contents for cell in getattr(forward, "__closure__", None) or ()]
    return any(_calls_ours(function, seen) for function in inner)


def unpatch(module: Any) -> None:
    """Undoes a patch, unless another library has wrapped ours since. Ours must then do nothing."""
    if _is_ours(vars(module).get("forward")):
        del module.forward
        if module._unpacked_forward != module.forward:
            module.forward = module._unpacked_forward
    if not _calls_ours(vars(module).get("forward"), set()):
        for name in ("_unpacked_forward", "_argument_names", "__getstate__"):
            vars(module).pop(name, None)


@contextlib.contextmanager
def overriding(holder: object, **attributes: object) -> Iterator[None]:
    """Gives one object these attributes of its own, for the length of the block."""
    own = vars(holder)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            own.pop(name, None)
        own.update(before)


def keeping_tensors() -> contextlib.AbstractContextManager[None]:
    """Hides a graph from activation offloading, which counts on one backward pass for each."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


@contextlib.contextmanager
def implementation(config: Config, name: str) -> Iterator[None]:
    """Sets a config's attention. The public setter would reach the vision tower's config too."""
    before = config._attn_implementation
    if before == name:  # whoever set it, perhaps in another thread, puts it back
        yield
        return
    config._attn_implementation_internal = name
    try:
        yield
    finally:
        config._attn_implementation_internal = before


@torch.compiler.disable  # type: ignore[untyped-decorator]
def close(stack: contextlib.ExitStack) -> None:
    """Closes `stack` from a frame that `torch.compile` watches."""
    stack.close()
