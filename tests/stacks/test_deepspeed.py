"""`pack_trainer` and `forward_backward` under the real DeepSpeed, on two CPU ranks."""

import importlib.util

import pytest

from tests.loopback import on_two_ranks

pytestmark = [
    pytest.mark.deepspeed,
    pytest.mark.skipif(
        importlib.util.find_spec("deepspeed") is None,
        reason="`make test-deepspeed` installs DeepSpeed",
    ),
]


@pytest.mark.parametrize("check", ["stage_2", "stage_2_with_offload", "stage_3", "own_loop"])
def test_the_untouched_weights(check):
    assert on_two_ranks("-m", "tests.stacks.on_deepspeed", check).count(f"passed {check}") == 2
