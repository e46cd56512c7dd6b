import pytest

from tests.loopback import on_local_ray
from tests.support.on_ray import CHECKS

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return on_local_ray("tests.support.on_ray", tmp_path_factory.mktemp("ray"))


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
def test_on_ray(output, name):
    assert f"passed {name}" in output
