import pytest
import torch

from packing import InfeasibleError, PackingError, tune
from tests.support.surfaces import KINDS, SPACE, make_surface, sweep

pytestmark = pytest.mark.planners


@pytest.mark.parametrize("kind", KINDS)
def test_near_a_full_sweep_on_a_third_of_its_runs(kind):
    for seed in range(10):
        measure, calls = make_surface(kind, seed), []
        values = sweep(measure)

        def counted(measure=measure, calls=calls, **setting):
            calls.append(tuple(setting.values()))
            return measure(**setting)

        result = tune(counted, SPACE, progress=False)
        assert len(set(calls)) == len(calls) == len(result.evaluations) <= len(values) / 3
        assert set(calls) <= set(values)
        assert measure(**result.best) == result.best_value >= 0.98 * max(values.values())


def test_the_budget_holds_and_progress_shows(capsys):
    result = tune(make_surface("one hill", 0), SPACE, budget=7)
    assert len(result.evaluations) == 7
    assert "7/7" in capsys.readouterr().err


def test_small_and_fractional_grids():
    assert tune(lambda a: 1, {"a": (3, 3, 1)}).best == {"a": 3}
    assert tune(lambda a, b: a, {"a": (0, 0.3, 0.1), "b": (5, 6, 4)}).best == {"a": 0.3, "b": 5}
    assert tune(lambda a: -abs(a - 10**6), {"a": (0, 10**9, 1)}).best == {"a": 10**6}


@pytest.mark.parametrize(
    "run_out",
    [
        lambda: bytearray(2**60),
        lambda: torch.empty(2**58),
        lambda: (_ for _ in ()).throw(torch.OutOfMemoryError()),
    ],
)
def test_running_out_of_memory_is_not_the_end(run_out):
    result = tune(lambda cap: cap if cap <= 5 else run_out(), {"cap": (1, 60, 1)})
    assert result.best == {"cap": 5}
    assert all((value is None) == (setting["cap"] > 5) for setting, value in result.evaluations)
    with pytest.raises(InfeasibleError, match="no feasible setting"):
        tune(lambda cap: -torch.inf if cap <= 5 else run_out(), {"cap": (1, 60, 1)})


@pytest.mark.parametrize("failure", [0.0, -float("inf")])
def test_a_loop_that_catches_its_own_failures(failure):
    result = tune(lambda cap: cap if cap <= 4 else failure, {"cap": (1, 30, 1)}, progress=False)
    assert result.best == {"cap": 4}


def test_another_error_comes_with_the_history():
    values = iter([1.0, 2.0, 3.0])
    with pytest.raises(KeyError) as caught:
        tune(lambda cap: next(values, None) or {}["bug"], {"cap": (1, 60, 1)})
    assert [value for _, value in caught.value.evaluations] == [1, 2, 3]


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        ({}, 1, "give a"),
        ({"cap": (5, 4, 1)}, 1, "empty"),
        ({"cap": (1, 4, 0)}, 1, "step above 0"),
        ({"cap": (1, 4)}, 1, "three numbers"),
        ({"cap": (1, 10**400, 1)}, 1, "three numbers"),
        ({"cap": (1e15, 1e15 + 20, 1.0)}, 1, "distinct"),
        ({"cap": (1, 4, 1)}, torch.ones(2), "return a number"),
        ({"cap": (1, 4, 1)}, None, "measure returned None"),
        ({"cap": (1, 4, 1)}, float("nan"), "measure returned nan"),
    ],
)
def test_bad_input(space, value, message):
    with pytest.raises(PackingError, match=message):
        tune(lambda cap: value, space)
