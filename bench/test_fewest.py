"""`fewest_bins` on the classic instances, and `pack_histogram` on the BERT histograms."""

import json
import random
import tracemalloc

import numpy as np
import pytest

from bench.measure import run_once
from bench.workloads import data_path, load
from packing import fewest_bins, pack_histogram, warmup

FAMILIES = (
    *("falkenauer_u", "falkenauer_t", "scholl_1", "scholl_2", "scholl_3"),
    *("schwerin_1", "schwerin_2", "waescher", "hard28"),
)
HISTOGRAMS = (
    ("wikipedia_bert_512", 512, None),
    ("wikipedia_bert_512", 512, 3),
    ("squad_1_1_384", 384, None),
    ("generated long tail", 32_768, None),
)
every_effort = pytest.mark.parametrize(
    "effort", ["fast", pytest.param("thorough", marks=pytest.mark.slow)]
)


@every_effort
@pytest.mark.parametrize("family", FAMILIES)
def test_classic_instances(benchmark, family, effort):
    lines = data_path(f"bpp/{family}.jsonl").read_text().splitlines()
    instances = [json.loads(line) for line in lines]
    for instance in instances:
        random.Random(0).shuffle(instance["lengths"])
    warmup()
    results = run_once(
        benchmark,
        lambda: [fewest_bins(i["lengths"], i["capacity"], effort=effort) for i in instances],
    )
    pairs = [(result, i["optimum"]) for result, i in zip(results, instances, strict=True)]
    benchmark.extra_info.update(
        kind="classic",
        workload=family,
        effort=effort,
        instances=len(pairs),
        optima=sum(len(result) == optimum for result, optimum in pairs),
        proven=sum(result.is_optimal for result in results),
    )
    for result, optimum in pairs:
        result.validate()
        assert result.lower_bound <= optimum <= len(result)


@every_effort
@pytest.mark.parametrize(("name", "capacity", "max_items"), HISTOGRAMS)
def test_histogram(benchmark, name, capacity, max_items, effort):
    if name.startswith("generated"):
        rows = np.transpose(np.unique(load("long tail", 10_000_000)[0], return_counts=True))
    else:
        rows = np.loadtxt(data_path(f"lengths/{name}.hist.csv"), int, delimiter=",", skiprows=1)
    counts = dict(rows.tolist())

    def call():
        return pack_histogram(counts, capacity, max_items=max_items, effort=effort)

    warmup()
    result = run_once(benchmark, call)
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    benchmark.extra_info.update(
        kind="histogram",
        workload=name,
        effort=effort,
        max_items=max_items,
        bins=result.num_bins,
        bound=result.lower_bound,
        bytes=peak,
    )
    assert sum(len(lengths) * repeats for lengths, repeats in result) == sum(counts.values())
