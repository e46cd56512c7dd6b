"""Plans all ranks' rows at once. Each rank works out the same plan."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from packing import Cost, PackingError, PrefixTree, schedule
from packing._core.types import Int64s
from packing.torch._step.rows import Row, Unsupported, forms

_CALL_TOKENS = 64  # what a call of the model costs by itself, in tokens
_FORWARD_SHARE = 1 / 3  # of the cost of a forward and a backward pass
_LEAST_GAIN = 1.02


class Place(NamedTuple):
    """Where a row comes from."""

    rank: int
    call: int
    row: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Offer:
    """What one rank tells the others of its calls. Each list is by call, and then by row."""

    hashes: list[list[Int64s]]
    blind: list[list[int]]
    media: list[list[int]]
    forms: set[tuple[str, Any]]
    largest: int
    most_rows: int

    @classmethod
    def of(cls, calls: Sequence[Sequence[Row]], planner: "Planner") -> "Offer":
        return cls(
            hashes=[[row.hashes() for row in rows] for rows in calls],
            blind=[[row.unattended() for row in rows] for rows in calls],
            media=[[row.media_size for row in rows] for rows in calls],
            forms=forms([row for rows in calls for row in rows]),
            largest=planner.largest,
            most_rows=planner.most_rows,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class StepPlan:
    slots: list[list[list[Place]]]  # by slot, and then by the rank that runs them
    idle: int = 0  # how many of the first slots are expected to have no gradient
    capacity: int
    is_one_pass: bool
    is_needed: bool  # the trainer's own micro-batches pass the cap
    is_faster: bool  # than those


@dataclass(frozen=True, kw_only=True)
class Planner:
    capacity: int | None
    largest: int  # the most rows times width that this rank's trainer has made
    most_rows: int  # in one of its batches
    shares: bool
    cost: Cost
    in_pairs: bool = False  # the loss reads row `i` of a call's first half with that of its second
    is_additive: bool = True  # a row's or a pair's gradient can be predicted from its own outputs

    def plan(self, offers: Sequence[Offer]) -> StepPlan:
        in_pairs, is_additive = self.in_pairs, self.is_additive
        found = set.union(*(offer.forms for offer in offers))
        if differing := [name for name, form in found if dict(found)[name] != form]:
            raise Unsupported(f"its batches differ in their {min(differing)}")
        capacity = self.capacity or max(offer.largest for offer in offers)
        units, tree = self._units(offers, in_pairs)
        if in_pairs and tree.lengths.max() > capacity:
            units, tree, is_additive = *self._units(offers, False), False
        media = [sum(offers[rank].media[call][row] for rank, call, row in unit) for unit in units]
        made = schedule(
            tree if self.shares else tree.lengths,
            capacity,
            ranks=len(offers),
            cost=self.cost,
            shortfall="empty",
            oversize="alone",
            **(_media_rules(offers, units, media, capacity) if any(media) else {}),
        )
        slots = [[made[rank][at] for rank in range(len(offers))] for at in range(len(made[0]))]
        has_media = {any(media[unit] for unit in each) for slot in slots for each in slot}
        if len(offers) > 1 and len(has_media) > 1:  # a tower that ran on some would hang the rest
            raise Unsupported("too few of its rows have images for every rank to run some")

        calls = max(len(offer.hashes) for offer in offers)
        own: list[list[list[int]]] = [[[] for _ in offers] for _ in range(calls)]
        for at, (first, *_) in enumerate(units):
            own[first.call][first.rank].append(at)
        ours, (theirs, load) = self._measure(tree, slots)[0], self._measure(tree, own)
        time = ours.sum() + (0 if is_additive else _FORWARD_SHARE * ours[:-1].sum())
        return StepPlan(
            slots=[
                [sorted(at for unit in each for at in units[unit]) for each in slot]
                for slot in slots
            ],
            capacity=capacity,
            is_one_pass=is_additive,
            is_needed=load > capacity,
            is_faster=time * _LEAST_GAIN < theirs.sum(),
        )

    def _units(self, offers: Sequence[Offer], in_pairs: bool) -> tuple[list[Any], PrefixTree]:
        """The rows that stay together, in an order that no shuffle changes, and their tokens."""
        found = []
        for rank, offer in enumerate(offers):
            for call, rows in enumerate(offer.hashes):
                count = len(rows) // 2 if in_pairs else len(rows)
                for unit in (range(first, len(rows), count) for first in range(count)):
                    tokens = self._joined([rows[at] for at in unit])
                    blind = sum(offer.blind[call][at] for at in unit)
                    key = len(tokens), int(tokens.sum())
                    found.append((key, tokens, blind, [Place(rank, call, at) for at in unit]))
        found.sort(key=lambda each: each[0])
        # No two rows share the padding that they read.
        paths = [np.append(each[1], np.full(each[2], at)) for at, each in enumerate(found)]
        return [each[3] for each in found], PrefixTree(paths)

    def _joined(self, rows: list[Int64s]) -> Int64s:
        """A row's tokens, and then those of the other in its pair that it does not share."""
        if len(rows) == 1:
            return rows[0]
        shared = len(rows[0]) + len(rows[1]) - PrefixTree(rows).tokens() if self.shares else 0
        return np.append(rows[0], rows[1][shared:])

    def _measure(self, tree: PrefixTree, slots: list[list[list[int]]]) -> tuple[Any, int]:
        """Each slot's cost on its busiest rank, and the most tokens in a micro-batch."""
        costs, load = np.zeros(len(slots)), 0
        for at, units in ((at, each) for at, slot in enumerate(slots) for each in slot if each):
            added = lengths = tree.lengths[units]
            if self.shares:
                layout = tree.layout(units)
                added, lengths = np.diff(layout.cu_seqlens_q), np.diff(layout.cu_seqlens_k)
            costs[at] = max(costs[at], (self.cost(lengths) - self.cost(lengths - added)).sum())
            load = max(load, int(added.sum()))
        return costs + _CALL_TOKENS * self.cost.linear, load


def _media_rules(
    offers: Sequence[Offer], units: list[list[Place]], media: list[int], capacity: int
) -> dict[str, Any]:
    """Images stay on their ranks. A tower sees every row's, so batches get no more than before."""
    scale = max(capacity / max(offer.largest for offer in offers), 1)
    most_rows = int(max(offer.most_rows for offer in offers) * scale)
    by_call = (sorted(rows) for offer in offers for rows in offer.media)
    most = max(*media, *(int(sum(rows[-most_rows:]) * scale) for rows in by_call))
    return {
        "owners": [unit[0].rank for unit in units],
        "max_items": max(most_rows // len(units[0]), 1),
        "limits": {"media": (media, most)},
    }


def cost_of(config: Any) -> Cost:
    """The model's cost, or else that of its tokens. It only steers the balance."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return Cost.from_config(config)
        except PackingError:
            return Cost()
