"""The simplex method for covering, with the inverse of the basis written out.

Every sum is taken in one fixed order, so that all machines make the same pivots.
"""

from typing import NamedTuple

import numpy as np

from packing._core.types import FloatRows, Floats, Int64s, Rows
from packing._kernels.jit import kernel

_TOLERANCE = 1e-9


class Basis(NamedTuple):
    patterns: Rows  # copies by kind; minus one of a kind stands for a surplus, which is free
    usage: Floats
    inverse: FloatRows
    prices: Floats
    direction: Floats


def new_basis(copies: Int64s, demand: Int64s) -> Basis:
    """Each kind by itself, `copies` to a bin."""
    return Basis(
        np.diag(copies), demand / copies, np.diag(1 / copies), 1 / copies, np.empty(len(copies))
    )


@kernel
def _enter(basis: Basis, pattern: Int64s, gain: float) -> None:
    inverse, direction, usage = basis.inverse, basis.direction, basis.usage
    for row in range(len(usage)):
        direction[row] = 0
    for kind in range(len(usage)):
        for row in range(len(usage) * (pattern[kind] != 0)):
            direction[row] += inverse[row, kind] * pattern[kind]
    leaving, step = -1, np.inf
    for row in range(len(usage)):
        if direction[row] > 1e-7 and usage[row] < step * direction[row]:
            leaving, step = row, usage[row] / direction[row]
    if leaving < 0:
        return
    pivot = inverse[leaving]
    for kind in range(len(usage)):
        pivot[kind] /= direction[leaving]
        basis.prices[kind] -= gain * pivot[kind]
        basis.patterns[leaving, kind] = pattern[kind]
    for row in range(len(usage)):
        factor, line = direction[row], inverse[row]
        if row != leaving and abs(factor) > _TOLERANCE:
            usage[row] = max(usage[row] - step * factor, 0)
            for kind in range(len(line)):
                line[kind] -= factor * pivot[kind]
    usage[leaving] = step


@kernel
def pivot_in(basis: Basis, patterns: Rows, surplus: Int64s) -> int:
    """Bring in each of `patterns` that pays, and any surplus. Returns the number of pivots."""
    pivots = 0
    for p in range(len(patterns)):
        gain = -1.0
        for kind in range(len(surplus)):
            gain += basis.prices[kind] * patterns[p, kind]
        if gain > _TOLERANCE:
            _enter(basis, patterns[p], gain)
            pivots += 1
    for kind in range(len(surplus)):
        if basis.prices[kind] < -_TOLERANCE:
            surplus[kind] = -1
            _enter(basis, surplus, -basis.prices[kind])
            surplus[kind] = 0
            pivots += 1
    return pivots
