"""Random draws in a forward pass: the same ones again, or none."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from packing.torch._model.core.patching import overriding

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
    with contextlib.ExitStack() as stack:
        for holder in holders:
            numbers = (k for k, v in vars(holder).items() if type(v) in (float, int) and v)
            if rates := {name: 0.0 for name in numbers if _is_rate(holder, name)}:
                stack.enter_context(overriding(holder, **rates))
        yield


def _is_rate(holder: object, name: str) -> bool:
    is_dropout = name == "p" and "Drop" in type(holder).__name__
    return is_dropout or any(word in name for word in ("drop", "jitter", "noise"))
