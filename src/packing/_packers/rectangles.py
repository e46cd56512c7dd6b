"""The fewest padded batches. Longest first, the piece that opens a bin sets its rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from packing._core.bounds import problem_bound
from packing._core.loads import SUM, Rectangle
from packing._core.problem import Assignment, Cap, Problem
from packing._core.types import Int64s
from packing._kernels.vector_fit import FIRST, NEXT, vector_fit


def rows_of(problem: Problem) -> Int64s:
    assert isinstance(problem.load, Rectangle)
    return problem.load.rows


def most_rows(problem: Problem) -> Int64s:
    """By piece: the rows of a bin in which it is the longest."""
    total = int(rows_of(problem).sum())
    return np.where(problem.sizes > 0, problem.capacity // problem.sizes.clip(min=1), total).clip(
        max=total
    )


def fit_in_order(problem: Problem, order: Int64s, rule: int) -> Assignment:
    """`order` must not let `most_rows` fall."""
    bin_of, placed = np.empty((2, len(problem)), np.uint32)
    if not len(problem):
        return Assignment(bin_of, 0)
    demands, limits, openings = problem.demands(), problem.limits(), most_rows(problem)
    demands[:, 0], limits[0] = rows_of(problem), openings.max()
    bins = vector_fit(demands[order], limits, rule, placed, openings[order])
    bin_of[order] = placed
    return Assignment(bin_of, bins)


def _is_simple(problem: Problem) -> bool:
    return problem.is_plain and rows_of(problem).max(initial=1) == 1


def search_rectangles(
    problem: Problem, enough: Callable[[int], int], tries: int
) -> tuple[Assignment, int]:
    order = np.argsort(-problem.sizes, kind="stable")
    cut = fit_in_order(problem, order, NEXT)
    if _is_simple(problem):
        return cut, cut.bins  # any other plan can be sorted into this one, swap by swap
    first_fit = fit_in_order(problem, order, FIRST)
    return first_fit if first_fit.bins < cut.bins else cut, rectangles_bound(problem)


def rectangles_bound(problem: Problem) -> int:
    """The optimum with each row a piece and no further caps, or else the bound for sums."""
    if _is_simple(problem):
        return search_rectangles(problem, int, 1)[1]
    rows = rows_of(problem)
    sizes = problem.sizes.repeat(rows)
    loose = Problem(
        sizes=sizes,
        capacity=problem.capacity,
        caps=(Cap(max(len(sizes), 1)),),
        load=Rectangle(np.ones_like(sizes)),
    )
    summed = replace(problem, sizes=problem.sizes * rows, load=SUM)
    return max(rectangles_bound(loose), problem_bound(summed))
