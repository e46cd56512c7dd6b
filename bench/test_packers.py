"""Speed and quality of every algorithm, beside the baselines and peers.

Cases run input by input, so that the times in one ratio are taken close together.
"""

from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest

from bench.baselines import ARRAY_PEERS, BASELINES, PEERS, peer
from bench.measure import record_quality, run_on_new_inputs, run_once
from bench.workloads import GENERATED, REAL, load
from packing import ALGORITHMS, best_fit_decreasing, compare, lower_bound
from packing._cli.source import GENERATED_CAPACITY, generated_rollouts

SIZES = (64, 512, 4096, 40_000, 250_000, 1_000_000, 10_000_000)
LISTS, ARRAYS = "best_fit_decreasing, lists", "best_fit_decreasing"
LARGEST = {**dict.fromkeys(ALGORITHMS, SIZES[-1]), "sortedlist_bfd": 250_000}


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


def timed(method, workload, items):
    """How to draw an input from a seed, and the call. A real file is shuffled."""
    lengths, capacity = load(workload, items)
    takes_arrays = method in (*ALGORITHMS, *ARRAY_PEERS)
    packer = ALGORITHMS.get(method, best_fit_decreasing)

    def draw(seed):
        if workload in GENERATED:
            drawn = load(workload, items, seed)[0]
        else:
            drawn = np.random.default_rng(seed).permutation(lengths) if seed else lengths
        return drawn if takes_arrays else drawn.tolist()

    def arrays(given):
        result = packer(given, capacity)
        return result.indices, result.offsets

    if method in ALGORITHMS:
        return draw, arrays
    if method in BASELINES:
        return draw, partial(BASELINES[method], capacity=capacity)
    if method == LISTS:
        return draw, lambda given: packer(given, capacity).tolist()
    return draw, peer(method, capacity)


@pytest.mark.parametrize(("workload", "items", "method"), list(cases()))
def test_pack(benchmark, workload, items, method):
    (lengths, capacity), (draw, call) = load(workload, items), timed(method, workload, items)
    benchmark.group = f"{workload}, {len(lengths):,} items"
    info = {"kind": "pack", "workload": workload, "items": len(lengths), "method": method}
    run_on_new_inputs(benchmark, {method: (draw, call)}, 3 if items >= 40_000 else 7, **info)
    found = call(draw(0))
    if method in ALGORITHMS:
        found = np.add.reduceat(lengths[found[0]], found[1][:-1])
    elif method not in BASELINES:
        found = [lengths[each].sum() for each in found]
    record_quality(benchmark, found, capacity, lower_bound(lengths, capacity))
    assert np.sum(found) == lengths.sum()
    assert np.max(found) <= capacity


def test_the_readmes_table(benchmark):
    """What `packing compare` prints with no file."""
    call = partial(compare, generated_rollouts(), GENERATED_CAPACITY)
    shown = ("first_fit", "worst_fit", "best_fit_decreasing", "fewest_bins")
    rows = (
        row for row in run_once(benchmark, call, kind="readme packers") if row.algorithm in shown
    )
    benchmark.extra_info["rows"] = [
        [x.algorithm, x.num_bins, x.utilization, x.seconds] for x in rows
    ]


@pytest.mark.parametrize("workload", REAL)
def test_bins_on_real_lengths(benchmark, workload):
    call = partial(compare, *load(workload, 0))
    rows = run_once(benchmark, call, kind="compare", workload=workload)
    benchmark.extra_info.update(bound=rows.lower_bound, gaps=[row.gap for row in rows])


@pytest.mark.parametrize("items", [*SIZES[:5], pytest.param(SIZES[5], marks=pytest.mark.slow)])
@pytest.mark.parametrize("workload", GENERATED)
def test_rivals(benchmark, workload, items):
    """The headline ratios, from calls that take turns."""
    peers = [name for name in (*PEERS, *ARRAY_PEERS) if find_spec(name.split(".")[0])]
    calls = {name: timed(name, workload, items) for name in (*peers, LISTS, ARRAYS)}
    turns = 5 if items > 40_000 else 15
    run_on_new_inputs(benchmark, calls, turns, kind="rivals", workload=workload, items=items)
    draw, call = calls[ARRAYS]
    assert len(call(draw(0))[0]) == items
