"""Finds out whether a user's hooks only watch a model, or act on what passes through it.

A hook that logs is harmless. One that returns a new tensor, writes to its argument or changes that
tensor's gradient is a part of the model. To tell them apart, we wrap each hook for the length of a
block, and see what it does.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from packing.torch._model.checks.snapshot import checksum
from packing.torch._model.core.foreign import (
    BACKWARD_HOOKS,
    FORWARD_HOOKS,
    HookTable,
    foreign_in,
    gradient_hooks,
    hook_tables,
)


@dataclass
class HookEffects:
    """What foreign hooks have done in a block."""

    replaced_values: bool = False
    replaced_gradients: bool = False
    hooked_gradients: bool = False  # what those hooks do shows only in a backward pass
    wrote_in_place: bool = False

    @property
    def any(self) -> bool:
        return any(astuple(self))


@contextlib.contextmanager
def watching_hooks(model: nn.Module, *, mutes: bool = False) -> Iterator[HookEffects]:
    """Notes the effects of the model's foreign hooks. With `mutes`, what they return is ignored."""
    effects = HookEffects()

    def spy(effect: str, hook: Callable[..., Any], *arguments: Any) -> Any:
        tensors = list(filter(torch.is_tensor, tree_leaves(arguments)))
        contents = list(map(_contents, tensors))
        known_hooks = {key for tensor in tensors for key in tensor._backward_hooks or ()}
        result = hook(*arguments)
        effects.wrote_in_place |= contents != list(map(_contents, tensors))
        for table in filter(None, (tensor._backward_hooks for tensor in tensors)):
            for key in table.keys() - known_hooks:  # it has hooked this tensor's gradient
                effects.hooked_gradients = True
                table[key] = _Spy(spy, "replaced_gradients", table[key])
                known_hooks.add(key)
        if result is not None and not any(result is argument for argument in arguments):
            setattr(effects, effect, True)
        return None if mutes else result

    modules = list(model.modules())
    with contextlib.ExitStack() as stack:
        for effect, kinds in (
            ("replaced_values", FORWARD_HOOKS),
            ("replaced_gradients", BACKWARD_HOOKS),
        ):
            for table in hook_tables(modules, kinds):
                for key in foreign_in(table):
                    stack.enter_context(_replaced(table, key, _Spy(spy, effect, table[key])))
        yield effects


class _Spy(functools.partial[Any]):
    @property
    def hook(self) -> Any:
        """As on torch's own wrappers, so that the user's hook is still seen to be there."""
        return getattr(self.args[1], "hook", self.args[1])


@contextlib.contextmanager
def without_gradient_hooks(model: nn.Module) -> Iterator[None]:
    """Keeps a check's gradients from a hook on a weight, which may log them or step on them."""
    with contextlib.ExitStack() as stack:
        for weight in model.parameters():
            for table, key in gradient_hooks(weight):
                stack.enter_context(_replaced(table, key, lambda _: None))
        yield


@contextlib.contextmanager
def _replaced(table: HookTable, key: int, hook: Callable[..., Any]) -> Iterator[None]:
    before = table[key]
    table[key] = hook
    try:
        yield
    finally:
        if key in table:  # a hook may remove itself
            table[key] = before


def _contents(tensor: Tensor) -> tuple[int, float]:
    """Changes when a tensor is written to. A write through `.data` leaves its version as it is."""
    version = 0 if tensor.is_inference() else tensor._version
    return version, float(checksum(tensor))
