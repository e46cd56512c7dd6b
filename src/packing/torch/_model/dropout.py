"""Random draws in a forward pass: the same ones again, or none."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

RandomState = dict[torch.device, Tensor]


def devices_of(model: nn.Module, *others: torch.device) -> set[torch.device]:
    """All that may draw for a model, which a `device_map` spreads over several."""
    found = {torch.device("cpu"), *others, *(each.device for each in model.parameters())}
    return {each for each in found if each.type != "meta"}


def random_state(devices: Iterable[torch.device]) -> RandomState:
    return {
        device: torch.get_rng_state()
        if device.type == "cpu"
        else torch.get_device_module(device).get_rng_state(device)
        for device in devices
    }


def has_drawn(since: RandomState) -> bool:
    return not all(map(torch.equal, since.values(), random_state(since).values()))


@contextlib.contextmanager
def drawing_from(state: RandomState) -> Iterator[None]:
    """Draws as from `state`, and then goes on from where the generators were."""
    before = random_state(state)
    _load(state)
    try:
        yield
    finally:
        _load(before)


def _load(state: RandomState) -> None:
    for device, each in state.items():
        if device.type == "cpu":
            torch.set_rng_state(each)
        else:
            torch.get_device_module(device).set_rng_state(each, device)


@contextlib.contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Sets the rates of dropout and noise to zero, and stays in training mode."""
    holders = [*model.modules()]
    holders += {id(each.config): each.config for each in holders if "config" in vars(each)}.values()  # type: ignore[arg-type]
    rates = [
        (vars(holder), name, value)
        for holder in holders
        for name, value in vars(holder).items()
        if type(value) in (float, int) and value and _is_rate(holder, name)
    ]
    for attributes, name, _ in rates:
        attributes[name] = 0.0
    try:
        yield
    finally:
        for attributes, name, value in rates:
            attributes[name] = value


def _is_rate(holder: object, name: str) -> bool:
    is_dropout = name == "p" and "Drop" in type(holder).__name__
    return is_dropout or any(word in name for word in ("drop", "jitter", "noise"))
