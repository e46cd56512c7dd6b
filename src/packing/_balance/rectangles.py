"""Balances padded batches, which are runs of the pieces in order of length."""

from collections.abc import Iterator

import numpy as np

from packing._balance.mixing import short_seed
from packing._balance.starts import by_splitting
from packing._core.pieces import Pieces
from packing._core.problem import Assignment, Problem
from packing._core.types import Int64s, UInt32s
from packing._kernels.cuts import Line, cut
from packing._kernels.rng import random_order
from packing._packers.rectangles import most_rows, rows_of

_LOOSENESS = 0.08  # a seed sorts as if each length were up to this much longer


def balance_rectangles(
    pieces: Pieces, packed: Assignment, ranks: int, slots: int, seed: int | None
) -> UInt32s:
    problem, bins = pieces.filling(), ranks * slots
    if len(problem) <= bins:
        return by_splitting(problem, packed, bins)
    fitting = most_rows(problem).clip(min=rows_of(problem))  # an oversize piece fits by itself
    orders = _orders(pieces.problem.sizes, fitting, packed, seed)
    attempts = (_cut_in_order(problem, fitting, order, ranks, bins) for order in orders)
    return next(bin_of for bin_of in attempts if bin_of is not None)


def _orders(
    sizes: Int64s, fitting: Int64s, packed: Assignment, seed: int | None
) -> Iterator[Int64s]:
    """From the best mixed to the one that is sure to fit."""
    noise = np.zeros(len(sizes))
    if seed is not None:
        noise = random_order(len(sizes), short_seed(seed)) / len(sizes)
        # Pieces that allow as many rows can change places without costing a batch.
        yield np.lexsort((-(sizes + 1) * (1 + _LOOSENESS * noise), fitting))
    yield np.lexsort((noise, -sizes))
    yield np.lexsort((-sizes, packed.bin_of))


def _cut_in_order(
    problem: Problem, fitting: Int64s, order: Int64s, ranks: int, bins: int
) -> UInt32s | None:
    demands = problem.demands()
    demands[:, 0] = rows_of(problem)
    totals = np.pad(demands[order], ((1, 0), (0, 0))).cumsum(axis=0)
    ends = cut(Line(fitting[order], problem.work[order], totals, problem.limits(), ranks), bins)
    if ends is None:
        return None
    bin_of = np.empty(len(problem), np.uint32)
    bin_of[order] = np.arange(bins).repeat(np.diff(ends, prepend=0))
    return bin_of
