"""For AReaL: `areal.utils.seqpack`."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from packing import InfeasibleError, Partition, fewest_bins, partition
from packing._core.inputs import flag, read_lengths
from packing._core.types import Int64s
from packing.compat._shared import IndexLists, as_capacity, balance, ceildiv, roundup_divisible

__all__ = ["balanced_greedy_partition", "ffd_allocate", "get_allocate_fn", "kk_allocate"]

_NO_CAP = 10**12  # the capacity that AReaL passes to mean none
_PRICE_OF_EVEN_COUNTS = 1.05


def get_allocate_fn(algorithm: str = "ffd") -> Callable[..., IndexLists]:
    """`ffd_allocate` or `kk_allocate`. AReaL's own code reaches them only through this."""
    if algorithm not in ("ffd", "kk"):
        raise ValueError(f"Unknown packing algorithm {algorithm!r}; choose from 'ffd', 'kk'")
    return ffd_allocate if algorithm == "ffd" else kk_allocate


def _checked(values: Any, capacity: int, least: int) -> Int64s:
    lengths = read_lengths(values, "values")
    if lengths.max(initial=0) > capacity:
        raise RuntimeError(
            f"value {lengths.argmax()}, {lengths.max()}, is larger than capacity {capacity}; "
            "none may exceed capacity"
        )
    if len(lengths) < least:
        raise RuntimeError(f"{len(lengths)} values is smaller than min_groups {least}")
    return lengths


def ffd_allocate(
    values: Any, capacity: int, min_groups: int | None, n_groups_divisor: int = 1
) -> IndexLists:
    """The fewest balanced groups under `capacity`: at least `min_groups`, and a whole multiple.

    As in the original, the groups have equal counts wherever the capacity allows.
    """
    capacity, least = as_capacity(capacity), max(min_groups or 0, n_groups_divisor)
    values = _checked(values, capacity, least)
    groups = roundup_divisible(max(len(fewest_bins(values, capacity)), least), n_groups_divisor)
    if len(values) < groups:
        raise RuntimeError(
            f"Cannot allocate {len(values)} values: the capacity and n_groups_divisor call for "
            f"{groups} groups"
        )
    parts = _with_even_counts(values, groups, capacity)
    # The original also lists the groups of long sequences first, so that like meets like.
    attention = np.add.reduceat(np.square(parts.sizes, dtype=float), parts.offsets[:-1])
    bins = _longest_first(parts.tolist(), values)
    return [bins[b] for b in np.argsort(-attention, kind="stable")]


def _with_even_counts(values: Int64s, groups: int, capacity: int) -> Partition:
    """AReaL divides each group again, and fails on one with too few values."""
    with contextlib.suppress(InfeasibleError):
        return partition(values, groups, capacity=capacity, equal_size=True)
    return partition(values, groups, capacity=capacity)


def _longest_first(groups: IndexLists, values: Any) -> IndexLists:
    """AReaL runs micro-batches in the order of their first rows, so like then meets like."""
    if len(groups) == 1:  # no other rank to keep in step with
        return groups
    sizes = np.asarray(values).tolist()
    return [sorted(group, key=sizes.__getitem__, reverse=True) for group in groups]


def kk_allocate(
    values: Any,
    capacity: int,
    min_groups: int | None,
    n_groups_divisor: int = 1,
    equal_size: bool = False,
) -> IndexLists:
    """Karmarkar-Karp, then exchanges, into as many groups as the total calls for.

    Like the original, it falls back on `ffd_allocate` if those cannot keep the capacity. With no
    cap, as when AReaL shares a batch among ranks, counts are within one of each other unless that
    adds over 5% to the largest sum.
    """
    capacity, least = as_capacity(capacity), max(min_groups or 0, n_groups_divisor)
    values = _checked(values, capacity, least)
    needed = max(ceildiv(int(values.sum()), capacity), least)
    groups = min(roundup_divisible(needed, n_groups_divisor), len(values))
    if flag(equal_size, "equal_size") and len(values) % groups:
        raise RuntimeError(f"equal_size needs {len(values)} values to be divisible by {groups}")
    with contextlib.suppress(InfeasibleError):
        parts = partition(values, groups, capacity=capacity, equal_size=equal_size)
        if capacity >= _NO_CAP and not equal_size:
            # Free exchanges can leave a rank too few values to divide again, to gain a few tokens.
            even = _with_even_counts(values, groups, capacity)
            if even.loads.max() <= _PRICE_OF_EVEN_COUNTS * parts.loads.max():
                parts = even
        return _longest_first(parts.tolist(), values)
    return ffd_allocate(values, capacity, min_groups, n_groups_divisor)


def balanced_greedy_partition(nums: Any, K: int) -> IndexLists:
    """`K` groups of equal count, whose largest sum is never above the greedy rule's."""
    if len(nums) < K:
        raise ValueError(f"the number of items, {len(nums)}, must be >= K, {K}")
    if len(nums) % K:
        raise ValueError(f"the number of items, {len(nums)}, must be divisible by K, {K}")
    return _longest_first(balance(nums, K, equal_size=True), nums)
