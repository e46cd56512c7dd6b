"""Memory, start-up time, threads, and the inputs that are worst for a packer."""

import compileall
import itertools
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import packing
from bench.measure import run_in_turns, run_once, run_timed
from bench.workloads import GENERATED, load
from packing import ALGORITHMS, best_fit_decreasing

GREEDY = [name for name in ALGORITHMS if "_fit" in name]


@pytest.mark.parametrize("method", GREEDY)
@pytest.mark.parametrize("workload", GENERATED)
@pytest.mark.parametrize("items", [1_000_000, pytest.param(10_000_000, marks=pytest.mark.slow)])
def test_peak_memory(benchmark, items, workload, method):
    """tracemalloc sees the allocations of both NumPy and numba."""
    lengths, capacity = load(workload, items)
    ALGORITHMS[method](lengths[:64], capacity)
    tracemalloc.start()
    result = run_once(benchmark, lambda: ALGORITHMS[method](lengths, capacity))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    benchmark.extra_info.update(
        kind="memory", workload=workload, items=items, method=method, bytes=peak / items
    )
    assert len(result.indices) == items


SHAPES = {
    "all equal": lambda n, rng: (np.full(n, 300), 1000, None),
    "zeros": lambda n, rng: (np.zeros(n, np.int64), 1000, None),
    "ascending": lambda n, rng: (np.arange(n), n, None),
    "descending": lambda n, rng: (np.arange(n, 0, -1), n, None),
    "one a bin": lambda n, rng: (rng.integers(501, 1000, n), 1000, None),
    "max_items=3": lambda n, rng: (rng.integers(0, 600, n), 1000, 3),
    "capacity 2**40": lambda n, rng: (rng.integers(0, 2**40, n), 2**40, None),
}


@pytest.mark.parametrize("items", [40_000, 400_000])
@pytest.mark.parametrize("method", GREEDY)
@pytest.mark.parametrize("shape", SHAPES)
def test_awkward_input(benchmark, shape, method, items):
    lengths, capacity, max_items = SHAPES[shape](items, np.random.default_rng(0))
    info = {"kind": "shape", "workload": shape, "items": items, "method": method}
    result = run_timed(
        benchmark, lambda: ALGORITHMS[method](lengths, capacity, max_items=max_items), 0.1, **info
    )
    assert len(result.indices) == items


ONE_LINER = "import numba\n@numba.njit(cache=True)\ndef f(x): return x + 1\nf(1)"
FIRST_CALL = "import packing; packing.best_fit_decreasing([3, 2, 1], 4)"
SCRIPTS = {
    "import numpy": "import numpy",
    "import packing": "import packing",
    "one-liner, warm": ONE_LINER,
    "first call, warm": FIRST_CALL,
    "one-liner, cold": ONE_LINER,
    "first call, cold": FIRST_CALL,
}


def test_start_up(benchmark, tmp_path):
    """Whole processes, from start to exit."""
    # As pip does on install. An editable install may have no bytecode.
    compileall.compile_dir(packing.__path__[0], quiet=1)
    runs = itertools.count(1)

    def run(method):
        script = tmp_path / f"{method}.py"
        if not script.exists():
            script.write_text(SCRIPTS[method])
        cache = tmp_path / str(next(runs) if "cold" in method else 0)
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(cache)}
        assert subprocess.run([sys.executable, script], env=environment).returncode == 0

    run_in_turns(benchmark, {method: partial(run, method) for method in SCRIPTS}, kind="start")


@pytest.mark.parametrize("method", ["copy", "one thread", "two threads"])
def test_threads_and_floor(benchmark, method):
    """Twenty packings of 250,000 items, against only copying as many bytes in and out."""
    lengths, capacity = load("uniform", 250_000)

    def work(_):
        if method == "copy":
            return len(lengths.copy().copy())
        return len(best_fit_decreasing(lengths, capacity).indices)

    with ThreadPoolExecutor(2 if method == "two threads" else 1) as pool:
        info = {"kind": "threads", "method": method}
        total = run_timed(benchmark, lambda: sum(pool.map(work, range(20))), 1, **info)
    assert total == 20 * len(lengths)
