"""The exceptions that the library raises."""

import copy
from typing import Any, TypeVar

Error = TypeVar("Error", bound="PackingError")


class PackingError(ValueError):
    """The input cannot be packed as given. The message names the cause and the way out.

    Attributes:
        index: the item at fault, if one is.
        field: the argument, column or limit at fault, if one is.
        reason: what is wrong with it.
    """

    __module__ = "packing"

    index: int | None = None
    field: str | None = None
    _place = _subject = _advice = ""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.reason = str(self)


class OversizeError(PackingError):
    """Item `index`, of `length` tokens, does not fit in `capacity`.

    Under `together`, `index` is the label's first item and `length` the label's total.
    """

    __module__ = "packing"

    index: int

    def __init__(self, message: str, index: int, length: int, capacity: int) -> None:
        super().__init__(message)
        self.index = index
        self.length = length
        self.capacity = capacity

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.index, self.length, self.capacity), vars(self)


class InfeasibleError(PackingError):
    """No plan meets the constraints, or none was found. The message says which."""

    __module__ = "packing"


def with_context(
    error: Error,
    *,
    place: str | None = None,
    subject: str | None = None,
    index: int | None = None,
    field: str | None = None,
    advice: str | None = None,
) -> Error:
    """A copy of `error` with more facts, and the message that all its facts make.

    A message reads "place subject reason; advice". `subject` may refer to {index} and {field}.
    """
    error = copy.copy(error)
    if place is not None:
        error._place = place + error._place
    facts = {"_subject": subject, "index": index, "field": field, "_advice": advice}
    vars(error).update((name, fact) for name, fact in facts.items() if fact is not None)
    who = error._subject.format(index=error.index, field=error.field)
    message = f"{who} {error.reason}" if who else error.reason
    error.args = (error._place + message + (f"; {error._advice}" if error._advice else ""),)
    return error


def bad_item(
    index: int, field: str, reason: str, advice: str, subject: str = "item {index} of {field}"
) -> PackingError:
    return with_context(
        PackingError(reason), subject=subject, index=index, field=field, advice=advice
    )


def bad_argument(field: str, reason: str, advice: str) -> PackingError:
    return with_context(PackingError(reason), subject="{field}", field=field, advice=advice)
