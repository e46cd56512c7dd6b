"""Algorithms on a bare `Problem`: a placement rule, in input order or by decreasing size."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from packing._core.loads import grouped, members
from packing._core.problem import Assignment, Problem
from packing._core.types import Int64s, UInt32s
from packing._kernels.best_fit import best_fit
from packing._kernels.best_fit_decreasing import best_fit_decreasing
from packing._kernels.first_fit import first_fit
from packing._kernels.next_fit import next_fit
from packing._kernels.sort import largest_first, look_up, rank_decreasing
from packing._kernels.vector_fit import BEST, FIRST, NEXT, WORST, vector_fit
from packing._kernels.worst_fit import worst_fit
from packing._packers.assemble import number_by_first_use

# (sizes, capacity, max_items, bin_of) -> the number of bins. There is at least one size.
Place = Callable[[Int64s, int, int, UInt32s], int]


def size_runs(sizes: Int64s, capacity: int, ranks: UInt32s) -> tuple[Int64s, UInt32s]:
    """The distinct sizes, decreasing, and their counts. `ranks` receives each item's place."""
    run_sizes = np.empty(min(len(sizes), capacity + 1), np.int64)
    run_ends = np.zeros(len(run_sizes) + 1, np.uint32)
    runs = rank_decreasing(sizes, ranks, run_sizes, run_ends[1:])
    return run_sizes[:runs], run_ends[1 : runs + 1] - run_ends[:runs]


def sorted_first(place: Place) -> Place:
    def place_decreasing(sizes: Int64s, capacity: int, max_items: int, bin_of: UInt32s) -> int:
        ordered = np.ndarray.repeat(*size_runs(sizes, capacity, bin_of))
        bin_by_rank = np.empty_like(bin_of)
        bins = place(ordered, capacity, max_items, bin_by_rank)
        look_up(bin_by_rank, bin_of)
        return bins

    return place_decreasing


def by_class(problem: Problem) -> list[tuple[Any, Problem]]:
    """Each class's pieces, and the problem that they pose."""
    if problem.classes is None:
        return [(slice(None), problem)]
    parts = ((own, problem.take(own)) for own in members(problem.classes))
    return [(own, replace(part, classes=None).simplified()) for own, part in parts]


def join_classes(classes: list[tuple[Any, Problem]], found: list[Assignment]) -> Assignment:
    bin_of, bins = np.empty(sum(len(part) for _, part in classes), np.uint32), 0
    for (own, _), each in zip(classes, found, strict=True):
        bin_of[own] = each.bin_of + bins
        bins += each.bins
    return Assignment(bin_of, bins)


class Greedy(NamedTuple):
    place: Place
    rule: int  # the same rule for `vector_fit`
    decreasing: bool = False

    def order(self, problem: Problem) -> Any:
        return largest_first(problem.sizes) if self.decreasing else slice(None)

    def _by_class(self, problem: Problem) -> Assignment:
        if not replace(problem, classes=None).is_plain:
            classes = by_class(problem)
            return join_classes(classes, [self.assign(part) for _, part in classes])
        order, edges = grouped(problem.classes)
        sizes, (placed, bin_of) = problem.sizes[order], np.empty((2, len(order)), np.uint32)
        counts = [
            self.place(sizes[start:stop], problem.capacity, problem.max_items, placed[start:stop])
            for start, stop in itertools.pairwise(edges)
        ]
        bin_of[order] = placed + (np.cumsum(counts) - counts).repeat(np.diff(edges))
        return Assignment(bin_of, sum(counts))

    def assign(self, problem: Problem) -> Assignment:
        bin_of = np.empty(len(problem), np.uint32)
        if not len(problem):
            return Assignment(bin_of, 0)
        if problem.classes is not None:
            return number_by_first_use(self._by_class(problem), self.order(problem))
        if problem.is_plain:
            bins = self.place(problem.sizes, problem.capacity, problem.max_items, bin_of)
            return Assignment(bin_of, bins)
        order = self.order(problem)
        placed = np.empty_like(bin_of)
        bins = vector_fit(problem.demands()[order], problem.limits(), self.rule, placed)
        bin_of[order] = placed
        return Assignment(bin_of, bins)


GREEDY = {
    "next_fit": Greedy(next_fit, NEXT),
    "first_fit": Greedy(first_fit, FIRST),
    "best_fit": Greedy(best_fit, BEST),
    "worst_fit": Greedy(worst_fit, WORST),
    "first_fit_decreasing": Greedy(sorted_first(first_fit), FIRST, decreasing=True),
    "best_fit_decreasing": Greedy(best_fit_decreasing, BEST, decreasing=True),
    "worst_fit_decreasing": Greedy(sorted_first(worst_fit), WORST, decreasing=True),
}
