"""The collator's result: a dict that moves to a device, whole or value by value."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch


class _Movable:
    """Gives `to` to a value that is no tensor. The result is the plain value again."""

    value: Any

    def to(self, device: Any, non_blocking: bool = False) -> Any:
        return _moved(self.value, device, non_blocking)


class _Number(_Movable, int):
    pass


class _List(_Movable, list[Any]):
    @property
    def value(self) -> list[Any]:
        return list(self)


class Batch(dict[str, Any]):
    """Every value from `items` and `values` has `to`.

    `**batch` and `batch[name]` give plain values: `torch.compile` would compile again for each
    value of a subclass of `int`.
    """

    def __init__(self, fields: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__(fields)
        for name, value in dict.items(self):
            if isinstance(value, _Movable):
                self[name] = value.value

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, ({**self},)

    def items(self) -> Any:
        return {name: _movable(self[name]) for name in self}.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """A batch with its tensors on `device`."""
        return Batch({name: _moved(self[name], device, non_blocking) for name in self})


def _movable(value: Any) -> Any:
    if type(value) not in (int, bool):
        return _List(value) if type(value) is list else value
    number = _Number(value)
    number.value = value
    return number


def _moved(value: Any, device: Any, non_blocking: bool) -> Any:
    if type(value) is list:
        return [_moved(each, device, non_blocking) for each in value]
    if torch.is_tensor(value) or isinstance(value, _Movable):
        return value.to(device, non_blocking=non_blocking)
    return value
