"""`fewest_bins` and `pack_histogram`."""

import os
import pickle
import random
import signal
import subprocess
import sys
import time
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packing
from packing import OversizeError, PackingError, fewest_bins, pack_histogram
from packing._core.lazy import imported
from packing._core.problem import Cap, Problem
from packing._packers.fewest import recipes
from packing._packers.fewest.diving import Best, dive
from packing._packers.fewest.stock import Recipe, as_recipe, fill_exactly, fit_decreasing, tally
from tests.conftest import jitted_only
from tests.support import naive
from tests.support.strategies import problems

pytestmark = [pytest.mark.uncompiled, pytest.mark.planners]

every_effort = pytest.mark.parametrize("effort", ["fast", "thorough"])


@st.composite
def tight_problems(draw, max_size):
    """Two to five items per bin, where greedy packers go wrong."""
    capacity = draw(st.sampled_from([17, 40, 100, 2**40]))
    count = draw(st.integers(2, max_size))
    rng = draw(st.randoms(use_true_random=True))
    lengths = [rng.randint(capacity // 6, capacity * 11 // 20) for _ in range(count)]
    lengths += [0] * draw(st.integers(0, 1))
    options = draw(st.sampled_from([{}, {"max_items": 3}, {"max_items": 4, "oversize": "alone"}]))
    if "oversize" in options:
        options = {
            **options,
            "together": [min(i, i ^ 1) if i % 6 < 2 else i for i in range(len(lengths))],
        }
    return lengths, capacity, options


def planted(bins, capacity, seed):
    """Triples that fill `bins` bins exactly."""
    rng = random.Random(seed)
    lengths = []
    for _ in range(bins):
        first = rng.randint(capacity * 38 // 100, capacity * 49 // 100)
        second = rng.randint(capacity // 4, (capacity - first) // 2)
        lengths += [first, second, capacity - first - second]
    return rng.sample(lengths, len(lengths))


@every_effort
@given(problems(max_size=9, max_pieces=9) | tight_problems(8))
def test_against_brute_force(effort, problem):
    lengths, capacity, options = problem
    result = fewest_bins(lengths, capacity, effort=effort, **options)
    result.validate()
    optimum = naive.optimum(lengths, capacity, **options)
    assert packing.lower_bound(lengths, capacity, **options) <= result.lower_bound <= optimum
    assert len(result) == optimum


@settings(max_examples=settings().max_examples // 4)
@given(problems() | tight_problems(40))
def test_never_worse_than_a_greedy_packer(problem):
    lengths, capacity, options = problem
    result = fewest_bins(lengths, capacity, **options)
    result.validate()
    for name in packing.ALGORITHMS.keys() - {"fewest_bins"}:
        assert len(result) <= len(naive.pack(name, lengths, capacity, **options))
    assert pickle.loads(pickle.dumps(result)).lower_bound == result.lower_bound


@given(tight_problems(8), st.booleans())
def test_the_lp_alone_proves_and_reaches_the_optimum(problem, weighted):
    lengths, capacity, options = problem
    if capacity > 100:
        lengths, capacity = [length >> 33 for length in lengths], 128
    max_items = options.get("max_items", len(lengths))
    weights = np.arange(len(lengths)) % 2 + 1 if weighted else None
    stock = stock_of(lengths, capacity, Cap(max_items, weights))
    best = Best(singles(stock), 0, lambda bins, bound: None)
    dive(stock, best, lambda rest, enough: singles(rest))
    check_recipe(stock, best.recipe)
    # An item of weight two is an item with an empty companion.
    labels = [*range(len(lengths)), *range(1, len(lengths) * weighted, 2)]
    padded = lengths + [0] * (len(labels) - len(lengths))
    optimum = naive.optimum(padded, capacity, max_items=max_items, together=labels)
    assert optimum - 1 <= best.bound <= optimum <= best.bins <= optimum + 1


def stock_of(lengths, capacity, cap):
    return tally(Problem(sizes=np.array(lengths), capacity=capacity, caps=(cap,)))[0]


def singles(stock):
    return +Recipe({((kind, 1),): count for kind, count in enumerate(stock.counts.tolist())})


def check_recipe(stock, recipe):
    used = np.zeros_like(stock.counts)
    for pattern, repeats in recipe.items():
        kinds, copies = np.array(pattern).T
        used[kinds] += copies * repeats
        assert copies @ stock.sizes[kinds] <= stock.capacity
        assert all(copies @ cap.listed(len(stock))[kinds] <= cap.limit for cap in stock.caps)
    assert used.tolist() == stock.counts.tolist()


histograms = st.dictionaries(st.integers(0, 40), st.integers(0, 30), max_size=8)


@given(histograms, st.sampled_from([40, 57, 1000]), st.sampled_from([1, 2, 3, 7, 999]))
def test_the_histogram_kernels(counts, capacity, max_items):
    lengths = [1, *(length for length in Counter(counts).elements() if length)]
    stock = stock_of(lengths, capacity, Cap(max_items))
    check_recipe(stock, as_recipe(fill_exactly(stock, 1)))
    check_recipe(stock, fit_decreasing(stock))
    if max_items == 999:
        loads = Counter()
        for pattern, repeats in fit_decreasing(stock).items():
            loads[sum(stock.sizes[kind] * copies for kind, copies in pattern)] += repeats
        assert loads == Counter(packing.best_fit_decreasing(lengths, capacity).loads.tolist())


def check_patterns(result, counts, capacity, align=1, max_items=None):
    served = Counter()
    for lengths, repeats in result:
        assert repeats > 0
        assert 0 < len(lengths) <= (max_items or len(lengths))
        assert sum(naive.round_up(length, align) for length in lengths) <= capacity
        for length in lengths:
            served[length] += repeats
    assert served == +Counter(counts)
    assert result.lower_bound <= result.num_bins == sum(repeats for _, repeats in result)


@every_effort
@settings(max_examples=settings().max_examples // 4)
@given(histograms, st.integers(40, 70), st.sampled_from([1, 2, 8]), st.none() | st.integers(1, 4))
def test_histograms_pack_like_their_items(effort, counts, capacity, align, max_items):
    options = {"align": align, "max_items": max_items}
    result = pack_histogram(counts, capacity, effort=effort, **options)
    check_patterns(result, counts, capacity, **options)
    listed = packing.best_fit_decreasing(Counter(counts).elements(), capacity, **options)
    assert result.num_bins <= len(listed)
    assert pickle.loads(pickle.dumps(result)) == result


@jitted_only
@every_effort
@pytest.mark.parametrize("options", [{}, {"align": 4}, {"max_items": 3}])
def test_a_trillion_items_are_never_listed(effort, options):
    rng = random.Random(0)
    counts = {length: rng.randint(1, 10**10) for length in range(100)}
    packing.warmup()
    tracemalloc.start()
    result = pack_histogram(counts, 128, effort=effort, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    check_patterns(result, counts, 128, **options)
    assert peak < 2**26
    if effort == "thorough":
        assert result.num_bins <= result.lower_bound * (1 + 1e-8)


@jitted_only
def test_a_histogram_too_large_for_the_lp(monkeypatch):
    monkeypatch.setattr(recipes, "_LATE_SLICES", 1)
    lengths = np.random.default_rng(0).integers(8000, 14_000, 200_000)
    counts = Counter(lengths.tolist())
    result = pack_histogram(counts, 32_768, effort="thorough")
    check_patterns(result, counts, 32_768)
    assert result.num_bins < len(packing.best_fit_decreasing(lengths, 32_768))


@jitted_only
def test_fast_meets_the_token_bound_where_sorting_does_not():
    lengths = np.random.default_rng(5).integers(512, 4097, 40_000)
    result = fewest_bins(lengths, 32_768)
    result.validate()
    assert len(result) == -(-lengths.sum() // 32_768)
    assert len(result) < len(packing.best_fit_decreasing(lengths, 32_768))


@jitted_only
def test_thorough_finds_a_planted_optimum_and_reports_on_the_way():
    steps = []
    result = fewest_bins(
        planted(60, 1000, 0), 1000, effort="thorough", progress=lambda *step: steps.append(step)
    )
    assert (len(result), result.is_optimal, steps[-1]) == (60, True, (60, 60))


def test_sorting_can_lose_but_the_search_does_not(capsys):
    assert len(fewest_bins([4, 3, 3, 4, 3, 3], 10, progress=True)) == 2
    assert "2 bins, lower bound 2" in capsys.readouterr().err


@jitted_only
def test_the_same_plan_in_another_process():
    lengths = planted(100, 5000, 1)
    code = f"import packing; print(packing.fewest_bins({lengths}, 5000).fingerprint)"
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.strip() == fewest_bins(lengths, 5000).fingerprint


@jitted_only
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_is_a_keyboard_interrupt():
    code = f"""
import packing, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
packing.warmup()
try:
    while True:
        packing.fewest_bins(
            {planted(300, 10**4, 2)}, 10**4, effort="thorough",
            progress=lambda *_: print("searching", flush=True),
        )
except KeyboardInterrupt:
    print("interrupted")
"""
    process = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)
    process.stdout.readline()
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=120)[0].endswith("interrupted\n")


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ({3: -1}, {}, "the count of length 3 is -1"),
        ({3: 1.5}, {}, "the count of length 3 is 1.5"),
        ({-3: 1}, {}, "a length in counts is -3"),
        ({"3": 1}, {}, "a length in counts is '3'"),
        ([3, 4], {}, "give a mapping"),
        ({3: 2**48, 4: 1}, {}, "past the limit"),
        ({3: 1}, {"effort": "max"}, "effort is 'max'; choose from 'fast', 'thorough'"),
        ({3: 1}, {"max_items": 0}, "max_items is 0"),
    ],
)
def test_bad_histograms(counts, options, message):
    with pytest.raises(PackingError, match=message):
        pack_histogram(counts, 10, **options)


def test_oversize_lengths_and_unknown_efforts():
    with pytest.raises(OversizeError, match="2 items of length 9, which occupies 12") as caught:
        pack_histogram({1: 1, 9: 2}, 10, align=4)
    assert (caught.value.length, caught.value.capacity) == (9, 10)
    assert pack_histogram({11: 0}, 10).num_bins == 0
    with pytest.raises(PackingError, match="effort is 'max'"):
        fewest_bins([], 10, effort="max")


@jitted_only
def test_the_callers_own_solver_may_have_other_threads():
    code = f"""
import highspy, packing
packing.fewest_bins({planted(20, 1000, 0)}, 999, effort="thorough")
solver = highspy.Highs()
solver.setOptionValue("threads", 4)
solver.addVar(0, 1)
assert solver.run() == highspy.HighsStatus.kOk
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ctrl_c_while_the_solver_loads(tmp_path, monkeypatch):
    (tmp_path / "cut_short.py").write_text("raise ImportError from KeyboardInterrupt()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        imported("cut_short")
