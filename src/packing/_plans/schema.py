"""The one schema under which plans are stored.

A state has the lowest format that can hold it: a field from a later format is left out while it
has its default. So a new field changes nothing for the plans that do not use it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from packing._core.errors import PackingError
from packing._core.inputs import check_format, show


class Field(NamedTuple):
    kind: type  # of the value; a NumPy type stands for a flat array of it
    optional: bool = False  # may be None
    since: int = 1  # the format that added it
    default: Any = None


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
    # Packing
    "cuts": Field(np.int64, optional=True),
    "proven": Field(int, optional=True),
    # Partition and Schedule
    "item_costs": Field(np.float64),
    "subset": Field(np.int64, optional=True),
    "ranks": Field(int),
    "lower_bound": Field(int),
    "total_loss_tokens": Field(int, optional=True),
    "may_be_empty": Field(bool),
    # Patterns
    "groups": Field(tuple),
    "bound": Field(int),
}
NEWEST = max(field.since for field in FIELDS.values())


def to_state(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {
        name: value
        for name, value in values.items()
        if FIELDS[name].since == 1 or value is not FIELDS[name].default
    }
    return {"format": max(FIELDS[name].since for name in kept), **kept}


def from_state(state: Any, names: Iterable[str], what: str) -> dict[str, Any]:
    """The named fields of `state`, each of the right type."""
    check_format(state, NEWEST, what)
    values = {}
    for name in names:
        field = FIELDS[name]
        if name not in state and field.since == 1:
            raise PackingError(f"{what} is damaged: it has no {name}; store it again")
        value = values[name] = state.get(name, field.default)
        if not (_is_a(value, field.kind) or (value is None and field.optional)):
            raise PackingError(f"{what} is damaged: its {name} is {show(value)}; store it again")
    return values


def _is_a(value: Any, kind: type) -> bool:
    if issubclass(kind, np.generic):
        return isinstance(value, np.ndarray) and value.dtype.type is kind and value.ndim == 1
    return type(value) is kind
