"""Balances bins whose pieces share prefixes.

The pieces of one bin under one branch make a bundle. Bundles add up like plain items, so the search
for sums places them first. Then runs of pieces move, at the price of a prefix where that pays.
"""

from dataclasses import replace

import numpy as np

from packing._balance.mixing import short_seed
from packing._balance.placing import dealt, renumbered
from packing._balance.search import Lockstep, Objective, Total, by_teams, time_of
from packing._balance.starts import by_splitting
from packing._balance.sums import SPAN, balance_sums
from packing._core.loads import SUM, Tree, sum_by
from packing._core.pieces import Pieces
from packing._core.problem import Assignment, Cap, Problem
from packing._core.types import UInt32s
from packing._kernels.grafting import Aim, graft, new_grove
from packing._packers.assemble import add_alone
from packing._packers.fewest.fast import search_fast
from packing._packers.trees import from_the_leaves, prefixes_of, trunk, with_gaps_filled

_ROUNDS = 32
_BASE_WORK, _WORK_A_PIECE, _MOST_WORK_A_CALL = 600_000, 600, 10_000_000
_EVEN = 1.001
_THRIFT = 0.25  # how much a repeated prefix counts against a move, beside the balance
_SHAKE = 0.5  # how much worse a move may be in the first round


def balance_trees(
    pieces: Pieces, packed: Assignment, ranks: int, slots: int, objective: str, seed: int | None
) -> UInt32s:
    places, bins = prefixes_of(pieces.problem).places, ranks * slots
    order = places.argsort()
    given, pieces = pieces, pieces.take(order)
    line, packed = pieces.problem, Assignment(packed.bin_of[order], packed.bins)
    if len(line) <= bins:
        return by_splitting(line, packed, bins)[places]
    starts = [
        _by_bundles(pieces, each, ranks, slots, objective, seed)
        for each in (packed, _under_a_lower_cap(pieces, packed, bins) if ranks > 1 else None)
        if each is not None
    ]
    if line.sizes.sum() <= bins * line.capacity:  # then lengths alone may fit, and do better
        plain = replace(given, problem=replace(given.problem, load=SUM))
        found = add_alone(plain, search_fast(plain.fitting(), lambda _: bins - plain.num_alone)[0])
        if found.bins <= bins:
            starts.append(balance_sums(plain, found, ranks, slots, objective, seed)[order])
    aim = (Total if objective == "total" else Lockstep)(ranks, bins)
    best = min(starts, key=lambda start: time_of(line, start, bins, aim))
    if seed is None or slots <= SPAN:
        best = _polished(pieces, best, bins, aim, short_seed(seed or 0))
    return best[places]


def _under_a_lower_cap(pieces: Pieces, packed: Assignment, bins: int) -> Assignment | None:
    """The packing into `bins` with the lowest cap, whose bundles are small enough to balance."""
    line, best = pieces.fitting(), None
    room = bins - pieces.num_alone
    if not len(line) or room < 1:
        return None
    tokens = int(line.sizes.sum() - prefixes_of(line).common.sum())
    low, high = max(int(line.sizes.max()), tokens // room), line.capacity
    while high > low * 1.01 + 1:
        lower = replace(line, capacity=min((low + high) // 2, 2 * low + 1))
        found = with_gaps_filled(lower, from_the_leaves(lower), room)
        if found.bins <= room:
            best, high = add_alone(pieces, found), lower.capacity
        else:
            low = lower.capacity + 1
    return best


def _by_bundles(
    pieces: Pieces, packed: Assignment, ranks: int, slots: int, objective: str, seed: int | None
) -> UInt32s:
    line, bins, depth = pieces.problem, ranks * slots, trunk(pieces.problem)
    assert isinstance(line.load, Tree)
    depth *= depth < line.capacity
    branches = (prefixes_of(line).common <= depth).cumsum()
    _, firsts, numbers = np.unique(packed.bin_of * np.int64(len(line) + 1) + branches, True, True)
    bundled = Assignment(numbers.astype(np.uint32), len(firsts))
    if bundled.bins < bins:
        start = by_splitting(line, packed, bins)
        return renumbered(start, dealt(line.bin_costs(start, bins), ranks))
    bundles = Problem(
        sizes=line.bin_loads(bundled) - depth,
        capacity=line.capacity - depth,
        caps=tuple(
            Cap(cap.limit, sum_by(numbers, cap.listed(len(line)), bundled.bins))
            for cap in line.caps
        ),
        costs=line.bin_costs(bundled.bin_of, bundled.bins) - line.load.price(np.array(depth)),
    )
    whole = Pieces(problem=bundles, alone=None if pieces.alone is None else pieces.alone[firsts])
    own = Assignment(packed.bin_of[firsts], packed.bins)
    return balance_sums(whole, own, ranks, slots, objective, seed)[numbers]


def _polished(
    pieces: Pieces, start: UInt32s, bins: int, objective: Objective, seed: int
) -> UInt32s:
    line = replace(pieces.filling(), sizes=pieces.problem.sizes)
    grove, scratch = new_grove(line, start.copy(), bins), np.empty(6, np.int64)
    view = objective.view(grove.costs)
    best, best_time = start, view.time
    floor = int(line.bin_costs(np.zeros_like(start), 1)[0]) / objective.ranks * _EVEN
    budget = min(_BASE_WORK, 500 * len(line) ** 2) + _WORK_A_PIECE * len(line)
    rounds = max(_ROUNDS, budget // _MOST_WORK_A_CALL)
    for turn in range(rounds * (bins > 1)):
        if best_time <= floor:
            break
        gaps = view.levels - view.levels.max()
        slack = max(-int(gaps.sum()) // len(gaps), 1)
        levels = gaps + slack * (2 + turn % 3) // 2
        aim = Aim(view.group_of, levels, slack * _THRIFT, 1)
        order = by_teams(levels[view.group_of], bins).ravel()
        shake = _SHAKE * float(slack) ** 2 * max(1 - turn / (0.8 * rounds), 0)
        graft(
            grove,
            aim,
            order,
            bins,
            shake,
            budget // rounds,
            seed * (turn + 1) ** 3 % (2**31 - 1),
            scratch,
        )
        view = objective.view(grove.costs)
        if view.time < best_time:
            best, best_time = grove.bin_of.copy(), view.time
    return best
