"""Packers as trainers write them in Python, and the native peers.

The baselines track only each bin's total, which is less work than listing its items.
"""

import bisect
import heapq
from collections.abc import Callable

import pytest
from sortedcontainers import SortedList


def scan_first_fit(lengths: list[int], capacity: int) -> list[int]:
    totals: list[int] = []
    for length in lengths:
        for b in range(len(totals)):
            if totals[b] + length <= capacity:
                totals[b] += length
                break
        else:
            totals.append(length)
    return totals


def heapq_worst_fit(lengths: list[int], capacity: int) -> list[int]:
    totals: list[int] = []
    for length in lengths:
        if totals and totals[0] + length <= capacity:
            heapq.heapreplace(totals, totals[0] + length)
        else:
            heapq.heappush(totals, length)
    return totals


def bisect_bfd(lengths: list[int], capacity: int) -> list[int]:
    totals: list[int] = []
    for length in sorted(lengths, reverse=True):
        fitting = bisect.bisect_right(totals, capacity - length)
        bisect.insort(totals, length + (totals.pop(fitting - 1) if fitting else 0))
    return totals


def sortedlist_bfd(lengths: list[int], capacity: int) -> list[int]:
    totals = SortedList()
    for length in sorted(lengths, reverse=True):
        fitting = totals.bisect_right(capacity - length)
        totals.add(length + (totals.pop(fitting - 1) if fitting else 0))
    return list(totals)


BASELINES = {f.__name__: f for f in (scan_first_fit, heapq_worst_fit, bisect_bfd, sortedlist_bfd)}
PEERS = ("lightbinpack.bfd", "lightbinpack.obfd", "seqpacker.bfd", "seqpacker.obfd")


def peer(name: str) -> Callable[[list[int], int], list[list[int]]]:
    """A native packer from a list of lengths to lists of indices. Skips if it is not installed."""
    package, function = name.split(".")
    module = pytest.importorskip(package, reason=f"{package} is not installed")
    if package == "lightbinpack":
        return getattr(module, function)
    return lambda lengths, capacity: module.pack_sequences(lengths, capacity, function).bins
