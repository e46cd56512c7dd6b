"""Speed and quality of every algorithm, beside the baselines and peers.

Cases run input by input, so that the times in one ratio are taken close together.
"""

from functools import partial
from importlib.util import find_spec

import pytest

from bench.baselines import BASELINES, PEERS, peer
from bench.measure import record_quality, run_in_turns, run_timed
from bench.workloads import GENERATED, REAL, load
from packing import ALGORITHMS, lower_bound

SIZES = (64, 512, 4096, 40_000, 250_000, 1_000_000, 10_000_000)
LISTS = "best_fit_decreasing, lists"
LARGEST = dict.fromkeys(ALGORITHMS, SIZES[-1])


def cases():
    inputs = [(name, size) for name in GENERATED for size in SIZES]
    for workload, items in [*inputs, *((name, 0) for name in REAL)]:
        for method in (*ALGORITHMS, LISTS, *PEERS, *BASELINES):
            quadratic = method in ("scan_first_fit", "bisect_bfd")
            if items > LARGEST.get(method, 1_000_000):
                continue
            if quadratic and items > (40_000 if workload == "uniform" else 4096):
                continue
            slow = items >= 1_000_000
            quick = items == 4096 or (items == 40_000 and workload == "uniform")
            marks = [pytest.mark.slow] * slow + [pytest.mark.quick] * quick
            yield pytest.param(workload, items, method, marks=marks)


@pytest.mark.parametrize(("workload", "items", "method"), list(cases()))
def test_pack(benchmark, workload, items, method):
    lengths, capacity = load(workload, items)
    benchmark.group = f"{workload}, {len(lengths):,} items"
    info = {"kind": "pack", "workload": workload, "items": len(lengths), "method": method}
    if method in ALGORITHMS:
        packer = ALGORITHMS[method]

        def call():
            result = packer(lengths, capacity)
            return result, result.indices, result.offsets

        loads = run_timed(benchmark, call, **info)[0].loads
    elif method in BASELINES:
        listed = lengths.tolist()
        loads = run_timed(benchmark, lambda: BASELINES[method](listed, capacity), **info)
    else:
        listed = lengths.tolist()
        packer = pack_lists if method == LISTS else peer(method)
        bins = run_timed(benchmark, lambda: packer(listed, capacity), **info)
        loads = [sum(listed[index] for index in each) for each in bins]
    record_quality(benchmark, loads, capacity, lower_bound(lengths, capacity))
    assert sum(loads) == lengths.sum()
    assert max(loads) <= capacity


@pytest.mark.parametrize("items", [*SIZES[:5], pytest.param(SIZES[5], marks=pytest.mark.slow)])
@pytest.mark.parametrize("workload", GENERATED)
def test_rivals(benchmark, workload, items):
    """The headline ratios, from calls that take turns."""
    lengths, capacity = load(workload, items)
    listed, packer = lengths.tolist(), ALGORITHMS["best_fit_decreasing"]

    def arrays():
        result = packer(lengths, capacity)
        return result.indices, result.offsets

    others = {name: peer(name) for name in PEERS if find_spec(name.split(".")[0])}
    others[LISTS] = pack_lists
    calls = {name: partial(function, listed, capacity) for name, function in others.items()}
    calls.update(arrays=arrays)
    run_in_turns(benchmark, calls, kind="rivals", workload=workload, items=items)
    assert len(arrays()[0]) == items


def pack_lists(lengths, capacity):
    return ALGORITHMS["best_fit_decreasing"](lengths, capacity).tolist()
