"""Tells a user's own code from that of the libraries which we are tested with.

We know nothing of what such foreign code does, so the checks are stricter wherever there is some.
"""

import functools
from collections.abc import Iterable
from types import MethodType
from typing import Any

from torch import Tensor, nn

LIBRARIES = frozenset(
    ("torch", "transformers", "trl", "peft", "accelerate", "deepspeed", "verl", "megatron")
) | {"kernels", "liger_kernel", "bitsandbytes", "fla", "packing", "builtins", "contextlib"}
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
HookTable = dict[int, Any]  # torch keeps hooks by the ids of their handles


def home(function: object) -> str:
    """The module of a callable's code. `functools.wraps` copies `__module__`, but not globals."""
    while isinstance(function, functools.partial | MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))


def is_foreign(function: object) -> bool:
    return home(function).partition(".")[0] not in LIBRARIES


def hook_tables(modules: Iterable[nn.Module], kinds: tuple[str, ...]) -> list[HookTable]:
    """Those of the modules that hold any hooks, and those that torch runs for every module."""
    tables = [vars(module)[kind] for module in modules for kind in kinds]
    tables += [getattr(nn.modules.module, f"_global{kind}") for kind in kinds]
    return [table for table in tables if table]


def foreign_in(table: HookTable) -> HookTable:
    hooks = {key: getattr(hook, "hook", hook) for key, hook in table.items()}
    return {key: hook for key, hook in hooks.items() if is_foreign(hook)}


def foreign_hooks(modules: Iterable[nn.Module]) -> HookTable:
    found = HookTable()
    for table in hook_tables(modules, FORWARD_HOOKS + BACKWARD_HOOKS):
        found.update(foreign_in(table))
    return found


def foreign_forwards(modules: Iterable[nn.Module]) -> list[Any]:
    """The `forward` of each module of a user's own, and each that a user has patched in."""
    found = []
    for module in modules:
        own = vars(module)
        forwards = type(module).forward, own.get("forward"), own.get("_unpacked_forward")
        for forward in filter(is_foreign, filter(None, forwards)):
            found.append(getattr(forward, "__func__", forward))
    return found


def has_foreign_code(*models: nn.Module) -> bool:
    """Whether any has a hook, a module or a `forward` of a user's own."""
    modules = [module for model in models for module in model.modules()]
    return bool(foreign_hooks(modules) or foreign_forwards(modules))


def gradient_hooks(weight: Tensor) -> list[tuple[HookTable, int]]:
    """The hooks on a weight's gradient that no back end added, as a layerwise optimizer's."""
    tables = filter(None, (weight._backward_hooks, weight._post_accumulate_grad_hooks))
    return [
        (table, key)
        for table in tables
        for key, hook in table.items()
        if not home(hook).startswith(("torch.distributed.", "deepspeed."))
    ]
