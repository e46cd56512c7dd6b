"""`schedule`."""

from typing import Literal

import numpy as np

from packing._balance.cost import Cost, item_costs, with_costs
from packing._balance.counting import MAX_RANKS, Counting, check_spare
from packing._balance.mixing import short_seed, stir
from packing._balance.search import Lockstep, even_out
from packing._balance.selection import read_owners, read_subset
from packing._balance.starts import from_packing
from packing._balance.sums import balance_sums, ordered
from packing._core.bounds import pieces_bound
from packing._core.inputs import check_one_each, one_of, read_lengths, whole_number
from packing._core.options import WHOLE_POLICIES, read_options
from packing._core.pieces import Pieces, make_pieces
from packing._core.problem import Assignment
from packing._core.types import Int64s, Labels, Numbers, UInt32s
from packing._packers.assemble import list_entries
from packing._plans.balanced import Partition, Schedule

_TRIES_FOR_AN_OWNER = 6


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


def _plan_freely(
    pieces: Pieces, ranks: int, counting: Counting, objective: str, seed: int | None
) -> tuple[UInt32s, int, int]:
    packed, bound = counting.pack(pieces, ranks)
    slots = counting.slots(packed.bins, ranks)
    counting.check_supply(len(packed.bin_of), ranks, slots, bound, "there are")
    check_spare(len(packed.bin_of), ranks * slots)
    if not packed.bins:
        return packed.bin_of, slots, bound
    return balance_sums(pieces, packed, ranks, slots, objective, seed), slots, bound


def _plan_in_place(
    pieces: Pieces, owner_of: Int64s, ranks: int, counting: Counting, seed: int | None
) -> tuple[UInt32s, int, int]:
    """With the ranks' totals fixed, only `lockstep` is left to improve."""
    problem = pieces.filling()
    counts = np.bincount(owner_of, minlength=ranks)
    by_owner, ends = np.argsort(owner_of, kind="stable"), counts.cumsum()
    shares = {
        rank: by_owner[ends[rank] - counts[rank] : ends[rank]]
        for rank in np.flatnonzero(counts).tolist()
    }
    packings = {}
    slots = bound = counting.slots(min(len(owner_of), 1), 1)
    check_spare(len(owner_of), ranks * slots)
    # The fullest rank first: the others need only match it.
    loads = np.bincount(owner_of, problem.sizes, ranks)
    for rank in sorted(shares, key=lambda rank: -loads[rank]):
        own = pieces.take(shares[rank])
        # One rank's miss costs all ranks a slot, so it is worth a longer search.
        packings[rank], _ = counting._replace(least=slots).pack(own, 1, _TRIES_FOR_AN_OWNER)
        if packings[rank].bins > bound:
            bound = max(bound, counting.slots(pieces_bound(own), 1))
        slots = max(slots, counting.slots(packings[rank].bins, 1))
    check_spare(len(owner_of), ranks * slots)
    counting.check_supply(int(counts.min()), 1, slots, bound, f"rank {counts.argmin()} owns")

    start, bins = np.empty(len(owner_of), np.uint32), ranks * slots
    for rank, share in shares.items():
        start[share] = rank * slots + from_packing(problem.take(share), packings[rank], slots, 1)[0]
    if not len(start):
        return start, slots, bound
    if seed is not None and counts.min() >= slots:
        start = stir(problem, start, bins, slots, seed)
    objective = Lockstep(ranks, slots, owned=True)
    bin_of = even_out(problem, [start], bins, objective, seed=short_seed(seed or 0))
    return ordered(problem, bin_of, ranks, slots, seed), slots, bound
