"""`PackedBatchSampler`: a `DataLoader`'s batches, under a cap on tokens.

Each epoch is one `packing.schedule` of the whole dataset, seeded by the epoch's number. Every rank
makes the same plan, and serves its own part of it. `cursor.py` keeps the place within an epoch.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from torch.utils.data import Sampler

from packing import Cost, PackingError, PrefixTree, Schedule
from packing._core.inputs import as_sequence, read_amounts, read_labels, read_lengths, whole_number
from packing._core.options import Limits, with_amounts
from packing._core.types import Int64s, Labels, Numbers
from packing.torch._batch.loss import By, loss_scale
from packing.torch._data.cursor import Cursor, Item
from packing.torch._data.epoch import SamplerConfig
from packing.torch._data.readers import BatchIterator, check_preparing, refuse_sharding
from packing.torch._distributed.ranks import find_rank, has_group

_MAX_SEED = 2**64 - 1


class PackedBatchSampler(Sampler[list[int]]):
    """Batches under a token cap, for `DataLoader(batch_sampler=...)`.

    Every sample comes once per epoch, on one rank. All ranks plan alike with no communication, and
    `len()` is the same on every rank and in every epoch. Call `set_epoch` for a new mix.

    Args:
        num_replicas, rank: by default from `torch.distributed`. Until its group exists, they
            come from `WORLD_SIZE` and `RANK`.
        shuffle: if false, every epoch is the same plan, with its costliest batches first.
        multiple_of: `len()` is a multiple of this: your gradient accumulation steps.
        loss_tokens: one count per sample, for `loss_scales`.
        Other options are as in `packing.schedule`, and `lengths` may be a `PrefixTree`.

    >>> sampler = PackedBatchSampler([3] * 12, capacity=9)
    >>> len(sampler), sorted(map(len, sampler))
    (4, [3, 3, 3, 3])
    """

    def __init__(
        self,
        lengths: Numbers | PrefixTree,
        capacity: int,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        multiple_of: int = 1,
        cost: Cost | Numbers | None = None,
        objective: Literal["lockstep", "total"] = "lockstep",
        shortfall: Literal["error", "empty"] = "error",
        loss_tokens: Numbers | None = None,
        oversize: Literal["error", "alone", "drop"] = "error",
        align: int = 1,
        max_items: int | None = None,
        together: Labels | None = None,
        limits: Limits | None = None,
        classes: Labels | None = None,
        padded: bool = False,
    ) -> None:
        self.num_replicas, found = find_rank(num_replicas, rank)
        self.rank = found or 0
        # The caller's own arguments, kept until the process group exists.
        self._rank_arguments = (num_replicas, rank) if rank is None and not has_group() else None
        self._is_prepared = False  # by Accelerate, in a way that keeps its batches
        tree = lengths if isinstance(lengths, PrefixTree) else None
        # Owned copies: each epoch plans from them again.
        sizes = read_lengths(lengths.lengths if isinstance(lengths, PrefixTree) else lengths)
        counts = None if loss_tokens is None else read_lengths(loss_tokens, "loss_tokens")
        shuffle_seed = whole_number(seed, "seed", -_MAX_SEED, _MAX_SEED) if shuffle else None
        options = {
            "capacity": capacity,
            "ranks": self.num_replicas,
            "multiple_of": whole_number(multiple_of, "multiple_of"),
            "min_microbatches": 0,
            "cost": cost if cost is None or isinstance(cost, Cost) else read_amounts(cost, "cost"),
            "objective": objective,
            "shortfall": shortfall,
            "loss_tokens": counts,
            "oversize": oversize,
            "align": align,
            "max_items": max_items,
            "together": None if together is None else read_labels(together, len(sizes)),
            "limits": with_amounts(limits, read_lengths),
            "classes": None if classes is None else copy.copy(as_sequence(classes, "classes")),
            "padded": padded,
        }
        self._cursor = Cursor(SamplerConfig(sizes, tree, shuffle_seed, options))

    def __copy__(self) -> "PackedBatchSampler":
        other = object.__new__(type(self))
        vars(other).update(vars(self), _cursor=copy.copy(self._cursor))
        return other

    @property
    def epoch(self) -> int:
        return self._cursor.number

    @property
    def plan(self) -> Schedule:
        """This epoch's schedule for all ranks. Its `dropped` tells what `oversize` left out."""
        return cursor_of(self).epoch.plan

    @property
    def fingerprint(self) -> str:
        return self.plan.fingerprint

    @property
    def sampler(self) -> "PackedBatchSampler":
        """Itself. Accelerate's and Lightning's wrappers pass `set_epoch` on through this name."""
        self._is_prepared = check_preparing(self.plan.ranks, len(self)) or self._is_prepared
        return self

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`. If that is the current one, the position stays.

        After `load_state_dict`, the epochs before the saved one are done, and have no batches.
        """
        self._cursor.set_epoch(whole_number(epoch, "epoch", 0))

    def __len__(self) -> int:
        """The batches in a whole epoch. A resumed one yields only the rest."""
        return cursor_of(self).length

    def __iter__(self) -> Iterator[list[int]]:
        cursor = cursor_of(self)
        if self._rank_arguments is not None and find_rank(*self._rank_arguments)[1] is None:
            raise PackingError(
                f"WORLD_SIZE is {self.num_replicas}, but RANK is not set and there is no process "
                "group yet; iterate once the group exists, or give rank"
            )
        if not self._is_prepared:
            refuse_sharding()
        cursor.rewind(tracked=False)
        return BatchIterator(cursor.batches(self.rank))

    def track(self, loader: Iterable[Item]) -> Iterator[Item]:
        """Iterate `loader`, so that `state_dict` counts the batches you got, not those prefetched.

        For a prefetcher of your own around the loader. A loader's workers are allowed for anyway.
        """
        cursor_of(self).rewind(tracked=True)  # now too, for `loss_scales` if that is read first
        return self._cursor.count_consumed(loader)

    def loss_scales(self, by: By = "token") -> Iterator[float]:
        """`loss_scale` for each batch of the coming pass, over its window of `multiple_of`.

        Use it as `zip(loader, sampler.loss_scales())`.
        """
        _scale(cursor_of(self).config, np.empty(0, np.int64), by)  # a fault shows now
        return _scales(self._cursor, by)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, the same on every rank at the same step, and cheap to take at each."""
        return cursor_of(self).state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume exactly if the plan is the same, and otherwise pack the samples that are left."""
        if isinstance(state, Mapping) and "sampler" in state:  # a Trainer's packed_sampler.json
            state = state["sampler"]
        cursor_of(self).resume(state)


def cursor_of(sampler: PackedBatchSampler) -> Cursor:
    """The sampler's cursor, planned anew if a process group has begun since it was made."""
    cursor = sampler._cursor
    if sampler._rank_arguments is not None and has_group():
        replicas, rank = find_rank(*sampler._rank_arguments)
        sampler._rank_arguments = None
        sampler.rank = rank or 0
        if replicas != sampler.num_replicas:
            sampler.num_replicas = replicas
            state = cursor.state(cursor.start)
            cursor.replan(cursor.config.with_options(ranks=replicas))
            cursor.load(state)
    return cursor


def config_of(sampler: PackedBatchSampler) -> SamplerConfig:
    return cursor_of(sampler).config


def with_config(sampler: PackedBatchSampler, config: SamplerConfig) -> PackedBatchSampler:
    """A copy of `sampler` that plans from `config`, at the start of the same epoch."""
    other = copy.copy(sampler)
    other._cursor.replan(config)
    return other


def _scales(cursor: Cursor, by: By) -> Iterator[float]:
    """Each coming batch's scale. Lazy: StatefulDataLoader loads its state as its loop begins."""
    epoch = cursor.epoch
    start = cursor.start
    window = cursor.config.options["multiple_of"]
    for position in range(start, 0 if cursor.is_done else epoch.plan.num_microbatches):
        first = position - position % window
        if position in (first, start):
            scale = _scale(cursor.config, epoch.items(first, first + window), by)
        yield scale


def _scale(config: SamplerConfig, items: Int64s, by: By) -> float:
    ranks = config.options["ranks"]
    counts = config.options["loss_tokens"]
    totals = SimpleNamespace(
        ranks=ranks,
        total_loss_samples=len(items) if counts is None else int(np.count_nonzero(counts[items])),
        total_loss_tokens=None if counts is None else int(counts[items].sum()),
    )
    return loss_scale(totals, by)
