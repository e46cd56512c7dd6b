"""A sampler's place in its epochs, and the state that saves it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from packing import PackingError
from packing._core.inputs import check_format, show, whole_number
from packing.torch._data.epoch import Epoch, PlanRequest, decode

_FORMAT = 1
Batch = TypeVar("Batch")


class Cursor:
    """The current epoch's `number`, and how many of its batches were handed out and consumed."""

    def __init__(self, request: PlanRequest) -> None:
        self.number, self.epochs_are_set = 0, False
        self.replan(request)

    def replan(self, request: PlanRequest) -> None:
        """Begin the current epoch again, under `request`."""
        self.request = request
        self.begin(self.number)
        self.length = self.epoch.plan.num_microbatches

    def begin(self, number: int, planned: Epoch | None = None, position: int = 0) -> None:
        self.number, self._planned = number, planned
        # Passes begin at `start` until one ends, so a peek at the first batch loses nothing.
        self.start = self._position = position
        self._consumed: int | None = None
        self._ended = self.tracked_to_end = self.loaded_at_end = False
        self._empty_passes = 0

    @property
    def epoch(self) -> Epoch:
        if self._planned is None:
            self._planned = self.request.plan(self.number)
        return self._planned

    def rewind(self, *, tracked: bool) -> None:
        """Go back to `start`, or after a pass that ended, to the first batch of the whole epoch."""
        if tracked:  # prefetching can reach the end during a mere peek
            self._ended = self.tracked_to_end
        if self._ended:
            self.begin(self.number, self._planned if self.epoch.skipped is None else None)
        self._position = self.start
        if not tracked:
            self._consumed = None

    def batches(self, rank: int) -> Iterator[list[int]]:
        """One pass. Nothing moves until it is read: loaders make iterators that they never use."""
        epoch = self.epoch
        count = epoch.plan.num_microbatches
        if self.start == count:
            # StatefulDataLoader throws away its first pass over an epoch that it saved as ended.
            self._empty_passes += 1
            self._ended = self._empty_passes > self.epochs_are_set
        for position in range(self.start, count):
            if epoch is self._planned:
                self._position, self._ended = position + 1, position + 1 == count
            yield epoch.batch(rank, position)

    def count_consumed(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        self.rewind(tracked=True)
        epoch = self.epoch
        for count, batch in enumerate(loader, self.start + 1):
            if epoch is self._planned:
                # A loop may stop at the last batch, and never come back for the end.
                self._consumed, self.tracked_to_end = count, count == epoch.plan.num_microbatches
            yield batch
        if epoch is self._planned:
            self._consumed, self.tracked_to_end = None, True

    def state(self, position: int | None = None) -> dict[str, Any]:
        """The state after `position` batches: by default those consumed, or else handed out."""
        if position is None:
            position = self._position if self._consumed is None else self._consumed
        return {
            "format": _FORMAT,
            "lengths": self.request.digest,
            "epoch": self.number,
            "position": position,
            "finished": position == self.epoch.plan.num_microbatches,
            "fingerprint": self.epoch.plan.fingerprint,
            "served": self.epoch.served(position),
            "skipped": self.epoch.skipped,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        check_format(state, _FORMAT, "this sampler state")
        if "lengths" not in state:
            raise PackingError(
                f"this is no sampler's state: its keys are {show(list(state))}; give what "
                "PackedBatchSampler.state_dict returned"
            )
        if state.get("lengths") != self.request.digest:
            raise PackingError(
                "this sampler state was saved for other lengths; resume with the same samples in "
                "the same order, or start anew with set_epoch"
            )
        number = whole_number(state.get("epoch"), "the state's epoch", 0)
        position = whole_number(state.get("position"), "the state's position", 0)
        served = decode(state.get("served"), len(self.request.lengths))
        if state.get("finished") is True and number == self.number - 1 and not self._position:
            return  # StatefulDataLoader loads late, after the caller has set the next epoch
        skipped = None if state.get("skipped") is None else decode(state["skipped"], len(served))
        reusable = number == self.number and skipped is None and self.epoch.skipped is None
        epoch = self.epoch if reusable else self.request.plan(number, skipped)
        if not (
            epoch.plan.fingerprint == state.get("fingerprint")
            and position <= epoch.plan.num_microbatches
            and epoch.served(position) == state["served"]
        ):
            epoch, position = self.request.plan(number, served if served.any() else None), 0
        self.begin(number, epoch, position)
        self.loaded_at_end = position == epoch.plan.num_microbatches
