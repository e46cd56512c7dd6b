"""The calls that a loss makes of its models, and when two of them are the same.

We note each call that the stock loss would make, and run it ahead of time. The real loss gets those
values only if its call is the same in every argument that they depend on.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from packing.torch._batch.moving import on_host
from packing.torch._batch.names import MEDIA_FIELDS
from packing.torch._step.heads import Call


def with_own_tensors(inputs: Any) -> Any:
    """A copy of a batch, which a change in place does not reach. Pixels are too large to copy."""
    other = copy.copy(inputs)
    for name in list(other) if hasattr(other, "keys") else ():
        if torch.is_tensor(other[name]) and name not in MEDIA_FIELDS:
            other[name] = other[name].clone()
    return other


class NotedCall:
    """A call's arguments, and the versions that their tensors had when it was made."""

    def __init__(self, arguments: Call) -> None:
        self.arguments = arguments
        self._versions = _versions(arguments)

    def is_as(self, other: Call) -> bool:
        """Whether one set of values answers both calls. It waits for the device once at most."""
        ours = _deciding(self.arguments)
        theirs = _deciding(other)
        if ours.keys() != theirs.keys() or self._versions != _versions(self.arguments):
            return False
        equal = []
        for name, value in theirs.items():
            twin = ours[name]
            if not (torch.is_tensor(value) and torch.is_tensor(twin)):
                is_alike = value is twin or repr(value) == repr(twin)
                if type(value) is not type(twin) or not is_alike:
                    return False
            elif value.requires_grad or value.shape != twin.shape:
                return False
            elif value is not twin:
                equal.append((value == twin.to(value.device, non_blocking=True)).all())
        return not equal or all(on_host(equal))


def _versions(call: Call) -> list[int]:
    tensors = (value for value in call.values() if torch.is_tensor(value))
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _deciding(call: Call) -> dict[str, Any]:
    """The arguments on which the values depend."""
    defaults = {"use_cache": False, "return_dict": True}
    return {
        name: value
        for name, value in call.items()
        if name != "num_items_in_batch" and value is not None and value is not defaults.get(name)
    }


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
