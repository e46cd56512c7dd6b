"""The one schema under which plans are stored.

A state has the lowest format that can hold it: a field from a later format is left out while it
has its default. So a new field changes nothing for the plans that do not use it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from packing._core.errors import PackingError
from packing._core.inputs import MAX_TOTAL, check_format, show
from packing._core.options import Limit
from packing._core.prefixes import Prefixes

REQUIRED: Any = object()


class Field(NamedTuple):
    kind: Any  # of the value; a NumPy type stands for a flat array, and a NamedTuple for a dict
    optional: bool = False  # may be None
    since: int = 1  # the format that added it
    default: Any = REQUIRED
    many: bool = False  # a tuple of such values


FIELDS = {
    "lengths": Field(np.int64),
    "capacity": Field(int, optional=True),
    "indices": Field(np.int64),
    "offsets": Field(np.int64),
    # Options
    "oversize": Field(str),
    "align": Field(int),
    "max_items": Field(int, optional=True),
    "labels": Field(np.int64, optional=True),
    "limits": Field(Limit, since=2, default=(), many=True),
    "classes": Field(np.int64, optional=True, since=2, default=None),
    "padded": Field(bool, since=2, default=False),
    "prefixes": Field(Prefixes, optional=True, since=2, default=None),
    # Inside a limit, and inside the prefixes
    "name": Field(str),
    "amounts": Field(np.int64),
    "cap": Field(int),
    "places": Field(np.int64),
    "common": Field(np.int64),
    # Packing
    "cuts": Field(np.int64, optional=True),
    "proven": Field(int, optional=True),
    # Partition and Schedule
    "item_costs": Field(np.float64),
    "subset": Field(np.int64, optional=True),
    "ranks": Field(int),
    "lower_bound": Field(int),
    "total_loss_tokens": Field(int, optional=True),
    "samples_without_loss": Field(int, since=3, default=0),
    "may_be_empty": Field(bool),
    # ContextSchedule
    "cells": Field(np.int64, since=2),
    "group_sizes": Field(np.int64, since=2),
    "ideal_time": Field(float, since=2),
    "least_time": Field(float, since=2),
    # Patterns
    "groups": Field(tuple),  # of (((length, copies), ...), repeats)
    "bound": Field(int),
}
NEWEST = max(field.since for field in FIELDS.values())


def to_state(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {
        name: _plain(value, FIELDS[name])
        for name, value in values.items()
        if value is not FIELDS[name].default
    }
    return {"format": max(FIELDS[name].since for name in kept), **kept}


def _plain(value: Any, field: Field) -> Any:
    """With no class of ours inside, so that none is tied to its module."""
    if field.many:
        return [_plain(each, field._replace(many=False)) for each in value]
    return value._asdict() if hasattr(value, "_asdict") else value


def from_state(state: Any, names: Iterable[str], what: str) -> dict[str, Any]:
    """The named fields of `state`, each of the right type. An array may stand there as a list."""
    check_format(state, NEWEST, what)
    return _read_fields(state, names, what)


def _read_fields(state: Mapping[str, Any], names: Iterable[str], what: str) -> dict[str, Any]:
    values = {}
    for name in names:
        field = FIELDS[name]
        if name not in state and field.default is REQUIRED:
            raise PackingError(f"{what} is damaged: it has no {name}; store it again")
        try:
            values[name] = _read(state[name], field, what) if name in state else field.default
        except (TypeError, ValueError, OverflowError):
            raise PackingError(
                f"{what} is damaged: its {name} is {show(state[name])}; store it again"
            ) from None
    return values


def _read(value: Any, field: Field, what: str) -> Any:
    kind = field.kind
    if value is None and field.optional:
        return None
    if field.many and isinstance(value, list):
        return tuple(_read(each, field._replace(many=False), what) for each in value)
    if hasattr(kind, "_fields") and isinstance(value, dict) and not field.many:
        return kind(**_read_fields(value, kind._fields, what))
    if issubclass(kind, np.generic):
        if isinstance(value, list) and set(map(type, value)) <= {int, type(kind(0).item())}:
            return np.array(value, kind)
        if isinstance(value, np.ndarray) and value.dtype.type is kind and value.ndim == 1:
            return value
    elif kind is tuple and isinstance(value, list | tuple):
        return tuple(
            (
                tuple((_whole(length), _whole(copies)) for length, copies in contents),
                _whole(repeats),
            )
            for contents, repeats in value
        )
    elif type(value) is kind and not field.many:
        return _whole(value) if kind is int else value
    elif kind is float and type(value) is int:  # as other languages write a whole float
        return float(value)
    raise TypeError


def _whole(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= MAX_TOTAL:
        raise TypeError
    return value
