"""The base of the classes that extend a `Trainer`, which is not imported until it is used."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:

    class TrainerPart(Any):  # type: ignore[misc]
        """A base for classes that come before some `Trainer` and use its members."""
else:
    TrainerPart = object
