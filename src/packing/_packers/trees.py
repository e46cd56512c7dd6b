"""The fewest bins, and then the fewest tokens, where a shared prefix counts once."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from packing._core.bounds import problem_bound
from packing._core.loads import SUM, Tree, sum_by
from packing._core.pieces import Pieces
from packing._core.prefixes import Prefixes
from packing._core.problem import Assignment, Cap, Problem
from packing._core.types import Int64s, Rows, UInt32s
from packing._kernels import forks
from packing._kernels.grafting import Aim, graft, new_grove
from packing._packers.assemble import number_by_first_use
from packing._packers.fewest.fast import search_fast
from packing._packers.placement import GREEDY, by_class, join_classes

Pack = Callable[[Problem], Assignment]
_DECREASING: Pack = GREEDY["best_fit_decreasing"].assign
_CLOSE_ENOUGH = 1.005  # to the bound on tokens
_BASE_WORK, _WORK_A_PIECE, _MOST_WORK = 40_000, 150, 20_000_000
_ROUNDS = 6


def prefixes_of(problem: Problem) -> Prefixes:
    assert isinstance(problem.load, Tree)
    return problem.load.prefixes


def in_order(problem: Problem) -> Problem:
    """With the pieces at their places, as the kernels need them."""
    return problem.take(prefixes_of(problem).places.argsort())


def trunk(problem: Problem) -> int:
    """The tokens that all pieces share."""
    common = prefixes_of(problem).common
    return int(common[1:].min()) if len(common) > 1 else 0


def _forced(line: Problem) -> tuple[int, int]:
    """Bounds on the tokens and the bins."""
    common, result = prefixes_of(line).common, np.empty(2, np.int64)
    forks.forced_tokens(line.sizes, common, line.capacity, result)
    tokens, bins = result.tolist()
    # The tokens that no other piece has add up like plain lengths.
    own = line.sizes - np.maximum(common, np.append(common[1:], 0)[: len(common)])
    plain = replace(line, sizes=own, capacity=line.capacity - trunk(line), load=SUM)
    return tokens, max(bins, problem_bound(plain))


def trees_bound(problem: Problem) -> int:
    return _forced(in_order(problem))[1]


def _summed(line: Problem, demands: Rows, depth: int) -> Problem:
    """The problem of bundles that share `depth` tokens and no more."""
    caps = tuple(Cap(cap.limit, demands[:, d].copy()) for d, cap in enumerate(line.caps, 1))
    return Problem(
        sizes=demands[:, 0] - depth, capacity=line.capacity - depth, caps=caps
    ).simplified()


def from_the_leaves(line: Problem, pack_root: Pack = _DECREASING) -> Assignment:
    """At each fork, pack the bundles below it into the room that its path leaves."""
    count, demands = len(line), line.demands()
    stack, spare = (
        np.zeros((count + 1, 3), np.int64),
        np.empty((count + 1, demands.shape[1] + 1), np.int64),
    )
    stack[0, forks.DEPTH] = trunk(line)
    state = np.zeros(3, np.int64)
    climb = forks.Climb(
        common=prefixes_of(line).common,
        demands=demands,
        limits=line.limits(),
        bundles=np.empty_like(demands),
        leaders=np.empty(count, np.int64),
        joined_to=np.arange(count),
        forks=stack,
        state=state,
    )

    def pack_fork(fork: Int64s, pack: Pack) -> None:
        depth, first = int(fork[forks.DEPTH]), int(fork[forks.FIRST])
        found = pack(_summed(line, climb.bundles[first : state[forks.BUNDLES]], depth))
        forks.merge_bundles(climb, first, depth, found.bin_of, spare)
        fork[forks.PACKED] = found.bins

    while forks.climb_on(climb, np.empty(forks.FEW, np.uint32), spare):
        pack_fork(stack[state[forks.FORKS]], _DECREASING)
    pack_fork(stack[0], pack_root)
    forks.find_leaders(climb.joined_to)
    bins, numbers = int(state[forks.BUNDLES]), np.empty(count, np.uint32)
    numbers[climb.leaders[:bins]] = np.arange(bins)
    return Assignment(numbers[climb.joined_to], bins)


def _by_load(line: Problem, found: Assignment) -> tuple[UInt32s, Rows]:
    """The bins renumbered from the fullest down, and the room in each."""
    totals = np.stack(
        [
            line.bin_loads(found),
            *(sum_by(found.bin_of, cap.listed(len(line)), found.bins) for cap in line.caps),
        ],
        axis=1,
    )
    order = np.argsort(-totals[:, 0], kind="stable")
    return order.argsort().astype(np.uint32)[found.bin_of], line.limits() - totals[order]


def _poured(line: Problem, demands: Rows, start: UInt32s, rooms: Rows) -> UInt32s | None:
    """`start` with the pieces of all later bins moved into the first, which have these `rooms`."""
    bins = len(rooms)
    loose = np.flatnonzero(start >= bins)
    common, placed = prefixes_of(line).take(loose).common, np.empty(len(loose), np.uint32)
    keys, tags = np.empty(bins + 1, np.int64), np.empty(bins + 1, np.int32)
    if not forks.pour(demands[loose], common, trunk(line), rooms.copy(), keys, tags, placed):
        return None
    bin_of = start.copy()
    bin_of[loose] = placed
    return bin_of


def with_gaps_filled(line: Problem, found: Assignment, goal: int) -> Assignment:
    """Take the lightest bins apart and pour them into the others, as many as will go."""
    if found.bins <= goal:
        return found
    start, rooms = _by_load(line, found)
    demands, low = line.demands(), goal
    while low < found.bins:
        bins = (low + found.bins) // 2
        if (poured := _poured(line, demands, start, rooms[:bins])) is not None:
            found = Assignment(poured, bins)
        else:
            low = bins + 1
    return found


def _grafted(line: Problem, start: UInt32s, bins: int, work: int, seed: int) -> Assignment | None:
    """Fewer tokens, and no bin over the cap. None if an overload stays."""
    grove = new_grove(line, start.copy(), bins)
    levels, scratch = grove.totals[:, 0] - line.capacity, np.empty(6, np.int64)
    for turn in range(_ROUNDS):
        # While a bin is over, tokens are cheap.
        overload = int(levels.max())
        aim = Aim(np.arange(bins), levels, 1.0 if overload <= 0 else overload / 4, 1)
        order = np.argsort(-levels, kind="stable")
        graft(grove, aim, order, bins, 0.0, work // _ROUNDS, seed + turn, scratch)
    return Assignment(grove.bin_of, bins) if levels.max() <= 0 else None


def _with_one_bin_fewer(
    line: Problem, found: Assignment, work: int, seed: int
) -> Assignment | None:
    """Pour the lightest bin into the others whatever their tokens, and shed the overload."""
    start, rooms = _by_load(line, found)
    rooms[:, 0] += line.capacity
    poured = _poured(line, line.demands(), start, rooms[:-1])
    return None if poured is None else _grafted(line, poured, found.bins - 1, work, seed)


def _best_of(line: Problem, found: Assignment, pack_lengths: Pack) -> Assignment:
    """Planning by lengths alone now and then does better."""
    if -(-int(line.sizes.sum()) // max(line.capacity, 1)) > found.bins:
        return found
    by_lengths = pack_lengths(replace(line, load=SUM))
    return min(found, by_lengths, key=lambda each: (each.bins, int(line.bin_loads(each).sum())))


def _as_given(problem: Problem, found: Assignment) -> Assignment:
    return Assignment(found.bin_of[prefixes_of(problem).places], found.bins)


def fit_decreasing(pieces: Pieces) -> tuple[Assignment, int]:
    """`best_fit_decreasing` on the pieces that fit, and a bound that counts all."""
    classes = [(own, part) for own, part in by_class(pieces.fitting()) if len(part)]
    found, bound = [], pieces.num_alone
    for _, part in classes:
        line = in_order(part)
        least = _forced(line)[1]
        best = _as_given(part, with_gaps_filled(line, from_the_leaves(line), least))
        found.append(_best_of(part, best, _DECREASING))
        bound += least
    return number_by_first_use(join_classes(classes, found)), bound


def search_trees(
    problem: Problem, enough: Callable[[int], int], tries: int
) -> tuple[Assignment, int]:
    if not len(problem):
        return Assignment(np.empty(0, np.uint32), 0), 0
    problem = replace(problem, load=Tree(prefixes_of(problem)), costs=None)
    line = in_order(problem)
    tokens, bound = _forced(line)
    goal = max(bound, enough(bound))
    found = with_gaps_filled(line, from_the_leaves(line), goal)
    if found.bins > goal:
        searched = from_the_leaves(line, lambda root: search_fast(root, lambda _: goal, tries)[0])
        found = min(with_gaps_filled(line, searched, goal), found, key=lambda each: each.bins)
    best = _best_of(
        problem, _as_given(problem, found), lambda plain: search_fast(plain, enough, tries)[0]
    )
    found = Assignment(best.bin_of[prefixes_of(problem).places.argsort()], best.bins)

    work = min((_BASE_WORK + _WORK_A_PIECE * len(line)) * tries * tries, _MOST_WORK)
    for turn in range(4 * tries):
        if found.bins <= goal or not (
            fewer := _with_one_bin_fewer(line, found, work, 1 + 100 * turn)
        ):
            break
        found = fewer
    if found.bins > 1 and line.bin_loads(found).sum() > tokens * _CLOSE_ENOUGH:
        found = _grafted(line, found.bin_of, found.bins, work, 7919) or found
    return _as_given(problem, found), bound
