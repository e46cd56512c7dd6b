"""Datasets beside TRL, streams beside offline packing, and Ray."""

import json
import subprocess
import sys

import pytest

from bench.measure import run_once, run_timed
from bench.workloads import GENERATED, REAL, load
from packing import best_fit_decreasing, pack_stream
from tests.loopback import ROOT, on_local_ray

ON_RAY = ("long tail", "rl_video_qwen25_vl_7b")


@pytest.mark.parametrize("method", ["ours", "trl"])
@pytest.mark.parametrize("workload", GENERATED)
def test_dataset(benchmark, workload, method):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    from bench.corpus import chunked_table
    from packing.datasets import pack_dataset

    datasets.disable_progress_bars()
    lengths, capacity = load(workload, 40_000)
    data = datasets.Dataset(chunked_table(lengths), fingerprint="corpus")
    pack = pack_dataset if method == "ours" else trl.pack_dataset
    info = {"kind": "dataset", "workload": workload, "method": method}
    bins = run_timed(benchmark, lambda: len(pack(data, capacity)), 1, **info)
    benchmark.extra_info.update(bins=bins)
    assert bins * capacity >= lengths.sum()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads private memory from /proc")
def test_four_gigabytes(benchmark, tmp_path):
    command = [sys.executable, "-m", "bench.corpus", "pack_four_gigabytes", tmp_path]
    output = run_once(benchmark, lambda: subprocess.check_output(command, cwd=ROOT), kind="corpus")
    benchmark.extra_info.update(json.loads(output))
    assert benchmark.extra_info["corpus"] > 4e9


@pytest.mark.parametrize("workload", REAL)
def test_stream(benchmark, workload):
    lengths, capacity = load(workload)
    info = {"kind": "stream", "workload": workload, "items": len(lengths)}
    bins = run_timed(
        benchmark, lambda: list(pack_stream(lengths.tolist(), capacity, length=int)), **info
    )
    benchmark.extra_info.update(bins=len(bins), offline=len(best_fit_decreasing(lengths, capacity)))
    assert sum(map(sum, bins)) == lengths.sum()


@pytest.mark.slow
@pytest.mark.parametrize("workload", ON_RAY)
def test_ray(benchmark, workload):
    pytest.importorskip("ray")
    load(workload, 1)  # skips here if the data is absent
    output = run_once(benchmark, lambda: on_local_ray("bench.corpus", "pack_on_ray", workload))
    figures = next(json.loads(line) for line in output.splitlines() if line.startswith('{"tokens'))
    benchmark.extra_info.update(figures, kind="ray", workload=workload)
    assert figures["bins"] > 0
