"""A trainer's stock loss, apart from whatever users have overridden or patched.

We run the loss ahead of time, and often, to learn its calls and to predict its gradients. That is
safe only for code that changes nothing. So `quiet` builds a twin of the trainer from the library's
own source, and gives it copies of the attributes that it reads. `own_code` finds where the real
trainer differs from that twin.
"""

import copy
import dis
import functools
import importlib.util
import inspect
import itertools
from collections import deque
from types import CellType, CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from packing.torch._batch.moving import on_host
from packing.torch._model.core.foreign import is_foreign

if TYPE_CHECKING:
    from transformers import Trainer

_EMPTY = CellType()
_MOST_COPIED = 1024  # values in a tensor


class Generates(Exception):
    """A micro-batch's rows do not exist yet."""


class Overlay:
    """An object with some of its attributes replaced."""

    def __init__(self, inner: object, **attributes: object) -> None:
        vars(self).update(attributes, _inner=inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def quiet(trainer: "Trainer", stock: type, moves: bool = True) -> Any:
    """A stock trainer with this one's settings. It changes nothing, and waits for no other rank.

    With `moves`, it works on the CPU.
    """
    other: Any = object.__new__(_quiet_class(stock))
    methods = _methods(stock)
    vars(other)["_unread"] = {
        name: attribute for name, attribute in vars(trainer).items() if name not in methods
    }
    collectives = ("gather", "gather_for_metrics", "reduce", "pad_across_processes")
    alone = dict.fromkeys(collectives, lambda value, *_, **__: value)
    other._device = device = torch.device("cpu") if moves else trainer.accelerator.device
    other.accelerator = Overlay(trainer.accelerator, is_main_process=False, device=device, **alone)
    return other


@functools.cache
def _methods(kind: type) -> set[str]:
    return {name for name, _ in inspect.getmembers(kind, inspect.isfunction)}


@functools.cache
def _as_written(kind: type) -> type:
    """The class as its source has it, from a second copy of its module."""
    spec = importlib.util.find_spec(kind.__module__)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    found: type = getattr(module, kind.__name__)
    return found


@functools.cache
def _quiet_class(stock: type) -> type:
    from transformers import Trainer

    def read(self: Any, name: str) -> Any:
        """Each attribute is copied as it is first read."""
        own = object.__getattribute__(self, "__dict__")
        if name not in own and name in own.get("_unread", ()):
            value = _copied(own["_unread"][name])
            own[name] = on_host(value) if own["_device"].type == "cpu" else value
        return object.__getattribute__(self, name)

    def generate(*_: object) -> None:
        raise Generates

    overridden = {name for base in stock.__mro__[:-2] for name in vars(base)}
    inherited = _methods(Trainer) - overridden - {"__init__"}
    members = {name: inspect.getattr_static(_as_written(Trainer), name) for name in inherited}
    members |= {"__getattribute__": read, "_generate_and_score_completions": generate}
    return type(stock.__name__, (_as_written(stock),), members)


def _copied(value: Any) -> Any:
    """A copy of what a loss might keep its counts and means in."""
    if type(value) is Tensor:
        return value.clone() if value.numel() <= _MOST_COPIED else value
    is_helper = type(value).__module__.startswith("trl.") and hasattr(value, "__dict__")
    if isinstance(value, dict | list | deque):
        other = copy.copy(value)
        # A metric's list grows with each micro-batch since the last log, and holds plain numbers.
        if isinstance(value, dict) or (value and not isinstance(value[-1], int | float | str)):
            for key in value if isinstance(value, dict) else range(len(value)):
                other[key] = _copied(value[key])
        return other
    if is_helper and not isinstance(value, nn.Module) and not hasattr(value, "output_dir"):
        other = copy.copy(value)
        vars(other).update(_copied(vars(value)))
        return other
    return copy.copy(value) if isinstance(value, set) else value


def own_code(trainer: "Trainer", stock: type, name: str, follows: bool = True) -> list[Any]:
    """The functions that are not the stock trainer's, among a method and all that it calls."""
    classes = [base for base in type(trainer).__mro__ if not vars(base).get("_is_packing")]
    found = []
    names = [name]
    seen = set[object]()

    def visit(function: Any, is_own: bool) -> None:
        function = getattr(function, "__func__", function)
        if not callable(function) or isinstance(function, type | nn.Module) or function in seen:
            return
        seen.add(function)
        is_own = is_own or is_foreign(function)
        if is_own:
            found.append(function)
        visit(getattr(function, "__wrapped__", None), False)
        if follows and inspect.isfunction(function):
            code = function.__code__
            names.extend(set(names_in(code) if is_own else _names_on_self(code)) - set(names))
            helpers = [function.__globals__.get(global_name) for global_name in names_in(code)]
            helpers += [cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY]
            for helper in filter(is_foreign, filter(inspect.isfunction, helpers)):
                visit(helper, True)

    for method in names:  # `visit` adds to the list as it goes
        for kind in classes:
            if method in vars(kind):
                visit(vars(kind)[method], kind not in stock.__mro__)
        on_instance = vars(trainer).get(method)
        if method in _methods(stock) or inspect.isfunction(on_instance):
            visit(on_instance, method in _methods(stock))
    return found


@functools.cache
def names_in(code: CodeType) -> frozenset[str]:
    """The attributes and globals that some code names."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.cache
def _names_on_self(code: CodeType) -> frozenset[str]:
    """Those that it reads from `self`, so that `math.log` is not taken for `Trainer.log`."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    own = (now.argval for then, now in itertools.pairwise(steps) if "self" in then.argrepr)
    inner = (
        _names_on_self(constant) for constant in code.co_consts if isinstance(constant, CodeType)
    )
    return names_in(code) & frozenset(filter(code.co_names.__contains__, own)).union(*inner)
