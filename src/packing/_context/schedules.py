"""`context_schedule`."""

import math
from collections import Counter
from typing import Any, Literal

import numpy as np

from packing._balance.cost import Cost
from packing._balance.counting import Counting, check_spare
from packing._balance.selection import read_subset
from packing._context.annealing import Grouping, annealed
from packing._context.groups import Sharding, fill_slots, pack_groups
from packing._context.shortage import regrouped
from packing._core.errors import OversizeError, PackingError, bad_argument, with_context
from packing._core.inputs import (
    MAX_RANKS,
    MAX_TOTAL,
    as_sequence,
    check_total,
    read_amounts,
    read_counts,
    read_lengths,
    show,
    whole_number,
)
from packing._core.loads import max_by, sum_by
from packing._core.options import aligned, read_options, sharding_unit
from packing._core.types import Int64s, Numbers
from packing._plans.context import ContextSchedule

MAX_CONTEXT_ITEMS = 1_000_000


def context_schedule(
    lengths: Numbers,
    capacity: int,
    *,
    ranks: int,
    min_cp: int = 1,
    max_cp: int | None = None,
    multiple_of: int = 1,
    align: int = 1,
    cost: Cost | None = None,
    communication: float = 0,
    min_microbatches: int = 1,
    max_items: int | None = None,
    loss_tokens: Numbers | None = None,
    subset: Numbers | None = None,
    oversize: Literal["error", "drop"] = "error",
) -> ContextSchedule:
    """Run each micro-batch on a context-parallel group of ranks that is just large enough.

    A group is an aligned power of two, or all ranks. On `c > 1` ranks, an item is padded to P, a
    multiple of `2 * c` and of `align`. Each member then holds `P / c` tokens of its `capacity`, and
    spends `cost(P) / c + communication * P * (c - 1) / c`. The plan has the fewest slots that
    the smallest fitting groups allow, and then the shortest step found. Every rank can call
    this alone and gets the same plan. O(N log N).

    Args:
        min_cp, max_cp: the sizes of group to use. Each must divide `ranks`.
        communication: what it costs to pass one token on, in the unit of `cost`.
        Other options are as in `schedule`.

    >>> plan = context_schedule([16, 8, 8], 8, ranks=4)
    >>> plan.tolist(), plan.cp_sizes[:, 0].tolist()
    ([[[0]], [[0]], [[1]], [[2]]], [2, 2, 1, 1])
    """
    if subset is None:
        lengths = as_sequence(lengths, "lengths", most=MAX_CONTEXT_ITEMS)
    checked, capacity = read_lengths(lengths), whole_number(capacity, "capacity")
    ranks = whole_number(ranks, "ranks", high=MAX_RANKS)
    sizes = _group_sizes(ranks, min_cp, max_cp)
    counting = Counting(
        whole_number(multiple_of, "multiple_of"),
        whole_number(min_microbatches, "min_microbatches", 0),
    )
    options = read_options(
        len(checked), ("error", "drop"), oversize=oversize, align=align, max_items=max_items
    )
    if not (cost is None or isinstance(cost, Cost)):
        raise bad_argument("cost", f"is {show(cost)}", "give a Cost, which can price padding too")
    cost, price = cost or Cost(), _read_price(communication)
    chosen = np.arange(len(checked)) if subset is None else read_subset(subset, len(checked))
    if len(chosen) > MAX_CONTEXT_ITEMS:
        reason = f"has {len(chosen):,} items, past the limit of {MAX_CONTEXT_ITEMS:,} for one step"
        raise bad_argument("subset", reason, "plan a step at a time")
    if loss_tokens is not None:
        loss_tokens = read_counts(loss_tokens, len(checked), "loss_tokens")

    units = [sharding_unit(options.align, size) for size in sizes]
    if max(units) > MAX_TOTAL:
        reason = f"is {options.align}, which in the largest groups pads past the int64 limit"
        raise bad_argument("align", reason, "lower align or max_cp")
    padded = np.stack([aligned(checked[chosen], unit) for unit in units], axis=1)
    check_total(padded.max(axis=1), "the padded lengths")
    fitting = (padded // sizes <= capacity).any(axis=1)
    if oversize == "error" and not fitting.all():
        index = int(chosen[fitting.argmin()])
        raise _too_long(index, int(checked[index]), capacity, sizes[-1])
    order = np.flatnonzero(fitting)[np.argsort(-checked[chosen][fitting], kind="stable")]
    items, padded, widths = chosen[order], padded[order], np.array(sizes)
    sharding = Sharding(
        ranks=ranks,
        sizes=sizes,
        loads=padded // widths,
        times=(cost._of(padded) + price * padded * (widths - 1)) / widths,
        capacity=capacity,
        max_items=options.max_items or MAX_TOTAL,
    )
    bound, best_possible = _bounds(sharding, counting)
    grouping = _plan(sharding, counting, bound, best_possible)

    cells = _cells(sharding, grouping, items)
    by_cell = cells.argsort()
    bin_of = by_cell.argsort()[grouping.group_of]
    indices = items[np.lexsort((items, bin_of))]
    item_costs = np.zeros(len(checked))
    item_costs[items] = sharding.times[np.arange(len(items)), grouping.levels[grouping.group_of]]
    fields = {
        "lengths": checked,
        "capacity": capacity,
        "indices": indices,
        "offsets": np.append(0, np.bincount(bin_of, minlength=len(cells)).cumsum()),
        "item_costs": item_costs,
        "subset": None if subset is None else chosen,
        "ranks": ranks,
        "lower_bound": bound,
        "samples_without_loss": 0
        if loss_tokens is None
        else int((loss_tokens[indices] == 0).sum()),
        "total_loss_tokens": None if loss_tokens is None else int(loss_tokens[indices].sum()),
        "cells": cells[by_cell],
        "group_sizes": widths[grouping.levels[by_cell]],
        "ideal_time": math.fsum(cost._of(checked[items])) / ranks,
        "least_time": best_possible,
    }
    return ContextSchedule(options, fields)


def _read_price(communication: Any) -> float:
    try:
        return float(read_amounts([communication], "communication")[0])
    except PackingError as error:  # no item is at fault
        raise bad_argument("communication", error.reason, error._advice) from None


def _group_sizes(ranks: int, min_cp: Any, max_cp: Any) -> list[int]:
    sizes = sorted({ranks, *(1 << power for power in range(ranks.bit_length()))})
    low = whole_number(min_cp, "min_cp")
    high = ranks if max_cp is None else whole_number(max_cp, "max_cp", min(low, ranks))
    for name, size in (("min_cp", low), ("max_cp", high)):
        if size not in sizes or ranks % size:
            choices = ", ".join(str(each) for each in sizes if ranks % each == 0)
            reason = f"is {size}, but must divide the {ranks} ranks and be a power of two or all"
            raise bad_argument(name, reason, f"choose from {choices}")
    return [size for size in sizes if low <= size <= high]


def _too_long(index: int, length: int, capacity: int, size: int) -> OversizeError:
    reason = f"has length {length}, which with its padding is over the "
    reason += f"{size} x {capacity} tokens of the largest group"
    advice = "raise the capacity, ranks or max_cp, or set oversize to 'drop'"
    error = OversizeError(reason, index, length, capacity * size)
    return with_context(error, subject="item {index}", field="lengths", advice=advice)


def _bounds(sharding: Sharding, counting: Counting) -> tuple[int, float]:
    """On the slots and on the step's time: each item at its best size, with no gap anywhere."""
    fitting, ranks = sharding.loads <= sharding.capacity, sharding.ranks
    tokens = int(np.where(fitting, sharding.loads * sharding.sizes, MAX_TOTAL).min(axis=1).sum())
    places = int(np.array(sharding.sizes)[sharding.lowest].sum())
    shares = max(-(-tokens // sharding.capacity), -(-places // sharding.max_items))
    times = np.where(fitting, sharding.times, np.inf)
    work = math.fsum((times * sharding.sizes).min(axis=1))
    return counting.slots(shares, ranks), max(work / ranks, float(times.min(axis=1).max(initial=0)))


def _plan(sharding: Sharding, counting: Counting, bound: int, best_possible: float) -> Grouping:
    tried = []
    for riding in (False, True):  # riders pay for communication, so only if they save a slot
        groups = pack_groups(sharding, riding)
        slots = counting.slots(sharding.slots_for(Counter(group.level for group in groups)), 1)
        tried.append((slots, groups))
        if slots <= bound:
            break
    slots, groups = min(tried, key=lambda each: each[0])
    if not slots:
        return Grouping(*np.empty((3, 0), np.int64))
    count, plan = len(sharding.loads), None
    if count * sharding.sizes[-1] >= slots * sharding.ranks:
        check_spare(count, slots * sharding.ranks)
        plan = fill_slots(sharding, groups, slots)
    if plan is None:
        plan = regrouped(sharding, counting, bound, slots)
        check_spare(count, len(plan) * sharding.ranks)
    return annealed(sharding, plan, best_possible)


def _cells(sharding: Sharding, grouping: Grouping, items: Int64s) -> Int64s:
    """By group: its first rank times the slots, plus its slot. The slowest slots come first."""
    count, slots = len(grouping.levels), int(grouping.slots.max(initial=-1)) + 1
    times = sharding.times[np.arange(len(items)), grouping.levels[grouping.group_of]]
    heights = max_by(grouping.slots, sum_by(grouping.group_of, times, count), slots)
    turns = np.argsort(-heights, kind="stable").argsort()[grouping.slots]
    # The largest groups first keeps each aligned to its size.
    firsts = -max_by(grouping.group_of, items.max(initial=0) - items, count)
    order = np.lexsort((firsts, -grouping.levels, turns))
    widths = np.array(sharding.sizes)[grouping.levels[order]]
    cells = np.empty(count, np.int64)
    cells[order] = (widths.cumsum() - widths) % sharding.ranks * slots + turns[order]
    return cells
