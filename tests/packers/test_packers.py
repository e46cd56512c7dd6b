"""The greedy packers against the oracle."""

import random

import numpy as np
import pytest
from hypothesis import given

import packing
from packing import ALGORITHMS, InfeasibleError, OversizeError, PackingError
from tests.conftest import jitted_only
from tests.support import naive
from tests.support.strategies import problems

pytestmark = [pytest.mark.uncompiled, pytest.mark.planners, pytest.mark.versions]

GREEDY = [name for name in ALGORITHMS if "_fit" in name]
every_packer = pytest.mark.parametrize("packer", ALGORITHMS.values(), ids=list(ALGORITHMS))


def all_pieces(result):
    return [result.pieces(b) for b in range(len(result))]


def contents(result):
    return [[size for _, _, size in entries] for entries in all_pieces(result)]


@pytest.mark.parametrize("name", GREEDY)
@given(problems())
def test_same_bins_as_the_textbook(name, problem):
    lengths, capacity, options = problem
    result = ALGORITHMS[name](lengths, capacity, **options)
    expected = naive.pack(name, lengths, capacity, **options)
    assert all_pieces(result) == expected
    assert result.loads.tolist() == [naive.occupied(b, options.get("align", 1)) for b in expected]
    assert result.lost_tokens == sum(lengths) - sum(map(naive.occupied, expected))
    first_bins = {i: b for b, entries in enumerate(expected) for i, at, _ in entries if at == 0}
    assert result.bin_of.tolist() == [first_bins.get(i, -1) for i in range(len(lengths))]
    result.validate()


@pytest.mark.parametrize("name", GREEDY)
@pytest.mark.parametrize("capacity", [12, 100, 5000, 2**40])
@pytest.mark.parametrize("max_items", [None, 3])
def test_deep_trees_and_heaps(name, capacity, max_items):
    rng = random.Random(capacity)
    lengths = [rng.randint(0, capacity // rng.choice([1, 1, 3])) for _ in range(300)]
    for order in (lengths, sorted(lengths)):
        result = ALGORITHMS[name](order, capacity, max_items=max_items)
        assert all_pieces(result) == naive.pack(name, order, capacity, max_items=max_items)


@pytest.mark.parametrize("name", GREEDY)
def test_the_short_cut_and_the_general_steps_agree(name):
    lengths = np.random.default_rng(0).integers(0, 2000, 400)
    plain, general = (ALGORITHMS[name](lengths, 2000, oversize=each) for each in ("error", "drop"))
    assert plain == general


@every_packer
@pytest.mark.parametrize("options", [{}, {"oversize": "drop"}])
@pytest.mark.parametrize("count", [40, pytest.param(20_000, marks=jitted_only)])
def test_a_result_does_not_hold_the_callers_array(packer, options, count):
    lengths = np.random.default_rng(0).integers(1, 2000, count)
    result, total = packer(lengths, 2000, **options), lengths.sum()
    lengths[:] = 0
    assert result.loads.sum() == total


@given(problems(max_size=9, max_pieces=9))
def test_the_bound_lies_between_the_token_total_and_the_optimum(problem):
    lengths, capacity, options = problem
    bound = packing.lower_bound(lengths, capacity, **options)
    result = packing.first_fit(lengths, capacity, **options)
    assert bound == result.lower_bound
    assert -(-int(np.minimum(result.loads, capacity).sum()) // capacity) <= bound
    assert bound <= naive.optimum(lengths, capacity, **options)


@pytest.mark.parametrize(
    ("lengths", "capacity", "options", "bound"),
    [
        ([6] * 5, 10, {}, 5),
        ([4] * 9, 11, {}, 5),
        ([8, 8, 3, 3, 3, 3], 10, {}, 4),
        ([1] * 7, 10, {"max_items": 2}, 4),
        ([1] * 7, 10, {"max_items": 3, "together": "a a b b c c d".split()}, 3),  # noqa: SIM905
        ([0, 0], 10, {}, 1),
        ([], 10, {}, 0),
    ],
)
def test_the_bound_goes_past_the_token_total(lengths, capacity, options, bound):
    assert packing.lower_bound(lengths, capacity, **options) == bound


@every_packer
def test_options_on_small_cases(packer):
    assert len(packer([6] * 5, 10)) == 5
    assert len(packer([5, 5, 5], 16, align=4)) == 2
    assert contents(packer([13, 4, 5], 10, oversize="alone")) == [[13], [4, 5]]
    assert len(packer([12, 15], 10, oversize="alone")) == 2
    assert len(packer([12, 0], 10, oversize="alone")) == 2
    assert contents(packer([23], 7, oversize="split")) == [[7], [7], [7], [2]]
    assert contents(packer([21], 7, oversize="split")) == [[7], [7], [7]]
    assert contents(packer([17], 20, oversize="split", align=8)) == [[16], [1]]
    truncated = packer([11, 2], 5, oversize="truncate")
    assert (contents(truncated), truncated.lost_tokens) == ([[5], [2]], 6)
    dropped = packer([6, 2, 6], 10, oversize="drop", together=["a", "b", "a"])
    assert (dropped.tolist(), dropped.dropped.tolist(), dropped.lost_tokens) == ([[1]], [0, 2], 12)
    assert packer([0, 0, 0], 1).tolist() == [[0, 1, 2]]
    assert packer([0, 0], 3, align=4).tolist() == [[0, 1]]
    assert packer([], 1).tolist() == packer([5], 1, oversize="drop").tolist() == []
    assert len(packer([2**40, 2**39, 2**39, 1], 2**40)) == 3


@every_packer
def test_refusals(packer):
    with pytest.raises(OversizeError, match=r"item 1 has length 17, which occupies 24") as caught:
        packer([1, 17], 20, align=8)
    assert (caught.value.index, caught.value.length, caught.value.capacity) == (1, 17, 20)
    with pytest.raises(OversizeError, match=r"item 1 and the 1 that go together with it total 12"):
        packer([1, 6, 6], 10, together=[7, 3, 3])
    with pytest.raises(OversizeError, match="align no larger"):
        packer([1], 4, align=8, oversize="split")
    with pytest.raises(InfeasibleError, match="item 1 is one of 2 that go together"):
        packer([1, 1, 1], 10, together=[0, 1, 1], max_items=1)
    for policy in ("split", "truncate"):
        with pytest.raises(PackingError, match="together cannot be combined"):
            packer([1], 10, together=[0], oversize=policy)


@pytest.mark.parametrize("capacity", [15, 16, 17])
def test_best_fit_decreasing_at_any_capacity(capacity):
    result = packing.best_fit_decreasing([8, 7, 5, 4, 3, 3], capacity)
    assert contents(result) == [[8, 7], [5, 4, 3, 3]]


@pytest.mark.parametrize(("name", "mate"), [("first_fit", 6), ("best_fit", 8), ("worst_fit", 5)])
def test_names_are_true(name, mate):
    assert [mate, 2] in contents(packing.pack([6, 8, 5, 2], 10, algorithm=name))


def test_sorting_can_lose():
    lengths = [4, 3, 3, 4, 3, 3]
    assert len(packing.first_fit(lengths, 10)) == 2
    assert len(packing.best_fit_decreasing(lengths, 10)) == 3
