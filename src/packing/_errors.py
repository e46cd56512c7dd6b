"""The exceptions that the library raises."""

from typing import Any


class PackingError(ValueError):
    """The input cannot be packed as given. The message names the cause and the way out."""

    __module__ = "packing"


class OversizeError(PackingError):
    """Item `index`, of `length` tokens, does not fit in `capacity`.

    Under `together`, `index` is the label's first item and `length` the label's total.
    """

    __module__ = "packing"

    def __init__(self, message: str, index: int, length: int, capacity: int) -> None:
        super().__init__(message)
        self.index = index
        self.length = length
        self.capacity = capacity

    def __reduce__(self) -> tuple[Any, ...]:
        # Worker processes send exceptions home by pickle, which would lose the attributes.
        return type(self), (str(self), self.index, self.length, self.capacity)


class InfeasibleError(PackingError):
    """No plan meets the constraints, or none was found. The message says which."""

    __module__ = "packing"
