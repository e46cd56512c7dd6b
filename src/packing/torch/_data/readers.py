"""The loader that reads a sampler, and how far it runs ahead of the training loop."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

_LOADERS = ("torch.utils.data.", "torchdata.", "accelerate.data_loader")


class Pass:
    """Batches from a generator that gives None past their end, so that it sees every request."""

    def __init__(self, answers: Iterator[list[int] | None]) -> None:
        self._answers = answers

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> list[int]:
        if (batch := next(self._answers)) is None:
            raise StopIteration
        return batch


class Reader(NamedTuple):
    """A loader asks for `ahead` batches at once, and then for one with each that it gives out."""

    is_loader: bool = False
    ahead: int = 0
    in_order: bool = True
    by_accelerate: bool = False
    is_wrapped: bool = False  # something else reads ahead too, by an unknown count
    replays: bool = False  # it resumes by reading on from an earlier state


def current_reader() -> Reader:
    """The loader whose call is under way."""
    frame: Any = sys._getframe()
    callers = []
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(_LOADERS):
            callers.append(frame.f_locals.get("self"))
    loader: Any = next((each for each in callers if isinstance(each, _BaseDataLoaderIter)), None)
    if loader is None:
        return Reader()
    ahead = loader._num_workers * getattr(loader, "_prefetch_factor", 0)
    by_accelerate = any(type(each).__module__.startswith("accelerate.") for each in callers)
    is_direct = isinstance(getattr(loader, "_sampler_iter", None), Pass)
    return Reader(
        is_loader=True,
        ahead=ahead,
        in_order=getattr(loader, "_in_order", True),
        by_accelerate=by_accelerate,
        is_wrapped=by_accelerate or (ahead > 0 and not is_direct),
        replays=(getattr(loader, "_snapshot_interval", 1) or 1) > 1,
    )
