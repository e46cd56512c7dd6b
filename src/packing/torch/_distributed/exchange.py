"""Messages between all ranks, which also carry one rank's fault to the others.

Everything goes through `Ranks.exchange`, an all-to-all of pickles. That is the only collective, so
a rank that has failed can send its error in place of whichever message comes next. The other ranks
then raise too, and do not hang.
"""

import contextlib
import datetime
import io
import pickle
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from packing import PackingError
from packing.torch._distributed.ranks import has_group

Group: TypeAlias = "dist.ProcessGroup | None"  # None is the default group
Message = TypeVar("Message")
_TWINS: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]" = (
    weakref.WeakKeyDictionary()
)
# A rank may wait while another generates or saves. One that has died is noticed at once.
_PATIENCE = datetime.timedelta(hours=12)


class RankFault(PackingError):
    """A rank failed. Only the library's own `error` travels along: another might not unpickle."""

    error: PackingError | None = None


class CommonFault(Exception):
    """One that all ranks raise by themselves, and so need not be told of."""


class Ranks:
    """A process group, whose models run on `device`. A `count` of 1 needs no group.

    Messages are bytes on the host, so they go over gloo, and take no memory or time on a GPU.
    """

    def __init__(self, count: int, rank: int, device: torch.device, group: Group = None) -> None:
        self.count = count
        self.rank = rank
        self.device = device
        self.group = group
        self._reported: Exception | None = None  # a fault that is not to be sent, or not again

    @classmethod
    def of(cls, group: Group) -> "Ranks":
        if not has_group():
            return cls(1, 0, torch.device("cpu"))
        if (rank := dist.get_rank(group)) < 0:
            raise PackingError(
                f"rank {dist.get_rank()} is not in the group; only its ranks may call"
            )
        backends = dist.get_backend_config(group)  # such as "cpu:gloo,cuda:nccl"
        device = torch.device("cpu" if "cpu:" in backends else backends.partition(":")[0])
        return cls(dist.get_world_size(group), rank, device, group)

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        """Sends `messages[r]` to rank `r`, and returns each rank's message for this one.

        Tensors arrive detached, on the CPU. This rank's message to itself is returned as it is.
        """
        own = messages[self.rank]
        parts = self._all_to_all(messages, has_failed=isinstance(own, RankFault))
        return [own if rank == self.rank else pickle.loads(part) for rank, part in enumerate(parts)]

    def _all_to_all(self, messages: Sequence[object], *, has_failed: bool) -> list[bytes]:
        """Each rank's pickle. A negative size marks a fault, which is raised before any is read."""
        if self.count == 1:
            return [b""]
        sizes, sent = self._pickled(messages)
        group = _over_gloo(self.group)

        header = torch.empty(self.count, dtype=torch.int64, device="cpu")
        sign = -1 if has_failed else 1
        dist.all_to_all_single(header, sign * header.new_tensor(sizes), group=group)
        signed_sizes = header.tolist()
        coming = list(map(abs, signed_sizes))

        received = sent.new_empty(sum(coming))
        dist.all_to_all_single(received, sent, coming, sizes, group=group)
        parts = [part.numpy().data for part in received.split(coming)]  # type: ignore[no-untyped-call]
        for rank, size in enumerate(signed_sizes):
            if size < 0 and (not has_failed or rank < self.rank):  # the first rank that failed
                raise pickle.loads(parts[rank])
        return parts

    def _pickled(self, messages: Sequence[object]) -> tuple[list[int], torch.Tensor]:
        """The size of each rank's message, and their bytes. One for many ranks is pickled once."""
        pickles: dict[int, bytes] = {}
        parts = []
        for rank, message in enumerate(messages):
            if rank != self.rank and id(message) not in pickles:
                pickles[id(message)] = _dumps(message)
            parts.append(b"" if rank == self.rank else pickles[id(message)])
        return list(map(len, parts)), torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)

    def gather(self, value: object) -> list[Any]:
        return self.exchange([value] * self.count)

    def any(self, flag: bool) -> bool:
        """Whether it is true on any rank."""
        return any(self.gather(flag))

    def first(self, value: Message | None) -> Message | None:
        """The lowest rank's value that is not None, so that all act on the same one."""
        return next((found for found in self.gather(value) if found is not None), None)

    def alone(self) -> "Ranks":
        """This rank by itself, for work that the others may not be doing."""
        return Ranks(1, 0, self.device)

    def _report(self, error: Exception) -> RankFault:
        """Sends `error` in place of the next message. Returns the first failed rank's fault."""
        fault = RankFault(f"rank {self.rank} failed: {error!r}")
        fault.error = error if isinstance(error, PackingError) else None
        try:
            self.gather(fault)
        except RankFault as earlier:
            return earlier
        return fault

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """A fault in here raises on all ranks. Their next collective must be an `exchange`."""
        try:
            yield
        except Exception as error:
            if error is not self._reported and not isinstance(error, RankFault | CommonFault):
                self._reported = error
                self._report(error)
            raise

    @contextlib.contextmanager
    def unguarded(self, applies: bool = True) -> Iterator[None]:
        """For code with collectives of its own, in which the other ranks may be waiting."""
        try:
            yield
        except Exception as error:
            self._reported = error if applies else self._reported
            raise

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A guard that all ranks leave together, or else with the same `PackingError`."""
        try:
            yield
            self.gather(None)
        except Exception as error:
            fault = error if isinstance(error, RankFault) else self._report(error)
            if error is (common := fault.error or fault):
                raise
            raise common from (None if error is fault else error)


def _over_gloo(group: Group) -> "dist.ProcessGroup":
    """The group itself if it can send from the host, or else a twin that its ranks make once."""
    group = group or cast(dist.ProcessGroup, dist.group.WORLD)
    if "cpu:" in dist.get_backend_config(group):
        return group
    if group not in _TWINS:
        _TWINS[group] = dist.new_group(
            dist.get_process_group_ranks(group),
            timeout=_PATIENCE,
            backend="gloo",
            use_local_synchronization=group is not dist.group.WORLD,
        )
    return _TWINS[group]


def as_received(message: Message) -> Message:
    """A copy of `message` as another rank would get it."""
    return cast(Message, pickle.loads(_dumps(message)))


def _dumps(message: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        copy = value.detach().cpu()  # a GPU tensor would land on the same GPU
        is_dense = copy.layout == torch.strided and not (copy.is_quantized or copy.is_nested)
        if type(copy) is not torch.Tensor or not is_dense:
            return copy.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # type: ignore[no-untyped-call]
        # As bytes, since torch's pickles hold a view's whole storage, and not its newer types.
        data = _bytes_of(copy.resolve_conj().resolve_neg().contiguous())
        return _from_bytes, (data, copy.dtype, copy.shape)


def _bytes_of(tensor: torch.Tensor) -> NDArray[np.uint8]:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def _from_bytes(data: NDArray[np.uint8], dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    _bytes_of(tensor)[:] = data
    return tensor
