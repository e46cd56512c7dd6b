"""A sampler's place in its epochs, and the state that saves it.

A loader with workers asks for batches before the loop gets them. A saved state must count only
those that the loop got, or resuming would skip samples. The state also has one bit for each sample
that was served, so that a run can resume under another cap or number of ranks.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from packing import PackingError
from packing._core.inputs import check_format, show, whole_number
from packing.torch._batch.caps import note_lengths
from packing.torch._data.epoch import Epoch, SamplerConfig, decode
from packing.torch._data.readers import USE_PREPARE_LOADER, Reader, current_reader

_FORMAT = 1
Item = TypeVar("Item")


class Cursor:
    """The current epoch's `number`, and how many of its batches were handed out and consumed.

    After a state is loaded, the epochs before it are done: a loop that sets them gets no batches.
    """

    def __init__(self, config: SamplerConfig) -> None:
        self.number = self.done_epochs = 0
        self.requested: int | None = None  # the last argument of `set_epoch`
        self.replan(config)

    @property
    def is_done(self) -> bool:
        """Whether the loop is in an epoch that came before the loaded state."""
        return self.requested is not None and self.requested < self.done_epochs

    def set_epoch(self, number: int) -> None:
        self.requested = number
        self.loaded_at_end = False
        if not self.is_done and number != self.number:
            self.done_epochs = 0
            self.begin(number)

    def replan(self, config: SamplerConfig) -> None:
        """Begin the current epoch again, under `config`."""
        self.config = config
        self.begin(self.number)
        self.length = self.epoch.plan.num_microbatches

    def begin(self, number: int, planned: Epoch | None = None, position: int = 0) -> None:
        self.number = number
        self._planned = planned
        # Passes begin at `start` until one ends, so a peek at the first batch loses nothing.
        self.start = position
        self._position = self._received = position  # given to the loader, and given out by it
        self._consumed: int | None = None  # counted by `count_consumed`
        self._reader = Reader()
        self._ended = self.tracked_to_end = self.loaded_at_end = False
        self._empty_passes = 0

    @property
    def epoch(self) -> Epoch:
        if self._planned is None:
            self._planned = self.config.plan(self.number)
        return self._planned

    def rewind(self, *, tracked: bool) -> None:
        """Go back to `start`, or after a pass that ended, to the first batch of the whole epoch."""
        if tracked:  # prefetching can reach the end during a mere peek
            self._ended = self.tracked_to_end
        if self._ended:
            self.begin(self.number, self._planned if self.epoch.skipped is None else None)
        self._position = self._received = self.start
        if not tracked:
            self._consumed = None

    def batches(self, rank: int) -> Iterator[list[int] | None]:
        """One pass, and then None for ever. Nothing moves until it is read.

        Loaders make iterators that they never use.
        """
        epoch = self.epoch
        start = self.start
        reader = current_reader()
        count = epoch.plan.num_microbatches
        cap = int(epoch.plan.loads.max(initial=epoch.plan.capacity))
        if self.is_done:
            self._refuse_to_skip(reader)
            yield from itertools.repeat(None)
        self._reader = reader
        self.done_epochs = 0
        if start == count:
            # StatefulDataLoader throws away its first pass over an epoch that it saved as ended.
            self._empty_passes += 1
            self._ended = self._empty_passes > (self.requested is not None)
        for asked in itertools.count(start + 1):
            if epoch is self._planned and start < count and asked <= count + reader.ahead:
                self._position = min(asked, count)
                self._received = max(asked - reader.ahead, start)
                self._ended = (self._position if reader.is_wrapped else self._received) == count
            batch = epoch.batch(rank, asked - 1) if asked <= count else None
            if self.config.tree is not None and batch and len(batch) > 1:
                note_lengths(self.config.lengths[batch], cap)
            yield batch

    def _refuse_to_skip(self, reader: Reader) -> None:
        where = f"the loaded state is of epoch {self.number}, but epoch {self.requested} was set"
        if reader.by_accelerate:
            raise PackingError(f"{where} by accelerator.prepare's loader; {USE_PREPARE_LOADER}")
        if reader.replays:
            raise PackingError(
                f"{where}; with snapshot_every_n_steps above 1, begin the loop at the saved epoch"
            )

    def count_consumed(self, loader: Iterable[Item]) -> Iterator[Item]:
        self.rewind(tracked=True)
        batches = iter(loader)  # StatefulDataLoader loads its state here
        epoch = None if self.is_done else self.epoch
        for count, batch in enumerate(batches, self.start + 1):
            if epoch and epoch is self._planned:
                # A loop may stop at the last batch, and never come back for the end.
                self._consumed = count
                self.tracked_to_end = count == epoch.plan.num_microbatches
            yield batch
        if epoch and epoch is self._planned:
            self._consumed = None
            self.tracked_to_end = True
            self._reader = Reader()
            self._received = self._position

    def _used(self) -> int:
        """The batches that the loop got. A loader that saves the state wants those that it got."""
        if current_reader().is_loader:
            return self._position
        if not self._reader.in_order and self._received < self.epoch.plan.num_microbatches:
            raise PackingError(
                "with in_order=False, the batches that were used are unknown; leave that option out"
            )
        if self._consumed is None and self._reader.is_wrapped:
            track = "loop over sampler.track(loader)"
            way = USE_PREPARE_LOADER if self._reader.by_accelerate else track
            raise PackingError(f"a wrapper reads ahead of the batches that were used; {way}")
        return self._received if self._consumed is None else self._consumed

    def state(self, position: int | None = None) -> dict[str, Any]:
        """The state after `position` batches: by default, those that were used."""
        position = self._used() if position is None else position
        return {
            "format": _FORMAT,
            "lengths": self.config.digest,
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
        if state.get("lengths") != self.config.digest:
            raise PackingError(
                "this sampler state was saved for other lengths; resume with the same samples in "
                "the same order, or start anew with set_epoch"
            )
        number = whole_number(state.get("epoch"), "the state's epoch", 0)
        position = whole_number(state.get("position"), "the state's position", 0)
        served = decode(state.get("served"), len(self.config.lengths))
        if state.get("finished") is True and number == self.number - 1 and not self._position:
            return  # StatefulDataLoader loads late, after the caller has set the next epoch
        skipped = None if state.get("skipped") is None else decode(state["skipped"], len(served))
        reusable = number == self.number and skipped is None and self.epoch.skipped is None
        epoch = self.epoch if reusable else self.config.plan(number, skipped)
        if not (
            epoch.plan.fingerprint == state.get("fingerprint")
            and position <= epoch.plan.num_microbatches
            and epoch.served(position) == state["served"]
        ):
            epoch = self.config.plan(number, served if served.any() else None)
            position = 0
        self.begin(number, epoch, position)
        self.loaded_at_end = position == epoch.plan.num_microbatches

    def resume(self, state: Mapping[str, Any]) -> None:
        """`load`, for a loop that may begin at any epoch."""
        self.load(state)
        self.done_epochs = self.number
        # StatefulDataLoader loads as its pass begins, when the loop has set its epoch.
        if self.requested is not None and not current_reader().is_loader:
            self.requested = self.number
