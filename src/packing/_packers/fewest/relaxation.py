"""The linear programme over patterns (Gilmore and Gomory), by column generation.

A solver only suggests prices. Bounds come from those prices rounded to integers, and from the
exact best pattern at them, so no tolerance can make one false.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from packing._core.lazy import imported
from packing._core.problem import Problem
from packing._core.types import Floats, Int64s
from packing._kernels.knapsack import best_patterns, trace_patterns
from packing._kernels.simplex import new_basis, pivot_in
from packing._packers.fewest.stock import Pattern

_MOST_KINDS = 1200
_MOST_CELLS = 150_000_000  # of the pricing tables, a byte each
_MOST_ROOM = 2_000_000  # cells in one table, of which there are two in int64
_ONE = 2**40  # the price of a bin
_NEW_COLUMNS = 100
_ROUGH_WORK = 100_000_000
_PIVOTS_A_CALL = 1000  # between these, Ctrl-C gets through


class Pricing:
    """Finds the patterns that are worth more than a bin."""

    def __init__(self, stock: Problem) -> None:
        unit = int(np.gcd.reduce(stock.sizes)) or 1
        self.sizes, self.capacity = stock.sizes // unit, stock.capacity // unit
        self.weights = stock.caps[0].listed(len(stock))
        self.max_items = stock.caps[0].limit
        self.most_copies = np.minimum(
            *(
                np.where(needs > 0, room // np.maximum(needs, 1), stock.counts)
                for needs, room in ((self.sizes, self.capacity), (self.weights, self.max_items))
            )
        )
        if stock.is_plain and _most_that_fit(stock) <= stock.max_items:
            self.max_items, self.weights = 0, np.zeros_like(self.sizes)
        self.cells = (self.max_items + 1) * (self.capacity + 1)
        self.most_lots = len(self._lots(stock.counts)[0])

    def _lots(self, demand: Int64s) -> tuple[Int64s, Int64s]:
        """The kind and the copies of each lot. Lots of 1, 2, 4, ... make a count yes-or-no."""
        left = np.minimum(demand, self.most_copies)
        powers = 1 << np.arange(int(left.max(initial=0)).bit_length())
        copies = np.clip(left[:, None] - (powers - 1), 0, powers)
        return np.nonzero(copies)[0], copies[copies > 0]

    def best(
        self, prices: Int64s, demand: Int64s, most: int = _NEW_COLUMNS
    ) -> tuple[int, Int64s, int]:
        """The highest worth of any pattern, some that beat a bin (a row each), and the work."""
        kinds, copies = self._lots(demand * (prices > 0))
        sizes, weights = self.sizes[kinds] * copies, self.weights[kinds] * copies
        shortest_later = np.minimum.accumulate(np.append(sizes, self.capacity + 1)[::-1])[-2::-1]
        reaches = self.capacity - shortest_later
        tables = np.zeros(2 * self.cells, np.int64)
        taken = np.empty(len(kinds) * self.cells, np.bool_)
        worths = np.empty(len(kinds), np.int64)
        limits = self.capacity, self.max_items
        values = prices[kinds] * copies
        best_patterns(sizes, weights, values, reaches, *limits, tables, taken, worths)

        last_lots = np.argsort(-worths, kind="stable")[:most]
        last_lots = last_lots[worths[last_lots] > _ONE + (_ONE >> 27)]
        chosen = np.zeros((len(last_lots), len(kinds)), np.bool_)
        trace_patterns(sizes, weights, *limits, taken, last_lots, chosen.reshape(-1))
        rows, lots = np.nonzero(chosen)
        columns = np.zeros((len(last_lots), len(demand)), np.int64)
        np.add.at(columns, (rows, kinds[lots]), copies[lots])
        work = int(np.maximum(reaches - sizes, 0).sum()) * (self.max_items + 1) // 16
        return int(worths.max(initial=0)), columns, work


def _most_that_fit(stock: Problem) -> int:
    room, items = stock.capacity, 0
    for size, count in zip(stock.sizes.tolist(), stock.counts.tolist(), strict=True):
        fitting = min(count, room // size) if size else count
        room, items = room - fitting * size, items + fitting
    return items


def is_tractable(stock: Problem) -> bool:
    if len(stock) > _MOST_KINDS or len(stock.caps) > 1:
        return False
    pricing = Pricing(stock)
    return pricing.cells <= _MOST_ROOM and pricing.cells * pricing.most_lots <= _MOST_CELLS


def _proven(prices: Int64s, demand: Int64s, worth: int) -> int:
    """No bin is worth more than `worth`, so the items' total worth takes this many."""
    return -(-sum(map(int.__mul__, prices.tolist(), demand.tolist())) // max(worth, 1))


def _as_pattern(copies: Int64s) -> Pattern:
    return tuple((kind, int(copies[kind])) for kind in np.flatnonzero(copies > 0).tolist())


def solve_roughly(stock: Problem, bound: int, near: float) -> tuple[list[tuple[Pattern, int]], int]:
    """The whole bins that the LP fills with each pattern, and a bound, with no outside solver."""
    pricing, demand, work = Pricing(stock), stock.counts, _ROUGH_WORK
    basis = new_basis(np.minimum(pricing.most_copies, demand), demand)
    # Early prices swing wildly. Drawn towards the sizes, they find full patterns far sooner.
    shares, pull = stock.sizes / max(stock.capacity, 1), 0.98
    while work > 0:
        drawn = pull * shares + (1 - pull) * np.nan_to_num(basis.prices).clip(0, 1)
        prices = (drawn * _ONE).astype(np.int64)
        worth, found, spent = pricing.best(prices, demand, 3 * _NEW_COLUMNS)
        bound = max(bound, _proven(prices, demand, worth))
        pivots = pivot_in(basis, np.concatenate([found, found]), np.zeros_like(demand))
        work -= 20_000 + spent + pivots * len(demand) ** 2 // 64
        used = basis.patterns.max(axis=1) > 0
        if not (pivots or pull) or math.fsum(basis.usage[used]) <= bound * near:
            break
        pull = pull if pivots else max(pull - 0.25, 0)
    repeats = np.nan_to_num(basis.usage[used]).clip(0, demand.max()).astype(np.int64)
    return list(zip(map(_as_pattern, basis.patterns[used]), repeats.tolist(), strict=True)), bound


class Relaxation:
    """The LP on HiGHS, for any part of one stock. Patterns found for one demand serve the next."""

    def __init__(self, stock: Problem, start: Iterable[Pattern], work: int) -> None:
        highspy = imported("highspy")  # slow to import, and only this effort needs it
        self.work = work
        self.patterns: list[Pattern] = []
        self._known: set[Pattern] = set()
        self._entries = np.empty((3, 0), np.int64)  # column, kind, copies
        self._pricing = Pricing(stock)
        self._rows = np.arange(len(stock.sizes), dtype=np.int32)
        self._unfinished = highspy.HighsModelStatus.kIterationLimit
        self._solver: Any = highspy.Highs()
        settings: dict[str, Any] = {
            "output_flag": False,
            "presolve": "off",
            "solver": "simplex",
            "simplex_iteration_limit": _PIVOTS_A_CALL,
            "dual_feasibility_tolerance": 1e-9,
        }
        for option, value in settings.items():
            self._solver.setOptionValue(option, value)
        for _ in self._rows:
            self._solver.addRow(0, np.inf, 0, [], [])
        self._add([((kind, 1),) for kind in self._rows.tolist()])
        self._add(start)

    def _add(self, patterns: Iterable[Pattern]) -> bool:
        new = [pattern for pattern in dict.fromkeys(patterns) if pattern not in self._known]
        if not new:
            return False
        first = len(self.patterns)
        entries = np.array([(first + p, *entry) for p, each in enumerate(new) for entry in each]).T
        starts = np.searchsorted(entries[0], first + np.arange(len(new)))
        self._solver.addCols(
            len(new),
            np.ones(len(new)),
            np.zeros(len(new)),
            np.full(len(new), np.inf),
            entries.shape[1],
            starts.astype(np.int32),
            entries[1].astype(np.int32),
            entries[2].astype(np.float64),
        )
        self._entries = np.concatenate([self._entries, entries], axis=1)
        self.patterns += new
        self._known.update(new)
        return True

    def _run(self, primal: bool) -> Any:
        self._solver.setOptionValue("simplex_strategy", 4 if primal else 1)
        while True:
            self._solver.run()
            # HiGHS keeps this thread's count of workers, and would refuse the caller another.
            self._solver.resetGlobalScheduler(True)
            pivots = max(self._solver.getInfo().simplex_iteration_count, 0)
            self.work -= 20_000 + (pivots + 10) * (len(self.patterns) + 10 * len(self._rows))
            if self._solver.getModelStatus() != self._unfinished or self.work <= 0:
                return self._solver.getSolution()

    def solve(
        self, demand: Int64s, cutoff: int, report: Callable[[int], None] = lambda bound: None
    ) -> tuple[int, Floats]:
        """A proven bound on the bins for `demand`, and how much of each pattern the LP uses.

        It stops early once the bound reaches `cutoff`, or the work runs out.
        """
        columns, kinds, copies = self._entries
        count = len(self.patterns)
        upper = np.full(count, np.inf)
        # Patterns that hold more of a kind than is left would weaken the LP.
        upper[columns[copies > demand[kinds]]] = 0
        self._solver.changeColsBounds(
            count, np.arange(count, dtype=np.int32), np.zeros(count), upper
        )
        for row, wanted in enumerate(demand.tolist()):
            self._solver.changeRowBounds(row, wanted, np.inf)

        bound, primal = 0, False
        while True:
            solution = self._run(primal)
            prices = (np.nan_to_num(solution.row_dual).clip(0, 1) * _ONE).astype(np.int64)
            worth, found, work = self._pricing.best(prices, demand)
            self.work -= work
            bound = max(bound, _proven(prices, demand, worth))
            report(bound)
            patterns = map(_as_pattern, found)
            if bound >= cutoff or self.work <= 0 or not self._add(patterns):
                return bound, np.nan_to_num(solution.col_value)
            primal = True
