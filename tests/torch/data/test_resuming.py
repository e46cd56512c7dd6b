"""The documented loop serves exactly what was left, whatever the loader."""

import inspect
import itertools
import sys

import pytest
from accelerate import Accelerator
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from packing import PackingError
from packing.torch import PackedBatchSampler, prepare_loader

LENGTHS = [3 + at % 5 for at in range(40)]
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|set_vital).*")


def make(kind=DataLoader, **options):
    sampler = PackedBatchSampler(LENGTHS, 30, loss_tokens=LENGTHS)
    return sampler, kind(range(40), batch_sampler=sampler, collate_fn=list, **options)


def loop(sampler, loader, first=0):
    for epoch in range(first, 3):
        sampler.set_epoch(epoch)
        for batch in loader:
            yield epoch, batch


WHOLE = list(loop(*make()))
EPOCH = len(WHOLE) // 3


@pytest.mark.parametrize(
    "options",
    [{}, WORKERS, {**WORKERS, "prefetch_factor": 5, "persistent_workers": True}],
    ids=["none", "workers", "persistent"],
)
def test_the_state_counts_what_the_loop_got(options):
    sampler, loader = make(**options)
    for used, _ in enumerate(loop(sampler, loader), 1):
        for from_zero in (False, True):
            resumed, again = make()
            resumed.load_state_dict(sampler.state_dict())
            assert list(loop(resumed, again, 0 if from_zero else resumed.epoch)) == WHOLE[used:]


def test_the_state_holds_after_a_break_and_a_peek():
    sampler, loader = make(**WORKERS)
    list(itertools.islice(loader, EPOCH - 2))
    resumed, loader = make(**WORKERS)
    resumed.load_state_dict(sampler.state_dict())
    next(iter(loader))
    assert list(loop(resumed, loader)) == WHOLE[EPOCH - 2 :]


@pytest.mark.parametrize(
    ("options", "used"),
    [*(({}, used) for used in (2, EPOCH, EPOCH + 2, 2 * EPOCH, 3 * EPOCH)), (WORKERS, EPOCH + 2)],
)
def test_a_stateful_loader_loads_late(options, used):
    sampler, loader = make(StatefulDataLoader, **options)
    steps = loop(sampler, loader)
    list(itertools.islice(steps, used))
    assert sampler.state_dict()["position"] == (used - 1) % EPOCH + 1
    resumed, again = make(StatefulDataLoader, **options)
    again.load_state_dict(loader.state_dict())
    assert list(loop(resumed, again, resumed.epoch)) == WHOLE[used:]


@pytest.mark.parametrize("options", [{}, WORKERS], ids=["none", "workers"])
@pytest.mark.parametrize("epochs", [1, 2])
def test_a_stateful_loader_saved_between_epochs(options, epochs):
    sampler, loader = make(StatefulDataLoader, **options)
    sampler.set_epoch(epochs - 1)
    list(loader)
    resumed, again = make(StatefulDataLoader, **options)
    again.load_state_dict(loader.state_dict())
    assert list(loop(resumed, again)) == WHOLE[epochs * EPOCH :]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_done_epochs_have_no_scales_and_leave_the_state_alone(kind):
    sampler, loader = make(kind)
    list(itertools.islice(loop(sampler, loader), EPOCH + 2))
    resumed, again = make(kind)
    holders = (sampler, resumed) if kind is DataLoader else (loader, again)
    holders[1].load_state_dict(holders[0].state_dict())
    counts = []
    for epoch in range(3):
        resumed.set_epoch(epoch)
        counts.append(len(list(zip(resumed.track(again), resumed.loss_scales(), strict=True))))
        assert epoch or resumed.state_dict() == sampler.state_dict()
    assert counts == [0, EPOCH - 2, EPOCH]
    assert list(loop(resumed, again)) == WHOLE  # once it has caught up, a loop may go back


def test_accelerate_takes_the_same_loop_and_its_own_loader_is_refused():
    accelerator, (sampler, plain) = Accelerator(cpu=True), make()
    next(iter(accelerator.prepare(plain)))
    with pytest.raises(PackingError, match=r"reads ahead.*prepare_loader"):
        sampler.state_dict()
    loader = prepare_loader(accelerator, plain)
    list(itertools.islice(loop(loader, loader), EPOCH + 2))
    resumed, again = make()
    resumed.load_state_dict(sampler.state_dict())
    with pytest.raises(PackingError, match=r"of epoch 1, but epoch 0 was set.*prepare_loader"):
        list(loop(resumed, accelerator.prepare(again), 1))
    assert list(loop(resumed, prepare_loader(accelerator, again))) == WHOLE[EPOCH + 2 :]


def test_what_cannot_be_counted_is_refused():
    sampler, loader = make(in_order=False, **WORKERS)
    next(iter(loader))
    with pytest.raises(PackingError, match="in_order=False"):
        sampler.state_dict()

    class Wrapper:
        def __iter__(self):
            yield from sampler

    loader = DataLoader(range(40), batch_sampler=Wrapper(), **WORKERS)
    next(iter(loader))
    with pytest.raises(PackingError, match=r"sampler\.track"):
        sampler.state_dict()
    next(sampler.track(loader))
    assert sampler.state_dict()["position"] == 1

    options = {"snapshot_every_n_steps": 2, **WORKERS}
    sampler, loader = make(StatefulDataLoader, **options)
    list(itertools.islice(loop(sampler, loader, 1), 3))
    resumed, again = make(StatefulDataLoader, **options)
    again.load_state_dict(loader.state_dict())
    with pytest.raises(PackingError, match="begin the loop at the saved epoch"):
        list(loop(resumed, again))
    assert list(loop(resumed, again, 1)) == WHOLE[EPOCH + 3 :]


@pytest.mark.parametrize(
    ("kind", "iterator", "name"),
    [
        (DataLoader, "_MultiProcessingDataLoaderIter", "_prefetch_factor"),
        (DataLoader, "_MultiProcessingDataLoaderIter", "_in_order"),
        (StatefulDataLoader, "_StatefulMultiProcessingDataLoaderIter", "_snapshot_interval"),
    ],
)
def test_a_loader_that_renames_its_settings_is_refused(monkeypatch, kind, iterator, name):
    module = sys.modules[kind.__module__]
    source = inspect.getsource(getattr(module, iterator)).replace(f"self.{name}", "self._renamed")
    names = dict(vars(module))
    exec(source, names)
    monkeypatch.setattr(module, iterator, names[iterator])
    assert len(list(kind(range(4), **WORKERS))) == 4
    with pytest.raises(PackingError, match=rf"reads ahead.*{name}.*num_workers=0"):
        next(iter(make(kind, **WORKERS)[1]))
    assert list(loop(*make(kind))) == WHOLE
