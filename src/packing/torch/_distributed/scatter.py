"""Moves samples and results between ranks. Whatever fails on one rank raises on all.

One rank holds a step's samples, and plans them. `scatter` sends each rank its own micro-batches,
and `gather` brings one result for each sample back, in the samples' order.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast

from packing import PackingError, Schedule
from packing.torch._distributed.exchange import Group, Ranks, as_received

Item = TypeVar("Item")


class Fingerprinted(Protocol):
    @property
    def fingerprint(self) -> str: ...


class Share(list[list[Any]]):
    """One rank's micro-batches of samples, with their `indices` and the whole plan's totals."""

    def __init__(self, samples: Sequence[object], plan: Schedule, rank: int) -> None:
        self.indices = plan[rank]
        super().__init__([samples[i] for i in batch] for batch in self.indices)
        self.ranks = plan.ranks
        self.num_items = len(plan.rank_of)
        self.total_samples = plan.total_samples
        self.total_loss_samples = plan.total_loss_samples
        self.total_tokens = plan.total_tokens
        self.total_loss_tokens = plan.total_loss_tokens
        self.fingerprint = plan.fingerprint


def _check_ranks(plan: Schedule | Share, size: int) -> None:
    if plan.ranks != size:
        raise PackingError(f"the plan is for {plan.ranks} ranks, but the group has {size}")


def _check_rank(rank: int, name: str, size: int) -> None:
    if not 0 <= rank < size:
        raise PackingError(f"{name} is {rank}; give a rank of the group, from 0 to {size - 1}")


def scatter(
    samples: Sequence[object] | None,
    plan: Schedule | Callable[[], Schedule] | None,
    *,
    src: int = 0,
    group: Group = None,
) -> Share:
    """Send each rank only its own micro-batches. All ranks call it; only `src`'s arguments count.

    `plan` may be a function that makes the plan, so that an error in planning reaches every rank
    too. `src` counts within `group`. Tensors arrive on the CPU.
    """
    ranks = Ranks.of(group)
    with ranks.together():
        _check_rank(src, "src", ranks.count)
        if ranks.rank != src:
            return cast(Share, ranks.gather(None)[src])
        made = plan() if callable(plan) else plan
        if samples is None or not isinstance(made, Schedule):
            raise PackingError(f"rank {src} must pass the samples and their Schedule to scatter")
        _check_ranks(made, ranks.count)
        if len(samples) != len(made.rank_of):
            raise PackingError(
                f"scatter got {len(samples)} samples for a plan of {len(made.rank_of)}"
            )
        shares = [Share(samples, made, rank) for rank in range(ranks.count)]
        return as_received(ranks.exchange(shares)[src])


def gather(
    results: Iterable[object],
    plan: Schedule | Share,
    *,
    dst: int | None = 0,
    group: Group = None,
    fill: object = None,
) -> list[Any] | None:
    """Bring per-sample results to `dst`, or to all ranks if it is None, in input order.

    `results` has one entry for each of this rank's samples, in the order of its micro-batches.
    Samples that are not in the plan get `fill`. Other ranks get None. Tensors arrive on the CPU.
    """
    ranks = Ranks.of(group)
    with ranks.together():
        _check_rank(dst or 0, "dst", ranks.count)
        _check_ranks(plan, ranks.count)
        batches = plan.indices if isinstance(plan, Share) else plan[ranks.rank]
        indices = list(itertools.chain(*batches))
        values = list(results)
        if len(values) != len(indices):
            raise PackingError(
                f"rank {ranks.rank} passed {len(values)} results for its {len(indices)} samples; "
                "give one flat list, joined over the micro-batches"
            )
        _check_fingerprints(ranks.gather(plan.fingerprint))
        own = list(zip(indices, values, strict=True))
        labelled = ranks.exchange([own if dst in (None, to) else [] for to in range(ranks.count)])
        if dst not in (None, ranks.rank):
            return None
        labelled[ranks.rank] = as_received(own)
    ordered = [fill] * (plan.num_items if isinstance(plan, Share) else len(plan.rank_of))
    for index, value in itertools.chain.from_iterable(labelled):
        ordered[index] = value
    return ordered


class equal_counts(Generic[Item]):
    """Iterates `batches`, then `fill()` until every rank has run out, so that none waits for ever.

    For a stream that is split by rank. Each batch costs one small exchange.

    >>> list(equal_counts([[1], [2]], list))
    [[1], [2]]
    """

    def __init__(
        self, batches: Iterable[Item], fill: Callable[[], Item], *, group: Group = None
    ) -> None:
        self._batches = batches
        self._fill = fill
        self._group = group

    def __iter__(self) -> Iterator[Item]:
        batches = iter(self._batches)
        ranks = Ranks.of(self._group)
        while True:
            with ranks.guard():
                taken = list(itertools.islice(batches, 1))
            if not any(ranks.gather(len(taken))):
                return
            yield taken[0] if taken else self._fill()


def check_agreement(plan: Fingerprinted | str, *, group: Group = None) -> None:
    """Raise on every rank unless all hold the same plan, sampler or fingerprint."""
    ranks = Ranks.of(group)
    with ranks.together():
        _check_fingerprints(ranks.gather(plan if isinstance(plan, str) else plan.fingerprint))


def _check_fingerprints(fingerprints: list[str]) -> None:
    for rank, fingerprint in enumerate(fingerprints):
        if fingerprint != fingerprints[0]:
            raise PackingError(
                f"the ranks' plans differ: rank 0 has {fingerprints[0]} and rank {rank} has "
                f"{fingerprint}; give all the same lengths, options, seed, epoch and release"
            )
