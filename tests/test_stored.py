"""What a release stored still opens. Each sample in `promises/` was written by that release."""

import importlib
import itertools
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import packing
from packing._cli.main import main
from packing.compat.nemo_rl import PackingAlgorithm
from packing.torch import PackedBatchSampler, PackedCollator, gather, loss_scale
from tests.test_promises import STORED
from tests.test_trainer import make_trainer

LENGTHS = [5, 12, 3, 7, 2, 6, 4, 1]


@pytest.fixture
def objects():
    return pickle.loads((STORED / "objects-1.pickle").read_bytes())


def joined(batches):
    return sorted(itertools.chain(*batches))


def test_pickles_of_format_1():
    split, parts, plan, patterns = pickle.loads((STORED / "plans-1.pickle").read_bytes())
    for each in (split, parts, plan):
        each.validate()
    assert split.pieces(0) == [(0, 0, 5), (1, 10, 2), (2, 0, 3)]
    assert (split.fingerprint, split.lower_bound) == ("40395e6eebbc8670", 4)
    assert (parts.tolist(), parts.costs.tolist()) == ([[0, 2, 3, 5, 6, 7], [1, 4]], [162.0, 162.0])
    assert (plan.tolist(), plan.dropped.tolist(), plan.total_loss_tokens) == (
        [[[3], [2, 6]], [[5, 7], [0, 4]]],
        [1],
        7,
    )
    assert list(patterns) == [((4, 3, 3), 20)]


def test_pickled_functions_and_classes():
    stored = pickle.loads((STORED / "functions-1.pickle").read_bytes())
    for (module, name), value in stored.items():
        assert value is getattr(importlib.import_module(module), name)


def test_pickled_values(objects):
    assert objects["cost"] == packing.Cost(24576, 1)
    assert objects["cost"]([1000]).tolist() == [25_576_000]
    assert objects["layout"].cp_indices(0).tolist() == [0, 1, 6, 7, 8, 11]
    assert objects["layout"].position_ids.tolist() == [*range(8), *range(4)]
    assert (objects["tuning"].best, objects["tuning"].evaluations[0].value) == ({"cap": 5}, 0)
    assert gather(itertools.chain(*objects["share"]), objects["share"]) == list("abcdefgh")
    assert loss_scale(objects["share"]) == 1 / 40
    assert objects["nemo algorithm"] is PackingAlgorithm.CONCATENATIVE
    assert objects["nemo"].pack([7, 5, 6]) == [[0, 1], [2]]


def test_pickled_errors(objects):
    error = objects["oversize"]
    assert (type(error), error.index, error.length) == (packing.OversizeError, 1, 11)
    assert str(error).startswith("item 1 has length 11, over the capacity of 10")
    assert type(objects["infeasible"]) is packing.InfeasibleError
    assert str(objects["bad input"]).startswith("item 0 of lengths is -1")


def test_a_pickled_stream_goes_on(objects):
    packer = objects["stream"]
    bins = objects["stream served"] + packer.add(50) + packer.add(9) + packer.flush()
    assert (joined(bins), packer.lost_tokens) == (sorted([*LENGTHS, 9]), 149)
    assert all(sum(n + n % 2 for n in each) <= 12 and len(each) <= 3 for each in bins)


def test_a_pickled_sampler_goes_on(objects):
    sampler = objects["sampler"]
    state = sampler.state_dict()
    assert list(sampler)[:2] == objects["sampler served"]
    sampler.load_state_dict(state)
    assert joined([*objects["sampler served"], *sampler]) == list(range(24))
    sampler.set_epoch(3)
    assert joined(sampler) == list(range(24))
    assert len(list(sampler.loss_scales())) == len(sampler)
    other = objects["sampler, unplanned"]
    assert (other.epoch, list(other)) == (1, other.plan[1])


def test_a_pickled_collator(objects):
    batch = objects["collator"]([{"input_ids": [1, 2, 3], "mask": [1]}])
    assert batch["input_ids"].tolist() == [[1, 2, 3, 9]]
    assert batch["mask"].tolist() == [[7, 7, 1, 7]]


def test_the_steps_of_a_pickled_streaming_dataset(objects):
    rows = {"input_ids": [[1, 2], [3, 4, 5], [6]]}
    packed = {"input_ids": [[3, 4, 5, 6], [1, 2]], "seq_lengths": [[3, 1], [2]]}
    for columns in (
        objects["dataset step"](pa.table(rows), [0, 1, 2]).to_pydict(),
        objects["dataset step, python"](rows, [0, 1, 2]),
    ):
        assert packed.items() <= columns.items()


def test_sampler_state_of_format_1():
    stored = json.loads((STORED / "sampler-1.json").read_text())
    sampler = PackedBatchSampler(LENGTHS, 12)
    sampler.load_state_dict(stored["state"])
    assert sampler.epoch == 3
    assert sorted(stored["served"] + [i for batch in sampler for i in batch]) == list(range(8))


def test_a_trainer_checkpoint_of_format_1(tmp_path):
    trainer = make_trainer(tmp_path, optim="sgd", learning_rate=0.1)
    trainer.train(str(STORED / "checkpoint-2"))
    served = [[0, 14, 19], [1, 5, 7, 10, 12]]
    assert joined(served + trainer.seen[:4]) == joined(trainer.seen[4:]) == list(range(21))
    assert trainer.state.global_step == 12
    saved = (STORED / "checkpoint-2" / "packed_sampler.json").read_text()
    assert saved == (STORED / "trainer-1.json").read_text()


def test_stream_state_of_format_1():
    stored = json.loads((STORED / "stream-1.json").read_text())
    packer = packing.StreamPacker(12, length=int)
    packer.load_state_dict(stored["state"])
    assert packer.items_seen == 8
    assert sorted(stored["served"] + [n for each in packer.flush() for n in each]) == sorted(
        LENGTHS
    )


def test_packed_file_of_format_1(tmp_path):
    stored = pq.read_table(STORED / "packed-1.parquet")
    batch = PackedCollator()(stored.to_pylist())
    assert batch["input_ids"].tolist() == [[3, 4, 5, 6, 1, 2]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 0, 1]]
    # Format 2 adds a column, and changes no other.
    source, output = tmp_path / "in.parquet", tmp_path / "out.parquet"
    pq.write_table(pa.table({"input_ids": [[1, 2], [3, 4, 5], [6]]}), source)
    assert main(["pack", str(source), "--capacity", "4", "--output", str(output)]) == 0
    written = pq.read_table(output)
    assert written.select(stored.schema.names).equals(stored)
    assert written.schema.field("seq_lengths").metadata[b"packing_format"] == b"2"
    assert written["position_ids"].to_pylist() == [[0, 1, 2, 0], [0, 1]]


def test_packed_file_of_format_2():
    batch = PackedCollator()(pq.read_table(STORED / "packed-2.parquet").to_pylist())
    assert batch["input_ids"].tolist() == [[3, 4, 5, 6, 1, 2]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 0, 1]]


@pytest.fixture
def later_objects():
    return pickle.loads((STORED / "objects-2.pickle").read_bytes())


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("limits", [[0, 4], [1], [2, 6], [3], [5], [7]]),
        ("padded", [[[3, 5], [2, 4, 7]], [[1], [0, 6]]]),
        ("tree", [[[0, 1]], [[2, 3]]]),
        ("context", [[[0, 2], [1], [4, 6]], [[3, 7], [1], [5]]]),
        ("partition", [[0, 1, 4, 7], [2, 3, 5, 6]]),
        ("patterns", [((4, 3, 3), 20)]),
    ],
)
def test_plans_saved_and_pickled_by_0_2(later_objects, name, contents):
    saved, pickled = packing.load(STORED / "plans-2" / f"{name}.json"), later_objects["plans"][name]
    assert list(saved) == list(pickled) == contents
    assert saved.metrics() == pickled.metrics()
    if name == "tree":
        assert saved.loads.tolist() == [[5], [2]]


def test_objects_pickled_by_0_2(later_objects):
    assert (later_objects["tree"].tokens(), later_objects["tree"].tokens([0, 1])) == (7, 5)
    assert later_objects["tree layout"].position_ids.tolist() == [0, 1, 2, 2, 3]
    assert later_objects["cost"]([10]).tolist() == [112]
    assert later_objects["collator"]([[1, 7, 2]])["labels"].tolist() == [
        [-100, -100, 2, -100, -100, -100]
    ]
    sampler = later_objects["sampler"]
    sampler.load_state_dict(later_objects["sampler state"])
    assert joined([later_objects["sampler served"], *sampler]) == [0, 1, 2, 3]
