import inspect
import itertools
import pickle
import re
import tracemalloc
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import packing
from packing import OversizeError, PackingError, best_fit_decreasing, first_fit

pytestmark = pytest.mark.planners

LENGTHS = [5, 2, 8, 4, 0, 100]
FORMS = {
    "tuple": tuple,
    "generator": lambda values: (value for value in values),
    "dict values": lambda values: dict(enumerate(values)).values(),
    "floats": lambda values: [float(value) for value in values],
    "mixed": lambda values: [values[0], Decimal(values[1]), *map(Fraction, values[2:])],
    "numpy scalars": lambda values: list(np.array(values, np.uint8)),
    "tensor scalars": lambda values: list(torch.tensor(values)),
    "arrow scalars": lambda values: list(pa.array(values)),
    **{
        name: lambda values, name=name: np.array(values, name)
        for name in ("i1", "u1", "i4", "u4", "i8", "u8", ">i8", "f2", "f4", "f8", "O")
    },
    "strided": lambda values: np.array(values).repeat(2)[::2],
    "reversed": lambda values: np.array(values[::-1])[::-1],
    "read-only": lambda values: np.frombuffer(np.array(values).tobytes(), np.int64),
    "masked": lambda values: np.ma.array(values),
    "tensor": lambda values: torch.tensor(values, dtype=torch.int32),
    "bfloat16": lambda values: torch.tensor(values, dtype=torch.bfloat16),
    "with gradient": lambda values: torch.tensor(values, dtype=torch.float32, requires_grad=True),
    "arrow": lambda values: pa.array([9, *values])[1:],
    "chunked": lambda values: pa.chunked_array([values[:2], values[2:]]),
    "series": lambda values: pd.Series(values, index=range(len(values), 0, -1), dtype="Int64"),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
def test_every_form_gives_the_same_plan(form):
    assert best_fit_decreasing(form(LENGTHS), 110) == best_fit_decreasing(LENGTHS, 110)


def test_ranges_and_other_scalar_types():
    expected = first_fit([1, 2, 3], 4, align=2)
    for capacity in (4.0, np.uint8(4), torch.tensor(4)):
        assert first_fit(range(1, 4), capacity, align=np.int16(2)) == expected


def test_the_plan_owns_its_data():
    lengths = np.array(LENGTHS)
    result = best_fit_decreasing(lengths, 110)
    assert lengths.tolist() == LENGTHS
    lengths[:] = 1
    assert result.loads.sum() == sum(LENGTHS)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([1, -2], "item 1 of lengths is -2, which is negative"),
        (np.array([1, -2, -3]), "item 1 of lengths is -2, which is negative"),
        ([1, 2.9], "item 1 of lengths is 2.9, which is not a whole number"),
        (np.array([1, 2.5]), "item 1 of lengths is 2.5, which is not a whole number"),
        ([1, float("inf")], "item 1 of lengths is inf"),
        ([1, None], "item 1 of lengths is None, which is missing"),
        ([1, pd.NA], "item 1 of lengths is <NA>, which is missing"),
        (pd.Series([1, None], dtype="Int64"), "which is missing"),
        (pa.array([1, None]), "item 1 of lengths is nan, which is missing"),
        (np.ma.array([1, 2], mask=[0, 1]), "item 1 of lengths is None, which is missing"),
        ([1, "2"], "item 1 of lengths is '2', which is text"),
        (np.array(["1"]), "item 0 of lengths is '1', which is text"),
        ([3, True], "item 1 of lengths is True"),
        (np.array([True]), "item 0 of lengths is True"),
        ([1, 2j], "item 1 of lengths is 2j"),
        (np.array([5], "m8[ns]"), "item 0 of lengths is '5 nanoseconds'"),
        ([1, [2, 3]], "item 1 of lengths is [2, 3], which is nested"),
        ([torch.tensor([1])], "which is nested"),
        (pa.array([[1], [2, 3]]), "which is nested"),
        (np.ones((2, 3), int), "shape (2, 3), but must be flat"),
        ([1, 2**70], "past the limit"),
        ([10**5000], "past the limit"),
        (np.array([2**63], np.uint64), "is 9223372036854775808, past the limit"),
        ([2**48] * 2**15, "past the int64 limit"),
        (range(2**49, 2**49 + 10**9), "item 0 of lengths is 562949953421312, past the limit"),
        (range(1, -2, -1), "item 2 of lengths is -1"),
        (range(10**30), "past the limit of 1,000,000,000"),
        (np.broadcast_to(1, 10**12), "past the limit of 1,000,000,000"),
        *((value, "give a list or an array") for value in (None, 7, "12", b"12", {1: 2}, {1})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_lengths(lengths, message):
    for call in (first_fit, packing.lower_bound):
        with pytest.raises(PackingError, match=re.escape(message)):
            call(lengths, 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"capacity": bad}, f"capacity is {bad!r}") for bad in (0, -1, 2.5, "8", None, True)),
        ({"capacity": 2**63}, "from 1 to 281,474,976,710,656"),
        ({"align": 0}, "align is 0"),
        ({"align": True}, "align is True"),
        ({"max_items": 0}, "max_items is 0"),
        ({"oversize": "clip"}, "oversize is 'clip'; choose from 'error'"),
        ({"algorithm": "bfd"}, "algorithm is 'bfd'; choose from 'next_fit'"),
        ({"alignment": 8}, "no option alignment (given 8); its options are oversize"),
        ({"together": range(10**9)}, "together has 1,000,000,000 values"),
        ({"together": [1]}, "together has 1 values for 2 items"),
        ({"together": [1, None]}, "item 1 of together is None"),
        ({"together": np.array([1, np.nan])}, "item 1 of together is nan"),
        ({"together": [[1], [1]]}, "item 0 of together is [1]"),
        ({"capacity": 1, "oversize": "split"}, "would make 1,099,511,627,777 pieces"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises(PackingError, match=re.escape(message)):
        packing.pack([1, 2**40], **{"capacity": 2**41, **arguments})


def calls_with_a_boolean():
    from datasets import Dataset

    from packing import datasets, ray
    from packing.compat import areal, nemo_rl, slime, verl

    rows = {"input_ids": torch.ones(2, 3), "attention_mask": torch.ones(2, 3)}
    data = type("Data", (), {"batch": rows})
    arguments = {
        packing.pack_histogram: ({1: 2}, 4),
        packing.tune: (lambda x: x, {"x": (1, 2, 1)}),
        datasets.pack_dataset: (Dataset.from_dict({"input_ids": [[1]]}), 4),
        ray.pack_dataset: (None, 4),
        areal.kk_allocate: ([1, 2], 4, 1),
        nemo_rl.get_packer: ("concatenative", 4),
        verl.rearrange_micro_batches: (rows, 4),
        verl.prepare_dynamic_batch: (data, 4),
    }
    for module in (packing, datasets, ray, areal, nemo_rl, slime, verl):
        for call in filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)):
            for name, parameter in inspect.signature(call).parameters.items():
                if str(parameter).startswith(f"{name}: bool"):
                    yield call, arguments.get(call, ([1, 2, 1], 2)), name


def test_text_is_no_boolean():
    pytest.importorskip("ray")
    calls = list(calls_with_a_boolean())
    assert len(calls) >= 20
    for call, arguments, name in calls:
        with pytest.raises(PackingError, match=f"^{name} is 'False'; give True or False"):
            call(*arguments, **{name: "False"})
    for value in (True, 1, np.True_, torch.tensor(True), False, 0, None):
        assert packing.lower_bound([3, 1], 4, padded=value) == 1 + bool(value)


MANY = range(10**7)  # 80 MB as an array
TREE = packing.PrefixTree([[1], [2], [3]])
BY_ITEM = {
    "limits": lambda given: packing.first_fit([1] * 3, 9, limits={"a": (given, 1)}),
    **{
        name: lambda given, name=name: packing.schedule([1] * 3, 9, **{name: given})
        for name in ("together", "classes", "cost", "loss_tokens", "owners", "subset")
    },
    "parents": lambda given: packing.PrefixTree.from_parents([1] * 3, given, [0] * 3),
    "shared": lambda given: packing.PrefixTree.from_parents([1] * 3, [-1] * 3, given),
    "marks": lambda given: packing.PrefixTree([[1]] * 3, marks=given),
    "layout": TREE.layout,
    "seconds": lambda given: packing.Cost.fit([[1], [2], [3]], given),
}


def refused_at_once(call, *arguments, **options):
    tracemalloc.start()
    try:
        with pytest.raises(PackingError) as caught:
            call(*arguments, **options)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    return str(caught.value)


@pytest.mark.parametrize("name", BY_ITEM)
def test_too_many_values_are_refused_before_they_are_read(name):
    for given in (MANY, np.broadcast_to(0, len(MANY)), itertools.repeat(0, len(MANY))):
        assert re.search("values for 3 items|has the index", refused_at_once(BY_ITEM[name], given))


def test_sizes_are_checked_before_anything_is_allocated():
    assert "limit of 1,000,000" in refused_at_once(packing.context_schedule, MANY, 9, ranks=2)
    assert "has the index 3" in refused_at_once(TREE.tokens, MANY)
    assert "10,000,000 values" in refused_at_once(first_fit([1], 9).restore, MANY)
    for rows in ([range(2**48 + 1)], [np.broadcast_to(np.int8(1), 2**48 + 1)], range(10**30)):
        assert re.search("past the limit|has over", refused_at_once(packing.PrefixTree, rows))


def test_padding_cannot_overflow():
    with pytest.raises(PackingError, match="aligned lengths sum to"):
        first_fit([1] * 2**15, 2**48, align=2**48)


@pytest.mark.parametrize(
    "labels",
    [
        ["b", 1, "b", "1"],
        [("x", 1), ("x", 2), ("x", 1), ("y", 1)],
        np.array([9, 3, 9, 1]),
        np.array(["z", "a", "z", "b"]),
        torch.tensor([9, 3, 9, 1]),
        list(torch.tensor([9, 3, 9, 1])),
        pd.Series(["z", "a", "z", "b"], dtype="category"),
    ],
)
def test_labels_of_any_kind(labels):
    assert first_fit([3, 6, 3, 6], 6, together=labels).tolist() == [[0, 2], [1], [3]]


def test_oversize_error_survives_a_trip_between_processes():
    with pytest.raises(OversizeError) as caught:
        first_fit([1, 11], 10)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.index, copy.length, copy.capacity) == (str(caught.value), 1, 11, 10)
