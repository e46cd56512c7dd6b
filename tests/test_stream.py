import doctest
import functools
import itertools
import json
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import checkpoint
from torchdata.stateful_dataloader import StatefulDataLoader

from packing import OversizeError, PackingError, StreamPacker, best_fit_decreasing, pack_stream
from tests.support import naive
from tests.support.strategies import problems

pytestmark = pytest.mark.planners


@given(problems(policies=("error", "alone", "drop")), st.integers(1, 12), st.integers(0, 40))
def test_every_item_once_in_time_and_through_a_resume(problem, buffer_size, pause):
    lengths, capacity, options = problem
    options.pop("together", None)
    align = options.get("align", 1)

    def run(resume):
        settings = {"length": lengths.__getitem__, "buffer_size": buffer_size, **options}
        packer, bins = StreamPacker(capacity, **settings), []
        for index in range(len(lengths)):
            if index == pause and resume:
                state = json.loads(json.dumps(packer.state_dict()))
                packer = StreamPacker(capacity, **settings)
                packer.load_state_dict(state)
            assert packer.items_seen == index
            bins += packer.add(index)
            held = [number for number, _, _ in packer.state_dict()["buffer"]]
            assert len(held) < buffer_size
            assert packer.dropped_items or index - min(held, default=index) <= 6 * buffer_size
        bins += packer.flush()
        return bins, packer.lost_tokens

    bins, lost = run(resume=False)
    assert run(resume=True) == (bins, lost)
    pieces = naive.make_pieces(lengths, capacity, options.get("oversize", "error"), align)
    assert sorted(itertools.chain(*bins)) == [piece[0][0] for piece in pieces]
    assert lost == sum(lengths) - sum(map(naive.occupied, pieces))
    for each in bins:
        assert 0 < len(each) <= options.get("max_items", len(each))
        assert len(each) == 1 or sum(naive.round_up(lengths[i], align) for i in each) <= capacity


@pytest.mark.parametrize(("low", "high"), [(1, 4096), (600, 2000), (1, 300)])
def test_close_to_offline(low, high):
    rng = random.Random(0)
    lengths = [rng.randint(low, high) for _ in range(10_000)]
    bins = list(pack_stream(lengths, 4096, length=int))
    assert len(bins) <= 1.005 * len(best_fit_decreasing(lengths, 4096))


def test_an_awkward_item_does_not_wait_for_ever():
    bins = pack_stream(itertools.chain([6], itertools.repeat(5)), 10, length=int, buffer_size=20)
    assert [6] in itertools.islice(bins, 60)


def test_a_smaller_capacity_after_a_resume():
    packer, smaller = StreamPacker(10, length=int, buffer_size=20), StreamPacker(7, length=int)
    given = [item for _ in range(20) for each in packer.add(5) for item in each]
    smaller.load_state_dict(packer.state_dict())
    assert smaller.flush() == [[5]] * (20 - len(given))


def test_a_smaller_buffer_after_a_resume():
    packer, smaller = StreamPacker(5, length=int), StreamPacker(5, length=int, buffer_size=4)
    assert not any(packer.add(5) for _ in range(99))
    smaller.load_state_dict(packer.state_dict())
    assert (len(smaller.add(5)), len(smaller.flush())) == (97, 3)


def test_an_endless_stream():
    assert next(pack_stream(itertools.repeat("abc"), 7)) == ["abc", "abc"]


def test_drops_are_reported():
    with pytest.warns(UserWarning) as caught:
        assert list(pack_stream([9, 1, 9], 5, length=int, oversize="drop")) == [[1]]
    assert str(caught[-1].message) == "2 oversize items (18 tokens) dropped"


def test_faults_lose_nothing():
    packer = StreamPacker(5, length=lambda item: item + 0)
    packer.add(4)
    state = packer.state_dict()
    for error, message, call in [
        (OversizeError, "item 1 has length 6", lambda: packer.add(6)),
        (PackingError, "the length of item 1 is -1", lambda: packer.add(-1)),
        (PackingError, "item 1 has no length", lambda: packer.add(None)),
        (PackingError, "counts its keys", lambda: StreamPacker(5).add({"input_ids": [1]})),
        (PackingError, "upgrade", lambda: packer.load_state_dict({**state, "format": 3})),
        (PackingError, "damaged", lambda: packer.load_state_dict({**state, "buffer": [1]})),
        (
            OversizeError,
            "length 9",
            lambda: packer.load_state_dict({**state, "buffer": [[0, 9, 9]]}),
        ),
        (PackingError, "buffer_size is 0", lambda: pack_stream([], 5, buffer_size=0)),
        (PackingError, "oversize is 'split'", lambda: pack_stream([], 5, oversize="split")),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert packer.state_dict() == state


def documented_dataset():
    page = (Path(__file__).parents[1] / "docs" / "corpora.md").read_text()
    examples = doctest.DocTestParser().get_examples(page)
    names = {"torch": torch, "StreamPacker": functools.partial(StreamPacker, buffer_size=5)}
    exec(next(each.source for each in examples if each.source.startswith("class Packed")), names)
    return names["Packed"]


@pytest.mark.filterwarnings("ignore:.*(fork|set_vital).*")
@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterable_dataset_resumes_at_every_bin(workers):
    # One worker gets the short samples, and ends long before the other.
    samples = [[index] * (1 if index % 2 else 5 + index % 3) for index in range(20)]
    dataset = documented_dataset()

    def make():
        context = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
        return StatefulDataLoader(dataset(samples, 12), None, num_workers=workers, **context)

    loader = make()
    for _ in range(2):
        served = []
        for each in loader:
            served += each
            resumed = make()
            resumed.load_state_dict(loader.state_dict())
            assert sorted(itertools.chain(served, *resumed)) == samples
            assert sorted(itertools.chain(*resumed)) == samples
        assert sorted(served) == samples


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_state_through_a_distributed_checkpoint(tmp_path):
    items = [{"input_ids": [n] * n, "old": torch.ones(n)} for n in (1, 2, 3)]
    saved, fresh = (StreamPacker(9, length=lambda item: len(item["old"])) for _ in range(2))
    for item in items:
        saved.add(item)
    checkpoint.save({"stream": saved}, checkpoint_id=tmp_path)
    checkpoint.load({"stream": fresh}, checkpoint_id=tmp_path)
    torch.testing.assert_close(fresh.flush(), [items])


@pytest.mark.parametrize("form", [list, torch.tensor])
def test_a_batch_of_one_is_not_one_token(form):
    tokens = form([[1, 2, 3]])
    for item, length in ((tokens, len), ({"input_ids": tokens}, lambda s: len(s["input_ids"]))):
        with pytest.raises(PackingError, match=r"shape \[1, L\]"):
            StreamPacker(4, length=length).add(item)
