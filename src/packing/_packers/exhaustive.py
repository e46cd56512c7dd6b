"""Searches for any mix of rules, in plain Python. They run where the quick ones leave no plan."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from packing._core.loads import Rectangle, Tree, members
from packing._core.problem import Assignment, Problem
from packing._core.types import UInt32s
from packing._kernels.rng import random_order

Bin = tuple[int, ...]  # pieces, ascending
Fits = Callable[[Bin], bool]

FEW = 16  # pieces, up to which every way is tried
_WORK = 500_000  # of the search among more pieces; a unit is a few microseconds


def fit_into(problem: Problem, start: UInt32s, bins: int) -> Assignment | None:
    """`bins` bins, where `start` has more. With at most `FEW` pieces, None is a proof."""
    if len(problem) <= FEW:
        return try_every_way(problem, bins)
    return _by_ejection(_rule(problem), start, bins)


def _rule(problem: Problem) -> Callable[..., bool]:
    """The test of whether some pieces fit one bin, or by their totals may fit several."""
    sizes, load = problem.sizes.tolist(), problem.load
    caps = [(cap.listed(len(problem)).tolist(), cap.limit) for cap in problem.caps]
    rows = load.rows.tolist() if isinstance(load, Rectangle) else None
    places, common = (
        (each.tolist() for each in load.prefixes) if isinstance(load, Tree) else (None, None)
    )

    @functools.cache
    def fits(pieces: Bin, bins: int = 1) -> bool:
        if any(sum(demands[at] for at in pieces) > bins * limit for demands, limit in caps):
            return False
        if rows is not None and bins == 1:
            tokens = max(sizes[at] for at in pieces) * sum(rows[at] for at in pieces)
        else:
            tokens = sum(sizes[at] for at in pieces)
        if places is not None and common is not None:
            pairs = itertools.pairwise(sorted(places[at] for at in pieces))
            tokens -= sum(min(common[first + 1 : second + 1]) for first, second in pairs)
        return bool(tokens <= bins * problem.capacity)

    return fits


def _assignment(bins: list[Bin]) -> Assignment:
    bin_of = np.empty(sum(map(len, bins)), np.uint32)
    bin_of[list(itertools.chain(*bins))] = np.arange(len(bins)).repeat(list(map(len, bins)))
    return Assignment(bin_of, len(bins))


def first_bins(pieces: Bin, fits: Fits, most: int) -> Iterator[tuple[Bin, Bin]]:
    """Each bin of at most `most` pieces that holds the first, with the pieces that it leaves."""

    def grown(chosen: Bin, passed: Bin, rest: Bin) -> Iterator[tuple[Bin, Bin]]:
        if len(chosen) <= most and fits(chosen):
            for at, piece in enumerate(rest):
                yield from grown((*chosen, piece), passed + rest[:at], rest[at + 1 :])
            yield chosen, passed + rest

    return grown(pieces[:1], (), pieces[1:])


def try_every_way(
    problem: Problem, bins: int, counts: tuple[int, int] | None = None
) -> Assignment | None:
    """Exactly `bins` bins, each with between `counts` pieces or else at least one, if possible."""
    fits, (fewest, most) = _rule(problem), counts or (1, len(problem))

    @functools.cache
    def solve(pieces: Bin, left: int) -> list[Bin] | None:
        if not (fewest * left <= len(pieces) <= most * left and fits(pieces, left)):
            return None
        if left <= 1:
            return [pieces] * left
        for own, rest in first_bins(pieces, fits, min(most, len(pieces) - fewest * (left - 1))):
            if len(own) >= fewest and (others := solve(rest, left - 1)) is not None:
                return [own, *others]
        return None

    found = solve(tuple(range(len(problem))), bins)
    return None if found is None else _assignment(found)


def _by_ejection(fits: Fits, start: UInt32s, count: int) -> Assignment | None:
    """Empty the bins with the fewest pieces, and place those in the others.

    A piece that fits nowhere pushes out the one or two that have been the least hard to place.
    """
    bins = sorted((tuple(own.tolist()) for own in members(start)), key=len, reverse=True)
    bins, loose = bins[:count], list(itertools.chain(*bins[count:]))
    misses, work = [1] * len(start), 0
    while loose:
        piece = loose.pop()
        misses[piece] += 1
        least: float = math.inf
        move: tuple[int, Bin, Bin] = (0, bins[0], (piece,))
        for b in random_order(count, work).tolist():
            if (work := work + len(bins[b]) ** 2) > _WORK:
                return None
            for out in (out for size in range(3) for out in itertools.combinations(bins[b], size)):
                if (price := sum(map(misses.__getitem__, out))) < least and fits(
                    kept := tuple(sorted({*bins[b], piece}.difference(out)))
                ):
                    least, move = price, (b, kept, out)
        b, bins[b], out = move
        loose[:0] = out
    return _assignment(bins)
