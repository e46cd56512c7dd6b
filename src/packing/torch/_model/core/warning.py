"""Tells users, once for each cause, that a model runs on a slower path."""

import contextlib
import warnings
from collections.abc import Iterator

_told: set[str] = set()


def warn_slow(message: str) -> None:
    if message not in _told:
        _told.add(message)
        warnings.warn(message, stacklevel=2)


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
