"""Balances bins whose load and cost are the sums of their pieces'."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from packing._balance.mixing import repack, short_seed, stir, trade_alike
from packing._balance.placing import dealt, mixed_slots, ordered, renumbered, snaked
from packing._balance.search import (
    PERFECT,
    Lockstep,
    Objective,
    Total,
    even_out,
    perfect_time,
    time_of,
)
from packing._balance.starts import (
    by_differencing,
    by_peeling,
    by_splitting,
    from_packing,
    under_height,
)
from packing._core.pieces import Pieces
from packing._core.problem import Assignment, Problem
from packing._core.types import Int64s, UInt32s
from packing._kernels.bins import group
from packing._kernels.rng import random_order
from packing._packers.fewest.fast import search_fast

SPAN = 32  # a shuffled plan sorts its bins within runs of at most this many slots
_FEW_SLOTS = 8
_LEVEL = 1.005
_GOOD = 1.008  # no other start is tried for a plan this close to perfect
_NOTABLE = 1.004  # a smaller gain is no reason to try further starts
_EVEN_SPAN = 1.002
_RESTART_PIECES = 20_000  # over all restarts; a large plan evens out by itself
_MOST_RESTARTS = 8
_PIECES_A_PART = 2**17


@dataclass(frozen=True, kw_only=True)
class _Task:
    pieces: Pieces
    problem: Problem
    packed: Assignment
    ranks: int
    slots: int
    objective: Objective
    perfect: int

    @property
    def bins(self) -> int:
        return self.ranks * self.slots

    def time(self, bin_of: UInt32s) -> int:
        return time_of(self.problem, bin_of, self.bins, self.objective)

    def placed(self, bin_of: UInt32s, freely: bool = False) -> UInt32s:
        if isinstance(self.objective, Lockstep):
            return bin_of
        costs = self.problem.bin_costs(bin_of, self.bins)
        return renumbered(bin_of, dealt(costs, self.ranks, freely))

    def evened(self, starts: list[UInt32s], seed: int = 0) -> UInt32s:
        goal = int(self.perfect * PERFECT)
        starts = [self.placed(start) for start in starts]
        best = even_out(
            self.problem, starts, self.bins, self.objective, goal=goal, seed=short_seed(seed)
        )
        if (
            isinstance(self.objective, Total)
            and self.slots > 1
            and self.time(best) > self.perfect * _GOOD
        ):
            best = min(best, self.placed(best, freely=True), key=self.time)
        return best

    def sorted_first(self) -> UInt32s:
        starts = from_packing(self.problem, self.packed, self.bins, self.ranks)
        if self.slots == 1 and len(self.problem) > self.bins:
            start = by_differencing(self.problem.work, self.bins, False)
            starts += [start] * self.problem.holds(start, self.bins)
        return self.evened(starts)

    def mixed_first(self, seed: int) -> UInt32s:
        packed = repack(self.pieces, self.bins, seed)
        if packed is not None and packed.bins > self.bins - self.ranks > _FEW_SLOTS * self.ranks:
            # Spreading sorts by cost again, so touch no more bins than it takes.
            return self.evened(
                from_packing(self.problem, packed, self.bins, self.ranks, gently=True), seed
            )
        starts = from_packing(self.problem, packed or self.packed, self.bins, self.ranks)
        start = stir(self.problem, min(starts, key=self.time), self.bins, self.bins, seed)
        return self.evened([start], seed)

    def other_starts(self, best: UInt32s) -> Iterator[UInt32s]:
        """For a plan that is not good yet."""
        if self.slots == 1:
            yield self.lowered(best)
        elif (peeled := by_peeling(self.problem, self.ranks, self.slots)) is not None:
            yield self.evened([peeled])
        for seed in range(min(_RESTART_PIECES // len(self.problem), _MOST_RESTARTS)):
            yield self.mixed_first(2**63 + seed)

    def lowered(self, best: UInt32s) -> UInt32s:
        """With one slot, a better plan is a packing of the costs under a lower height."""
        low = self.perfect
        while (high := self.time(best)) > low * _GOOD:
            height = (low + high) // 2
            found, _ = search_fast(under_height(self.problem, height), lambda _: self.bins)
            if found.bins > self.bins:
                low = height + 1
            else:
                best = self.evened([by_splitting(self.problem, found, self.bins)])
        return best

    def best(self) -> UInt32s:
        best, idle = self.sorted_first(), 0
        # The fewer the pieces, the more luck counts.
        patience = 2 + (len(self.problem) <= 8 * self.bins) + 5 * (len(self.problem) <= 16)
        others = self.other_starts(best)
        while self.time(best) > self.perfect * _GOOD and idle < patience:
            if (other := next(others, None)) is None:
                break
            idle = 0 if self.time(other) * _NOTABLE < self.time(best) else idle + 1
            best = min(best, other, key=self.time)
        return best

    def level(self, seed: int) -> UInt32s | None:
        """Bins so alike in cost that any order of them will do, if those are in reach."""
        mean = int(self.problem.work.sum()) // self.bins
        if self.problem.work.max() > mean or not (packed := repack(self.pieces, self.bins, seed)):
            return None
        starts = from_packing(self.problem, packed, self.bins, self.ranks)
        alike = Total(self.bins, self.bins)
        start = min(starts, key=lambda each: time_of(self.problem, each, self.bins, alike))
        start = stir(self.problem, start, self.bins, self.bins, seed)
        bin_of = even_out(self.problem, [start], self.bins, alike, goal=int(mean * PERFECT))
        return bin_of if time_of(self.problem, bin_of, self.bins, alike) <= mean * _LEVEL else None

    def seeded(self, seed: int) -> UInt32s:
        """A random mix, unless it is slower than the best plan. Then that one, shaken a little."""
        mixed = self.mixed_first(seed)
        if self.time(mixed) <= self.perfect * _GOOD:
            return mixed
        best = self.best()
        if self.time(mixed) <= self.time(best) * _GOOD:
            return mixed
        start = trade_alike(self.problem, best, self.bins, seed, by_cost=True)
        limit = int(self.time(best) * _GOOD)
        return even_out(
            self.problem,
            [start],
            self.bins,
            self.objective,
            seed=short_seed(seed),
            wander_under=limit,
        )


def balance_sums(
    pieces: Pieces, packed: Assignment, ranks: int, slots: int, objective: str, seed: int | None
) -> UInt32s:
    problem, bins = pieces.filling(), ranks * slots
    task = _Task(
        pieces=pieces,
        problem=problem,
        packed=packed,
        ranks=ranks,
        slots=slots,
        objective=(Total if objective == "total" else Lockstep)(ranks, bins),
        perfect=perfect_time(problem.work, ranks),
    )
    level = task.level(seed) if seed is not None and 1 < slots <= 8 * SPAN and ranks > 1 else None
    if seed is None:
        bin_of = task.best()
    elif level is not None:
        bin_of = level
    elif slots > SPAN and len(problem) > bins:
        return _in_spans(task, seed)
    else:
        bin_of = task.seeded(seed)
    if objective == "lockstep" or level is not None:
        # Which rank takes which bin of a slot is still free, and can even out the totals.
        bin_of = renumbered(bin_of, dealt(problem.bin_costs(bin_of, bins), ranks))
    return ordered(problem, bin_of, ranks, slots, seed)


def _dealing_order(bins: int, ranks: int, seed: int) -> Int64s:
    """Random, but the last bins, which share out the spare room, stay together in one span."""
    order = random_order(bins, seed)
    return order[np.argsort(order >= bins - 2 * ranks, kind="stable")]


def _in_spans(task: _Task, seed: int) -> UInt32s:
    """Deal the bins to spans of slots at random, and balance each span by itself."""
    problem, ranks, bins = task.problem, task.ranks, task.bins
    packed = repack(task.pieces, bins, seed)
    is_mixed = packed is not None and packed.bins > 0.9 * bins
    (start,) = from_packing(problem, packed or task.packed, bins, ranks, gently=True)
    bin_of = renumbered(start, _dealing_order(bins, ranks, seed + 5))
    by_bin, ends = np.empty(len(problem), np.int64), np.empty(bins + 1, np.int64)
    group(bin_of, by_bin, ends)

    spans = -(-task.slots // SPAN)
    shortest, longer = divmod(task.slots, spans)
    at_once = max(_PIECES_A_PART * spans // len(problem), 1)
    grids, first = [], 0
    for span, count in ((shortest + 1, longer), (shortest, spans - longer)):
        for done in range(0, count, at_once):
            size = min(at_once, count - done) * span * ranks
            own = by_bin[ends[first] : ends[first + size]]
            part, start = problem.take(own), bin_of[own] - np.uint32(first)
            if not is_mixed:
                start = stir(part, start, size, span * ranks, seed + first)
            goal = int(perfect_time(part.work, ranks) * _EVEN_SPAN)
            start = even_out(part, [start], size, Lockstep(ranks, span * ranks), goal=goal)
            bin_of[own] = start + np.uint32(first)
            costs = part.bin_costs(start, size)
            grids.append(first + mixed_slots(snaked(costs, ranks, span), costs, seed + first, span))
            first += size
    bin_of = renumbered(bin_of, np.concatenate(grids, axis=1))
    if isinstance(task.objective, Total):
        return even_out(problem, [bin_of], bins, task.objective, goal=int(task.perfect * PERFECT))
    return bin_of
