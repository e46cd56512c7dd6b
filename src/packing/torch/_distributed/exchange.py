"""Messages between all ranks, which also carry one rank's fault to the others."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from packing import PackingError


class RankFault(PackingError):
    """Another rank failed."""


class CommonFault(Exception):
    """One that all ranks raise by themselves, and so need not be told of."""


class Ranks:
    """The default process group. With a `count` of 1, there need be none."""

    def __init__(self, count: int, rank: int, device: torch.device) -> None:
        self.count, self.rank, self.device = count, rank, device
        self._settled: Exception | None = None  # a fault that is not to be sent, or not again

    def exchange(self, messages: Sequence[Any]) -> list[Any]:
        """Sends `messages[r]` to rank `r`, and returns each rank's message for this one."""
        if self.count == 1:
            return list(messages)
        pickled = {id(each): each for at, each in enumerate(messages) if at != self.rank}
        pickled = {key: pickle.dumps(each) for key, each in pickled.items()}
        parts = [b"" if at == self.rank else pickled[id(each)] for at, each in enumerate(messages)]
        sizes = torch.tensor(list(map(len, parts)), device=self.device)
        coming = torch.empty_like(sizes)
        dist.all_to_all_single(coming, sizes)
        sent = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8).to(self.device)
        received = sent.new_empty(int(coming.sum()))
        dist.all_to_all_single(received, sent, coming.tolist(), sizes.tolist())
        found = [
            messages[at] if at == self.rank else pickle.loads(each.numpy().data)
            for at, each in enumerate(received.cpu().split(coming.tolist()))  # type: ignore[no-untyped-call]
        ]
        if fault := next((each for each in found if isinstance(each, RankFault)), None):
            raise fault
        return found

    def gather(self, value: Any) -> list[Any]:
        return self.exchange([value] * self.count)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """A fault in here raises on all ranks. Their next collective must be an `exchange`."""
        try:
            yield
        except Exception as error:
            if error is not self._settled and not isinstance(error, RankFault | CommonFault):
                self._settled = error
                with contextlib.suppress(RankFault):
                    self.gather(RankFault(f"rank {self.rank} failed: {error!r}"))
            raise

    @contextlib.contextmanager
    def unguarded(self, applies: bool = True) -> Iterator[None]:
        """For code with collectives of its own, in which the other ranks may be waiting."""
        try:
            yield
        except Exception as error:
            self._settled = error if applies else self._settled
            raise
