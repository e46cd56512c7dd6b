"""Lets a forward pass run again with the random draws that it had before."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def _generators(device: torch.device) -> list[Any]:
    return [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]


def random_state(device: torch.device) -> list[torch.Tensor]:
    return [each.get_rng_state() for each in _generators(device)]


@contextlib.contextmanager
def drawing_from(state: list[torch.Tensor], device: torch.device) -> Iterator[None]:
    """Draws as from `state`, and then goes on from where the generators were."""

    def load(states: list[torch.Tensor]) -> None:
        for generator, each in zip(_generators(device), states, strict=True):
            generator.set_rng_state(each)

    before = random_state(device)
    load(state)
    try:
        yield
    finally:
        load(before)
