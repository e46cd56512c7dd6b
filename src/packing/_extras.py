"""Says what to install when an optional dependency is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs {error.name}: pip install 'rl-packing[{extra}]'", name=error.name
        ) from error
