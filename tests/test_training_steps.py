import json

import pytest

from tests.loopback import on_two_ranks


def measure_steps(*arguments):
    """Runs the end-to-end benchmark, and checks that every plan trains alike."""
    output = on_two_ranks("-m", "bench.training.steps", *arguments)
    run = next(json.loads(line) for line in output.splitlines() if line.startswith('{"figures'))
    for steps in zip(*run["figures"].values(), strict=True):
        for name in ("loss", "norm"):
            assert [step[name] for step in steps] == pytest.approx(
                [steps[0][name]] * len(steps), rel=1e-4
            )
    return run


def test_every_plan_gives_the_same_loss_and_gradient():
    assert len(measure_steps(24, 1, "generated")["figures"]) == 4
