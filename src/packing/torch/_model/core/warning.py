"""Warnings in a user's terms: what happened, what it costs, and what to do."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

_told: set[str] = set()


class Obstacle(NamedTuple):
    """Why something cannot be packed or regrouped, and what a user can do about it."""

    cause: str
    advice: str = "Nothing needs to be done"


def warn(message: str) -> None:
    """Warns from the library as a whole, so that Python prints no line of our source."""
    warnings.warn_explicit(message, UserWarning, "packing", 0, module="packing")


def warn_once(message: str) -> None:
    if message not in _told:
        _told.add(message)
        warn(message)


def warn_slow(what_happened: str) -> None:
    """For a slower way to the same values."""
    warn_once(f"{what_happened}. The results are the same, and nothing needs to be done.")


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """A slow path that is first taken in here still warns at the next real call."""
    before = set(_told)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        _told.intersection_update(before)
