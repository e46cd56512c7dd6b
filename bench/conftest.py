import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow benchmark cases")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow", default=False):
        for item in items:
            if "slow" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))
