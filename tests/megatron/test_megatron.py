"""The real megatron-core on two CPU ranks, alone and under slime and miles."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.loopback import on_two_ranks

pytestmark = [
    pytest.mark.megatron,
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="run make test-megatron"),
]


def test_outputs_and_gradients_are_megatrons_own():
    assert on_two_ranks("-m", "tests.megatron.two_ranks").count("every check passed") == 2


@pytest.mark.parametrize("name", ["slime", "miles"])
def test_their_own_step(name):
    if f"PACKING_{name.upper()}" not in os.environ:
        pytest.skip(f"{name} is not on PyPI: set PACKING_{name.upper()} to a checkout of it")
    assert on_two_ranks("-m", "tests.megatron.in_checkout", name).count("every check passed") == 2


def test_no_transformers_is_imported():
    program = "import sys, packing.slime; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
