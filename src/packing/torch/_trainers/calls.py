"""The calls that a loss makes of its models: answering them, and telling when two are the same."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from packing.torch._batch.moving import on_host
from packing.torch._model.checks.snapshot import foreign_hooks, plain_attributes
from packing.torch._model.core.inspection import outermost
from packing.torch._model.core.sharding import is_fsdp1, is_sharded
from packing.torch._step.heads import Call

_HOOK = "_compiled_call_impl"  # if set, a module calls this in place of its hooks and forward
_SAMPLED_WEIGHTS = 16


@contextlib.contextmanager
def answering(modules: Iterable[nn.Module], answer: Callable[..., Any]) -> Iterator[None]:
    """Calls of the modules go to `answer(module, *args, **kwargs)`, in which they run as usual."""
    before = {module: vars(module).get(_HOOK) for module in modules}

    def install() -> None:
        for module in before:
            vars(module)[_HOOK] = functools.partial(intercept, module)

    def remove() -> None:
        for module, hook in before.items():
            del vars(module)[_HOOK]
            vars(module).update({} if hook is None else {_HOOK: hook})

    def intercept(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        remove()
        try:
            return answer(module, *args, **kwargs)
        finally:
            install()

    install()
    try:
        yield
    finally:
        remove()


def same_rows(call: Call, other: Call) -> bool:
    """Whether one set of values answers both calls. It waits for the device once at most."""
    ours, theirs = _deciding(call), _deciding(other)
    if ours.keys() != theirs.keys():
        return False
    equal = []
    for name, value in ours.items():
        twin = theirs[name]
        if not (torch.is_tensor(value) and torch.is_tensor(twin)):
            if type(value) is not type(twin) or (value is not twin and repr(value) != repr(twin)):
                return False
        elif value.requires_grad or value.shape != twin.shape:
            return False
        elif value is not twin:
            equal.append((value == twin.to(value.device, non_blocking=True)).all())
    return not equal or all(on_host(equal))


def _deciding(call: Call) -> dict[str, Any]:
    """The arguments on which the values depend."""
    usual = {"use_cache": False, "return_dict": True}
    given = ((name, value) for name, value in call.items() if name != "num_items_in_batch")
    return {k: v for k, v in given if v is not None and v is not usual.get(k)}


class Conditions:
    """All but its arguments that a model's answer depends on, such as its adapter or its mode.

    Without `watches`, only autocast and the gradient mode are kept: trusted code changes no more.
    """

    def __init__(self, module: nn.Module, device: torch.device, watches: bool) -> None:
        self.model, self.trains, kind = outermost(module), torch.is_grad_enabled(), device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        modules = [x for x in self.model.modules() if not is_fsdp1(x)] if watches else []
        self._holders = modules and [
            *modules,
            self.model.config,
            self.model.config.get_text_config(),
        ]
        self._settings = list(map(plain_attributes, self._holders))
        self._hooks = set(foreign_hooks(module.modules() if watches else ()))
        weights = list(self.model.parameters()) if watches and not is_sharded(module) else []
        self._trained = [(each, each.requires_grad) for each in weights]
        self._sample = _sampled(weights)

    def are_as(self, other: "Conditions") -> bool:
        ours, theirs = (
            (x.trains, x._autocast, x._hooks, [trains for _, trains in x._trained])
            for x in (self, other)
        )
        if self.model is not other.model or ours != theirs or not self.has_weights_of(other):
            return False
        then = dict(zip(map(id, other._holders), other._settings, strict=True))
        return all(
            then[id(holder)].get(name, value) == value
            for holder, settings in zip(self._holders, self._settings, strict=True)
            if id(holder) in then
            for name, value in settings.items()
        )

    def has_weights_of(self, other: "Conditions") -> bool:
        return len(self._sample) == len(other._sample) and all(
            map(torch.equal, self._sample, other._sample)
        )

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Brings back any setting that has changed since."""
        with contextlib.ExitStack() as stack:
            for holder, settings in zip(self._holders, self._settings, strict=True):
                now = plain_attributes(holder)
                if changed := [k for k in settings if k in now and now[k] != settings[k]]:
                    stack.callback(vars(holder).update, {k: vars(holder)[k] for k in changed})
                    vars(holder).update({name: settings[name] for name in changed})
            for weight, trains in self._trained:
                if weight.requires_grad != trains:
                    stack.callback(weight.requires_grad_, not trains)
                    weight.requires_grad_(trains)
            yield

    def autocast(self) -> torch.autocast:
        return torch.autocast(*self._autocast)


def _sampled(weights: list[nn.Parameter]) -> list[Tensor]:
    """A few values of a few weights. Changes through `.data` leave no other sign."""
    loaded = [each for each in weights if each.is_floating_point() and not each.is_meta]
    chosen = loaded[:: -(len(loaded) // _SAMPLED_WEIGHTS | 1)]  # an odd step meets every kind
    parts = [each.detach().flatten()[:: max(each.numel() // 64, 1)] for each in chosen]
    return [torch.cat([each.to(parts[0].device) for each in parts]).nan_to_num()] if parts else []


class LossOnly(dict[str, Any]):
    """A model's output of which we have only the loss. Asking for more makes the call run."""

    def __init__(self, loss: Tensor, run: Callable[[], Any]) -> None:
        super().__init__(loss=loss)
        self._whole = functools.cache(run)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__("loss") if key in ("loss", 0) else self._whole()[key]

    def __getattr__(self, name: str) -> Any:
        return self["loss"] if name == "loss" else getattr(self._whole(), name)

    def __contains__(self, key: object) -> bool:
        return key == "loss" or key in self._whole()

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._whole()))

    def __len__(self) -> int:
        return len(self._whole())

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self) -> Any:
        return self._whole().keys()

    def values(self) -> Any:
        return self._whole().values()

    def items(self) -> Any:
        return self._whole().items()
