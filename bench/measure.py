"""Timing and recording, shared by the benchmarks."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np


def run_timed(benchmark: Any, call: Callable[[], Any], seconds: float = 0.25, **info: Any) -> Any:
    """Time `call` for about `seconds` after a warm-up, and record `info` beside the times."""
    benchmark.extra_info.update(info)
    call()
    start = time.perf_counter()
    call()
    once = time.perf_counter() - start
    iterations = max(1, int(2e-4 / once))
    rounds = max(2, int(seconds / (once * iterations)))
    return benchmark.pedantic(call, rounds=rounds, iterations=iterations)


def run_once(benchmark: Any, call: Callable[[], Any], **info: Any) -> Any:
    benchmark.extra_info.update(info)
    return benchmark.pedantic(call, rounds=1)


def record_quality(benchmark: Any, loads: Any, capacity: int, bound: int) -> None:
    fills = np.asarray(loads) / capacity
    benchmark.extra_info.update(
        bins=len(fills),
        gap=len(fills) - bound,
        utilization=float(fills.mean()),
        utilization_std=float(fills.std()),
    )
