"""`PackedBatchSampler`."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from types import SimpleNamespace
from typing import Any, Literal, TypeVar

import numpy as np
from torch.utils.data import Sampler

from packing import Cost, PackingError, PrefixTree, Schedule, schedule
from packing._core.inputs import (
    as_sequence,
    check_format,
    read_amounts,
    read_labels,
    read_lengths,
    show,
    whole_number,
)
from packing._core.options import Limits, with_amounts
from packing._core.types import Bools, Int64s, Labels, Numbers
from packing.torch._data.epoch import Epoch, decode
from packing.torch._data.loss import By, loss_scale
from packing.torch._distributed.ranks import find_rank, has_group, refuse_unvetted, vet_preparing

_FORMAT = 1
_MOST = 2**64 - 1
Batch = TypeVar("Batch")


class PackedBatchSampler(Sampler[list[int]]):
    """Batches under a token cap, for `DataLoader(batch_sampler=...)`.

    Every sample comes once an epoch, on one rank. All ranks plan alike with no communication, and
    `len()` is the same on every rank and in every epoch. Call `set_epoch` for a new mix.

    Args:
        num_replicas, rank: by default from `torch.distributed`. Until its group exists, they
            come from `WORLD_SIZE` and `RANK`.
        shuffle: if false, every epoch is the same plan, with its costliest batches first.
        multiple_of: `len()` is a multiple of this: your gradient accumulation steps.
        loss_tokens: one count a sample, for `loss_scales`.
        Other options are as in `packing.schedule`, and `lengths` may be a `PrefixTree`.

    >>> sampler = PackedBatchSampler([3] * 12, capacity=9)
    >>> len(sampler), sorted(map(len, sampler))
    (4, [3, 3, 3, 3])
    """

    # Defaults, also for samplers that an earlier release pickled.
    _guessed: tuple[int | None, int | None] | None = None  # the arguments, until the group exists
    _vetted = _loaded_at_end = False
    _tree: PrefixTree | None = None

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
        if rank is None and not has_group():
            self._guessed = num_replicas, rank
        # Owned copies: each epoch plans from them again.
        if isinstance(lengths, PrefixTree):
            self._tree, lengths = lengths, lengths.lengths
        self._lengths = read_lengths(lengths)
        self._digest = _digest(self._lengths)
        self._loss_tokens = (
            None if loss_tokens is None else read_lengths(loss_tokens, "loss_tokens")
        )
        self._seed = whole_number(seed, "seed", -_MOST, _MOST) if shuffle else None
        self._window = whole_number(multiple_of, "multiple_of")
        self._settings: dict[str, Any] = {
            "capacity": capacity,
            "ranks": self.num_replicas,
            "multiple_of": multiple_of,
            "min_microbatches": 0,
            "cost": cost if cost is None or isinstance(cost, Cost) else read_amounts(cost, "cost"),
            "objective": objective,
            "shortfall": shortfall,
            "loss_tokens": self._loss_tokens,
            "oversize": oversize,
            "align": align,
            "max_items": max_items,
            "together": None if together is None else read_labels(together, len(self._lengths)),
            "limits": with_amounts(limits, read_lengths),
            "classes": None if classes is None else copy.copy(as_sequence(classes, "classes")),
            "padded": padded,
        }
        self._epochs_are_set = False
        self._plan_anew(0)

    def _plan_anew(self, epoch: int) -> None:
        self._begin(epoch, self._plan(epoch))
        self._length = self._epoch.plan.num_microbatches

    def _changed(self, lengths: Int64s, **settings: Any) -> "PackedBatchSampler":
        """A sampler like this one, for other lengths of as many samples or with other settings."""
        other = copy.copy(self)
        other._lengths, other._digest = lengths, _digest(lengths)
        other._settings = {**self._settings, **settings}
        other._plan_anew(self._number)
        return other

    def _options_by_item(self) -> list[str]:
        """The options that have a value a sample and shape the plan."""
        settings = {**self._settings, "PrefixTree": self._tree, "loss_tokens": None}
        return [k for k, v in settings.items() if isinstance(v, Sized) and not isinstance(v, str)]

    def _settle_ranks(self) -> None:
        """Lightning starts its ranks only after user code may have made the sampler."""
        if self._guessed is None or not has_group():
            return
        state = self._state_at(self._start)
        replicas, rank = find_rank(*self._guessed)
        self._guessed, self.rank = None, rank or 0
        if replicas != self.num_replicas:
            self.num_replicas = self._settings["ranks"] = replicas
            self._plan_anew(self._number)
            self.load_state_dict(state)

    def _plan(self, epoch: int, skipped: Bools | None = None) -> Epoch:
        settings = dict(self._settings)
        if self._seed is not None:
            digest = hashlib.sha256(f"{self._seed} {epoch}".encode()).digest()
            settings["seed"] = int.from_bytes(digest[:7], "little")
        if skipped is not None:
            settings.update(subset=np.flatnonzero(~skipped), shortfall="empty")
        planned = self._lengths if self._tree is None else self._tree
        return Epoch(schedule(planned, **settings), len(self._lengths), skipped)

    def _begin(self, epoch: int, planned: Epoch | None = None, position: int = 0) -> None:
        self._number = epoch
        self._planned = planned
        # Passes begin at `_start` until one ends, so a peek at the first batch loses nothing.
        self._start = self._position = position
        self._consumed: int | None = None
        self._ended = self._tracked_to_end = self._loaded_at_end = False
        self._empty_passes = 0

    @property
    def _epoch(self) -> Epoch:
        if self._planned is None:
            self._planned = self._plan(self._number)
        return self._planned

    @property
    def epoch(self) -> int:
        return self._number

    @property
    def plan(self) -> Schedule:
        """This epoch's schedule for all ranks. Its `dropped` tells what `oversize` left out."""
        self._settle_ranks()
        return self._epoch.plan

    @property
    def fingerprint(self) -> str:
        return self.plan.fingerprint

    @property
    def sampler(self) -> "PackedBatchSampler":
        """Itself. Accelerate's and Lightning's wrappers pass `set_epoch` on through this name."""
        self._vetted = vet_preparing(self.plan.ranks, len(self)) or self._vetted
        return self

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`. If that is the current one, the position stays."""
        epoch = whole_number(epoch, "epoch", 0)
        self._epochs_are_set, self._loaded_at_end = True, False
        if epoch != self._number:
            self._begin(epoch)

    def __len__(self) -> int:
        """The batches in a whole epoch. A resumed one yields only the rest."""
        self._settle_ranks()
        return self._length

    def _rewind(self) -> None:
        if self._ended:
            self._begin(self._number, self._planned if self._epoch.skipped is None else None)
        self._position = self._start

    def __iter__(self) -> Iterator[list[int]]:
        self._settle_ranks()
        if self._guessed is not None and find_rank(*self._guessed)[1] is None:
            raise PackingError(
                f"WORLD_SIZE is {self.num_replicas}, but RANK is not set and there is no process "
                "group yet; iterate once the group exists, or give rank"
            )
        if not self._vetted:
            refuse_unvetted()
        self._rewind()
        self._consumed = None
        return self._batches()

    def _batches(self) -> Iterator[list[int]]:
        # A generator, because loaders make iterators that they never use.
        epoch = self._epoch
        count = epoch.plan.num_microbatches
        if self._start == count:
            # StatefulDataLoader throws away its first pass over an epoch that it saved as ended.
            self._empty_passes += 1
            self._ended = self._empty_passes > self._epochs_are_set
        for position in range(self._start, count):
            if epoch is self._planned:
                self._position, self._ended = position + 1, position + 1 == count
            yield epoch.batch(self.rank, position)

    def track(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Iterate `loader`, so that `state_dict` counts the batches you got, not those prefetched.

        For a plain `DataLoader` with workers. `StatefulDataLoader` keeps its own count.
        """
        self._rewind_tracked()  # now too, for `loss_scales` if that is read first
        return self._tracked(loader)

    def _rewind_tracked(self) -> None:
        self._settle_ranks()
        # Prefetching can reach the end during a mere peek, so only a tracked end counts here.
        self._ended = self._tracked_to_end
        self._rewind()

    def _tracked(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        self._rewind_tracked()
        epoch = self._epoch
        for count, batch in enumerate(loader, self._start + 1):
            if epoch is self._planned:
                # A loop may stop at the last batch, and never come back for the end.
                self._consumed, self._tracked_to_end = count, count == epoch.plan.num_microbatches
            yield batch
        if epoch is self._planned:
            self._consumed, self._tracked_to_end = None, True

    def loss_scales(self, by: By = "token") -> Iterator[float]:
        """`loss_scale` for each batch of the coming pass, over its window of `multiple_of`.

        Use it as `zip(loader, sampler.loss_scales())`.
        """
        self._settle_ranks()
        self._scale(np.empty(0, np.int64), by)  # a fault shows now
        return self._scales(by)

    def _scales(self, by: By) -> Iterator[float]:
        # Lazy, because StatefulDataLoader restores the position only as its loop begins.
        epoch, start = self._epoch, self._start
        for position in range(start, epoch.plan.num_microbatches):
            first = position - position % self._window
            if position in (first, start):
                scale = self._scale(epoch.items(first, first + self._window), by)
            yield scale

    def _scale(self, items: Int64s, by: By) -> float:
        tokens = None if self._loss_tokens is None else int(self._loss_tokens[items].sum())
        totals = SimpleNamespace(
            ranks=self.num_replicas, total_samples=len(items), total_loss_tokens=tokens
        )
        return loss_scale(totals, by)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, the same on every rank at the same step, and cheap to take at each."""
        self._settle_ranks()
        return self._state_at(self._position if self._consumed is None else self._consumed)

    def _state_at(self, position: int) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "lengths": self._digest,
            "epoch": self._number,
            "position": position,
            "finished": position == self._epoch.plan.num_microbatches,
            "fingerprint": self._epoch.plan.fingerprint,
            "served": self._epoch.served(position),
            "skipped": self._epoch.skipped,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume exactly if the plan is the same, and otherwise pack the samples that are left."""
        self._settle_ranks()
        if isinstance(state, Mapping) and "sampler" in state:  # a Trainer's packed_sampler.json
            state = state["sampler"]
        check_format(state, _FORMAT, "this sampler state")
        if "lengths" not in state:
            raise PackingError(
                f"this is no sampler's state: its keys are {show(list(state))}; give what "
                "PackedBatchSampler.state_dict returned"
            )
        if state.get("lengths") != self._digest:
            raise PackingError(
                "this sampler state was saved for other lengths; resume with the same samples in "
                "the same order, or start anew with set_epoch"
            )
        number = whole_number(state.get("epoch"), "the state's epoch", 0)
        position = whole_number(state.get("position"), "the state's position", 0)
        served = decode(state.get("served"), len(self._lengths))
        if state.get("finished") is True and number == self._number - 1 and not self._position:
            return  # StatefulDataLoader loads late, after the caller has set the next epoch
        skipped = None if state.get("skipped") is None else decode(state["skipped"], len(served))
        reusable = number == self._number and skipped is None and self._epoch.skipped is None
        epoch = self._epoch if reusable else self._plan(number, skipped)
        if not (
            epoch.plan.fingerprint == state.get("fingerprint")
            and position <= epoch.plan.num_microbatches
            and epoch.served(position) == state["served"]
        ):
            epoch, position = self._plan(number, served if served.any() else None), 0
        self._begin(number, epoch, position)
        self._loaded_at_end = position == epoch.plan.num_microbatches


def _digest(lengths: Int64s) -> str:
    return hashlib.sha256(lengths.astype("<i8").tobytes()).hexdigest()[:16]
