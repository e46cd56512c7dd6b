"""Records the state that modules and a user's code keep, so that a check can leave no trace.

A check calls the model more often than the untouched run does. A hook that counts its calls, or a
layer with a running mean, would notice. A `Snapshot` finds what they can reach, tells what a call
has changed, and puts it back.
"""

import contextlib
import copy
import functools
import inspect
import math
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from packing.torch._model.core.foreign import LIBRARIES, foreign_forwards, foreign_hooks, is_foreign
from packing.torch._model.core.sharding import is_fsdp1, local

_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"training", "_buffers"}
_PLAIN = frozenset((bool, int, float, str, type(None)))
_MOST_VALUES = 2**16  # in a module's tensor; a larger one is a weight or a table
_MOST_FOREIGN_VALUES = 2**26  # in a tensor that a user's function holds
_MOST_ITEMS = 256  # in a container that we look into
_DEPTH = 6


class Snapshot:
    """The numbers, small tensors and containers that some modules and functions can reach."""

    def __init__(self, modules: Iterable[nn.Module] = (), functions: Iterable[object] = ()) -> None:
        self._seen: set[int] = set()
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._generators: list[Callable[[], object]] = []  # each puts one back
        self._most_values = _MOST_VALUES
        self._containers: list[tuple[Any, Any]] = []
        self._cells: list[tuple[CellType, object]] = []
        self._globals: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._fields: list[tuple[object, str, object]] = []  # of classes, and in slots
        for module in modules:
            if not is_fsdp1(module):
                self._attributes.append((vars(module), _attributes(module)))
                self._watch_all(self._attributes[-1][1].values(), 2, opens=False)
        self._most_values = _MOST_FOREIGN_VALUES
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
            if type(value) is Tensor and value.numel() <= self._most_values and has_values(value):
                self._tensors.append((value, value.detach().clone()))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.size <= self._most_values:
                self._arrays.append((value, value.copy()))
        elif rewind := _rewinder(value):
            self._generators.append(rewind)
        elif isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._containers.append((value, copy.copy(value)))
            held = _items(value) if len(value) <= _MOST_ITEMS else ()
        elif isinstance(value, functools.partial):
            held = value.func, *value.args, *value.keywords.values()
        elif isinstance(value, MethodType):
            held = (value.__func__, value.__self__) if is_foreign(value) else ()
        elif isinstance(value, FunctionType):
            held = self._variables(value) if is_foreign(value) else ()
        elif isinstance(value, nn.Module):
            if opens:
                self._attributes.append((vars(value), _attributes(value)))
        elif isinstance(value, type):
            held = self._fields_of(value, list(vars(value))) if _is_users(value.__module__) else ()
        elif not isinstance(value, ModuleType) and (opens or is_foreign(value)):
            held = self._state_of(value)
            opens = False
        self._watch_all(held, depth, opens)

    def _state_of(self, instance: object) -> list[object]:
        """What an object holds: in its dict, in its slots and in its classes."""
        held: list[object] = list(type(instance).__mro__)
        if hasattr(instance, "__dict__"):
            self._containers.append((vars(instance), dict(vars(instance))))
            held += vars(instance).values()
        for kind in type(instance).__mro__:
            if "__slots__" in vars(kind) and _is_users(kind.__module__):
                slots = inspect.getmembers(kind, inspect.ismemberdescriptor)
                held += self._fields_of(instance, [name for name, _ in slots])
        return held

    def _fields_of(self, holder: object, names: list[str]) -> list[object]:
        """Those that hold data, and not methods or Python's own attributes."""
        values = []
        for name in names:
            if name.startswith("__") or not hasattr(holder, name):
                continue
            value = getattr(holder, name)
            if not callable(value) and not hasattr(value, "__get__"):
                self._fields.append((holder, name, value))
                values.append(value)
        return values

    def _variables(self, function: FunctionType) -> list[object]:
        scope = function.__globals__
        names = {name: scope.get(name) for name in function.__code__.co_names if name in scope}
        self._globals.append((scope, names))
        found = [*names.values(), *(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is still empty
                self._cells.append((cell, cell.cell_contents))
                found.append(cell.cell_contents)
        for module in filter(inspect.ismodule, list(found)):  # as in `state.count += 1`
            if _is_users(module.__name__):
                named = vars(module).keys() & function.__code__.co_names
                found += self._fields_of(module, sorted(named))
        return found

    def changes(self, with_appended: bool = True) -> list[object]:
        """The values that are new, or differ from what stood in their place."""
        pairs: list[tuple[object, object]] = [*self._tensors, *self._arrays]
        pairs += [(cell.cell_contents, then) for cell, then in self._cells]
        pairs += [(now[name], then[name]) for now, then in self._globals for name in then]
        pairs += [(getattr(holder, name, None), then) for holder, name, then in self._fields]
        for now, then in self._attributes:
            pairs += [(now[name], then.get(name)) for name in filter(_is_state, now)]
        for now, then in self._containers:
            if isinstance(now, dict):
                pairs += [(value, then.get(key)) for key, value in now.items()]
            else:
                blanks = [None] * len(now) if with_appended else []
                pairs += zip(now, [*then, *blanks], strict=False)
        return [now for now, then in pairs if not is_same(now, then)]

    def take_changes(self, with_appended: bool) -> list[object]:
        """Copies of the numbers that have changed. Everything is then put back."""
        found = list(_numbers_in(self.changes(with_appended)))
        self.restore()
        return found

    def restore(self) -> None:
        for now, then in self._tensors:
            if not is_same(now, then):
                now.data = then.clone()
        for array, numbers in self._arrays:
            array[...] = numbers
        for rewind in self._generators:
            rewind()
        for cell, value in self._cells:
            cell.cell_contents = value
        for scope, values in self._globals:
            scope.update(values)
        for holder, name, value in self._fields:
            if getattr(holder, name, None) is not value:
                setattr(holder, name, value)
        for scope, values in self._attributes:
            # A flag or a cache that was set on first use stays, with whatever came with it.
            for name, value in values.items():
                if type(value) in (int, float, Tensor):
                    scope[name] = value
        for now, then in self._containers:
            if len(now) != len(then) or any(map(_differs, _items(now), _items(then))):
                now.clear()
                if isinstance(now, dict):
                    for key, value in then.items():
                        now[key] = value
                else:
                    (now.update if isinstance(now, set) else now.extend)(then)


class Traces(NamedTuple):
    of_modules: Snapshot
    of_foreign_code: Snapshot


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[Traces]:
    """Puts back what the model's modules keep, and what a user's hooks and layers do."""
    modules = list(model.modules())
    functions = [*foreign_hooks(modules).values(), *foreign_forwards(modules)]
    # `random` and `np.random` draw from one generator each.
    shared = [random.random.__self__, np.random.random.__self__] if functions else []  # type: ignore[attr-defined]
    classes = set(map(type, modules)) if functions else ()
    traces = Traces(Snapshot(modules), Snapshot(functions=[*functions, *shared, *classes]))
    try:
        yield traces
    finally:
        traces.of_modules.restore()
        traces.of_foreign_code.restore()


def _rewinder(value: object) -> Callable[[], object] | None:
    """For a generator of random numbers, a function that puts it back to where it is now."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, torch.Generator | np.random.RandomState):
        return functools.partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _numbers_in(value: Any) -> Iterator[object]:
    """A copy of each number, array or tensor in it."""
    if isinstance(value, Tensor):
        yield value.detach().clone()
    elif isinstance(value, Mapping | list | set | deque | tuple):
        for item in _items(value):
            yield from _numbers_in(item)
    elif isinstance(value, int | float | np.ndarray | np.number):
        yield copy.copy(value)


def holds(value: object, test: Callable[[object], bool]) -> bool:
    """Whether `test` is true of the value, or of anything in its containers."""
    if isinstance(value, Mapping | list | set | deque | tuple):
        return any(holds(item, test) for item in _items(value))
    return test(value)


def plain_attributes(holder: object) -> dict[str, Any]:
    """The flags, numbers and names that a module or a config holds, with lists of them copied."""
    found = {}
    for name in vars(holder).keys() - _MODULE_FIELDS:
        value = vars(holder)[name]
        if type(value) in _PLAIN and _is_state(name):
            found[name] = value
        elif type(value) in (list, dict, set) and all(
            type(item) in _PLAIN for item in _items(value)
        ):
            found[name] = value.copy()
    return found


def _is_state(name: str) -> bool:
    """Not torch's own fields, nor the counts by which ZeRO-3 follows a pass."""
    return name not in _MODULE_FIELDS and not name.startswith("ds_") and "_ref_cnt" not in name


def _is_users(module_name: str) -> bool:
    """Whether a Python module is neither the standard library's nor a library's that we test."""
    package = module_name.partition(".")[0]
    return package not in LIBRARIES and package not in sys.stdlib_module_names


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if _is_state(name)}


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, Mapping) else container


def has_values(tensor: Tensor) -> bool:
    """FSDP frees the storage beneath its views of a weight."""
    return not tensor.is_meta and not tensor.is_sparse and tensor.untyped_storage().nbytes() > 0


def checksum(tensor: Tensor) -> Tensor:
    """One number that changes with this rank's values, and mostly with their order too."""
    values = local(tensor.detach())
    is_float = values.is_floating_point() and values.element_size() > 1
    # Large integer tensors are quantised weights, and adding those up would copy them.
    is_small = values.numel() <= _MOST_VALUES and not values.is_complex()
    if values.is_nested or not has_values(values) or not (is_float or is_small):
        return torch.zeros((), device="cpu")
    values = values if is_float else values.double()
    wide = torch.promote_types(values.dtype, torch.float32)
    some = values[::7] if values.ndim else values
    return (values.sum(dtype=wide) + math.pi * some.sum(dtype=wide)).nan_to_num()


def _differs(now: object, then: object) -> bool:
    return now is not then


def is_same(now: object, then: object) -> bool:
    """Whether they are one object, or hold equal numbers."""
    if now is then:
        return True
    if isinstance(now, Tensor) and isinstance(then, Tensor):
        if now.shape != then.shape or not (has_values(now) and has_values(then)):
            return now.shape == then.shape
        return bool(((now == then) | (now != now)).all())
    if isinstance(now, list | tuple) and isinstance(then, list | tuple):
        return len(now) == len(then) and all(map(is_same, now, then))
    if isinstance(now, np.ndarray):
        return isinstance(then, np.ndarray) and np.array_equal(now, then)
    return (
        isinstance(now, int | float | str | np.number) and type(now) is type(then) and now == then
    )
