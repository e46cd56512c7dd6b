import io
import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from packing import InfeasibleError, PackingError, PrefixTree, first_fit
from packing.torch import PackedBatchSampler
from tests.packers.test_rules import random_case
from tests.support.strategies import problems

LENGTHS = np.random.default_rng(0).integers(1, 60, 60).tolist()
DATASET = range(len(LENGTHS))
WORKERS = {
    "no workers": {},
    "fork": {"num_workers": 2, "multiprocessing_context": "fork"},
    "persistent": {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
    "spawn": {"num_workers": 1, "multiprocessing_context": "spawn"},
}
pytestmark = [pytest.mark.planners, pytest.mark.filterwarnings("ignore:.*(fork|set_vital).*")]


def make(capacity=200, epoch=None, **options):
    sampler = PackedBatchSampler(LENGTHS, capacity, **options)
    if epoch is not None:
        sampler.set_epoch(epoch)
    return sampler


def all_ranks(ranks, *arguments, **options):
    return [
        PackedBatchSampler(*arguments, num_replicas=ranks, rank=r, **options) for r in range(ranks)
    ]


def flat(batches):
    return sorted(index for batch in batches for index in batch)


def test_len_is_exact():
    sampler = PackedBatchSampler([3] * 12, 9)
    assert len(sampler) == len(list(sampler)) == 4
    assert list(PackedBatchSampler([], 9)) == []


@settings(max_examples=settings().max_examples // 4)
@given(
    problems(policies=("error", "alone", "drop")), st.integers(1, 3), st.integers(1, 3), st.data()
)
def test_every_sample_once_through_any_resumes(problem, ranks, multiple, data):
    lengths, capacity, options = problem
    options.update(multiple_of=multiple, shortfall="empty")
    samplers = all_ranks(ranks, lengths, capacity, **options)
    kept = np.flatnonzero(samplers[0].plan.rank_of >= 0).tolist()
    for sampler in samplers:
        sampler.set_epoch(3)
        assert len(list(sampler)) == len(sampler) == len(samplers[0])
        assert len(sampler) % multiple == 0
    served = []
    for _ in range(3):
        steps = data.draw(st.integers(0, 4))
        served += [batch for each in samplers for batch in itertools.islice(each, steps)]
        state = json.loads(json.dumps(samplers[0].state_dict()))
        assert all(each.state_dict() == state for each in samplers)
        samplers = all_ranks(data.draw(st.integers(1, 3)), lengths, capacity, **options)
        for sampler in samplers:
            sampler.load_state_dict(state)
            sampler.set_epoch(3)
    rest = [list(sampler) for sampler in samplers]
    assert len({len(batches) for batches in rest}) == 1
    assert flat(served + [batch for batches in rest for batch in batches]) == kept


def test_each_epoch_is_a_new_balanced_mix_in_no_order():
    lengths = np.random.default_rng(1).lognormal(6, 1, 4000).clip(1, 4096).astype(int)
    sampler = PackedBatchSampler(lengths, 8192, num_replicas=4, rank=1)
    plans = []
    for epoch in (0, 1, 0):
        sampler.set_epoch(epoch)
        plans.append(sampler.plan)
        means = [lengths[batch].mean() for batch in sampler]
        assert abs(np.corrcoef(means, np.arange(len(means)))[0, 1]) < 0.35
        # Grouping by length shows as batches of very few and very many samples.
        counts = np.diff(sampler.plan.offsets)
        assert counts.std() < 1.3 * np.diff(first_fit(lengths, 8192).offsets).std()
        assert sampler.plan.lockstep < 1.005
    first, second = ({tuple(batch) for rank in plan for batch in rank} for plan in plans[:2])
    assert len(first & second) < 0.02 * len(first)
    assert (
        plans[0]
        == plans[2]
        != PackedBatchSampler(lengths, 8192, num_replicas=4, rank=1, seed=1).plan
    )
    assert list(make(shuffle=False)) == list(make(shuffle=False, epoch=5, seed=9))


def test_exact_resume_at_every_batch():
    expected = list(make(epoch=2))
    for position in range(len(expected) + 1):
        sampler = make(epoch=2)
        list(itertools.islice(sampler, position))
        saved = io.BytesIO()
        torch.save(sampler.state_dict(), saved)
        resumed = make()
        resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        resumed.set_epoch(2)
        assert list(pickle.loads(pickle.dumps(resumed))) == expected[position:]
        resumed.set_epoch(3)
        assert list(resumed) == list(make(epoch=3))


def test_a_repacked_rest_resumes_exactly_too():
    sampler = make()
    served = list(itertools.islice(sampler, 3))
    smaller = make(100)
    smaller.load_state_dict(sampler.state_dict())
    served += itertools.islice(smaller, 2)
    again = make(100)
    again.load_state_dict(smaller.state_dict())
    rest = list(again)
    assert rest == list(smaller)[2:]
    assert flat(served + rest) == flat(again) == list(DATASET)


def test_a_peek_loses_nothing():
    sampler = make()
    next(iter(sampler))
    sampler.set_epoch(0)
    assert flat(sampler) == flat(sampler) == list(DATASET)


@pytest.mark.parametrize("workers", WORKERS.values(), ids=list(WORKERS))
def test_track_counts_what_was_used_not_what_was_prefetched(workers):
    sampler, expected = make(), list(make())
    loader = DataLoader(DATASET, batch_sampler=sampler, collate_fn=list, **workers)
    for used, batch in enumerate(sampler.track(loader), 1):
        assert batch == expected[used - 1]
        resumed = make()
        resumed.load_state_dict(sampler.state_dict())
        assert list(resumed) == expected[used:]


@pytest.mark.parametrize(
    ("kind", "moment"),
    [
        *itertools.product(list(WORKERS)[:3], ["middle", "last batch", "after the loop"]),
        ("spawn", "middle"),
    ],
)
def test_stateful_data_loader(kind, moment):
    workers = WORKERS[kind]

    def loader_at(epoch, state=None):
        loader = StatefulDataLoader(DATASET, batch_sampler=make(), collate_fn=list, **workers)
        if state:
            loader.load_state_dict(state)
        loader.batch_sampler.set_epoch(epoch)
        return loader

    expected = list(make(epoch=1))
    used = {"middle": 3, "last batch": len(expected), "after the loop": len(expected) + 1}[moment]
    loader = loader_at(1)
    assert list(itertools.islice(loader, used)) == expected[:used]
    state = loader.state_dict()
    resumed = loader_at(1, state)
    assert list(resumed) == expected[used:]
    resumed.batch_sampler.set_epoch(2)
    assert list(resumed if moment == "middle" else loader_at(2, state)) == list(make(epoch=2))
    if "spawn" not in workers.values():
        assert list(resumed) == list(make(epoch=2))


def resumed_at(position, **options):
    sampler, resumed = make(**options), make(**options)
    list(itertools.islice(sampler, position))
    resumed.load_state_dict(sampler.state_dict())
    return resumed


def test_a_peek_that_prefetches_to_the_end_keeps_the_resume_point():
    sampler = resumed_at(len(make()) - 2)
    loader = DataLoader(DATASET, batch_sampler=sampler, collate_fn=list, **WORKERS["fork"])
    next(iter(loader))
    assert [len(list(sampler.track(loader))) for _ in range(2)] == [2, len(sampler)]


def test_passes_after_a_resumed_one_are_whole():
    whole = len(make())
    sampler = resumed_at(whole - 2)
    assert [len(list(itertools.islice(sampler, n))) for n in (2, 99)] == [2, whole]
    sampler = resumed_at(whole)
    sampler.set_epoch(0)
    assert [len(list(sampler)) for _ in range(3)][::2] == [0, whole]
    later = make(epoch=3)
    later.load_state_dict(resumed_at(whole).state_dict())
    assert later.epoch == 0


def test_an_abandoned_track_does_not_hold_the_position():
    sampler = make()
    next(sampler.track(sampler))
    assert [sampler.state_dict()["position"] for _ in sampler] == [*range(1, len(sampler) + 1)]


@pytest.mark.parametrize("kind", ["no workers", "fork"])
def test_loss_scales_follow_a_late_resume(kind):
    def make_loader():
        sampler = make(loss_tokens=LENGTHS)
        return StatefulDataLoader(LENGTHS, batch_sampler=sampler, collate_fn=sum, **WORKERS[kind])

    loader, resumed = make_loader(), make_loader()
    list(itertools.islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    for _ in range(2):
        pairs = zip(resumed, resumed.batch_sampler.loss_scales(), strict=True)
        assert all(scale == 1 / tokens for tokens, scale in pairs)


def test_loss_scales_cover_each_window():
    tokens = np.arange(len(LENGTHS)) % 7
    samplers = all_ranks(2, LENGTHS, 200, multiple_of=2, loss_tokens=tokens)
    steps = [a + b for a, b in zip(*samplers, strict=True)]
    windows = [steps[at & ~1] + steps[at | 1] for at in range(len(steps))]
    assert list(samplers[0].loss_scales()) == [2 / tokens[window].sum() for window in windows]
    scored = [np.count_nonzero(tokens[window]) for window in windows]
    assert list(samplers[1].loss_scales("sample")) == [2 / count for count in scored]
    with pytest.raises(PackingError, match="needs loss_tokens"):
        make().loss_scales()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"format": 2}, "upgrade"),
        ({"format": None}, "no format version"),
        ({"lengths": "0"}, "other lengths"),
        ({"epoch": -1}, "epoch is -1"),
        ({"served": "AAAA"}, "damaged"),
        ({"skipped": 5}, "damaged"),
    ],
)
def test_bad_state_changes_nothing(damage, message):
    sampler = make(epoch=4)
    with pytest.raises(PackingError, match=message):
        sampler.load_state_dict({**make().state_dict(), **damage})
    assert list(sampler) == list(make(epoch=4))


def test_state_for_other_lengths_is_refused():
    with pytest.raises(PackingError, match="other lengths"):
        PackedBatchSampler(LENGTHS[::-1], 200).load_state_dict(make().state_dict())


def test_ranks(monkeypatch):
    with pytest.raises(InfeasibleError):
        PackedBatchSampler([9, 9, 9], 10, num_replicas=2, rank=1)
    with pytest.raises(PackingError, match="rank is 2"):
        make(num_replicas=2, rank=2)
    with pytest.raises(PackingError, match="give rank"):
        make(num_replicas=2)
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "2")
    assert list(make()) == list(make(num_replicas=3, rank=2))


def test_a_rank_that_is_not_known_yet_is_not_guessed(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(PackingError, match="RANK is not set"):
        list(make())


@pytest.mark.parametrize(("state", "message"), [({}, "it is {}"), ({"format": 1}, "its keys are")])
def test_a_state_of_something_else_is_named(state, message):
    with pytest.raises(PackingError, match=message):
        make().load_state_dict(state)


@pytest.mark.parametrize("seed", range(40))
def test_every_rule_holds_through_a_resume_under_another_cap(seed):
    rng = random.Random(seed)
    case = random_case(rng, 40, policies=["error"])

    def samplers(capacity, ranks):
        options = {"num_replicas": ranks, "shortfall": "empty", **case.options}
        return [PackedBatchSampler(case.planned, capacity, rank=r, **options) for r in range(ranks)]

    first = samplers(case.capacity, 2)
    steps = list(itertools.islice(zip(*first, strict=True), len(first[0]) // 2))
    case.capacity += 3
    second = samplers(case.capacity, 3)
    for each in second:
        each.load_state_dict(first[0].state_dict())
    steps += zip(*pickle.loads(pickle.dumps(second)), strict=True)
    assert sorted(i for step in steps for each in step for i in each) == [*range(len(case.lengths))]
    for step in steps:
        assert all(case.rules.fits([(i, 0, case.lengths[i]) for i in each]) for each in step)
        assert len({case.rules.class_of([i]) for each in step for i in each}) <= 1


def test_classes_are_interleaved():
    sampler = PackedBatchSampler([5] * 400, 10, classes=np.arange(400) // 200)
    order = np.array([batch[0] // 200 for batch in sampler])
    assert 70 < np.count_nonzero(np.diff(order)) < 130


@pytest.mark.parametrize("kind", ["padded", "tree"])
def test_epochs_mix_under_other_loads(kind):
    rng = np.random.default_rng(0)
    lengths = rng.integers(60, 200, 800)
    leaders = np.arange(800) // 4 * 4
    own = leaders == np.arange(800)
    tree = PrefixTree.from_parents(lengths, np.where(own, -1, leaders), np.where(own, 0, 50))
    sampler = PackedBatchSampler(tree if kind == "tree" else lengths, 2000, padded=kind == "padded")
    first = list(sampler)
    sampler.set_epoch(1)
    assert len({*map(tuple, first)} & {*map(tuple, sampler)}) < len(first) / 5
    means = [lengths[batch].mean() for batch in first]
    assert abs(np.corrcoef(means, range(len(means)))[0, 1]) < 0.4
