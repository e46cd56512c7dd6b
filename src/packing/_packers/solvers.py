"""Picks the solver for a problem's kind of load."""

from collections.abc import Callable

from packing._core.bounds import problem_bound
from packing._core.loads import Rectangle, Sum, Tree
from packing._core.pieces import Pieces
from packing._core.problem import Assignment, Problem
from packing._packers.fewest.fast import search_fast
from packing._packers.placement import by_class
from packing._packers.rectangles import rectangles_bound, search_rectangles
from packing._packers.trees import search_trees, trees_bound

Enough = Callable[[int], int]  # from a lower bound to the count at which a search may stop
_SEARCHES = {Sum: search_fast, Rectangle: search_rectangles, Tree: search_trees}
_BOUNDS = {Sum: problem_bound, Rectangle: rectangles_bound, Tree: trees_bound}


def search(problem: Problem, enough: Enough, tries: int) -> tuple[Assignment, int]:
    """The fewest bins found for the pieces of one class, and a lower bound."""
    return _SEARCHES[type(problem.load)](problem, enough, tries)


def pieces_bound(pieces: Pieces) -> int:
    parts = by_class(pieces.fitting())
    return pieces.num_alone + sum(_BOUNDS[type(part.load)](part) for _, part in parts)
