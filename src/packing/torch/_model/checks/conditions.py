"""All but its arguments that a model's answer depends on.

We compute a call's values before the loss makes that call. They are the right ones only if the
model is the same at both times, and a loss of a user's own may change it in between. So we note the
conditions at both times, and serve the values only if they are equal.

Four things are compared, each for what the others miss:

1. Every module's settings, hooks and `forward`, and the functions that those may call.
2. Every weight's and buffer's version, address and sum. A write to `.data` changes only the sum.
3. Whatever a user's hooks can reach, such as a flag that switches one of them on.
4. On request, the outputs on a few made-up rows, which show a change made anywhere else.
"""

import contextlib
import enum
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from packing.torch._batch.moving import on_host
from packing.torch._model.checks.hooks import watching_hooks
from packing.torch._model.checks.limits import TIMES_ROUNDING, gap
from packing.torch._model.checks.sampling import as_in_training, made_up_rows, sample
from packing.torch._model.checks.snapshot import Snapshot, checksum, has_values, plain_attributes
from packing.torch._model.core.foreign import foreign_forwards, foreign_hooks
from packing.torch._model.core.inspection import outermost
from packing.torch._model.core.sharding import is_fsdp1, is_sharded, local
from packing.torch._model.core.state import unpacked

_MOST_COPIED = 2**16  # values in a buffer that can be put back


class Scrutiny(enum.IntEnum):
    """How much of the conditions is noted. Each level has those before it."""

    MODES = 0  # autocast and the gradient mode: all that a library's own loss changes
    STATE = 1
    OUTPUTS = 2


class Settings:
    """The plain attributes of a model's modules and configs, and any foreign code in it."""

    def __init__(self, model: nn.Module) -> None:
        inner = outermost(model)
        modules = [module for module in inner.modules() if not is_fsdp1(module)]
        self._holders = [*modules, inner.config, inner.config.get_text_config()]
        self._values = {id(holder): plain_attributes(holder) for holder in self._holders}
        self.hooks = foreign_hooks(model.modules())
        self.forwards = foreign_forwards(model.modules())
        self._functions = _functions_around(modules)

    def has_other_code_than(self, before: "Settings") -> bool:
        """Whether a user's `forward` has come or gone, or any function has been replaced."""
        common = self._functions.keys() & before._functions.keys()
        is_patched = any(self._functions[name] is not before._functions[name] for name in common)
        return is_patched or self.forwards != before.forwards

    def are_as(self, before: "Settings") -> bool:
        """An attribute that a module has gained since, as on its first use, does not count."""
        if self.hooks.keys() != before.hooks.keys() or self.has_other_code_than(before):
            return False
        if self._values.keys() != before._values.keys():
            return False
        return all(
            before._values[holder].get(name, value) == value
            for holder, values in self._values.items()
            for name, value in values.items()
        )

    def bring_back(self, stack: contextlib.ExitStack) -> None:
        """Until `stack` closes."""
        for holder in self._holders:
            now = plain_attributes(holder)
            for name, value in self._values[id(holder)].items():
                if name in now and now[name] != value:
                    _set_until_closed(stack, vars(holder), name, value)


def _functions_around(modules: list[nn.Module]) -> dict[tuple[object, str], object]:
    """Those of the modules' classes, of the files that define them, and of `nn.functional`."""
    kinds = set(map(type, modules))
    files = {sys.modules.get(kind.__module__) for kind in kinds}
    functions: dict[tuple[object, str], object] = {}
    for owner in filter(None, (*kinds, *files, nn.functional)):
        for name, value in vars(owner).items():
            if callable(value):
                functions[owner, name] = value
    return functions


@dataclass(frozen=True, kw_only=True, eq=False)
class _Held:
    """A weight, a buffer or another tensor, which a module holds as `scope[name]`."""

    scope: dict[str, Any]
    name: str
    tensor: Tensor
    trains: bool
    layout: tuple[torch.Size, torch.dtype]  # sharding changes this as it gathers a weight
    writes: tuple[int, int]  # its version and its address
    total: float
    copy: Tensor | None  # of a small buffer


def _held_by(model: nn.Module) -> dict[tuple[int, str], _Held]:
    places = []
    for module in model.modules():
        for scope in (module._parameters, module._buffers, vars(module)):
            for name, value in scope.items():
                if isinstance(value, Tensor) and has_values(local(value)):
                    places.append((scope, name, value))
    totals = on_host([checksum(tensor) for *_, tensor in places])
    found = {}
    for (scope, name, tensor), total in zip(places, totals, strict=True):
        values = local(tensor.detach())
        is_copied = not tensor.requires_grad and type(tensor) is Tensor
        found[id(scope), name] = _Held(
            scope=scope,
            name=name,
            tensor=tensor,
            trains=tensor.requires_grad,
            layout=(values.shape, values.dtype),
            writes=(0 if tensor.is_inference() else tensor._version, values.data_ptr()),
            total=float(total),
            copy=values.clone() if is_copied and tensor.numel() <= _MOST_COPIED else None,
        )
    return found


class Conditions:
    """The conditions at one time, of a model that is called through `module`."""

    def __init__(self, module: nn.Module, device: torch.device, scrutiny: Scrutiny) -> None:
        self._module = module
        self._device = device
        self._is_sharded = scrutiny > Scrutiny.MODES and is_sharded(module)
        self.model = outermost(module)
        self.trains = torch.is_grad_enabled()
        kind = device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._outputs = self._run_a_few_rows() if scrutiny >= Scrutiny.OUTPUTS else None
        self._rounding: float | None = None
        self._hooks_state: Snapshot | None = None
        self._settings = Settings(module) if scrutiny >= Scrutiny.STATE else None
        self._held = _held_by(self.model) if scrutiny >= Scrutiny.STATE else {}

    def _run_a_few_rows(self) -> Tensor:
        """The untouched model's states. They are NaN, and so equal nothing, if a hook acts."""
        module = self._module
        with as_in_training(module), unpacked(module), watching_hooks(module) as hooks:
            try:
                states = sample(module, made_up_rows(module, self._device)).states
            except Exception:
                if self._is_sharded:
                    raise
                return torch.tensor(torch.nan)  # a hook wants the shape of the real batch, say
        return states * torch.nan if hooks.any else states

    def make_reference(self) -> None:
        """Notes what only the earlier of two compared conditions needs."""
        if self._outputs is not None:  # a GPU's kernels may add up in another order each time
            self._rounding = gap(self._run_a_few_rows(), self._outputs)
        if self._settings and self._settings.hooks:
            self._hooks_state = Snapshot(functions=self._settings.hooks.values())

    def are_as(self, before: "Conditions") -> bool:
        modes = self.model, self.trains, self._autocast
        if modes != (before.model, before.trains, before._autocast):
            return False
        if self._settings and before._settings and not self._settings.are_as(before._settings):
            return False
        if self._changed_since(before) or self.were_written_since(before):
            return False
        if any(now.trains != then.trains for now, then in self._pairs(before)):
            return False
        if before._hooks_state and before._hooks_state.changes(with_appended=False):
            return False
        if self._outputs is None or before._outputs is None:
            return True
        return gap(self._outputs, before._outputs) <= TIMES_ROUNDING * (before._rounding or 0)

    def _pairs(self, before: "Conditions") -> Iterator[tuple[_Held, _Held]]:
        """Each tensor now and then. A sharded weight is left out unless it is in the same state."""
        for place in self._held.keys() & before._held.keys():
            now = self._held[place]
            then = before._held[place]
            if not self._is_sharded or (now.tensor is then.tensor and now.layout == then.layout):
                yield now, then

    def _changed_since(self, before: "Conditions") -> list[_Held]:
        return [then for now, then in self._pairs(before) if now.total != then.total]

    def were_written_since(self, before: "Conditions") -> bool:
        """Whatever the values are now. FSDP itself writes to weights as it gathers them."""
        pairs = () if self._is_sharded else self._pairs(before)
        return any(now.writes != then.writes for now, then in pairs)

    def have_lost_values_of(self, before: "Conditions") -> bool:
        """Whether a tensor has changed that `before.again` cannot put back."""
        return any(then.copy is None for then in self._changed_since(before))

    def has_other_code_than(self, before: "Conditions") -> bool:
        """Whether some code has been patched, which `before.again` cannot undo either."""
        assert self._settings is not None and before._settings is not None
        return self._settings.has_other_code_than(before._settings)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Brings back the settings, the small buffers and which weights train."""
        with contextlib.ExitStack() as stack:
            if self._settings:
                self._settings.bring_back(stack)
            for held in self._held.values():
                if held.copy is not None and held.name in held.scope:
                    _set_until_closed(stack, held.scope, held.name, held.copy)
                elif held.tensor.is_leaf and held.tensor.requires_grad != held.trains:
                    stack.callback(held.tensor.requires_grad_, not held.trains)
                    held.tensor.requires_grad_(held.trains)
            yield

    def autocast(self) -> torch.autocast:
        return torch.autocast(*self._autocast)


def _set_until_closed(
    stack: contextlib.ExitStack, scope: dict[str, Any], name: str, value: object
) -> None:
    stack.callback(scope.__setitem__, name, scope[name])
    scope[name] = value
