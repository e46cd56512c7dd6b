import gc
import itertools

import pytest

from bench.measure import QUALITIES
from packing import warmup
from packing._comparison import duration

_ROW = "{:28}{:>10}{:>9}{:>13}{:>9}{:>11}"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow benchmark cases")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow", default=False):
        for item in items:
            if "slow" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    by_input = itertools.groupby(QUALITIES, lambda case: (case["workload"], case["items"]))
    for (workload, items), cases in by_input:
        terminalreporter.section(f"{workload}, {items:,} items", "-")
        terminalreporter.line(_ROW.format("", "bins", "gap", "utilization", "spread", "time"))
        for case in cases:
            counts = (f"{case[name]:,}" for name in ("bins", "gap"))
            shares = (f"{case[name]:.2%}" for name in ("utilization", "utilization_std"))
            terminalreporter.line(
                _ROW.format(case["method"], *counts, *shares, duration(*case["median"].values()))
            )


@pytest.fixture(scope="session", autouse=True)
def settled():
    """No case should pay for loading kernels, or for the collector's walk over torch's objects."""
    warmup()
    gc.freeze()


@pytest.fixture
def one_thread():
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
