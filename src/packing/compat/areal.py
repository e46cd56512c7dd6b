"""For AReaL: `areal.utils.seqpack`."""

from typing import Any

import numpy as np

from packing import OversizeError, fewest_bins, partition
from packing.compat._shared import Bins, as_capacity, balance, roundup_divisible

__all__ = ["balanced_greedy_partition", "ffd_allocate"]


def ffd_allocate(
    values: Any, capacity: int, min_groups: int | None, n_groups_divisor: int = 1
) -> Bins:
    """The fewest balanced groups under `capacity`: at least `min_groups`, and a whole multiple.

    Like the original, and despite the name, it is not first-fit-decreasing.
    """
    capacity = as_capacity(capacity)
    try:
        needed = len(fewest_bins(values, capacity))
    except OversizeError as error:
        raise RuntimeError(
            f"value {error.index}, {error.length}, is larger than capacity {capacity}"
        ) from error
    least = max(min_groups or 0, n_groups_divisor)
    if len(values) < least:
        raise RuntimeError(f"{len(values)} values is smaller than min_groups {least}")
    groups = roundup_divisible(max(needed, least), n_groups_divisor)
    if len(values) < groups:
        raise RuntimeError(
            f"Cannot allocate {len(values)} values: the capacity and n_groups_divisor call for "
            f"{groups} groups"
        )
    parts = partition(values, groups, capacity=capacity)
    # The original also lists the groups of long sequences first, so that like meets like.
    attention = np.add.reduceat(np.square(parts.sizes, dtype=float), parts.offsets[:-1])
    bins = parts.tolist()
    return [bins[b] for b in np.argsort(-attention, kind="stable")]


def balanced_greedy_partition(nums: Any, K: int) -> Bins:
    """`K` groups of equal count, whose largest sum is never above the greedy rule's."""
    if len(nums) < K:
        raise ValueError(f"the number of items, {len(nums)}, must be >= K, {K}")
    if len(nums) % K:
        raise ValueError(f"the number of items, {len(nums)}, must be divisible by K, {K}")
    return balance(nums, K, equal_size=True)
