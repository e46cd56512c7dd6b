"""Packers as trainers write them in Python, and the native peers.

The baselines track only each bin's total, which is less work than listing its items.
"""

import bisect
import heapq
from collections.abc import Callable
from typing import Any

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
ARRAY_PEERS = ("seqpacker.bfd, arrays", "seqpacker.obfd, arrays")


def peer(name: str, capacity: int) -> Callable[[Any], Any]:
    """A native packer, from lists to lists or from arrays to arrays. Skips if it is absent."""
    package, function = name.split(",")[0].split(".")
    module = pytest.importorskip(package, reason=f"{package} is not installed")
    if package == "lightbinpack":
        pack = getattr(module, function)
        return lambda lengths: pack(lengths, capacity)
    packer = module.Packer(capacity, function)
    return packer.pack_flat if name in ARRAY_PEERS else lambda lengths: packer.pack(lengths).bins
