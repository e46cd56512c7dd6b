"""Runs a trainer's loss while we answer the calls that it makes of its models."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

_HOOK = "_compiled_call_impl"  # if set, a module calls this in place of its hooks and forward


@contextlib.contextmanager
def answering(trainer: Any, model: Any, answer: Callable[..., Any]) -> Iterator[None]:
    """Calls of the models go to `answer(module, *args, **kwargs)`, in which they run as usual."""
    modules = model, trainer.model, getattr(trainer, "ref_model", None)
    before = {module: vars(module).get(_HOOK) for module in modules if module is not None}

    def install() -> None:
        for module in before:
            vars(module)[_HOOK] = functools.partial(intercept, module)

    def remove() -> None:
        for module, hook in before.items():
            del vars(module)[_HOOK]
            vars(module).update({} if hook is None else {_HOOK: hook})

    def intercept(module: Any, /, *args: Any, **kwargs: Any) -> Any:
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


class _Alone:
    """An `Accelerator` that waits for no other rank, and reports to no tracker."""

    is_main_process = False

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, value: Any, *_: Any, **__: Any) -> Any:
        return value

    gather_for_metrics = reduce = pad_across_processes = gather


def quiet(trainer: Any) -> Any:
    """A copy of a stock trainer, whose loss leaves no metrics or counts, and runs no collective."""
    other = copy.copy(trainer)
    other.accelerator = _Alone(trainer.accelerator)
    other._metrics = collections.defaultdict(lambda: collections.defaultdict(list))
    return other


def autocast_as_now(device: torch.device) -> Callable[[], Any]:
    kind = device.type
    settings = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return functools.partial(torch.autocast, kind, *settings)


def keeping_tensors() -> Any:
    """Hides small graphs from activation offloading, which counts on one backward pass for each."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
