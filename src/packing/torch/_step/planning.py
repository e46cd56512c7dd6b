"""Plans all ranks' rows at once. Each rank works out the same plan, so none has to be sent.

A plan is a list of slots. In a slot, each rank runs one micro-batch.

1. Rows that the loss reads together, such as a chosen and a rejected answer, become one entry.
2. `packing.schedule` spreads the entries over slots and ranks, and keeps shared prefixes together.
   Idle rows, which are expected to have no gradient, get the first slots, and no backward pass.
3. A rank with no image in a slot may borrow a row that has one. Otherwise it would skip the vision
   tower, and the other ranks would hang in that tower's collectives.
4. The plan's cost is compared with that of the framework's own micro-batches.
"""

import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from packing import Cost, PackingError, schedule
from packing._core.options import aligned
from packing._core.types import Bools, Floats, Int64s
from packing.torch._step.blocks import tree_of
from packing.torch._step.entries import Entry, Offer, Place, join_entries
from packing.torch._step.rows import Unsupported

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_FORWARD_SHARE = 1 / 3  # of the cost of a forward and a backward pass
# A call of the model has a cost of its own, which these give in tokens.
_CPU_CALL = 64
_GPU_CALL_RANGE = (500, 3000)
_LEAST_GAIN = 1.02  # below this, the framework keeps its own micro-batches
_MOST_EMBEDDED = 4  # rows times width in a multimodal model's micro-batch, in caps
_MUCH_RECOMPUTING = 1.3  # computed over distinct tokens, from which a higher cap is advised

Slots = list[list[list[int]]]  # by slot, and then by rank: indices of entries
Places = list[list[list[Place]]]  # by slot, and then by the rank that runs them
Limits = dict[str, tuple[Int64s, int]]  # as `schedule` takes them


@dataclass(frozen=True, kw_only=True, eq=False)
class StepPlan:
    slots: Places
    lent: Places  # rows that run only so that a tower does
    idle: int  # how many of the first slots are expected to have no gradient
    has_media: bool
    capacity: int
    is_one_pass: bool  # a slot's backward pass can follow its forward pass at once
    is_needed: bool  # the framework's own micro-batches pass the cap
    is_faster: bool  # than the framework's own micro-batches
    better_capacity: Callable[[], int | None]  # one that avoids much recomputing, if there is any


@dataclass(frozen=True, kw_only=True)
class Planner:
    capacity: int | None  # the user's cap, if any
    largest: int  # the most rows times width that this rank's framework has made
    shares: bool  # the model computes a shared prefix once
    cost: Cost
    call_tokens: int = _CPU_CALL  # what a call of the model costs by itself, in tokens
    is_multimodal: bool = False
    is_collective: bool = False  # all ranks must run the same towers in each slot
    trains: bool = False
    is_additive: bool = True  # the gradient of the rows with one label needs no other outputs

    def plan(self, offers: Sequence[Offer], block: int) -> StepPlan:
        """`block` is the tokens that each of the entries' hashes stands for."""
        _check_forms(offers)
        capacity = self.capacity or max(offer.largest for offer in offers)
        pool = _Pool(self, offers, block, by_label=True)
        if pool.lenders and any(offer.has_stray_placeholder for offer in offers):
            raise Unsupported("a row with no image had an image's placeholder in one of its steps")

        # Rows that are read together but pass the cap run apart, at the price of a second pass.
        must_part = any(len(entry.places) > 1 and entry.length > capacity for entry in pool.entries)
        if must_part:
            pool = _Pool(self, offers, block, by_label=False)
        is_one_pass = self.is_additive and not must_part

        slots, idle = pool.schedule(capacity)
        lent = pool.lend(slots, idle)
        if any(map(any, lent)):
            room = capacity - pool.lent_tokens()
            slots, idle = pool.schedule(max(room, capacity // 2, 1))
            lent = pool.lend(slots, idle)

        costs, _ = pool.measure(slots)
        own_costs, own_load = pool.measure(pool.as_given())
        second_passes = 0 if is_one_pass else costs[idle:-1].sum()  # the last keeps its graph
        total_cost = costs[idle:].sum() + _FORWARD_SHARE * (costs[:idle].sum() + second_passes)
        return StepPlan(
            slots=[list(map(pool.places, slot)) for slot in slots],
            lent=lent,
            idle=idle,
            has_media=bool(pool.lenders),
            capacity=capacity,
            is_one_pass=is_one_pass,
            is_needed=own_load > capacity,
            is_faster=total_cost * _LEAST_GAIN < own_costs.sum(),
            better_capacity=lambda: pool.better_capacity(capacity, slots),
        )


def _check_forms(offers: Sequence[Offer]) -> None:
    """Any two rows may meet in one batch, so each field must have one form on all ranks."""
    forms = set.union(*(offer.forms for offer in offers))
    forms_by_name = Counter(name for name, _ in forms)
    if differing := [name for name, count in forms_by_name.items() if count > 1]:
        raise Unsupported(f"its batches differ in their {min(differing)}")


class _Pool:
    """All ranks' entries, in an order that no shuffle changes, and their prefix tree.

    Attributes:
        lenders: for each kind of media, the shortest row that has it.
    """

    def __init__(
        self, planner: Planner, offers: Sequence[Offer], block: int, *, by_label: bool
    ) -> None:
        self.planner = planner
        self.ranks = len(offers)
        self.most_calls = max(len(offer.entries) for offer in offers)
        self.largest = max(offer.largest for offer in offers)
        calls = [call for offer in offers for call in offer.entries]
        self.most_media = max(sum(row.media_size for row in call) for call in calls)

        rows = list(itertools.chain.from_iterable(calls))
        self.lenders: dict[str, Entry] = {}
        for row in sorted(rows, key=lambda row: (-row.lent_length, row.places[0])):
            for kind in sorted(row.media_kinds):
                self.lenders[kind] = row

        entries = self._joined_by_label(rows, block) if by_label else rows
        self.entries = sorted(entries, key=lambda entry: (entry.length, int(entry.hashes.sum())))
        hashes = [entry.hashes for entry in self.entries]
        lengths = [entry.length for entry in self.entries]
        self.tree = tree_of(hashes, lengths, block)

    def _joined_by_label(self, rows: list[Entry], block: int) -> list[Entry]:
        groups: dict[tuple[int, int, int], list[Entry]] = defaultdict(list)
        for row in rows:
            place = row.places[0]
            groups[place.rank, place.call, row.label].append(row)
        return [join_entries(group, block, shares=self.planner.shares) for group in groups.values()]

    def places(self, batch: list[int]) -> list[Place]:
        return sorted(place for index in batch for place in self.entries[index].places)

    def as_given(self) -> Slots:
        """The framework's own micro-batches."""
        slots: Slots = [[[] for _ in range(self.ranks)] for _ in range(self.most_calls)]
        for index, entry in enumerate(self.entries):
            place = entry.places[0]
            slots[place.call][place.rank].append(index)
        return slots

    def schedule(self, capacity: int) -> tuple[Slots, int]:
        """The slots, and how many at their start are idle. The last never is."""
        is_idle = self._find_idle()
        # On a GPU, a call for a few idle rows would cost more than their backward pass.
        idle_tokens = self.tree.tokens(np.flatnonzero(is_idle))
        if idle_tokens < self.planner.call_tokens - _CPU_CALL and not is_idle.all():
            is_idle[:] = False

        idle_slots = self._schedule(np.flatnonzero(is_idle), capacity)
        active_slots = self._schedule(np.flatnonzero(~is_idle), capacity)
        if not active_slots:  # the ranks still reduce their gradients in a last slot
            active_slots = [[[] for _ in range(self.ranks)]]
        return idle_slots + active_slots, len(idle_slots)

    def _find_idle(self) -> Bools:
        """Idle rows stay with an active one if computing their prompt again would cost more."""
        active_prompts = set()
        idle_tokens = Counter[int]()  # by prompt: those that need no backward pass
        for entry in self.entries:
            if entry.is_idle:
                idle_tokens[entry.prompt_key] += entry.length - entry.prompt_length
            elif self.planner.shares:
                active_prompts.add(entry.prompt_key)

        def stays(entry: Entry) -> bool:
            saves_little = 2 * idle_tokens[entry.prompt_key] < entry.prompt_length
            return entry.prompt_key in active_prompts and saves_little

        return np.array([entry.is_idle and not stays(entry) for entry in self.entries])

    def _schedule(self, chosen: Int64s, capacity: int) -> Slots:
        if not len(chosen):
            return []
        limits = self._media_limit(capacity)
        if not self.planner.is_multimodal:
            return self._schedule_under(chosen, capacity, limits)

        # Such a model embeds a padded batch before its decoder, so rows times width has a cap too.
        rows = np.array([len(entry.places) for entry in self.entries])
        widths = np.array([entry.width for entry in self.entries])
        most = max(_MOST_EMBEDDED * capacity, int((rows * widths).max()))
        limits["embedded"] = rows * widths, most
        slots = self._schedule_under(chosen, capacity, limits)
        if all(rows[batch].sum() * widths[batch].max() <= most for batch in _batches(slots)):
            return slots
        # A few long rows make the short ones beside them cost as much.
        limits["embedded"] = np.minimum(rows * widths[chosen].max(), most), most
        return self._schedule_under(chosen, capacity, limits)

    def _schedule_under(self, chosen: Int64s, capacity: int, limits: Limits) -> Slots:
        binding = {}
        for name, (amounts, cap) in limits.items():
            if amounts.sum() > cap:
                binding[name] = amounts, cap
        plan = schedule(
            self.tree if self.planner.shares else self.tree.lengths,
            capacity,
            ranks=self.ranks,
            cost=self.planner.cost,
            shortfall="empty",
            oversize="alone",
            subset=None if len(chosen) == len(self.entries) else chosen,
            limits=binding or None,
        )
        by_rank = [list(plan[rank]) for rank in range(self.ranks)]
        return [list(slot) for slot in zip(*by_rank, strict=True)]

    def _media_limit(self, capacity: int) -> Limits:
        """A tower gets no more than it did. Rows with the same media each pay a part of them."""
        if not self.lenders:
            return {}
        copies = Counter(entry.media_key for entry in self.entries)
        sizes = np.array([entry.media_size // copies[entry.media_key] for entry in self.entries])
        cap = int(self.most_media * max(capacity / self.largest, 1))
        return {"media": (sizes, cap)}

    def lend(self, slots: Slots, idle: int) -> Places:
        """The rows that a rank borrows, so that it runs every tower that the others wait for."""
        kinds = [list(map(self._media_kinds, slot)) for slot in slots]

        # The backward pass that reduces the gradients must reach every tower. It is that of the
        # last slot, or after a replay that of the first active one.
        last = len(slots) - 1
        trained = set[str]().union(*itertools.chain.from_iterable(kinds[idle:]))
        reducing = set()
        if self.planner.trains and self.ranks > 1:
            reducing = {idle, last}
        elif self.planner.trains and trained != self.lenders.keys():
            reducing = {last}

        lent = []
        for slot, kinds_by_rank in enumerate(kinds):
            needed = set[str]()
            if slot in reducing:
                needed.update(self.lenders)
            elif self.planner.is_collective:
                needed.update(*kinds_by_rank)
            lent.append([self._lenders_of(needed - present) for present in kinds_by_rank])
        return lent

    def _media_kinds(self, batch: list[int]) -> set[str]:
        return {kind for index in batch for kind in self.entries[index].media_kinds}

    def _lenders_of(self, kinds: set[str]) -> list[Place]:
        return sorted({self.lenders[kind].places[0] for kind in kinds})

    def lent_tokens(self) -> int:
        """The most that borrowed rows add to a micro-batch. One row may lend several kinds."""
        by_place = {row.places[0]: row.lent_length for row in self.lenders.values()}
        return sum(by_place.values())

    def measure(self, slots: Slots) -> tuple[Floats, int]:
        """Each slot's cost on its busiest rank, and the most tokens in a micro-batch."""
        cost = self.planner.cost
        costs = np.zeros(len(slots))
        most_tokens = 0
        for slot, batches in enumerate(slots):
            for batch in filter(None, batches):
                lengths = self.tree.lengths[batch]
                added = lengths  # by each row, beyond its shared prefix
                if self.planner.shares:
                    layout = self.tree.layout(batch)
                    lengths = np.diff(layout.cu_seqlens_k)
                    added = np.diff(layout.cu_seqlens_q)
                costs[slot] = max(costs[slot], (cost(lengths) - cost(lengths - added)).sum())
                most_tokens = max(most_tokens, int(added.sum()))
        return costs + self.planner.call_tokens * cost.linear, most_tokens

    def better_capacity(self, capacity: int, slots: Slots) -> int | None:
        """A cap under which hardly a prefix is computed twice, if `slots` repeat many."""

        def computed(slots: Slots) -> int:
            return sum(map(self.tree.tokens, _batches(slots)))

        now = computed(slots)
        distinct = self.tree.tokens()
        if not self.planner.shares or now <= _MUCH_RECOMPUTING * distinct:
            return None
        least = computed(self.schedule(distinct)[0])  # each rank needs its own copy of a prefix
        if now <= _MUCH_RECOMPUTING * least:
            return None
        while capacity < least and computed(self.schedule(capacity)[0]) > 1.05 * least:
            capacity = aligned(int(capacity * 1.15), 32) + 32
        return capacity


def _batches(slots: Slots) -> list[list[int]]:
    """The micro-batches that are not empty."""
    return [batch for slot in slots for batch in slot if batch]


def call_tokens(config: "PreTrainedConfig", device: torch.device) -> int:
    """How many tokens take as long as the fixed work of one call of the model."""
    if device.type == "cpu":
        return _CPU_CALL
    # A layer's kernel launches take as long in any model, while a token's time grows with width.
    width = getattr(config.get_text_config(), "hidden_size", 2048)
    return int(np.clip(2.5e9 / width**2, *_GPU_CALL_RANGE))


def cost_of(config: "PreTrainedConfig") -> Cost:
    """The model's cost, or else that of its tokens. It only steers the balance."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return Cost.from_config(config)
        except PackingError:
            return Cost()
