"""Tells users' code from the libraries', and records what it keeps, so a trial leaves no trace."""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from packing.torch._model.core.sharding import is_fsdp1

_LIBRARIES = frozenset(
    ("torch", "transformers", "trl", "peft", "accelerate", "deepspeed", "liger_kernel", "verl")
) | {"packing", "builtins", "contextlib"}
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"training", "_buffers"}
_PLAIN = frozenset((bool, int, float, str, type(None)))
_MOST_VALUES, _MOST_ITEMS, _DEPTH = 2**16, 256, 6


def home(function: object) -> str:
    """The module of a callable's code. `functools.wraps` copies `__module__`, but not globals."""
    while isinstance(function, functools.partial | MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))


def is_foreign(function: object) -> bool:
    """Whether it comes from none of the libraries that we are tested with."""
    return home(function).partition(".")[0] not in _LIBRARIES


def foreign_hooks(
    modules: Iterable[nn.Module], kinds: tuple[str, ...] = FORWARD_HOOKS + BACKWARD_HOOKS
) -> dict[int, Any]:
    """Users' hooks on these modules or on all, by the ids of their handles."""
    tables = [vars(module)[kind] for module in modules for kind in kinds]
    tables += [getattr(nn.modules.module, f"_global{kind}") for kind in kinds]
    hooks = ((key, getattr(hook, "hook", hook)) for each in tables for key, hook in each.items())
    return {key: hook for key, hook in hooks if is_foreign(hook)}


class Snapshot:
    """The numbers, small tensors and containers that some modules and functions can reach."""

    def __init__(self, modules: Iterable[nn.Module] = (), functions: Iterable[object] = ()) -> None:
        self._seen: set[int] = set()
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._cells: list[tuple[CellType, object]] = []
        self._globals: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for module in modules:
            if not is_fsdp1(module):
                self._attributes.append((vars(module), _attributes(module)))
                self._watch_all(self._attributes[-1][1].values(), 2, opens=False)
        self._watch_all(functions, _DEPTH, opens=True)

    def _watch_all(self, values: Iterable[object], depth: int, opens: bool) -> None:
        for value in values:
            if depth and id(value) not in self._seen:
                self._seen.add(id(value))
                self._watch(value, depth - 1, opens)

    def _watch(self, value: Any, depth: int, opens: bool) -> None:
        """`opens`: look into a library's object too, as a function holds it directly."""
        held: Iterable[object] = ()
        if isinstance(value, Tensor):
            if type(value) is Tensor and value.numel() <= _MOST_VALUES and _has_values(value):
                self._tensors.append((value, value.detach().clone()))
        elif isinstance(value, dict | list | set | deque | tuple):
            self._containers += [] if isinstance(value, tuple) else [(value, copy.copy(value))]
            held = _items(value) if len(value) <= _MOST_ITEMS else ()
        elif isinstance(value, functools.partial):
            held = value.func, *value.args, *value.keywords.values()
        elif isinstance(value, MethodType):
            held = (value.__func__, value.__self__) if is_foreign(value) else ()
        elif isinstance(value, FunctionType):
            held = self._variables(value) if is_foreign(value) else ()
        elif isinstance(value, nn.Module):
            self._attributes += [(vars(value), _attributes(value))] if opens else []
        elif _is_instance(value) and (opens or is_foreign(value)):
            self._containers.append((vars(value), dict(vars(value))))
            held, opens = vars(value).values(), False
        self._watch_all(held, depth, opens)

    def _variables(self, function: FunctionType) -> list[object]:
        scope = function.__globals__
        names = {name: scope.get(name) for name in function.__code__.co_names if name in scope}
        self._globals.append((scope, names))
        found = [*names.values(), *(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is still empty
                self._cells.append((cell, cell.cell_contents))
                found.append(cell.cell_contents)
        return found

    def changes(self) -> list[object]:
        """The values that are new, or differ from what stood in their place."""
        pairs: list[tuple[object, object]] = [(now, then) for now, then in self._tensors]
        pairs += [(cell.cell_contents, then) for cell, then in self._cells]
        pairs += [(now[name], then[name]) for now, then in self._globals for name in then]
        for now, then in self._attributes:
            pairs += [(now[name], then.get(name)) for name in filter(_is_state, now)]
        for now, then in self._containers:
            if isinstance(now, dict):
                pairs += [(value, then.get(key)) for key, value in now.items()]
            else:
                pairs += zip(now, [*then, *[None] * len(now)], strict=False)
        return [now for now, then in pairs if not _is_same(now, then)]

    def restore(self) -> None:
        for now, then in self._tensors:
            if not _is_same(now, then):
                now.data = then.clone()
        for cell, value in self._cells:
            cell.cell_contents = value
        for scope, values in self._globals:
            scope.update(values)
        for scope, values in self._attributes:
            # A flag or a cache that was set on first use stays, with whatever came with it.
            scope.update({k: v for k, v in values.items() if type(v) in (int, float, Tensor)})
        for now, then in self._containers:
            if len(now) != len(then) or any(map(_differs, _items(now), _items(then))):
                now.clear()
                if isinstance(now, dict):
                    for key, value in then.items():
                        now[key] = value
                else:
                    (now.update if isinstance(now, set) else now.extend)(then)


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[tuple[Snapshot, Snapshot]]:
    """Puts back what the model's modules keep, and what its users' hooks and layers do."""
    modules = list(model.modules())
    forwards = [vars(each).get("_unpacked_forward", each.forward) for each in modules]
    functions = [getattr(each, "__func__", each) for each in forwards if is_foreign(each)]
    taken = Snapshot(modules), Snapshot(functions=[*foreign_hooks(modules).values(), *functions])
    try:
        yield taken
    finally:
        for each in taken:
            each.restore()


def holds(value: object, test: Callable[[object], bool]) -> bool:
    """Whether `test` is true of the value, or of anything in its containers."""
    if isinstance(value, Mapping | list | set | deque | tuple):
        return any(holds(each, test) for each in _items(value))
    return test(value)


def plain_attributes(holder: object) -> dict[str, Any]:
    """The flags, numbers and names that a module or a config holds, with lists of them copied."""
    found = {}
    for name in vars(holder).keys() - _MODULE_FIELDS:
        value = vars(holder)[name]
        if type(value) in _PLAIN and _is_state(name):
            found[name] = value
        elif type(value) in (list, dict, set) and all(type(x) in _PLAIN for x in _items(value)):
            found[name] = value.copy()
    return found


def _is_state(name: str) -> bool:
    """Not torch's own fields, nor the counts by which ZeRO-3 follows a pass."""
    return name not in _MODULE_FIELDS and not name.startswith("ds_") and "_ref_cnt" not in name


def _is_instance(value: object) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, type | ModuleType)


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if _is_state(name)}


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, Mapping) else container


def _has_values(tensor: Tensor) -> bool:
    """FSDP frees the storage beneath its views of a weight."""
    return not tensor.is_meta and not tensor.is_sparse and tensor.untyped_storage().nbytes() > 0


def _differs(now: object, then: object) -> bool:
    return now is not then


def _is_same(now: object, then: object) -> bool:
    if now is then:
        return True
    if isinstance(now, Tensor) and isinstance(then, Tensor):
        if now.shape != then.shape or not (_has_values(now) and _has_values(then)):
            return now.shape == then.shape
        return bool(((now == then) | (now != now)).all())
    if isinstance(now, list | tuple) and isinstance(then, list | tuple):
        return len(now) == len(then) and all(map(_is_same, now, then))
    if isinstance(now, np.ndarray):
        return isinstance(then, np.ndarray) and np.array_equal(now, then)
    return isinstance(now, int | float | str) and type(now) is type(then) and now == then
