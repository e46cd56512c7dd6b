"""Copies many tensors to the CPU, and waits for each device once.

A plain `.cpu()` waits for the GPU each time. Here all copies start without waiting, and one last,
blocking copy from each device ensures that they have arrived.
"""

import copy
from collections.abc import MutableMapping
from typing import Any, TypeVar, cast

import torch

from packing.torch._batch.names import MEDIA_KINDS

HOST = torch.device("cpu")
Nest = TypeVar("Nest")
_STAYING = {names[0] for names in MEDIA_KINDS.values()}


def on_host(nest: Nest) -> Nest:
    """Lists and mappings with their tensors on the CPU, but for pixels and sounds."""
    devices = set[torch.device]()

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_cpu and not value.requires_grad:
            devices.add(value.device)
            return value.to(HOST, non_blocking=True)
        if type(value) in (list, tuple):
            return type(value)(map(move, value))
        if isinstance(value, MutableMapping):
            value = copy.copy(value)
            value.update({key: move(value[key]) for key in list(value) if key not in _STAYING})
        return value

    moved = move(nest)
    for device in devices:  # this copy comes after the others
        torch.zeros((), device=device).cpu()
    return cast(Nest, moved)
