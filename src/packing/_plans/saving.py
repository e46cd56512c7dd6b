"""Plans as JSON: the fields of the schema, the kind of plan and a checksum."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, TypeAlias, get_args

from packing._core.errors import PackingError, with_context
from packing._core.inputs import check_format, printable, show
from packing._files import written_whole
from packing._plans.balanced import Partition, Schedule
from packing._plans.context import ContextSchedule
from packing._plans.packed import Packing
from packing._plans.patterns import Patterns
from packing._plans.schema import NEWEST

AnyPlan: TypeAlias = Packing | Partition | Schedule | ContextSchedule | Patterns
_KINDS = {kind.__name__: kind for kind in get_args(AnyPlan)}


def _text(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":"), default=lambda array: array.tolist()).encode()


def _checksum(kind: str, state: dict[str, Any]) -> str:
    """Of the values as read, so that a tool may lay the file out anew."""
    return hashlib.sha256(_text(dict(sorted({**state, "kind": kind}.items())))).hexdigest()


def save(plan: AnyPlan, path: str | os.PathLike[str]) -> None:
    kind, state = type(plan).__name__, plan.__getstate__()
    head = {"format": state["format"], "kind": kind, "checksum": _checksum(kind, state)}
    with written_whole(path) as file:
        file.write(_text({**head, **state}) + b"\n")


def load(path: str | os.PathLike[str]) -> AnyPlan:
    """Read a plan that `save` wrote. It runs no code from the file, and validates the plan.

    Raises:
        PackingError: if the file is cut short, was edited, or comes from a later release.
    """
    contents = Path(path).read_bytes()
    try:
        return _read(contents)
    except PackingError as error:
        raise with_context(error, place=f"{printable(os.fspath(path))}: ") from None


def _read(contents: bytes) -> AnyPlan:
    try:
        fields = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise PackingError(f"the file is cut short or not JSON ({error}); save it again") from None
    check_format(fields, NEWEST, "the file")
    name = fields.get("kind")
    if not isinstance(name, str) or name not in _KINDS:
        raise PackingError(f"the kind of plan is {show(name)}, not one of {', '.join(_KINDS)}")
    plan: AnyPlan = object.__new__(_KINDS[name])
    plan.__setstate__(fields)
    if fields.get("checksum") != _checksum(name, plan.__getstate__()):
        raise PackingError("the file was changed, as its checksum shows; save the plan again")
    plan.validate()
    return plan
