"""`schedule`."""

from typing import Literal, NamedTuple

import numpy as np

from packing._balance.cost import Cost, item_costs, with_costs
from packing._balance.mixing import repack
from packing._balance.search import Lockstep, Total, by_teams, even_out
from packing._balance.selection import read_owners, read_subset
from packing._balance.starts import by_differencing, from_packing
from packing._core.bounds import pieces_bound
from packing._core.errors import InfeasibleError, PackingError
from packing._core.inputs import check_one_each, one_of, read_lengths, whole_number
from packing._core.options import WHOLE_POLICIES, read_options
from packing._core.pieces import Pieces, make_pieces
from packing._core.problem import Assignment, Problem
from packing._core.types import Int64s, Labels, Numbers, UInt32s
from packing._kernels.chance import random_order
from packing._packers.assemble import add_alone, list_entries
from packing._packers.fewest.fast import search_fast
from packing._plans.balanced import Partition, Schedule

MAX_RANKS = 1_000_000
MAX_SPARE_SLOTS = 10_000_000
_CLOSE_ENOUGH = 2e-4  # far below what any cost model can tell


class Counting(NamedTuple):
    """The rules on the number of micro-batches a rank."""

    multiple_of: int
    least: int
    may_be_empty: bool

    def slots(self, bins: int, ranks: int) -> int:
        return -(-max(-(-bins // ranks), self.least) // self.multiple_of) * self.multiple_of


def schedule(
    lengths: Numbers,
    capacity: int,
    *,
    ranks: int = 1,
    multiple_of: int = 1,
    min_microbatches: int = 1,
    cost: Cost | Numbers | None = None,
    objective: Literal["lockstep", "total"] = "lockstep",
    shortfall: Literal["error", "empty"] = "error",
    loss_tokens: Numbers | None = None,
    subset: Numbers | None = None,
    owners: Numbers | None = None,
    seed: int | None = None,
    oversize: Literal["error", "alone", "drop"] = "error",
    align: int = 1,
    max_items: int | None = None,
    together: Labels | None = None,
) -> Schedule:
    """Give every rank the same, fewest micro-batches, none over the cap, with equal work.

    Every rank can call this alone and gets the same plan. O(N log N).

    Args:
        multiple_of, min_microbatches: rules for the number of micro-batches a rank.
        cost: a `Cost` or one number an item; tokens by default. It never touches the cap.
        objective: minimise `Schedule.lockstep`, or with "total" `Schedule.imbalance`.
        shortfall: with too few items, raise `InfeasibleError` or leave slots "empty".
        loss_tokens: one count an item, for `Schedule.total_loss_tokens`.
        subset: plan only these items (indices or a mask), and keep the caller's indices.
        owners: one rank an item, where it must stay, such as an earlier plan's `rank_of`.
        seed: picks another mix of items and a random order of slots, with the same count.

    >>> plan = schedule([7, 3, 6, 4, 5, 5, 2, 8], 10, ranks=2)
    >>> plan.num_microbatches, plan.loads.tolist(), plan.lockstep
    (2, [[10, 10], [10, 10]], 1.0)
    """
    checked = read_lengths(lengths)
    capacity = whole_number(capacity, "capacity")
    ranks = whole_number(ranks, "ranks", high=MAX_RANKS)
    one_of(objective, "objective", ("lockstep", "total"))
    one_of(shortfall, "shortfall", ("error", "empty"))
    counting = Counting(
        whole_number(multiple_of, "multiple_of"),
        whole_number(min_microbatches, "min_microbatches", 0),
        shortfall == "empty",
    )
    options = read_options(
        len(checked),
        WHOLE_POLICIES,
        oversize=oversize,
        align=align,
        max_items=max_items,
        together=together,
    )
    seed = None if seed is None else whole_number(seed, "seed", 0, 2**64 - 1)
    chosen = None if subset is None else read_subset(subset, len(checked))
    if loss_tokens is not None:
        loss_tokens = read_lengths(loss_tokens, "loss_tokens")
        check_one_each(loss_tokens, len(checked), "loss_tokens")
    pieces = make_pieces(checked, capacity, options, chosen)
    costs = item_costs(cost, checked, options.align)
    pieces = with_costs(pieces, costs)

    if owners is None:
        bin_of, slots, bound = _plan_freely(pieces, ranks, counting, objective, seed)
    else:
        owner_of = read_owners(owners, len(checked), pieces, ranks)
        bin_of, slots, bound = _plan_in_place(pieces, owner_of, ranks, counting, seed)
    if seed is not None:
        bin_of = _renumber(bin_of, np.arange(ranks)[:, None] * slots + random_order(slots, seed))
    entries, offsets = list_entries(pieces, Assignment(bin_of, ranks * slots))
    bins = Partition(
        lengths=checked,
        capacity=capacity,
        options=options,
        indices=pieces.items(entries),
        offsets=offsets,
        item_costs=costs,
        subset=chosen,
    )
    return Schedule(
        bins,
        ranks=ranks,
        lower_bound=bound,
        total_loss_tokens=None if loss_tokens is None else int(loss_tokens[bins.indices].sum()),
        may_be_empty=counting.may_be_empty,
    )


def _pack(pieces: Pieces, ranks: int, counting: Counting) -> tuple[Assignment, int]:
    """A packing into as few slots a rank as can be found, and the bound on those."""
    alone = pieces.num_alone
    packed, bound = search_fast(
        pieces.fitting(), lambda bound: counting.slots(bound + alone, ranks) * ranks - alone
    )
    return add_alone(pieces, packed), counting.slots(bound + alone, ranks)


def _check_supply(
    pieces: int, ranks: int, slots: int, bound: int, counting: Counting, holder: str
) -> None:
    if pieces >= ranks * slots or counting.may_be_empty:
        return
    verdict = "proven impossible" if pieces < ranks * bound else "none found"
    need = f"{ranks:,} ranks x " * (ranks > 1) + f"{slots:,} micro-batches"
    raise InfeasibleError(
        f"{verdict}: {holder} {pieces:,} items (or labels), too few to fill {need}; pass "
        "shortfall='empty', add items, or change capacity, ranks, multiple_of or min_microbatches"
    )


def _check_spare(pieces: int, bins: int) -> None:
    if bins - pieces > MAX_SPARE_SLOTS:
        raise PackingError(
            f"the plan would have {bins - pieces:,} empty slots, past the limit of "
            f"{MAX_SPARE_SLOTS:,}; lower ranks, multiple_of or min_microbatches"
        )


def _plan_freely(
    pieces: Pieces, ranks: int, counting: Counting, objective: str, seed: int | None
) -> tuple[UInt32s, int, int]:
    problem = pieces.filling()
    packed, bound = _pack(pieces, ranks, counting)
    slots = counting.slots(packed.bins, ranks)
    bins = ranks * slots
    _check_supply(len(packed.bin_of), ranks, slots, bound, counting, "there are")
    _check_spare(len(packed.bin_of), bins)
    if not packed.bins:
        return packed.bin_of, slots, bound
    if seed is not None:
        packed = repack(pieces, packed, bins, seed)
    starts = from_packing(problem, packed, bins, ranks)
    if slots == 1 and len(packed.bin_of) > bins:
        start = by_differencing(problem.work, bins, False)
        starts += [start] * problem.holds(start, bins)

    if objective == "total":
        starts = [_deal_to_ranks(problem, start, ranks, slots) for start in starts]
    goal = (Total if objective == "total" else Lockstep)(ranks, bins)
    bin_of = even_out(problem, starts, bins, goal, close_enough=_CLOSE_ENOUGH, seed=seed)
    if objective == "lockstep":
        # Which rank takes which bin of a slot is still free, and can even out the totals.
        bin_of = _deal_to_ranks(problem, bin_of, ranks, slots)
    return _sort_slots(problem, bin_of, ranks, slots), slots, bound


def _plan_in_place(
    pieces: Pieces, owner_of: Int64s, ranks: int, counting: Counting, seed: int | None
) -> tuple[UInt32s, int, int]:
    """With the ranks' totals fixed, only `lockstep` is left to improve."""
    problem = pieces.filling()
    ends = np.cumsum(np.bincount(owner_of, minlength=ranks))
    shares = np.split(np.argsort(owner_of, kind="stable"), ends[:-1])
    packings = {}
    slots = bound = counting.slots(0, 1)
    # The fullest rank first: the others need only match it.
    loads = np.bincount(owner_of, problem.sizes, ranks)
    for rank in np.argsort(-loads, kind="stable").tolist():
        own = pieces.take(shares[rank])
        packings[rank], _ = _pack(own, 1, counting._replace(least=slots))
        if packings[rank].bins > bound:
            bound = max(bound, counting.slots(pieces_bound(own), 1))
        slots = max(slots, counting.slots(packings[rank].bins, 1))
    _check_spare(len(owner_of), ranks * slots)
    poorest = min(range(ranks), key=lambda rank: len(shares[rank]))
    _check_supply(len(shares[poorest]), 1, slots, bound, counting, f"rank {poorest} owns")

    start = np.empty(len(owner_of), np.uint32)
    for rank, share in enumerate(shares):
        if len(share):
            start[share] = (
                rank * slots + from_packing(problem.take(share), packings[rank], slots, 1)[0]
            )
    if not len(start):
        return start, slots, bound
    bin_of = even_out(
        problem,
        [start],
        ranks * slots,
        Lockstep(ranks, slots),
        close_enough=_CLOSE_ENOUGH,
        seed=seed,
    )
    return _sort_slots(problem, bin_of, ranks, slots), slots, bound


def _renumber(bin_of: UInt32s, order: Int64s) -> UInt32s:
    numbers = np.empty(order.size, np.uint32)
    numbers[order.ravel()] = np.arange(order.size)
    return numbers[bin_of]


def _deal_to_ranks(problem: Problem, bin_of: UInt32s, ranks: int, slots: int) -> UInt32s:
    """Number the bins rank by rank. Each rank gets one bin from each run of `ranks`, by cost."""
    rank_of = by_differencing(problem.bin_costs(bin_of, ranks * slots), ranks, equal_size=True)
    return _renumber(bin_of, np.argsort(rank_of, kind="stable"))


def _sort_slots(problem: Problem, bin_of: UInt32s, ranks: int, slots: int) -> UInt32s:
    """Order each rank's bins from the costliest down, with empty ones last."""
    bins = ranks * slots
    keys = 2 * problem.bin_costs(bin_of, bins) + (np.bincount(bin_of, minlength=bins) > 0)
    return _renumber(bin_of, by_teams(keys, slots))
