"""Plans as frameworks make them today, written from their descriptions. Each is [rank][slot]."""

import heapq

import numpy as np

Plan = list[list[list[int]]]


def first_fit_round_robin(
    lengths: list[int], costs: list[float], capacity: int, ranks: int
) -> Plan:
    """First-fit; halve the fullest bins until the count divides; deal them in turn."""
    bins: list[list[int]] = []
    totals: list[int] = []
    for index, length in enumerate(lengths):
        b = next((b for b, total in enumerate(totals) if total + length <= capacity), len(bins))
        if b == len(bins):
            bins.append([])
            totals.append(0)
        bins[b].append(index)
        totals[b] += length
    while len(bins) % ranks:
        most = max(bins, key=len)
        bins.append(most[1::2])
        del most[1::2]
    return [bins[rank::ranks] for rank in range(ranks)]


def karmarkar_karp(items: list[int], costs: list[float], k: int) -> list[list[int]]:
    """k parts, the costliest first."""
    heap = [(-costs[i], i, [(costs[i], [i])] + [(0, [])] * (k - 1)) for i in items]
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, name, first), (_, _, second) = heapq.heappop(heap), heapq.heappop(heap)
        pairs = zip(first, reversed(second), strict=True)
        parts = sorted(((a + b, ours + theirs) for (a, ours), (b, theirs) in pairs), reverse=True)
        heapq.heappush(heap, (parts[-1][0] - parts[0][0], name, parts))
    return [part for _, part in heap[0][2]]


def uncapped_karmarkar_karp(
    lengths: list[int], costs: list[float], capacity: int, ranks: int
) -> Plan:
    """Balance the ranks, then split each into as many parts as the token total calls for."""
    shares = karmarkar_karp(list(range(len(lengths))), costs, ranks)
    slots = max(-(-sum(lengths[i] for i in share) // capacity) for share in shares)
    return [karmarkar_karp(share, costs, slots) for share in shares]


def figures(plan: Plan, lengths: list[int], costs: list[float], capacity: int) -> dict[str, float]:
    loads, prices = (
        np.array([[sum(values[i] for i in each) for each in rank] for rank in plan])
        for values in (lengths, costs)
    )
    totals = prices.sum(axis=1)
    return {
        "microbatches": loads.shape[1],
        "lockstep": prices.max(axis=0).sum() / totals.mean(),
        "imbalance": totals.max() / totals.mean(),
        "over_cap": (loads > capacity).mean(),
    }
