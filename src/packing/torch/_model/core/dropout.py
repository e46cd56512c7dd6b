"""Random draws in a forward pass: the same ones again, or none.

A slot that is replayed for its gradient must draw the dropout of its first run, so we save and
restore the generators. A check compares two runs, so it sets every rate of dropout to zero.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from packing.torch._model.core.patching import overriding

RandomState = dict[torch.device, Tensor]


def devices_of(model: nn.Module, *others: torch.device) -> set[torch.device]:
    """All that may draw for a model, which a `device_map` spreads over several."""
    found = {torch.device("cpu"), *others, *(weight.device for weight in model.parameters())}
    return {device for device in found if device.type != "meta"}


def random_state(devices: Iterable[torch.device]) -> RandomState:
    state = RandomState()
    for device in devices:
        if device.type == "cpu":
            state[device] = torch.get_rng_state()
        else:
            state[device] = torch.get_device_module(device).get_rng_state(device)
    return state


def has_drawn(since: RandomState) -> bool:
    return not all(map(torch.equal, since.values(), random_state(since).values()))


@contextlib.contextmanager
def drawing_from(state: RandomState) -> Iterator[None]:
    """Draws as from `state`, and then goes on from where the generators were."""
    before = random_state(state)
    load_random_state(state)
    try:
        yield
    finally:
        load_random_state(before)


def load_random_state(state: RandomState) -> None:
    for device, saved in state.items():
        if device.type == "cpu":
            torch.set_rng_state(saved)
        else:
            torch.get_device_module(device).set_rng_state(saved, device)


def drops(model: nn.Module) -> bool:
    """Whether the model draws dropout or noise as it runs now."""
    return model.training and any(_rates(module) for module in model.modules() if module.training)


@contextlib.contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Sets the rates of dropout and noise to zero, and stays in training mode."""
    modules = list(model.modules())
    configs = {id(module.config): module.config for module in modules if "config" in vars(module)}
    with contextlib.ExitStack() as stack:
        for holder in (*modules, *configs.values()):
            if rates := _rates(holder):
                stack.enter_context(overriding(holder, **dict.fromkeys(rates, 0.0)))
        yield


def _rates(holder: object) -> list[str]:
    """The names of those that are above zero."""
    numbers = (
        name
        for name, value in getattr(holder, "__dict__", {}).items()
        if type(value) in (float, int) and value
    )
    return [name for name in numbers if _is_rate(holder, name)]


def _is_rate(holder: object, name: str) -> bool:
    is_dropout = name == "p" and "Drop" in type(holder).__name__
    return is_dropout or any(word in name for word in ("drop", "jitter", "noise"))
