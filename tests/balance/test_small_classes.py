"""Many small classes are balanced together, as well as each would be by itself."""

import numpy as np
import pytest

from packing import Cost, InfeasibleError, schedule

RNG = np.random.default_rng(0)
LENGTHS, CLASSES = RNG.integers(0, 600, 560), RNG.permutation(560) % 40


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objective": "total", "cost": Cost(1, 0.01), "seed": 3},
        {"max_items": 4, "align": 8, "limits": {"tiles": (LENGTHS % 4, 9)}},
        {"multiple_of": 16},
        {"min_microbatches": {label: 1 + (label == 7) for label in range(40)}},
        {"capacity": 590, "ranks": 12, "oversize": "alone", "shortfall": "empty"},
        {"ranks": 16, "shortfall": "empty", "subset": np.arange(500)},
        {"ranks": 1, "capacity": 2000, "subset": np.arange(200), "shortfall": "empty"},
    ],
    ids=lambda options: ",".join(options),
)
def test_as_good_as_each_alone(monkeypatch, options):
    options = {"capacity": 1500, "ranks": 4, "classes": CLASSES, **options}
    plan = schedule(LENGTHS, **options)
    plan.validate()
    assert plan == schedule(LENGTHS, **options)
    monkeypatch.setattr("packing._balance.schedules.MANY", 100)
    apart = schedule(LENGTHS, **options)
    assert (plan.num_microbatches, plan.lower_bound) == (apart.num_microbatches, apart.lower_bound)
    assert plan.lockstep <= apart.lockstep * 1.001


def test_a_class_with_too_few_items_is_named():
    with pytest.raises(InfeasibleError, match="the class 99 has 1 items"):
        schedule([*LENGTHS, 5], 1500, ranks=4, classes=[*CLASSES, 99])
