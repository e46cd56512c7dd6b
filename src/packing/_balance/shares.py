"""The two steps of planning one class: pack to learn the count, then balance over a count."""

import numpy as np

from packing._balance.counting import Counting
from packing._balance.mixing import short_seed, stir
from packing._balance.placing import dealt, ordered, renumbered
from packing._balance.rectangles import balance_rectangles
from packing._balance.search import Lockstep, even_out
from packing._balance.starts import from_packing
from packing._balance.sums import SPAN, balance_sums
from packing._balance.trees import balance_trees
from packing._core.loads import Rectangle, Sum, members
from packing._core.pieces import Pieces
from packing._core.problem import Assignment
from packing._core.types import Int64s, UInt32s
from packing._packers.solvers import pieces_bound

_TRIES_FOR_AN_OWNER = 6


def balance_any(
    pieces: Pieces, packed: Assignment, ranks: int, slots: int, objective: str, seed: int | None
) -> UInt32s:
    """Bins numbered rank by rank, and slot by slot."""
    problem = pieces.problem
    if not len(problem) or ranks * slots == 1:
        return packed.bin_of
    if isinstance(problem.load, Sum):
        return balance_sums(pieces, packed, ranks, slots, objective, seed)
    if isinstance(problem.load, Rectangle):
        bin_of = balance_rectangles(pieces, packed, ranks, slots, seed)
    else:
        bin_of = balance_trees(pieces, packed, ranks, slots, objective, seed)
        if seed is not None and slots > SPAN:
            return bin_of
    if objective == "lockstep" or isinstance(problem.load, Rectangle):
        costs = problem.bin_costs(bin_of, ranks * slots)
        bin_of = renumbered(bin_of, dealt(costs, ranks, freely=objective == "total"))
    return ordered(problem, bin_of, ranks, slots, seed)


class Free:
    """Any rank may take any piece."""

    def __init__(self, pieces: Pieces, ranks: int, counting: Counting) -> None:
        self.pieces, self._ranks, self._counting = pieces, ranks, counting
        self._packed, self.bound = counting.pack(pieces, ranks)
        self.slots = counting.slots(self._packed.bins, ranks)
        self.count = len(pieces.problem)
        self.most_slots = self.count // ranks  # with none empty

    def tighten(self) -> None:
        self._packed, self.bound = self._counting.tightened(
            self.pieces, self._packed, self._ranks, self.bound
        )
        self.slots = self._counting.slots(self._packed.bins, self._ranks)

    def check_supply(self, slots: int, bound: int, counting: Counting, of: str) -> None:
        holder = f"{of} has" if of else "there are"
        counting.check_supply(self.count, self._ranks, slots, bound, holder)

    def balanced(self, slots: int, objective: str, seed: int | None) -> UInt32s:
        return balance_any(self.pieces, self._packed, self._ranks, slots, objective, seed)


class Balanced(Free):
    """A class that was balanced over one slot beside others. It is packed only to get more."""

    slots = bound = 1

    def __init__(self, whole: Pieces, own: Int64s, rank_of: UInt32s, ranks: int) -> None:
        self._whole, self._own, self._rank_of, self._ranks = whole, own, rank_of, ranks
        self.count, self.most_slots = len(own), len(own) // ranks

    def tighten(self) -> None:
        pass

    def balanced(self, slots: int, objective: str, seed: int | None) -> UInt32s:
        if slots == 1:
            return self._rank_of
        share = Free(self._whole.take(self._own), self._ranks, Counting())
        return share.balanced(slots, objective, seed)


class Owned:
    """Each piece has its rank. With the ranks' totals fixed, only `lockstep` is left to improve."""

    def __init__(self, pieces: Pieces, owner_of: Int64s, ranks: int, counting: Counting) -> None:
        self.pieces, self._ranks, self._counting = pieces, ranks, counting
        self._counts = np.bincount(owner_of, minlength=ranks)
        self._shares = {int(owner_of[own[0]]): own for own in members(owner_of)}
        self._packings = {}
        self.slots = self.bound = counting.slots(min(len(owner_of), 1), 1)
        self.most_slots = int(self._counts.min())
        # The fullest rank first: the others need only match it.
        loads = np.bincount(owner_of, pieces.problem.sizes, ranks)
        for rank in sorted(self._shares, key=lambda rank: -loads[rank]):
            own, matching = pieces.take(self._shares[rank]), counting._replace(least=self.slots)
            # One rank's miss costs all ranks a slot, so it is worth a longer search.
            packed = self._packings[rank] = matching.pack(own, 1, _TRIES_FOR_AN_OWNER)[0]
            if packed.bins > self.bound:
                self.bound = max(self.bound, counting.slots(pieces_bound(own), 1))
            self.slots = max(self.slots, counting.slots(packed.bins, 1))

    def tighten(self) -> None:
        slots = self.bound
        for rank, own in self._shares.items():
            packed, bound = self._counting.tightened(
                self.pieces.take(own), self._packings[rank], 1, slots
            )
            self._packings[rank], self.bound = packed, bound if bound > slots else self.bound
            slots = max(slots, self._counting.slots(packed.bins, 1))
        self.slots = slots

    def check_supply(self, slots: int, bound: int, counting: Counting, of: str) -> None:
        holder = f"of {of}, " * bool(of) + f"rank {self._counts.argmin()} owns"
        counting.check_supply(self.most_slots, 1, slots, bound, holder)

    def balanced(self, slots: int, objective: str, seed: int | None) -> UInt32s:
        problem, bins = self.pieces.filling(), self._ranks * slots
        summed = isinstance(problem.load, Sum)
        bin_of = np.empty(len(problem), np.uint32)
        for rank, own in self._shares.items():
            if summed:
                start = from_packing(problem.take(own), self._packings[rank], slots, 1)[0]
            else:  # as even as its own bins can be
                start = balance_any(
                    self.pieces.take(own), self._packings[rank], slots, 1, "lockstep", seed
                )
            bin_of[own] = rank * slots + start
        if not len(problem):
            return bin_of
        if summed:
            if seed is not None and self.most_slots >= slots:
                bin_of = stir(problem, bin_of, bins, slots, seed)
            aim = Lockstep(self._ranks, slots, owned=True)
            bin_of = even_out(problem, [bin_of], bins, aim, seed=short_seed(seed or 0))
        return ordered(self.pieces.problem, bin_of, self._ranks, slots, seed)
