"""Other groups, for when those of the smallest sizes leave a rank with nothing to do."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from packing._balance.counting import Counting
from packing._context.groups import Group, Sharding, fill_slots, pack_groups
from packing._core.errors import InfeasibleError
from packing._packers.exhaustive import FEW, Bin, first_bins

_WORK = 100_000  # groups tried; only many sizes of group use this up
_MORE_COUNTS = 4  # of slots, for each smallest size


class _BudgetSpentError(Exception):
    pass


def regrouped(sharding: Sharding, counting: Counting, bound: int, slots: int) -> list[list[Group]]:
    """Groups by slot, in the fewest slots from `bound` up that can be filled. `slots` could not."""
    count = len(sharding.loads)
    most = count * sharding.sizes[-1] // sharding.ranks
    counts = range(bound, most + 1, counting.multiple_of)
    if count <= FEW:
        budget = iter(range(_WORK, 0, -1))
        with contextlib.suppress(_BudgetSpentError):
            for each in counts:
                groups = _try_every_way(sharding, each, budget)
                if groups and (plan := fill_slots(sharding, groups, each)):
                    return plan
            raise _too_few(sharding, slots, proven=True)
    tries = []
    for level in range(len(sharding.sizes) * bool(counts)):
        loads = sharding.loads.copy()
        loads[:, :level] = sharding.capacity + 1  # rules out the smaller groups
        wider = replace(sharding, loads=loads)
        if (loads <= sharding.capacity).any(axis=1).all():
            groups = pack_groups(wider, riding=True)
            least = wider.slots_for(Counter(group.level for group in groups))
            enough = [each for each in counts if each >= least][:_MORE_COUNTS]
            tries += [(each, wider, groups) for each in enough]
    for each, wider, groups in sorted(tries, key=lambda tried: tried[0]):
        if plan := fill_slots(wider, groups, each):
            return plan
    raise _too_few(sharding, slots, proven=not counts)


def _too_few(sharding: Sharding, slots: int, proven: bool) -> InfeasibleError:
    return InfeasibleError(
        f"{'proven impossible' if proven else 'none found'}: there are {len(sharding.loads):,} "
        f"items, too few to fill {sharding.ranks:,} ranks x {slots:,} micro-batches in groups of "
        f"at most {sharding.sizes[-1]}; add items, raise max_cp, or lower multiple_of or "
        "min_microbatches"
    )


def _try_every_way(sharding: Sharding, slots: int, budget: Iterator[int]) -> list[Group] | None:
    """Groups that fill exactly so many slots, if there are any."""
    sizes = sharding.sizes

    @functools.cache
    def levels_of(items: Bin) -> list[int]:
        return [level for level in range(len(sizes)) if sharding.fits(list(items), level)]

    @functools.cache
    def solve(items: Bin, levels: tuple[int, ...]) -> list[Group] | None:
        free = slots * sharding.ranks - sum(sizes[level] for level in levels)
        if len(items) * sizes[-1] < free or sharding.slots_for(Counter(levels)) > slots:
            return None
        if not items:
            return []
        most = len(items) - (free - 1) // sizes[-1]  # leaves one for each group still needed
        for own, rest in first_bins(items, lambda own: bool(levels_of(own)), most * (free > 0)):
            for level in reversed(levels_of(own)):
                if not next(budget, 0):
                    raise _BudgetSpentError
                if (others := solve(rest, tuple(sorted((*levels, level))))) is not None:
                    return [Group(level, list(own)), *others]
        return None

    return solve(tuple(range(len(sharding.loads))), ())
