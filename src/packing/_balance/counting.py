"""How many micro-batches each rank runs."""

from typing import NamedTuple

from packing._core.errors import InfeasibleError, PackingError
from packing._core.inputs import MAX_SPARE_SLOTS
from packing._core.pieces import Pieces
from packing._core.problem import Assignment
from packing._packers.assemble import add_alone
from packing._packers.exhaustive import FEW, fit_into
from packing._packers.solvers import search


class Counting(NamedTuple):
    """The rules on the number of micro-batches per rank."""

    multiple_of: int = 1
    least: int = 0
    may_be_empty: bool = False

    def slots(self, bins: int, ranks: int) -> int:
        return -(-max(-(-bins // ranks), self.least) // self.multiple_of) * self.multiple_of

    def pack(self, pieces: Pieces, ranks: int, tries: int = 1) -> tuple[Assignment, int]:
        """A packing into as few slots per rank as can be found, and the bound on those."""
        alone = pieces.num_alone
        packed, bound = search(
            pieces.fitting(), lambda bound: self.slots(bound + alone, ranks) * ranks - alone, tries
        )
        return add_alone(pieces, packed), self.slots(bound + alone, ranks)

    def tightened(
        self, pieces: Pieces, packed: Assignment, ranks: int, bound: int
    ) -> tuple[Assignment, int]:
        """What `pack` gave, after a slower search for fewer slots, down to `bound`."""
        problem, alone = pieces.fitting(), pieces.num_alone
        while (slots := self.slots(packed.bins, ranks)) > bound:
            own = packed.bin_of if pieces.alone is None else packed.bin_of[~pieces.alone]
            found = fit_into(problem, own, (slots - self.multiple_of) * ranks - alone)
            if found is None:
                return packed, slots if len(problem) <= FEW else bound
            packed = add_alone(pieces, found)
        return packed, bound

    def check_supply(self, pieces: int, ranks: int, slots: int, bound: int, holder: str) -> None:
        if pieces >= ranks * slots or self.may_be_empty:
            return
        verdict = "proven impossible" if pieces < ranks * bound else "none found"
        need = f"{ranks:,} ranks x " * (ranks > 1) + f"{slots:,} micro-batches"
        raise InfeasibleError(
            f"{verdict}: {holder} {pieces:,} items (or labels), too few to fill {need}; pass "
            "shortfall='empty', add items, or change capacity, ranks, multiple_of or "
            "min_microbatches"
        )


def check_spare(pieces: int, bins: int) -> None:
    if bins - pieces > MAX_SPARE_SLOTS:
        raise PackingError(
            f"the plan would have {bins - pieces:,} empty slots, past the limit of "
            f"{MAX_SPARE_SLOTS:,}; lower ranks, multiple_of or min_microbatches"
        )
