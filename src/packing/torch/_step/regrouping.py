"""Runs the rows of some calls on a plan, and brings their values and gradients back and forth."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from packing.torch._batch.caps import note_cap
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.sharding import is_sharded
from packing.torch._model.state import find_packing
from packing.torch._step.heads import BY_ROW, Call, Head, Values
from packing.torch._step.planning import Offer, Place, Planner
from packing.torch._step.rows import Row, Unsupported, join


class Spans:
    """Where each of some rows lies in their values."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.count = len(rows)
        self._edges = np.cumsum([0, *(len(row.sources) for row in rows)]).tolist()

    def of(self, name: str, row: int) -> slice:
        return slice(row, row + 1) if name in BY_ROW else slice(*self._edges[row : row + 2])

    def take(self, values: Values, row: int) -> Values:
        return {name: each.detach()[self.of(name, row)] for name, each in values.items()}

    def put(self, values: Values, row: int, part: Values, device: torch.device) -> None:
        for name, each in part.items():
            if name not in values:
                size = self.count if name in BY_ROW else self._edges[-1]
                values[name] = each.new_zeros(size, *each.shape[1:], device=device)
            values[name][self.of(name, row)] = each


class Regrouping:
    """Every rank makes one, and calls the same methods. `Unsupported` raises on all or on none.

    Attributes:
        values: by call, what has come back so far.
    """

    def __init__(
        self, head: Head, calls: Sequence[Call], ranks: Ranks, planner: Planner, **loss: bool
    ) -> None:
        self.head, self.calls, self.ranks, self.device = head, calls, ranks, ranks.device
        offer: Offer | Unsupported
        try:
            self.rows = [head.rows(call) for call in calls]
            offer = Offer.of(self.rows, planner)
        except Unsupported as cause:
            offer = cause
        offers = ranks.gather(offer)
        for each in offers:
            if isinstance(each, Unsupported):
                raise each
        self.plan, self._checks_cap = planner.plan(offers, **loss), planner.capacity is not None
        self.spans = [Spans(rows) for rows in self.rows]
        self.values: list[Values] = [{} for _ in calls]
        self._dealt: dict[Place, Row] = {}

    def infer(self, head: Head) -> list[Any]:
        """What `head`'s model answers to the calls, without gradients."""
        self.head = head
        self.deal()
        with counting(head.model, self.calls):
            for slot in range(len(self.plan.slots)):
                self.collect(slot, self.run(slot))
        return list(map(head.answer, self.calls, self.values))

    def deal(self) -> None:
        """Sends each row to the rank that runs it."""
        self._is_sharded = is_sharded(self.head.model)
        messages: list[dict[Place, Row]] = [{} for _ in range(self.ranks.count)]
        for slot in range(len(self.plan.slots)):
            for runner, place in self._own(slot):
                messages[runner][place] = self.rows[place.call][place.row]
        for message in self.ranks.exchange(messages):
            self._dealt.update(message)

    def run(self, slot: int) -> Values:
        """This rank's forward pass."""
        rows = [self._dealt[place] for place in self._held(slot)] or [self.rows[0][0].stand_in()]
        batch = join(rows, self.head.pad_id, self.device)
        if self._checks_cap and len(rows) > 1:
            note_cap(batch["input_ids"], self.plan.capacity)
        with self.ranks.unguarded(self._is_sharded):
            return self.head.run(batch, rows, self.head.routes(self.calls[0]))

    def collect(self, slot: int, values: Values) -> list[Place]:
        """Sends each row's values home. Returns the rows whose values came."""
        spans = Spans([self._dealt[place] for place in self._held(slot)])
        parts = [(at.rank, at, spans.take(values, row)) for row, at in enumerate(self._held(slot))]
        received = self._send(parts)
        for (_, call, row), part in received.items():
            self.spans[call].put(self.values[call], row, part, self.device)
        return list(received)

    def hand_out(self, slot: int, gradients: Mapping[int, Values]) -> Values:
        """Sends out the gradients of the calls' values. Returns those of this rank's slot."""
        received = self._send(
            [
                (runner, at, self.spans[at.call].take(gradients[at.call], at.row))
                for runner, at in self._own(slot)
            ]
        )
        spans, found = Spans([self._dealt[place] for place in self._held(slot)]), Values()
        for row, place in enumerate(self._held(slot)):
            spans.put(found, row, received[place], self.device)
        return found

    def _held(self, slot: int) -> list[Place]:
        return self.plan.slots[slot][self.ranks.rank]

    def _own(self, slot: int) -> Iterator[tuple[int, Place]]:
        """This rank's own rows in a slot, and the ranks that run them."""
        for runner, places in enumerate(self.plan.slots[slot]):
            yield from ((runner, place) for place in places if place.rank == self.ranks.rank)

    def _send(self, parts: list[tuple[int, Place, Values]]) -> dict[Place, Values]:
        messages: list[dict[Place, Values]] = [{} for _ in range(self.ranks.count)]
        for rank, place, part in parts:
            if rank != self.ranks.rank:  # a view would be pickled with all of its storage
                part = {name: each.to("cpu", copy=True) for name, each in part.items()}
            messages[rank][place] = part
        return {at: part for each in self.ranks.exchange(messages) for at, part in each.items()}


@contextlib.contextmanager
def counting(model: Any, calls: Sequence[Call]) -> Iterator[None]:
    """Counts `calls` as what the model was given, in place of those that it gets."""
    packing = find_packing(model)
    assert packing is not None
    padded, real = packing.counts["padded"], packing.counts["real"]
    yield
    for call in calls:
        size, mask = call["input_ids"].numel(), call.get("attention_mask")
        padded, real = padded + size, real + (size if mask is None else int(mask.count_nonzero()))
    packing.counts["padded"], packing.counts["real"] = padded, real
