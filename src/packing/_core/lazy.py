"""Work put off until first use, with no lock that a forked child could inherit held."""

import importlib
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

# Held while importing or compiling. Both take locks of their own, so a fork waits for this one.
# numba logs, so the fork must wait before it takes logging's lock: hence the import above.
LOADING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOADING.acquire, after_in_parent=LOADING.release, after_in_child=LOADING.release
    )


def imported(name: str) -> Any:
    with LOADING:
        try:
            return importlib.import_module(name)
        except ImportError as error:
            if isinstance(error.__cause__, KeyboardInterrupt):  # as pybind11 wraps it
                raise error.__cause__ from None
            raise


class cached(Generic[Value]):
    """`functools.cached_property` without the lock that it has before Python 3.12."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
