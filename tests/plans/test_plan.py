import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from packing import PackingError, best_fit_decreasing, first_fit

pytestmark = pytest.mark.planners


@pytest.fixture
def result():
    return best_fit_decreasing([5, 2, 8, 4], 10)


def test_it_is_a_sequence_of_bins(result):
    assert (len(result), result[0], result[-1], result[:1]) == (2, [1, 2], [0, 3], [[1, 2]])
    assert list(result) == result.tolist() == [[1, 2], [0, 3]]
    assert type(result[0][0]) is int
    with pytest.raises(IndexError, match="no bin 2"):
        result[2]
    loader = DataLoader([10, 11, 12, 13], batch_sampler=result)
    assert [batch.tolist() for batch in loader] == [[11, 12], [10, 13]]


@pytest.mark.parametrize(
    "clone", [lambda p: p, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))]
)
def test_it_is_frozen(result, clone):
    plan = clone(result)
    for name in ("indices", "offsets", "starts", "sizes", "loads", "bin_of", "dropped"):
        assert not getattr(plan, name).flags.writeable
        with pytest.raises(AttributeError, match="frozen"):
            setattr(plan, name, None)
    plan[0].clear()
    plan.tolist()[0].clear()
    assert plan.tolist() == [[1, 2], [0, 3]]
    assert plan == result
    assert hash(plan) == hash(result)


def test_equality_and_fingerprint_follow_the_plan(result):
    others = [
        first_fit([5, 2, 8, 4], 10),
        best_fit_decreasing([5, 2, 8, 3], 10),
        best_fit_decreasing([5, 2, 8, 4], 11),
    ]
    assert result not in [*others, result.tolist()[::-1]]
    assert len({plan.fingerprint for plan in [result, *others]}) == 4


def test_a_pickle_from_a_later_release_is_refused(result):
    with pytest.raises(PackingError, match=r"format 99.*upgrade"):
        result.__setstate__({**result.__getstate__(), "format": 99})


def test_utilization_counts_real_tokens():
    assert first_fit([5, 5, 5], 16, align=4).utilization == 15 / 32
    assert first_fit([13, 4, 5], 10, oversize="alone").utilization == 22 / 23
    assert first_fit([], 10).utilization == 1


def test_a_split_item_is_only_reached_through_pieces():
    split = pickle.loads(pickle.dumps(first_fit([2, 9], 7, oversize="split")))
    assert [split.pieces(0), split.pieces(-1)] == [[(0, 0, 2), (1, 7, 2)], [(1, 0, 7)]]
    assert split.bin_of.tolist() == [0, 1]
    for view in (list, lambda p: p[0], lambda p: p.tolist(), lambda p: p.restore([1, 2, 3])):
        with pytest.raises(PackingError, match=r"item 1 was split.*pieces"):
            view(split)
    assert first_fit([2, 7], 7, oversize="split").tolist() == [[0], [1]]


def test_restore_is_the_inverse():
    plan = best_fit_decreasing([9, 7, 10, 8], 10)
    assert plan.indices.tolist() == [2, 0, 3, 1]
    assert plan.restore(iter("cadb")) == list("abcd")
    rows = np.arange(8).reshape(4, 2)
    assert np.array_equal(plan.restore(rows[plan.indices]), rows)
    packed = torch.tensor([2.0, 0, 3, 1], requires_grad=True)
    (plan.restore(packed) * torch.arange(4)).sum().backward()
    assert packed.grad.tolist() == [2, 0, 3, 1]
    with pytest.raises(PackingError, match="3 values for 4"):
        plan.restore([1, 2, 3])


def test_restore_fills_in_for_dropped_items():
    plan = first_fit([3, 99, 4], 10, oversize="drop")
    with pytest.raises(PackingError, match=r"item 1 is not in the plan.*fill="):
        plan.restore([3, 4])
    assert plan.restore([3, 4], fill=None) == [3, None, 4]
    assert plan.restore(np.array([3, 4]), fill=0.5).tolist() == [3, 0.5, 4]
    assert plan.restore(np.array([3, 4], np.uint8), fill=-1).tolist() == [3, -1, 4]
    assert plan.restore(np.array([3, 4]), fill=None).tolist() == [3, None, 4]
    assert plan.restore(np.ones((2, 2), np.float32), fill=np.nan).dtype == np.float32
    assert plan.restore(torch.tensor([3, 4]), fill=0.5).tolist() == [3, 0.5, 4]
    assert plan.restore(torch.tensor([3, 4], dtype=torch.uint8), fill=-1).tolist() == [3, -1, 4]


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        ({"indices": np.array([1, 2, 0, 2])}, "missing or repeated"),
        ({"indices": np.array([2, 1, 0, 3])}, "do not ascend"),
        ({"indices": np.array([1, 2, 0, 4])}, "out of range"),
        ({"indices": np.array([0, 2, 1, 3])}, "over the capacity"),
        ({"indices": np.array([0, 2, 1, 3]), "oversize": "alone"}, "over the capacity"),
        ({"offsets": np.array([0, 2, 2, 4])}, "empty"),
        ({"offsets": np.array([0, 2, 3])}, "do not span"),
        ({"max_items": 1}, "max_items"),
        ({"labels": np.array([0, 0, 1, 2])}, "label is spread"),
    ],
)
def test_validate_finds_damage(result, damage, fault):
    result.__setstate__({**result.__getstate__(), **damage})
    with pytest.raises(PackingError, match=fault):
        result.validate()
