"""`tune`: Nelder-Mead over a bounded, stepped grid, after TensorTuner (arXiv:1812.01665)."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from packing._core.errors import InfeasibleError, PackingError
from packing._core.inputs import MAX_ITEMS, flag, show, whole_number
from packing._extras import needs_extra
from packing._progress import status_line

Point = tuple[int, ...]  # steps above each low end

_MOST_BY_DEFAULT = 200
_IDLE_RESTARTS = 4  # that find nothing better, after which the search ends
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "alloc_failed",
)


class Evaluation(NamedTuple):
    setting: dict[str, Any]
    value: float | None  # None if it ran out of memory


@dataclass(frozen=True)
class Tuning:
    """The best setting, its value, and every evaluation in the order made."""

    best: dict[str, Any]
    best_value: float
    evaluations: tuple[Evaluation, ...]


def tune(
    measure: Callable[..., float],
    space: Mapping[str, tuple[float, float, float]],
    *,
    budget: int | None = None,
    progress: bool = True,
) -> Tuning:
    """Find the setting at which `measure(**setting)` is highest. None is measured twice.

    `space` gives each setting's `(low, high, step)`, ends included. `budget` is the most
    evaluations: by default a third of the grid, up to 200. Running out of memory marks a setting
    infeasible. Any other exception passes through, with the history as its `evaluations`.

    >>> tune(lambda cap: -abs(cap - 5000), {"cap": (1024, 32768, 1024)}, progress=False).best
    {'cap': 5120}
    """
    if not isinstance(space, Mapping) or not space:
        raise PackingError(f"space is {show(space)}; give a (low, high, step) for each setting")
    axes = [_read_axis(name, given) for name, given in space.items()]
    size = math.prod(axis.steps + 1 for axis in axes)
    if budget is None:
        budget = min(max(size // 3, len(axes) + 3), _MOST_BY_DEFAULT)
    with needs_extra("tune", "tune"):
        import scipy.optimize  # noqa: F401

    with status_line(flag(progress, "progress")) as display:
        search = _Search(measure, axes, min(whole_number(budget, "budget"), size), display)
        try:
            with contextlib.suppress(_BudgetSpentError):
                search.run()
        except BaseException as error:
            error.evaluations = search.history()  # type: ignore[attr-defined]
            raise
    best = search.best()
    value = search.values[best]
    if value is None:
        failure = InfeasibleError(
            f"no feasible setting: all {len(search.values)} that were tried ran out of memory or "
            "gave -inf; lower the ranges"
        )
        failure.evaluations = search.history()  # type: ignore[attr-defined]
        raise failure
    return Tuning(search.setting(best), value, search.history())


class _Axis(NamedTuple):
    name: str
    low: float
    step: float
    steps: int


def _read_axis(name: str, given: Any) -> _Axis:
    triple = isinstance(given, tuple | list) and len(given) == 3
    finite = triple and all(
        isinstance(x, int | float | np.number) and -1e300 < x < 1e300 for x in given
    )
    if not finite or not isinstance(name, str):
        raise PackingError(
            f"space[{name!r}] is {show(given)}; give a name and three numbers: low, high, step"
        )
    low, high, step = (x.item() if isinstance(x, np.generic) else x for x in given)
    if (
        high < low
        or step <= 0
        or max(high - low, abs(high) / 1000, abs(low) / 1000) / step > MAX_ITEMS
    ):
        raise PackingError(
            f"space[{name!r}] is {show(given)}, an empty or endless range; give low <= high, and a "
            f"step above 0 that makes at most {MAX_ITEMS:,} values, each distinct to 12 digits"
        )
    return _Axis(name, low, step, int((high - low) / step + 1e-9))


class _BudgetSpentError(Exception):
    pass


class _CollapsedError(Exception):
    """The simplex has shrunk to points that are already known."""


class _Search:
    def __init__(
        self,
        measure: Callable[..., float],
        axes: list[_Axis],
        budget: int,
        display: Callable[[str], None],
    ) -> None:
        self._measure, self._axes, self._budget, self._display = measure, axes, budget, display
        self._top = np.array([axis.steps for axis in axes])
        self.values: dict[Point, float | None] = {}

    def setting(self, point: Point) -> dict[str, Any]:
        # Rounding drops the binary dust of steps such as 0.1, and leaves integers as they are.
        values = (axis.low + at * axis.step for axis, at in zip(self._axes, point, strict=True))
        tidy = (value if isinstance(value, int) else float(f"{value:.14g}") for value in values)
        return {axis.name: value for axis, value in zip(self._axes, tidy, strict=True)}

    def history(self) -> tuple[Evaluation, ...]:
        return tuple(Evaluation(self.setting(point), value) for point, value in self.values.items())

    def best(self) -> Point:
        return min(self.values, key=lambda point: (self.values[point] is None, self._loss(point)))

    def _loss(self, point: Point) -> float:
        value = self.values[point]
        # Lower settings tend to need less memory, so the penalty slopes towards them.
        return 1e290 * (1 + sum(point)) if value is None else -value

    def _visit(self, position: Any) -> Point:
        point = tuple(np.clip(np.rint(position), 0, self._top).astype(int).tolist())
        if point in self.values:
            return point
        if len(self.values) == self._budget:
            raise _BudgetSpentError
        setting = self.setting(point)
        try:
            value = self._measure(**setting)
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            self.values[point] = None
        else:
            if (
                not hasattr(value, "__float__")
                or math.prod(np.shape(value)) != 1
                or math.isnan(value)
            ):
                raise PackingError(f"measure returned {show(value)} for {setting}; return a number")
            self.values[point] = None if value == -math.inf else float(value)
        best = self.best()
        self._display(
            f"{len(self.values)}/{self._budget}: {self.values[best]} at {self.setting(best)}"
        )
        return point

    def run(self) -> None:
        start = self._visit(self._top / 2)
        if not self.values[start]:  # a loop that catches its own failures may give 0
            start = self._visit(self._top * 0)
        idle = 0
        while idle < _IDLE_RESTARTS or self.values[self.best()] is None:
            before = self.best()
            self._descend(np.array(start))
            self._polish()
            idle = 0 if self.best() != before else idle + 1
            start = self._visit(self._least_explored())

    def _descend(self, start: Any) -> None:
        from scipy.optimize import minimize

        free = np.flatnonzero(self._top)
        repeats = 0
        callers_policy = np.geterr()["invalid"]

        def loss(position: Any) -> float:
            nonlocal repeats
            whole = np.zeros(len(start))
            whole[free] = position
            known = len(self.values)
            with np.errstate(invalid=callers_policy):
                point = self._visit(whole)
            repeats = 0 if len(self.values) > known else repeats + 1
            if repeats > 3 * (len(free) + 1):
                raise _CollapsedError
            # SciPy's own bounds clip points, which flattens the simplex against a side for good.
            return math.inf if np.abs(whole - point).max() > 1 else self._loss(point)

        if len(free):
            reach = np.maximum(self._top / 4, 1) * np.where(2 * start > self._top, -1, 1)
            simplex = start[free] + np.vstack([np.zeros(len(free)), np.diag(reach[free])])
            options = {"initial_simplex": simplex, "xatol": 0.5, "fatol": math.inf}
            with contextlib.suppress(_CollapsedError), np.errstate(invalid="ignore"):
                minimize(loss, simplex[0], method="Nelder-Mead", options=options)

    def _polish(self) -> None:
        """Step from the best point while that helps: a collapsed simplex may stop short."""
        centre = None
        while centre != self.best():
            centre = self.best()
            for move in _moves(len(centre)):
                while self._visit(np.add(best := self.best(), move)) == self.best() != best:
                    pass
                if self.best() != centre:
                    break

    def _least_explored(self) -> Any:
        """Of many points, the farthest from all that are known."""
        candidates = np.random.default_rng(len(self.values)).integers(
            0, self._top + 1, (512, len(self._top))
        )
        offsets = (candidates[:, None] - np.array(list(self.values))) / np.maximum(self._top, 1)
        distances = np.square(offsets).sum(axis=2).min(axis=1)
        if not distances.any():
            raise _BudgetSpentError
        return candidates[distances.argmax()]


def _moves(dimensions: int) -> Iterator[Any]:
    """One step along an axis, then diagonal ones, which follow a ridge or the edge of memory."""
    units = np.eye(dimensions, dtype=int)
    yield from (*units, *-units)
    for a, b in itertools.combinations(units, 2):
        yield from (a - b, b - a, a + b, -a - b)


def _is_out_of_memory(error: Exception) -> bool:
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (
            isinstance(error, RuntimeError | OSError)
            and any(t in str(error).lower() for t in _OUT_OF_MEMORY)
        )
    )
