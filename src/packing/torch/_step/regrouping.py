"""Runs the rows of some calls on a plan, and brings their values and gradients back and forth.

A row has two ranks. Its own rank got it from the framework, and runs the loss on it. The plan may
give it to another rank to run through the model.

1. `deal` sends each row to the rank that runs it.
2. `run` makes one slot's forward pass.
3. `collect` sends the rows' values, such as log-probabilities, back to their own ranks.
4. `hand_out` sends the gradients of those values the other way, for the backward pass.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packing.torch._batch.caps import note_cap
from packing.torch._batch.images import placeholder_ids
from packing.torch._batch.moving import on_host
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.core.state import find_packing
from packing.torch._step.blocks import block_size
from packing.torch._step.entries import Entry, Offer, Place, entry_of
from packing.torch._step.heads import BY_ROW, Call, Head, Values
from packing.torch._step.planning import Planner
from packing.torch._step.rows import Row, Unsupported, forms, join
from packing.torch._step.traits import LossTraits


class Regrouping:
    """One pass of one model. Every rank makes one, and calls the same methods.

    `Unsupported` raises on all ranks or on none.

    Attributes:
        values: what has come back so far, for this rank's own calls end to end, on the CPU.
    """

    def __init__(
        self,
        head: Head,
        calls: Sequence[Call],
        ranks: Ranks,
        planner: Planner,
        loss: LossTraits,
    ) -> None:
        self.head = head
        self.calls = calls
        self.ranks = ranks
        self._media: dict[int, dict[str, Any]] = {}
        self.rows: list[list[Row]] = []
        cause = None
        try:
            self.rows = [list(map(self._shared, head.rows(call))) for call in calls]
        except Unsupported as error:
            cause = error
        own = [row for call in self.rows for row in call]
        reports = ranks.gather((cause, sum(row.width for row in own)))
        causes, tokens = zip(*reports, strict=True)
        for cause in filter(None, causes):
            raise cause
        block = block_size(sum(tokens))
        offer = Offer(
            entries=[self._entries(call, loss, block) for call in range(len(calls))],
            forms=forms(own),
            largest=planner.largest,
            has_stray_placeholder=_has_stray_placeholder(own, placeholder_ids(head.inner)),
        )
        self.plan = planner.plan(ranks.gather(offer), block)
        self._checks_cap = planner.capacity is not None
        self.values = Values()
        self._first_rows = np.cumsum([0, *map(len, self.rows)])  # by call
        self._first_targets = np.cumsum([0, *(len(row.sources) for row in own)])  # by row
        self._dealt: dict[Place, Row] = {}
        self._slot_indices: dict[tuple[bool, int], Tensor] = {}

    def _shared(self, row: Row) -> Row:
        """The row in the form in which it shares most. Equal media are kept, and sent, once."""
        packing = find_packing(self.head.inner)
        row = row.unpadded() if packing and packing.ignores_left_padding else row
        return replace(row, media=self._media.setdefault(row.media_key, row.media))

    def _entries(self, call: int, loss: LossTraits, block: int) -> list[Entry]:
        rows = self.rows[call]
        idle = loss.idle_rows(call, len(rows))
        labels = loss.labels(call, len(rows))
        entries = []
        for index, row in enumerate(rows):
            place = Place(self.ranks.rank, call, index)
            entries.append(entry_of(row, place, block, is_idle=idle[index], label=labels[index]))
        return entries

    def infer(self) -> None:
        """Fills `values`, without gradients."""
        self.deal()
        for slot in range(len(self.plan.slots)):
            self.collect(slot, self.run(slot))

    def deal(self) -> None:
        """Sends each row to the rank that runs it. Media follow a slot at a time."""
        messages: list[dict[Place, Row]] = [{} for _ in range(self.ranks.count)]
        for slot in (*self.plan.slots, *self.plan.lent):
            for message, places in zip(messages, slot, strict=True):
                for place in self._own_among(places):
                    message[place] = self.rows[place.call][place.row].without_media()
        for message in self.ranks.exchange(messages):
            self._dealt.update(message)
        self._count(
            padded=sum(call["input_ids"].numel() for call in self.calls),
            real=sum(row.length for call in self.rows for row in call),
        )

    def run(self, slot: int) -> Values:
        """This rank's forward pass."""
        media = self._deal_media(slot)
        rows = [self._with(media, place) for place in self._held(slot)]
        borrowed = self.plan.lent[slot][self.ranks.rank]
        lent = [self._with(media, place).for_media() for place in borrowed]
        rows += lent
        if not rows:  # the other ranks may wait for this one in each layer
            rows = [self.rows[0][0].stand_in()]
        batch = join(rows, self.head.pad_id, self.ranks.device)
        if self._checks_cap and len(rows) > 1 and not lent:
            note_cap(batch["input_ids"], self.plan.capacity)
        real = sum(row.length for row in rows)
        self._count(padded=-batch["input_ids"].numel(), real=-real)
        with self.ranks.unguarded(self.head.is_sharded):
            return self.head.run(batch, rows, self.head.routes(self.calls[0]))

    def _deal_media(self, slot: int) -> dict[Place, dict[str, Any]]:
        """One slot's only, since a step's pixels may be far larger than its activations."""
        if not self.plan.has_media:
            return {}
        messages = []
        for held, lent in zip(self.plan.slots[slot], self.plan.lent[slot], strict=True):
            places = self._own_among(held + lent)
            messages.append({place: self.rows[place.call][place.row].media for place in places})
        media = {}
        for message in self.ranks.exchange(messages):
            media.update(message)
        return media

    def _with(self, media: dict[Place, dict[str, Any]], place: Place) -> Row:
        row = self._dealt[place]
        return replace(row, media=media[place]) if media else row

    def are_finite(self) -> bool:
        return all(value.isfinite().all() for value in self.values.values())

    def _count(self, **tokens: int) -> None:
        """The model's counts are of the calls that it was given, not of those that we make."""
        if packing := find_packing(self.head.model):
            packing.counts.update(tokens)

    def collect(self, slot: int, values: Values) -> None:
        """Sends each row's values home."""
        parts = {}
        detached = {name: value.detach() for name, value in values.items()}
        for name, value in on_host(detached).items():
            sizes = [0] * self.ranks.count
            for place in self._held(slot):
                sizes[place.rank] += 1 if name in BY_ROW else len(self._dealt[place].sources)
            parts[name] = value[: sum(sizes)].split(sizes)  # type: ignore[no-untyped-call]
        for name, value in self._exchange(parts).items():
            if name not in self.values:
                size = self.span(name, len(self.calls) - 1).stop
                self.values[name] = value.new_zeros(size, *value.shape[1:])
            self.values[name][self.indices(name, slot)] = value

    def hand_out(self, gradients: Values, slot: int) -> Values:
        """Sends out the gradients of this rank's rows. Returns those of the rows that it runs."""
        parts = {}
        for name, gradient in gradients.items():
            sizes = [len(self._indices(name, places)) for places in self._own(slot)]
            parts[name] = gradient.split(sizes)  # type: ignore[no-untyped-call]
        return self._exchange(parts)

    def of_call(self, call: int, device: torch.device | None = None) -> Values:
        """A call's values, by default on the rank's device."""
        device = device or self.ranks.device
        return {
            name: value[self.span(name, call)].to(device, non_blocking=True)
            for name, value in self.values.items()
        }

    def span(self, name: str, call: int) -> slice:
        """Where a call's values lie."""
        rows = self._first_rows[call : call + 2]
        return slice(*(rows if name in BY_ROW else self._first_targets[rows]).tolist())

    def places_in(self, slot: int) -> list[Place]:
        """This rank's own rows in a slot, in the order of their values."""
        return list(itertools.chain(*self._own(slot)))

    def calls_in(self, slot: int) -> list[int]:
        return sorted({place.call for place in self.places_in(slot)})

    def indices(self, name: str, slot: int) -> Tensor:
        """Where the values of this rank's own rows in a slot lie."""
        key = name in BY_ROW, slot
        if key not in self._slot_indices:
            self._slot_indices[key] = self._indices(name, self.places_in(slot))
        return self._slot_indices[key]

    def _indices(self, name: str, places: Iterable[Place]) -> Tensor:
        rows = np.array([self._first_rows[place.call] + place.row for place in places], np.int64)
        if name in BY_ROW:
            return torch.from_numpy(rows)
        # Each row's range of targets, end to end.
        starts = self._first_targets[rows]
        counts = self._first_targets[rows + 1] - starts
        shifts = starts - (counts.cumsum() - counts)
        return torch.from_numpy(np.arange(counts.sum()) + shifts.repeat(counts))

    def _held(self, slot: int) -> list[Place]:
        """The rows that this rank runs, in the order of the ranks that they come from."""
        return self.plan.slots[slot][self.ranks.rank]

    def _own(self, slot: int) -> list[list[Place]]:
        """This rank's own rows, by the rank that runs them."""
        return list(map(self._own_among, self.plan.slots[slot]))

    def _own_among(self, places: list[Place]) -> list[Place]:
        return [place for place in places if place.rank == self.ranks.rank]

    def _exchange(self, parts: dict[str, Sequence[Tensor]]) -> Values:
        """Sends each field's part for each rank, and joins the parts that come."""
        messages = []
        for rank in range(self.ranks.count):
            messages.append({name: by_rank[rank] for name, by_rank in parts.items()})
        received = self.ranks.exchange(messages)
        return {name: torch.cat([message[name] for message in received]) for name in parts}


def _has_stray_placeholder(rows: list[Row], placeholders: list[int]) -> bool:
    """A model may sample an image's placeholder. Beside real images, that would make it raise."""
    if not placeholders:
        return False
    return any(
        np.isin(row.columns["input_ids"], placeholders).any() for row in rows if not row.media
    )
