"""`tune` on made-up surfaces."""

import pytest

from bench.measure import run_once
from packing import tune
from tests.support.surfaces import KINDS, SPACE, make_surface, sweep


@pytest.mark.parametrize("kind", KINDS)
def test_tune_on_surfaces(benchmark, kind):
    surfaces = [make_surface(kind, seed) for seed in range(100, 150)]
    results = run_once(benchmark, lambda: [tune(each, SPACE, progress=False) for each in surfaces])
    sweeps = [sweep(each) for each in surfaces]
    shares = [r.best_value / max(s.values()) for r, s in zip(results, sweeps, strict=True)]
    runs = [len(r.evaluations) / len(s) for r, s in zip(results, sweeps, strict=True)]
    benchmark.extra_info.update(kind="tune", workload=kind, shares=shares, runs=runs)
    assert max(runs) <= 1 / 3
