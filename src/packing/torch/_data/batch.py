"""The collator's result: a dict that moves to a device, whole or value by value.

Many loops write `{k: v.to(device) for k, v in batch.items()}`. A packed batch also holds plain
numbers and lists, so those get a `to` of their own.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.types import Device

# What to call when a collator or a batch is made, or a batch arrives from a loader's worker.
ON_USE: list[Callable[[], None]] = []


def announce() -> None:
    for listener in ON_USE:
        listener()


class _Movable:
    """Gives `to` to a value that is no tensor. The result is the plain value again."""

    value: object

    def to(self, device: Device, non_blocking: bool = False) -> object:
        return _moved(self.value, device, non_blocking)


class _Number(_Movable, int):
    pass


class _List(_Movable, list[object]):
    @property
    def value(self) -> list[object]:  # type: ignore[override]
        return list(self)


class PackedBatch(dict[str, Any]):
    """Every value from `items` and `values` has `to`.

    `**batch` and `batch[name]` give plain values: `torch.compile` would compile again for each
    value of a subclass of `int`.
    """

    def __init__(self, fields: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__(fields)
        announce()
        for name, value in dict.items(self):
            if isinstance(value, _Movable):
                self[name] = value.value

    def __reduce__(self) -> tuple[object, ...]:
        return PackedBatch, ({**self},)

    def items(self) -> Any:
        return {name: _movable(self[name]) for name in self}.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def to(self, device: Device, non_blocking: bool = False) -> "PackedBatch":
        """A batch with its tensors on `device`."""
        return PackedBatch({name: _moved(self[name], device, non_blocking) for name in self})


def _movable(value: object) -> object:
    if type(value) is not int and type(value) is not bool:
        return _List(value) if type(value) is list else value
    number = _Number(value)
    number.value = value
    return number


def _moved(value: object, device: Device, non_blocking: bool) -> object:
    if type(value) is list:
        return [_moved(item, device, non_blocking) for item in value]
    if isinstance(value, torch.Tensor | _Movable):
        return value.to(device, non_blocking=non_blocking)
    return value
