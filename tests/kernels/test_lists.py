"""Python lists, in and out of the kernels."""

import enum
import gc
import sys
import threading

import numpy as np
import pytest

from packing import PackingError, best_fit_decreasing, first_fit, schedule
from packing._kernels.bins import group, group_any
from tests.conftest import jitted_only

pytestmark = [pytest.mark.uncompiled, pytest.mark.planners]

LENGTHS = np.random.default_rng(0).integers(0, 100, 300).tolist()


class Small(enum.IntEnum):
    SEVEN = 7


def outcome(packer, lengths):
    try:
        return packer(lengths, 100).tolist()
    except PackingError as error:
        return str(error)


@pytest.mark.parametrize("packer", [best_fit_decreasing, first_fit])
@pytest.mark.parametrize(
    "odd", [True, Small.SEVEN, np.int8(7), 7.0, 7.5, -1, 101, 2**63, -(2**70), None, "7", [7]]
)
@pytest.mark.parametrize("at", [0, 150, 300])
def test_an_odd_item_is_read_as_in_a_tuple(packer, odd, at):
    lengths = [*LENGTHS[:at], odd, *LENGTHS[at:]]
    assert outcome(packer, lengths) == outcome(packer, tuple(lengths))


@pytest.mark.parametrize("count", [0, 1, 31, 32, 300, pytest.param(600_000, marks=jitted_only)])
def test_lists_are_the_arrays(count):
    lengths = np.random.default_rng(count).integers(0, 100, count)
    plan = best_fit_decreasing(lengths.tolist(), 100)
    assert plan == best_fit_decreasing(lengths, 100)
    bins = plan.tolist()
    assert bins == list(plan)
    assert [index for each in bins for index in each] == plan.indices.tolist()
    assert list(map(len, bins)) == np.diff(plan.offsets).tolist()


def test_lists_are_the_callers_own_and_nothing_leaks():
    plan = schedule(LENGTHS, 100, ranks=4)
    first = plan.tolist()
    index = max(max(each) for rank in first for each in rank)
    references = sys.getrefcount(index)
    for _ in range(50):
        plan.tolist()[0][0].clear()
    assert sys.getrefcount(index) == references
    assert plan.tolist() == first


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_the_collector_is_left_as_it_was(switch):
    switch()
    try:
        first_fit(LENGTHS, 100).tolist()
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()


@jitted_only
def test_a_list_that_another_thread_changes():
    lengths, done = [1000] * 600_000, threading.Event()

    def change():
        while not done.wait(0.001):
            del lengths[200_000:]
            done.wait(0.001)
            lengths.extend(range(1000, 401_000))

    thread = threading.Thread(target=change)
    thread.start()
    try:
        for _ in range(20):
            plan = first_fit(lengths, 2**20)
            plan.validate()
            assert plan.loads.sum() >= 1000 * len(plan.indices) >= 1000 * 200_000
    finally:
        done.set()
        thread.join()


@jitted_only
@pytest.mark.parametrize("bins", [16_384, 17_408, 17_409, 200_000])
def test_grouping_in_two_steps(bins):
    bin_of = np.random.default_rng(0).integers(bins, size=140_000, dtype=np.uint32)
    for function in (group, group_any):
        indices, offsets = np.empty(len(bin_of), np.int64), np.empty(bins + 1, np.int64)
        function(bin_of, indices, offsets)
        assert (indices == bin_of.argsort(kind="stable")).all()
        assert (np.diff(offsets) == np.bincount(bin_of, minlength=bins)).all()
