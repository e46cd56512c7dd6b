"""How the library looks to editors, type checkers and error handlers."""

import ast
import inspect
import pickle
import pydoc

import pytest
from mypy import api

import packing


@pytest.mark.parametrize("name", packing.ALGORITHMS)
def test_each_packer_is_a_plain_documented_def(name):
    (node,) = ast.parse(inspect.getsource(getattr(packing, name))).body
    assert (node.name, node.decorator_list) == (name, [])
    assert f">>> {name}(" in ast.get_docstring(node)


def test_mypy_finds_a_misspelt_option():
    calls = "packing.pack([1], 2, max_items=1)\npacking.pack([1], 2, max_item=1)"
    report = api.run(["--config-file=", "-c", f"import packing\n{calls}"])[0]
    (fault,) = (
        line for line in report.splitlines() if line.startswith("<string>:") and "error" in line
    )
    assert fault.startswith('<string>:3: error: Unexpected keyword argument "max_item"')


@pytest.mark.parametrize("kind", [packing.Packing, packing.Partition, packing.Schedule])
def test_help_shows_real_arguments(kind):
    assert "**" not in pydoc.render_doc(kind, renderer=pydoc.plaintext)


def test_every_public_name_resolves():
    assert all(hasattr(packing, name) for name in packing.__all__)


@pytest.mark.parametrize(
    ("lengths", "options", "facts"),
    [
        ([1, -2], {}, (1, "lengths", "is -2, which is negative")),
        ([1, 11], {}, (1, "lengths", "has length 11, over the capacity of 10")),
        ([1], {"align": 0}, (None, "align", "is 0")),
        ([1], {"together": [None]}, (0, "together", "is None, which cannot be a label")),
    ],
)
def test_errors_carry_their_facts(lengths, options, facts):
    with pytest.raises(packing.PackingError) as caught:
        packing.first_fit(lengths, 10, **options)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.index, error.field, error.reason) == facts
        assert str(error) == str(caught.value) != error.reason


@pytest.mark.parametrize(
    "plan",
    [
        lambda: packing.first_fit([1, 2], 4),
        lambda: packing.schedule([1, 2], 4),
        lambda: packing.pack_histogram({1: 2}, 4),
    ],
)
def test_a_stored_plan_with_a_field_missing_or_wrong_is_refused(plan):
    kind, state = type(plan()), plan().__getstate__()
    assert state["format"] == 1
    for name in state:
        for damaged in ({k: v for k, v in state.items() if k != name}, {**state, name: 0.5}):
            with pytest.raises(packing.PackingError, match=name):
                kind.__new__(kind).__setstate__(damaged)
