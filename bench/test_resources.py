"""Memory, start-up time, threads, and the inputs that are worst for a packer."""

import compileall
import itertools
import json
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
def test_peak_memory(benchmark, workload, method, items=1_000_000):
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
    "one per bin": lambda n, rng: (rng.integers(501, 1000, n), 1000, None),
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
FIRST_CALL = "import packing; packing.best_fit_decreasing(list(range(1, 513)), 2048).tolist()"
LARGE_CALL = "import packing; packing.best_fit_decreasing(range(1, 100_001), 200_000)"
FIRST_SCHEDULE = (
    "from packing import Cost, schedule\n"
    "schedule(range(1, 769), 12_288, ranks=8, cost=Cost(24_576, 1))"
)
SCRIPTS = {
    "import numpy": "import numpy",
    "import packing": "import packing",
    "one-liner, warm": ONE_LINER,
    "first large call, warm": LARGE_CALL,
    "one-liner, cold": ONE_LINER,
    "first call, cold": FIRST_CALL,
    "first large call, cold": LARGE_CALL,
    "first schedule, warm": FIRST_SCHEDULE,
    "first schedule, cold": FIRST_SCHEDULE,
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

    run_in_turns(benchmark, {method: partial(run, method) for method in SCRIPTS}, 4, kind="start")


FIRST_CALL_COST = """
import json, resource, sys, time
def resident():  # a new process inherits its parent's peak, so ru_maxrss will not do
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
def cost(_=None):
    memory, start = resident(), time.perf_counter()
    import packing
    packing.best_fit_decreasing(lengths, 16_384).tolist()
    return time.perf_counter() - start, (resident() - memory) / 1e6
start = time.perf_counter()
import numpy
numpy_seconds = time.perf_counter() - start
lengths = numpy.random.default_rng().integers(100, 4000, 512).tolist()
if sys.argv[1] == "a data-loader worker":
    from torch.utils.data import DataLoader
    (found,) = DataLoader([0], collate_fn=cost, num_workers=1)
else:
    found = cost()
print(json.dumps([found[0] / numpy_seconds, found[1]]))
"""


@pytest.mark.parametrize("place", ["a new process", "a data-loader worker"])
def test_first_call(benchmark, place, tmp_path):
    """The import and a call on 512 new items, with an empty cache."""
    compileall.compile_dir(packing.__path__[0], quiet=1)
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", FIRST_CALL_COST, place]

    def medians():
        runs = [json.loads(subprocess.check_output(command, env=environment)) for _ in range(5)]
        return np.median(runs, axis=0).tolist()

    ratio, megabytes = run_once(benchmark, medians, kind="first call", place=place)
    benchmark.extra_info.update(ratio=ratio, megabytes=megabytes)


NEW_PROCESS = """
import resource, timeit, numpy, packing
lengths = numpy.random.default_rng(0).integers(512, 4097, 40_000)
timer = timeit.Timer(lambda: packing.best_fit_decreasing(lengths, 32_768))
def least():
    return min(timer.repeat(500, 1))
packing.warmup("best_fit_decreasing")
before = resource.getrusage(0).ru_minflt
fresh = least()
faults = (resource.getrusage(0).ru_minflt - before) / 500
numpy.ones(3_000_000)
print(fresh, least(), faults)
"""


def test_a_new_process(benchmark):
    """Until it has freed a large block, glibc gives memory back after each call."""

    def run():
        return subprocess.check_output([sys.executable, "-c", NEW_PROCESS]).split()

    runs = run_once(benchmark, lambda: np.array([run() for _ in range(5)], float))
    fresh, later, faults = runs.min(axis=0)
    benchmark.extra_info.update(kind="new process", ratio=fresh / later, faults=faults)
    assert later > 0


def test_threads(benchmark):
    """The same two threads make the same packings, one after the other and then at once."""
    lengths, capacity = load("uniform", 250_000)

    def work():
        return sum(len(best_fit_decreasing(lengths, capacity).indices) for _ in range(20))

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:

        def in_turn():
            return [pool.submit(work).result() for pool in (first, second)]

        def at_once():
            return [job.result() for job in (first.submit(work), second.submit(work))]

        run_in_turns(benchmark, {"in turn": in_turn, "at once": at_once}, 20, kind="threads")
        assert in_turn() == at_once() == [20 * len(lengths)] * 2
