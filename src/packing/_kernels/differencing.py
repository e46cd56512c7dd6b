"""Karmarkar and Karp's largest differencing method for k parts, in O(N log N).

A partial partition keeps only its non-empty parts, in a skew heap with the cheapest on top. Joining
two pairs off the parts that cannot stay apart, the cheapest of one with the costliest of the other.
Item `i` is node `i + 1`, and a part is known by the node of one of its items.
"""

import numpy as np

from packing._core.types import Int64s, UInt32s
from packing._kernels.heap import merge, push, replace_top
from packing._kernels.jit import allocating_kernel, signed


@allocating_kernel
def largest_differencing(costs: Int64s, k: int, batch: int, bin_of: UInt32s) -> None:
    """Split `costs`, which come costliest first. A `batch` of k keeps the counts within one."""
    n = len(costs)
    negated = np.empty(n + 1, np.int64)  # by part: minus its cost
    left = np.empty(n + 1, np.uint32)
    right = np.empty(n + 1, np.uint32)
    joined_to = np.empty(n + 1, np.uint32)
    roots = np.empty(n, np.uint32)  # by partition, as are the next two
    parts = np.empty(n, np.int64)
    highest = np.empty(n, np.int64)
    spreads = np.empty(n, np.int64)  # the heap of partitions, widest spread on top
    tags = np.empty(n, np.int32)
    popped = np.empty(2 * k, np.uint32)

    waiting = 0
    for first in range(0, n, batch):
        root = 0
        for node in range(first + 1, min(first + batch, n) + 1):
            negated[node], left[node], right[node], joined_to[node] = -costs[node - 1], 0, 0, node
            root = merge(negated, left, right, root, node)
        roots[first], parts[first], highest[first] = root, min(batch, n - first), costs[first]
        lowest = -negated[root] if parts[first] == k else 0
        push(spreads, tags, waiting, costs[first] - lowest, -first)
        waiting += 1

    while waiting > 1:
        a = -signed(tags[0])
        waiting -= 1
        replace_top(spreads, tags, waiting, spreads[waiting], tags[waiting])
        b = -signed(tags[0])
        overlap = max(parts[a] + parts[b] - k, 0)
        for at in range(2 * overlap):
            side = a if at < overlap else b
            node = popped[at] = roots[side]
            roots[side] = merge(negated, left, right, left[node], right[node])
        root = merge(negated, left, right, roots[a], roots[b])
        high = max(highest[a], highest[b])
        for at in range(overlap):
            node, other = signed(popped[at]), popped[2 * overlap - 1 - at]
            negated[node] += negated[other]
            left[node], right[node], joined_to[other] = 0, 0, node
            root = merge(negated, left, right, root, node)
            high = max(high, -negated[node])
        roots[a], parts[a], highest[a] = root, parts[a] + parts[b] - overlap, high
        replace_top(spreads, tags, waiting, high + (negated[root] if parts[a] == k else 0), -a)

    bins = 0
    for node in range(1, n + 1):
        if joined_to[node] == node:
            bin_of[node - 1] = bins
            bins += 1
    for item in range(n):
        node = item + 1
        while joined_to[node] != node:
            joined_to[node] = joined_to[joined_to[node]]
            node = signed(joined_to[node])
        bin_of[item] = bin_of[node - 1]
