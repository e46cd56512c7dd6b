"""Plans all ranks' rows at once. Each rank works out the same plan."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from packing import Cost, PackingError, schedule
from packing._core.types import Bools, Int64s
from packing.torch._step.blocks import hash_blocks, tree_of
from packing.torch._step.rows import Row, Unsupported

_FORWARD_SHARE = 1 / 3  # of the cost of a forward and a backward pass
_CPU_CALL, _GPU_CALL = 64, (500, 3000)  # tokens that take as long as a call's own work
_LEAST_GAIN = 1.02
_MOST_EMBEDDED = 4  # caps; a multimodal model embeds every row whole, before its decoder
_MUCH_RECOMPUTING = 1.3


class Place(NamedTuple):
    """Where a row comes from."""

    rank: int
    call: int
    row: int


class Entry(NamedTuple):
    """What all ranks know of a row, or of the rows that stay together."""

    places: list[Place]
    hashes: Int64s  # of its whole blocks
    length: int  # the tokens to compute, with any padding that predicts a target
    width: int  # its columns
    prompt: int  # the tokens before its first target
    prompt_key: int  # equal for equal prompts
    is_idle: bool  # it is expected to have no gradient
    label: int  # the loss reads the rows of a call that have one label together
    kinds: frozenset[str]  # of media
    media: int  # their size
    media_key: int  # equal for equal media
    lent: int  # its tokens when it stands in for its media


def entry_of(row: Row, place: Place, block: int, *, is_idle: bool = False, label: int = 0) -> Entry:
    real = row.columns["attention_mask"] != 0
    hashes = row.hashes()
    prompt = int(real[: row.sources[0] + 1 if len(row.sources) else None].sum())
    return Entry(
        places=[place],
        hashes=hash_blocks(hashes, block),
        length=len(hashes) + row.unattended(),
        width=row.width,
        prompt=prompt,
        prompt_key=int(hashes[:prompt].sum()),
        is_idle=is_idle,
        label=label,
        kinds=row.kinds,
        media=row.media_size,
        media_key=row.media_key,
        lent=row.for_media().length if row.media else 0,
    )


class Offer(NamedTuple):
    """What one rank tells the others of its calls."""

    entries: list[list[Entry]]  # by call, and then by row
    forms: set[tuple[str, object]]
    largest: int
    has_stray_placeholder: bool  # a row with no media has a token that stands for an image, say


@dataclass(frozen=True, kw_only=True, eq=False)
class StepPlan:
    slots: list[list[list[Place]]]  # by slot, and then by the rank that runs them
    lent: list[list[list[Place]]]  # the same, for rows that run only so that a tower does
    idle: int  # how many of the first slots are expected to have no gradient
    has_media: bool
    capacity: int
    is_one_pass: bool
    is_needed: bool  # the trainer's own micro-batches pass the cap
    is_faster: bool  # than those
    better_capacity: Callable[[], int | None]  # one that avoids much recomputing, if there is any


Slots = list[list[list[int]]]  # by slot and rank: indices of entries
Limits = dict[str, tuple[Int64s, int]]  # as `schedule` takes them


@dataclass(frozen=True, kw_only=True)
class Planner:
    capacity: int | None
    largest: int  # the most rows times width that this rank's trainer has made
    shares: bool
    cost: Cost
    call_tokens: int = _CPU_CALL  # what a call of the model costs by itself, in tokens
    is_multimodal: bool = False
    is_collective: bool = False  # all ranks must run the same towers in each slot
    trains: bool = False
    is_additive: bool = True  # the gradient of the rows with one label needs no other outputs

    def plan(self, offers: Sequence[Offer], block: int) -> StepPlan:
        """`block` is the tokens that each of the entries' hashes stands for."""
        found = set.union(*(offer.forms for offer in offers))
        if differing := [name for name, form in found if dict(found)[name] != form]:
            raise Unsupported(f"its batches differ in their {min(differing)}")
        capacity = self.capacity or max(offer.largest for offer in offers)
        rows = _Rows(self, offers, block, by_label=True)
        is_additive = self.is_additive
        if rows.lenders and any(offer.has_stray_placeholder for offer in offers):
            raise Unsupported("a row with no image had an image's placeholder in one of its steps")
        if any(len(each.places) > 1 and each.length > capacity for each in rows.entries):
            rows = _Rows(self, offers, block, by_label=False)
            is_additive = False
        slots, idle = rows.schedule(capacity)
        lent = rows.lend(slots, idle)
        if any(each for slot in lent for each in slot):
            room = capacity - sum({x.places[0]: x.lent for x in rows.lenders.values()}.values())
            slots, idle = rows.schedule(max(room, capacity // 2, 1))
            lent = rows.lend(slots, idle)

        own: Slots = [[[] for _ in offers] for _ in range(max(len(x.entries) for x in offers))]
        for at, entry in enumerate(rows.entries):
            own[entry.places[0].call][entry.places[0].rank].append(at)
        ours = rows.measure(slots)[0]
        (theirs, load) = rows.measure(own)
        again = 0 if is_additive else ours[idle:-1].sum()
        time = ours[idle:].sum() + _FORWARD_SHARE * (ours[:idle].sum() + again)
        return StepPlan(
            slots=[[sorted(rows.places(each)) for each in slot] for slot in slots],
            lent=lent,
            idle=idle,
            has_media=bool(rows.lenders),
            capacity=capacity,
            is_one_pass=is_additive,
            is_needed=load > capacity,
            is_faster=time * _LEAST_GAIN < theirs.sum(),
            better_capacity=lambda: rows.better_capacity(capacity, slots),
        )


class _Rows:
    """All ranks' entries, in an order that no shuffle changes, and their tree."""

    def __init__(
        self, planner: Planner, offers: Sequence[Offer], block: int, *, by_label: bool
    ) -> None:
        self.planner = planner
        self.ranks = len(offers)
        self.block = block
        calls = [each for offer in offers for each in offer.entries]
        entries = [each for call in calls for each in call]
        if by_label:
            labelled: dict[object, list[Entry]] = defaultdict(list)
            for entry in entries:
                labelled[entry.places[0].rank, entry.places[0].call, entry.label].append(entry)
            entries = list(map(self._joined, labelled.values()))
        self.entries = sorted(entries, key=lambda each: (each.length, int(each.hashes.sum())))
        hashes = [each.hashes for each in self.entries]
        self.tree = tree_of(hashes, [each.length for each in self.entries], block)
        self.most_media = max(sum(each.media for each in call) for call in calls)
        self.largest = max(offer.largest for offer in offers)
        # By kind of media: the shortest row that has it.
        single = (each for call in calls for each in call)
        by_size = sorted(single, key=lambda each: (-each.lent, each.places[0]))
        self.lenders = {kind: each for each in by_size for kind in sorted(each.kinds)}

    def _joined(self, entries: list[Entry]) -> Entry:
        """The first row's tokens, and then those that the others add."""
        first = entries[0]
        if len(entries) == 1:
            return first
        tree = tree_of([x.hashes for x in entries], [x.length for x in entries], self.block)
        length = tree.tokens() if self.planner.shares else int(tree.lengths.sum())
        return first._replace(
            places=[place for each in entries for place in each.places],
            length=length,
            width=max(each.width for each in entries),
            is_idle=all(each.is_idle for each in entries),
            kinds=frozenset().union(*(each.kinds for each in entries)),
            media=sum({each.media_key: each.media for each in entries}.values()),
        )

    def places(self, chosen: list[int]) -> list[Place]:
        return [place for at in chosen for place in self.entries[at].places]

    def schedule(self, capacity: int) -> tuple[Slots, int]:
        """The slots, and how many at their start are idle. The last never is."""
        idle = self._idle()
        # On a GPU, a call for a few idle rows would cost more than their backward pass.
        is_few = self.tree.tokens(np.flatnonzero(idle)) < self.planner.call_tokens - _CPU_CALL
        idle &= idle.all() or not is_few
        first = self._schedule(np.flatnonzero(idle), capacity) if idle.any() else []
        last = self._schedule(np.flatnonzero(~idle), capacity) if not idle.all() else None
        return first + (last or [[[] for _ in range(self.ranks)]]), len(first)

    def _idle(self) -> Bools:
        """Idle rows stay with an active one if computing their prompt again would cost more."""
        prompts = [each.prompt_key for each in self.entries]
        pairs = list(zip(self.entries, prompts, strict=True))
        saved = Counter[int]()
        active = {prompt for each, prompt in pairs if not each.is_idle and self.planner.shares}
        for each, prompt in pairs:
            saved[prompt] += (each.length - each.prompt) * each.is_idle
        stays = (x in active and 2 * saved[x] < each.prompt for each, x in pairs)
        return np.array([x.is_idle and not y for x, y in zip(self.entries, stays, strict=True)])

    def _schedule(self, chosen: Int64s, capacity: int) -> Slots:
        limits = self._media_limit(capacity)
        if not self.planner.is_multimodal:
            return self._schedule_under(chosen, capacity, limits)
        # Such a model embeds a padded batch before its decoder, so rows times width has a cap too.
        rows = np.array([len(each.places) for each in self.entries])
        widths = np.array([each.width for each in self.entries])
        most = max(_MOST_EMBEDDED * capacity, int((rows * widths).max()))
        limits["embedded"] = rows * widths, most
        slots = self._schedule_under(chosen, capacity, limits)
        batches = (batch for slot in slots for batch in slot if batch)
        if all(rows[batch].sum() * widths[batch].max() <= most for batch in batches):
            return slots
        # A few long rows make the short ones beside them cost as much.
        limits["embedded"] = np.minimum(rows * widths[chosen].max(), most), most
        return self._schedule_under(chosen, capacity, limits)

    def _schedule_under(self, chosen: Int64s, capacity: int, limits: Limits) -> Slots:
        binding = {name: limit for name, limit in limits.items() if limit[0].sum() > limit[1]}
        made = schedule(
            self.tree if self.planner.shares else self.tree.lengths,
            capacity,
            ranks=self.ranks,
            cost=self.planner.cost,
            shortfall="empty",
            oversize="alone",
            subset=None if len(chosen) == len(self.entries) else chosen,
            limits=binding or None,
        )
        by_rank = [list(made[rank]) for rank in range(self.ranks)]
        return [list(slot) for slot in zip(*by_rank, strict=True)]

    def _media_limit(self, capacity: int) -> Limits:
        """A tower gets no more than it did. Rows with the same media each pay a part of them."""
        if not self.lenders:
            return {}
        copies = Counter(each.media_key for each in self.entries)
        sizes = np.array([each.media // copies[each.media_key] for each in self.entries])
        return {"media": (sizes, int(self.most_media * max(capacity / self.largest, 1)))}

    def lend(self, slots: Slots, idle: int) -> list[list[list[Place]]]:
        """By slot and rank: rows to run only so that a tower does, or the other ranks would hang.

        Either end of the active slots may have the backward pass that reduces the gradients.
        """
        kinds = [[self._kinds(each) for each in slot] for slot in slots]
        trained = set[str]().union(*(each for slot in kinds[idle:] for each in slot))
        ends = {idle, len(slots) - 1} if self.ranks > 1 else set()
        ends |= {len(slots) - 1} if trained != self.lenders.keys() else set()
        lent = []
        for at, slot in enumerate(kinds):
            needed = set[str]().union(*slot) if self.planner.is_collective else set()
            needed = set(self.lenders) if self.planner.trains and at in ends else needed
            lent.append(
                [sorted({self.lenders[kind].places[0] for kind in needed - each}) for each in slot]
            )
        return lent

    def _kinds(self, chosen: list[int]) -> set[str]:
        return {kind for at in chosen for kind in self.entries[at].kinds}

    def measure(self, slots: Slots) -> tuple[Any, int]:
        """Each slot's cost on its busiest rank, and the most tokens in a micro-batch."""
        costs = np.zeros(len(slots))
        load = 0
        cost = self.planner.cost
        for at, chosen in ((at, each) for at, slot in enumerate(slots) for each in slot if each):
            added = lengths = self.tree.lengths[chosen]
            if self.planner.shares:
                layout = self.tree.layout(chosen)
                added = np.diff(layout.cu_seqlens_q)
                lengths = np.diff(layout.cu_seqlens_k)
            costs[at] = max(costs[at], (cost(lengths) - cost(lengths - added)).sum())
            load = max(load, int(added.sum()))
        return costs + self.planner.call_tokens * cost.linear, load

    def better_capacity(self, capacity: int, slots: Slots) -> int | None:
        def computed(slots: Slots) -> int:
            return sum(self.tree.tokens(each) for slot in slots for each in slot if each)

        now = computed(slots)
        least = self.tree.tokens()
        if not self.planner.shares or now <= _MUCH_RECOMPUTING * least:
            return None
        least = computed(self.schedule(least)[0])  # each rank needs its own copy of a prefix
        if now <= _MUCH_RECOMPUTING * least:
            return None
        while capacity < least and computed(self.schedule(capacity)[0]) > 1.05 * least:
            capacity = -(-int(capacity * 1.15) // 32) * 32 + 32
        return capacity


def call_tokens(config: Any, device: torch.device) -> int:
    """On a GPU, a layer's launches take as long in any model, while a token's time grows."""
    width = getattr(config.get_text_config(), "hidden_size", 2048)
    return _CPU_CALL if device.type == "cpu" else int(np.clip(2.5e9 / width**2, *_GPU_CALL))


def cost_of(config: Any) -> Cost:
    """The model's cost, or else that of its tokens. It only steers the balance."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return Cost.from_config(config)
        except PackingError:
            return Cost()
