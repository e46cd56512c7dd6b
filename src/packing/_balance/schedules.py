"""`schedule`."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from packing._balance.classes import allot, interleaved, side_by_side
from packing._balance.cost import Cost, costs_in_bins, item_costs, with_costs
from packing._balance.counting import Counting, check_spare
from packing._balance.mixing import short_seed
from packing._balance.placing import for_a_pipeline, renumbered
from packing._balance.selection import ClassRules, read_class_rules, read_owners, read_subset
from packing._balance.shares import Balanced, Free, Owned
from packing._balance.small_classes import MANY, balance_small_classes
from packing._core.inputs import MAX_RANKS, as_sequence, one_of, read_counts, show, whole_number
from packing._core.loads import Sum, members
from packing._core.options import WHOLE_POLICIES, Limits, read_lengths_or_tree, read_options
from packing._core.pieces import Pieces, make_pieces
from packing._core.prefixes import Sequences
from packing._core.problem import Assignment, pick
from packing._core.types import Int64s, Labels, Numbers
from packing._packers.assemble import list_entries
from packing._plans.balanced import Schedule


def schedule(
    lengths: Numbers | Sequences,
    capacity: int,
    *,
    ranks: int = 1,
    multiple_of: int = 1,
    min_microbatches: int | Mapping[Hashable, int] = 1,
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
    limits: Limits | None = None,
    classes: Labels | None = None,
    padded: bool = False,
    order: Literal["costliest", "pipeline"] = "costliest",
) -> Schedule:
    """Give every rank the same, fewest micro-batches, none over the cap, with equal work.

    Every rank can call this alone and gets the same plan. O(N log N).

    Args:
        multiple_of, min_microbatches: rules for the number of micro-batches per rank. With
            `classes`, the least may be a mapping by class, whose slots then stand in its order.
        cost: a `Cost` or one number per item; tokens by default. It never touches the cap.
        objective: minimise `Schedule.lockstep`, or with "total" `Schedule.imbalance`.
        shortfall: with too few items, raise `InfeasibleError` or leave slots "empty".
        loss_tokens: one count per item, for `Schedule.total_loss_tokens`.
        subset: plan only these items (indices or a mask), and keep the caller's indices.
        owners: one rank an item, where it must stay, such as an earlier plan's `rank_of`.
        seed: picks another mix of items and a random order of slots, with the same count.
        classes: one label per item. In each slot, all ranks have the same class.
        padded: a micro-batch holds and costs its rows times its longest item.
        order: "pipeline" puts the cheapest micro-batches at both ends.
        Other options are as in `best_fit_decreasing`, and `lengths` may be a `PrefixTree`.

    >>> plan = schedule([7, 3, 6, 4, 5, 5, 2, 8], 10, ranks=2)
    >>> plan.num_microbatches, plan.loads.tolist(), plan.lockstep
    (2, [[10, 10], [10, 10]], 1.0)
    """
    checked, prefixes = read_lengths_or_tree(lengths)
    capacity = whole_number(capacity, "capacity")
    ranks = whole_number(ranks, "ranks", high=MAX_RANKS)
    one_of(objective, "objective", ("lockstep", "total"))
    one_of(shortfall, "shortfall", ("error", "empty"))
    one_of(order, "order", ("costliest", "pipeline"))
    classes = None if classes is None else as_sequence(classes, "classes", len(checked))
    counting = Counting(
        whole_number(multiple_of, "multiple_of"),
        0
        if isinstance(min_microbatches, Mapping)
        else whole_number(min_microbatches, "min_microbatches", 0),
        shortfall == "empty",
    )
    options = read_options(
        len(checked),
        WHOLE_POLICIES,
        oversize=oversize,
        align=align,
        max_items=max_items,
        together=together,
        limits=limits,
        classes=classes,
        padded=padded,
        prefixes=prefixes,
    )
    seed = None if seed is None else whole_number(seed, "seed", 0, 2**64 - 1)
    chosen = None if subset is None else read_subset(subset, len(checked))
    if loss_tokens is not None:
        loss_tokens = read_counts(loss_tokens, len(checked), "loss_tokens")
    pieces = make_pieces(checked, capacity, options, chosen)
    costs = item_costs(cost, checked, options.align)
    pieces = with_costs(pieces, cost, costs)
    owner_of = None if owners is None else read_owners(owners, len(checked), pieces, ranks)
    rules = read_class_rules(classes, options.classes, min_microbatches)

    check_spare(len(pieces.problem), ranks * counting.slots(0, 1))
    if rules is None or not (len(pieces.problem) or any(rules.least)):
        share = _share(_of_one_class(pieces), owner_of, ranks, counting)
        _tighten([share], counting)
        share.check_supply(share.slots, share.bound, counting, "")
        check_spare(len(pieces.problem), ranks * share.slots)
        found = Assignment(share.balanced(share.slots, objective, seed), ranks * share.slots)
        bound = share.bound
    else:
        found, bound = _by_class(pieces, owner_of, ranks, counting, rules, objective, seed)
    if order == "pipeline":
        grid = np.arange(found.bins).reshape(ranks, -1)
        heights = pieces.problem.bin_costs(found.bin_of, found.bins)[grid]
        found = found._replace(bin_of=renumbered(found.bin_of, grid[:, for_a_pipeline(heights)]))
    entries, offsets = list_entries(pieces, found)
    indices = pieces.items(entries)
    fields = {
        "lengths": checked,
        "capacity": capacity,
        "indices": indices,
        "offsets": offsets,
        "item_costs": costs_in_bins(pieces, found, cost, costs),
        "subset": chosen,
        "ranks": ranks,
        "lower_bound": bound,
        "samples_without_loss": 0
        if loss_tokens is None
        else int((loss_tokens[indices] == 0).sum()),
        "total_loss_tokens": None if loss_tokens is None else int(loss_tokens[indices].sum()),
        "may_be_empty": counting.may_be_empty,
    }
    return Schedule(options, fields)


def _of_one_class(pieces: Pieces) -> Pieces:
    return replace(pieces, problem=replace(pieces.problem, classes=None))


def _share(pieces: Pieces, owner_of: Int64s | None, ranks: int, counting: Counting) -> Free | Owned:
    return (
        Free(pieces, ranks, counting)
        if owner_of is None
        else Owned(pieces, owner_of, ranks, counting)
    )


def _tighten(shares: list[Free | Owned], counting: Counting) -> None:
    """Search on for fewer slots, as long as there are too few pieces to fill those found."""
    if counting.may_be_empty or any(share.bound > share.most_slots for share in shares):
        return
    most = sum(share.most_slots for share in shares) // counting.multiple_of * counting.multiple_of
    excess = sum(share.slots for share in shares) - most
    if counting.slots(sum(share.bound for share in shares), 1) <= most:
        for share in sorted(shares, key=lambda share: share.slots <= share.most_slots):
            if excess > 0 or share.slots > share.most_slots:
                excess -= share.slots
                share.tighten()
                excess += share.slots


def _by_class(
    pieces: Pieces,
    owner_of: Int64s | None,
    ranks: int,
    counting: Counting,
    rules: ClassRules,
    objective: str,
    seed: int | None,
) -> tuple[Assignment, int]:
    problem = pieces.problem
    assert problem.classes is not None
    present = {int(problem.classes[own[0]]): own for own in members(problem.classes)}
    numbers = [number for number in rules.order if number in present or rules.least[number]]
    owns = [present.get(number, np.empty(0, np.int64)) for number in numbers]
    check_spare(len(problem), ranks * sum(rules.least))
    small, whole = {}, _of_one_class(pieces)
    if len(present) >= MANY and owner_of is None and isinstance(problem.load, Sum):
        small = balance_small_classes(pieces.filling(), ranks, short_seed(seed or 0))
    shares = [
        Balanced(whole, own, small[number], ranks)
        if number in small and rules.least[number] <= 1
        else _share(
            whole.take(own), pick(owner_of, own), ranks, Counting(least=rules.least[number])
        )
        for number, own in zip(numbers, owns, strict=True)
    ]
    _tighten(shares, counting)
    slots = counting.slots(sum(share.slots for share in shares), 1)
    bound = counting.slots(sum(share.bound for share in shares), 1)
    check_spare(len(problem), ranks * slots)
    works = [int(problem.work[own].sum()) for own in owns]
    most = [share.most_slots for share in shares]
    counts = allot([share.slots for share in shares], most, works, slots)
    hopeless = bound > sum(most) or any(share.bound > share.most_slots for share in shares)
    for number, share, count in zip(numbers, shares, counts, strict=True):
        least = count if hopeless else share.bound
        share.check_supply(count, least, counting, f"the class {show(rules.labels[number])}")

    bin_of, grids, first = np.empty(len(problem), np.uint32), [], 0
    for own, share, count in zip(owns, shares, counts, strict=True):
        bin_of[own] = first + share.balanced(count, objective, seed)
        grids.append(first + np.arange(ranks * count).reshape(ranks, count))
        first += ranks * count
    costs = problem.bin_costs(bin_of, first)
    grid = side_by_side(grids, costs, shares)
    if seed is not None:
        grid = grid[:, interleaved(counts, seed)]
    elif not rules.keeps_order:
        grid = grid[:, np.argsort(-costs[grid].max(axis=0), kind="stable")]
    return Assignment(renumbered(bin_of, grid), first), bound
