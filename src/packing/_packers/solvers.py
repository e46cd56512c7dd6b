"""Picks the solver for a problem's kind of load, and runs it class by class."""

from collections.abc import Callable
from typing import NamedTuple

from packing._core.bounds import problem_bound
from packing._core.loads import Rectangle, Sum, Tree
from packing._core.pieces import Pieces
from packing._core.problem import Assignment, Problem
from packing._packers.fewest.fast import search_fast
from packing._packers.placement import by_class, join_classes
from packing._packers.rectangles import rectangles_bound, search_rectangles
from packing._packers.trees import search_trees, trees_bound

Enough = Callable[[int], int]  # from a lower bound to the count at which a search may stop


class _Solver(NamedTuple):
    search: Callable[[Problem, Enough, int], tuple[Assignment, int]]
    bound: Callable[[Problem], int]


_SOLVERS = {
    Sum: _Solver(search_fast, problem_bound),
    Rectangle: _Solver(search_rectangles, rectangles_bound),
    Tree: _Solver(search_trees, trees_bound),
}


def search(problem: Problem, enough: Enough = int, tries: int = 1) -> tuple[Assignment, int]:
    """The fewest bins found, and a lower bound."""
    if problem.classes is None:
        return _SOLVERS[type(problem.load)].search(problem, enough, tries)
    classes = by_class(problem)
    found = [search(part, int, tries) for _, part in classes]
    return join_classes(classes, [each for each, _ in found]), sum(bound for _, bound in found)


def pieces_bound(pieces: Pieces) -> int:
    parts = by_class(pieces.fitting())
    return pieces.num_alone + sum(_SOLVERS[type(part.load)].bound(part) for _, part in parts)
