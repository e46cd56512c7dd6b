"""Whole training steps, the cost model behind the projection, and `tune`."""

import time

import numpy as np
import pytest

from bench.measure import run_once
from packing import Cost, first_fit, tune
from tests.surfaces import KINDS, SPACE, make_surface, sweep

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from bench.training.model import backward, collate, make_model, make_samples, scaled_lengths  # noqa: E402
from bench.training.plans import PADDED, PLANS  # noqa: E402
from packing.torch import PackedBatchSampler  # noqa: E402
from tests.test_training_steps import measure_steps  # noqa: E402

REPEATS = {64: 16, 256: 8, 1024: 4}
PROJECTED_RANKS = (8, 32, 128, 1024)
SAMPLES_A_RANK = 32
LOOP_SPACE = {"cap": (512, 4096, 512), "threads": (1, 2, 1), "workers": (0, 2, 1)}


@pytest.mark.parametrize(
    "count", [64, *(pytest.param(n, marks=pytest.mark.slow) for n in (256, 1024))]
)
def test_steps(benchmark, count):
    scaled_lengths()  # skips here if the data is absent
    run = run_once(
        benchmark, lambda: measure_steps(count, REPEATS[count]), kind="steps", items=count
    )
    benchmark.extra_info.update(run)
    assert set(run["figures"]) == set(PLANS)


@pytest.mark.slow
def test_cost_model(benchmark, one_thread):
    lengths, capacity = scaled_lengths()
    model, samples = make_model(), make_samples(lengths)
    # From half full to full, spread over the whole file.
    bins = [
        each
        for cap in (capacity // 2, capacity)
        for each in first_fit(lengths, cap, oversize="alone")
    ]
    bins = bins[:: len(bins) // 80]

    def time_all():
        seconds = np.empty((12, len(bins)))
        for turn, at in np.ndindex(seconds.shape):
            batch = collate([samples[index] for index in bins[at]])
            start = time.perf_counter()
            backward(model, batch, 1)
            seconds[turn, at] = time.perf_counter() - start
        return seconds.min(axis=0)

    seconds = run_once(benchmark, time_all, kind="cost model")
    batches = [[lengths[index] for index in each] for each in bins]
    cost = Cost.fit(batches[::2], seconds[::2])
    predicted = np.array([cost(batch).sum() for batch in batches[1::2]])
    benchmark.extra_info.update(
        measured=seconds[1::2].tolist(),
        predicted=predicted.tolist(),
        projection={method: project(method, lengths, capacity, cost) for method in PLANS},
    )
    assert predicted.min() > 0


def project(method, lengths, capacity, cost):
    """Seconds a step for each number of ranks, with no time for planning or communication."""

    def seconds(batch):
        return cost([max(batch)] * len(batch) if method == PADDED else batch).sum()

    steps = []
    for ranks in PROJECTED_RANKS:
        if "Karmarkar" in method and ranks > 128:  # it takes minutes in Python
            break
        step = np.resize(lengths, ranks * SAMPLES_A_RANK).tolist()
        plan = PLANS[method](step, cost, capacity, ranks)
        table = [[seconds([step[index] for index in each]) for each in rank] for rank in plan]
        steps.append(float(np.max(table, axis=0).sum()))
    return steps


@pytest.mark.parametrize("kind", KINDS)
def test_tune_on_surfaces(benchmark, kind):
    surfaces = [make_surface(kind, seed) for seed in range(100, 150)]
    results = run_once(benchmark, lambda: [tune(each, SPACE, progress=False) for each in surfaces])
    sweeps = [sweep(each) for each in surfaces]
    shares = [r.best_value / max(s.values()) for r, s in zip(results, sweeps, strict=True)]
    runs = [len(r.evaluations) / len(s) for r, s in zip(results, sweeps, strict=True)]
    benchmark.extra_info.update(kind="tune", workload=kind, shares=shares, runs=runs)
    assert max(runs) <= 1 / 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_tune_on_the_real_loop(benchmark, one_thread):
    lengths = scaled_lengths()[0][:64]
    model, samples = make_model(), make_samples(lengths)

    def throughput(cap, threads, workers):
        torch.set_num_threads(threads)
        sampler = PackedBatchSampler(lengths, cap, oversize="alone")
        loader = torch.utils.data.DataLoader(
            samples, batch_sampler=sampler, collate_fn=collate, num_workers=workers
        )
        start = time.perf_counter()
        for batch in loader:
            backward(model, batch, 1)
        return sum(lengths) / (time.perf_counter() - start)

    sweeps = [sweep(throughput, LOOP_SPACE) for _ in range(6)]
    values = {setting: max(each[setting] for each in sweeps) for setting in sweeps[0]}
    measures = {
        "real loop, live": lambda **setting: max(throughput(**setting) for _ in range(3)),
        "real loop, replayed": lambda **setting: values[tuple(setting.values())],
    }
    results = run_once(
        benchmark,
        lambda: {name: tune(each, LOOP_SPACE, progress=False) for name, each in measures.items()},
    )
    changes = [abs(sweeps[0][setting] / sweeps[-1][setting] - 1) for setting in values]
    benchmark.extra_info.update(
        kind="real tuning",
        shares={
            name: values[tuple(result.best.values())] / max(values.values())
            for name, result in results.items()
        },
        runs={name: len(result.evaluations) / len(values) for name, result in results.items()},
        noise=float(np.median(changes)),
    )
    assert all(len(result.evaluations) <= len(values) / 3 for result in results.values())
