"""Moves samples and results between ranks. Whatever fails on one rank raises on all."""

import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from packing import PackingError, Schedule
from packing.torch._distributed.collectives import all_gather, largest, on_all_ranks, size_and_rank

Batch = TypeVar("Batch")
_FAILED = 2


class Share(list[list[Any]]):
    """One rank's micro-batches of samples, with their `indices` and the whole plan's totals."""

    def __init__(self, samples: Sequence[Any], plan: Schedule, rank: int) -> None:
        self.indices = plan[rank]
        super().__init__([samples[i] for i in each] for each in self.indices)
        self.ranks = plan.ranks
        self.num_items = len(plan.rank_of)
        self.total_samples = plan.total_samples
        self.total_loss_samples = plan.total_loss_samples
        self.total_tokens = plan.total_tokens
        self.total_loss_tokens = plan.total_loss_tokens
        self.fingerprint = plan.fingerprint


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        # A view would take its whole storage along, and a GPU tensor would land on the same GPU.
        copy: Any = value.detach().to("cpu", copy=True)
        if (
            type(copy) is not torch.Tensor
            or copy.layout != torch.strided
            or copy.is_quantized
            or copy.is_nested
        ):
            return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        # As bytes, because torch's own pickles cannot hold its newer types.
        data = copy.resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
        return _from_bytes, (data, copy.dtype, copy.shape)


def _from_bytes(data: Any, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = data
    return tensor


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def _check_rank(rank: int, name: str, size: int) -> None:
    if not 0 <= rank < size:
        raise PackingError(f"{name} is {rank}; give a rank of the group, from 0 to {size - 1}")


def _check_ranks(plan: Schedule | Share, size: int) -> None:
    if plan.ranks != size:
        raise PackingError(f"the plan is for {plan.ranks} ranks, but the group has {size}")


def scatter(
    samples: Sequence[Any] | None,
    plan: Schedule | Callable[[], Schedule] | None,
    *,
    src: int = 0,
    group: Any = None,
) -> Share:
    """Send each rank only its own micro-batches. All ranks call it; only `src`'s arguments count.

    `plan` may be a function that makes the plan, so that an error in planning reaches every rank
    too. `src` counts within `group`. Tensors arrive on the CPU.
    """
    size, rank = size_and_rank(group)

    def divide() -> list[bytes] | None:
        _check_rank(src, "src", size)
        if rank != src:
            return None
        made = plan() if callable(plan) else plan
        if samples is None or not isinstance(made, Schedule):
            raise PackingError(f"rank {src} must pass the samples and their Schedule to scatter")
        _check_ranks(made, size)
        if len(samples) != len(made.rank_of):
            raise PackingError(
                f"scatter got {len(samples)} samples for a plan of {len(made.rank_of)}"
            )
        return [_dumps(Share(samples, made, each)) for each in range(size)]

    shares = on_all_ranks(divide, group)
    received: list[Any] = [shares[0] if shares and size == 1 else None]
    if size > 1:
        dist.scatter_object_list(received, shares, group=group, group_src=src)
    share: Share = on_all_ranks(lambda: pickle.loads(received[0]), group)
    return share


def gather(
    results: Iterable[Any],
    plan: Schedule | Share,
    *,
    dst: int | None = 0,
    group: Any = None,
    fill: Any = None,
) -> list[Any] | None:
    """Bring per-sample results to `dst`, or to all ranks if it is None, in input order.

    `results` has one entry for each of this rank's samples, in the order of its micro-batches.
    Samples that are not in the plan get `fill`. Other ranks get None. Tensors arrive on the CPU.
    """
    size, rank = size_and_rank(group)

    def label() -> bytes:
        _check_rank(dst or 0, "dst", size)
        _check_ranks(plan, size)
        indices = [
            i for each in (plan.indices if isinstance(plan, Share) else plan[rank]) for i in each
        ]
        values = list(results)
        if len(values) != len(indices):
            raise PackingError(
                f"rank {rank} passed {len(values)} results for its {len(indices)} samples; give "
                "one flat list, joined over the micro-batches"
            )
        return _dumps(list(zip(indices, values, strict=True)))

    own = on_all_ranks(label, group)
    check_agreement(plan, group=group)
    if dst is None or size == 1:
        parts = all_gather(own, group)
    else:
        parts = [None] * size
        dist.gather_object(own, parts if rank == dst else None, group=group, group_dst=dst)
    labelled = on_all_ranks(lambda: [pickle.loads(part) for part in parts if part], group)
    if dst not in (None, rank):
        return None
    ordered = [fill] * (plan.num_items if isinstance(plan, Share) else len(plan.rank_of))
    for index, value in itertools.chain.from_iterable(labelled):
        ordered[index] = value
    return ordered


class equal_counts(Generic[Batch]):
    """Iterates `batches`, then `fill()` until every rank has run out, so that none waits for ever.

    For a stream that is split by rank. Each batch costs one small all-reduce.

    >>> list(equal_counts([[1], [2]], list))
    [[1], [2]]
    """

    def __init__(
        self, batches: Iterable[Batch], fill: Callable[[], Batch], *, group: Any = None
    ) -> None:
        self._batches, self._fill, self._group = batches, fill, group

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self._batches)
        while True:
            try:
                taken = list(itertools.islice(batches, 1))
            except Exception:
                largest(_FAILED, self._group)
                raise
            verdict = largest(len(taken), self._group)
            if verdict == _FAILED:
                raise PackingError("another rank failed to make its next batch; see its error")
            if not verdict:
                return
            yield taken[0] if taken else self._fill()


def check_agreement(plan: Any, *, group: Any = None) -> None:
    """Raise on every rank unless all hold the same plan, sampler or fingerprint."""
    own = on_all_ranks(lambda: plan if isinstance(plan, str) else plan.fingerprint, group)
    fingerprints = all_gather(own, group)
    for rank, fingerprint in enumerate(fingerprints):
        if fingerprint != fingerprints[0]:
            raise PackingError(
                f"the ranks' plans differ: rank 0 has {fingerprints[0]} and rank {rank} has "
                f"{fingerprint}; give all the same lengths, options, seed, epoch and release"
            )
