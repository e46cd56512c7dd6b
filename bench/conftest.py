import gc

import pytest

from packing import warmup


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow benchmark cases")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow", default=False):
        for item in items:
            if "slow" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))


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
