"""Timing and recording, shared by the benchmarks."""

import gc
import itertools
import math
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

_TURN = 0.05  # seconds
QUALITIES: list[dict[str, Any]] = []  # for the table at the end of a run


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


def run_in_turns(
    benchmark: Any, calls: dict[str, Callable[[], Any]], turns: int = 8, **info: Any
) -> None:
    """Record each call's least time as `least`. Taking turns, all meet the same slow spells."""
    least = dict.fromkeys(calls, math.inf)
    iterations = {}
    for name, call in calls.items():
        call()
        iterations[name] = max(1, int(2e-4 / timeit.timeit(call, number=1)))

    def take_turns() -> None:
        for name, call in calls.items():
            end = time.perf_counter() + _TURN
            while time.perf_counter() < end:
                # Collecting garbage is part of the cost of making lists.
                seconds = timeit.timeit(call, gc.enable, number=iterations[name])
                least[name] = min(least[name], seconds / iterations[name])

    benchmark.pedantic(take_turns, rounds=turns)
    benchmark.extra_info.update(info, least=least)


def run_on_new_inputs(
    benchmark: Any,
    calls: dict[str, tuple[Callable[[int], Any], Callable[[Any], Any]]],
    turns: int = 7,
    **info: Any,
) -> None:
    """Record each call's `median` time. A call is a function from a seed to its input, and itself.

    No input comes twice, since the processor would learn its branches.
    """
    seeds, found = itertools.count(1), {name: [] for name in calls}
    for draw, call in calls.values():
        call(draw(0))

    def take_turns() -> None:
        for name, (draw, call) in calls.items():
            times = found[name]
            count = min(max(int(_TURN / 5 / min(times)), 1), 200) if times else 1
            for given in [draw(next(seeds)) for _ in range(count)]:
                start = time.perf_counter()
                call(given)
                times.append(time.perf_counter() - start)

    benchmark.pedantic(take_turns, rounds=turns)
    benchmark.extra_info.update(info, median={x: statistics.median(found[x]) for x in found})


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
    if benchmark.stats:
        QUALITIES.append(benchmark.extra_info)
