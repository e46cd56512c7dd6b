"""Packs items into groups of ranks, in as few slots as it can."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from packing._balance.cost import fixed_point
from packing._balance.starts import by_spreading
from packing._core.loads import grouped, members
from packing._core.problem import Cap, Problem
from packing._core.types import FloatRows, Int64s, Rows
from packing._packers.fewest.fast import search_fast
from packing._packers.placement import GREEDY

CROWD = 256  # items in a group, from which annealing is slow to move them


@dataclass(frozen=True, kw_only=True, eq=False)
class Sharding:
    """Items, from the longest down, as each allowed size of group would share them."""

    ranks: int
    sizes: list[int]  # by level, ascending
    loads: Rows  # by item and level: the tokens on one member
    times: FloatRows  # and its time
    capacity: int
    max_items: int

    @property
    def lowest(self) -> Int64s:
        """By item: the first level at which it fits."""
        levels: Int64s = (self.loads <= self.capacity).argmax(axis=1)
        return levels

    def slots_for(self, levels: Counter[int]) -> int:
        """Powers of two fill a slot without gaps, as far as each size divides it."""
        whole = slots = used = 0
        for level in sorted(levels, reverse=True):
            size = self.sizes[level]
            if size == self.ranks:
                whole = levels[level]
            else:
                used += size * levels[level]
                slots = max(slots, -(-used // (self.ranks // size * size)))
        return whole + slots

    def problem(self, items: Int64s, level: int) -> Problem:
        sizes, caps = self.loads[items, level], (Cap(self.max_items),)
        return Problem(sizes=sizes, capacity=self.capacity, caps=caps).simplified()

    def fits(self, items: list[int], level: int) -> bool:
        return len(items) <= self.max_items and self.loads[items, level].sum() <= self.capacity


@dataclass
class Group:
    level: int
    items: list[int]


def pack_groups(sharding: Sharding, riding: bool) -> list[Group]:
    """Each item at the smallest size that fits. With `riding`, it may fill a larger group's gap."""
    groups, levels = [], sharding.lowest
    fitting = sharding.loads <= sharding.capacity
    left = np.ones(len(levels), bool)
    for level in sorted(set(levels.tolist()), reverse=True):
        own = np.flatnonzero(left & ((levels == level) | (riding & fitting[:, level])))
        if not (levels[own] == level).any():
            continue
        problem = sharding.problem(own, level)
        is_mixed = (levels[own] != level).any()
        found = (
            GREEDY["first_fit_decreasing"].assign(problem) if is_mixed else search_fast(problem)[0]
        )
        order, edges = grouped(found.bin_of)
        items = own[order]
        is_kept = np.maximum.reduceat(levels[items], edges[:-1]) == level
        left[items[is_kept.repeat(np.diff(edges))]] = False
        listed = items.tolist()
        groups += [
            Group(level, listed[edges[at] : edges[at + 1]]) for at in np.flatnonzero(is_kept)
        ]
    return groups


def fill_slots(sharding: Sharding, groups: list[Group], slots: int) -> list[list[Group]] | None:
    """Groups by slot, or None if a rank is left over."""
    groups = _with_more_groups(sharding, groups, slots)
    for level in {group.level for group in groups if len(group.items) > CROWD}:
        _even_out(sharding, [group for group in groups if group.level == level])
    plan: list[list[Group]] = [[] for _ in range(slots)]
    free = [sharding.ranks] * slots
    # Slow groups belong in one slot. But with ranks to spare, each slot needs groups to widen.
    spread = sum(sharding.sizes[group.level] for group in groups) < sum(free)
    groups.sort(key=lambda group: -math.fsum(sharding.times[group.items, group.level]))
    for level in sorted({group.level for group in groups}, reverse=True):
        size = sharding.sizes[level]
        queue = sorted((len(plan[at]) * spread, at) for at in range(slots) if free[at] >= size)
        for group in (each for each in groups if each.level == level):
            count, slot = heapq.heappop(queue)
            plan[slot].append(group)
            free[slot] -= size
            if free[slot] >= size:
                heapq.heappush(queue, (count + spread, slot))
    plan = [_widened(sharding, own, spare) for own, spare in zip(plan, free, strict=True)]
    return plan if all(plan) else None


def _with_more_groups(sharding: Sharding, groups: list[Group], slots: int) -> list[Group]:
    """Give the longest items that share a group one of their own, while ranks are to spare."""
    levels, lowest = Counter(group.level for group in groups), sharding.lowest.tolist()
    spare = slots * sharding.ranks - sum(sharding.sizes[group.level] for group in groups)
    home = {item: group for group in groups for item in group.items[1:]}
    added = []
    for item in sorted(home):
        if (
            sharding.sizes[lowest[item]] <= spare
            and sharding.slots_for(levels + Counter([lowest[item]])) <= slots
        ):
            levels[lowest[item]] += 1
            spare -= sharding.sizes[lowest[item]]
            added.append(Group(lowest[item], [item]))
    moved = {group.items[0] for group in added}
    return [
        *(Group(g.level, [item for item in g.items if item not in moved]) for g in groups),
        *added,
    ]


def _even_out(sharding: Sharding, groups: list[Group]) -> None:
    """Deal the items of these groups, which have one size, anew by their times."""
    items, level = np.concatenate([group.items for group in groups]), groups[0].level
    costs = fixed_point(sharding.times[items, level])
    dealt = by_spreading(replace(sharding.problem(items, level), costs=costs), len(groups))
    if dealt is not None and len(shares := members(dealt)) == len(groups):
        for group, own in zip(groups, shares, strict=True):
            group.items = items[own].tolist()


def _widened(sharding: Sharding, groups: list[Group], free: int) -> list[Group]:
    """Double the slowest groups until the slot is full, or else make one of all ranks, or none."""
    sizes = sharding.sizes

    def entry(at: int) -> tuple[float, int]:
        return -math.fsum(sharding.times[groups[at].items, groups[at].level]), at

    queue = sorted(map(entry, range(len(groups) * (free > 0))))
    while free and queue:
        at = heapq.heappop(queue)[1]
        group, size = groups[at], sizes[groups[at].level]
        if size <= free and 2 * size in sizes and sharding.fits(group.items, group.level + 1):
            group.level, free = group.level + 1, free - size
            heapq.heappush(queue, entry(at))
    if not free:
        return groups
    everything = [item for group in groups for item in group.items]
    if everything and sizes[-1] == sharding.ranks and sharding.fits(everything, len(sizes) - 1):
        return [Group(len(sizes) - 1, everything)]
    return []
