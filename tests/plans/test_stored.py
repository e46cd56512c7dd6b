"""What a release stored still opens. Each sample in `promises/` was written by that release."""

import itertools
import json
import pickle
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import packing
from packing._cli.main import main
from packing.torch import PackedBatchSampler, PackedCollator, loss_scale
from tests.torch.trainers.test_mixin import make_trainer

STORED = Path(__file__).parents[1] / "promises"
LENGTHS = [5, 12, 3, 7, 2, 6, 4, 1]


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


@pytest.mark.parametrize("name", ["stream-1.json", "stream-2.json"])
def test_stream_state(name):
    stored = json.loads((STORED / name).read_text())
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
    # Formats 2 and 3 add a column each, and change no other.
    source, output = tmp_path / "in.parquet", tmp_path / "out.parquet"
    pq.write_table(pa.table({"input_ids": [[1, 2], [3, 4, 5], [6]]}), source)
    assert main(["pack", str(source), "--capacity", "4", "--output", str(output)]) == 0
    written = pq.read_table(output)
    assert written.select(stored.schema.names).equals(stored)
    assert written.schema.field("seq_lengths").metadata[b"packing_format"] == b"3"
    assert written["attention_mask"].to_pylist() == [None, None]
    assert written["position_ids"].to_pylist() == [[0, 1, 2, 0], [0, 1]]


@pytest.mark.parametrize("number", [2, 3])
def test_packed_files_of_later_formats(number):
    batch = PackedCollator()(pq.read_table(STORED / f"packed-{number}.parquet").to_pylist())
    assert batch["input_ids"].tolist() == [[3, 4, 5, 6, 1, 2]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 0, 1]]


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
def test_plans_saved_and_pickled_by_0_2(name, contents):
    saved = packing.load(STORED / "plans-2" / f"{name}.json")
    pickled = pickle.loads((STORED / "plans-2.pickle").read_bytes())[name]
    assert list(saved) == list(pickled) == contents
    assert saved.metrics() == pickled.metrics()
    if name == "tree":
        assert saved.loads.tolist() == [[5], [2]]


def test_a_pickled_tree_of_format_1():
    tree = pickle.loads((STORED / "tree-1.pickle").read_bytes())
    assert (tree.tokens(), tree.tokens([0, 1])) == (7, 5)
    assert tree.layout([0, 1]).position_ids.tolist() == [0, 1, 2, 2, 3]


def test_a_plan_of_format_3():
    saved = packing.load(STORED / "plans-3.json")
    assert saved == pickle.loads((STORED / "plans-3.pickle").read_bytes())
    assert (saved.tolist(), loss_scale(saved, "sample")) == ([[[0, 1, 2]]], 1 / 2)


def test_samples_without_loss_tokens_need_format_3(tmp_path):
    for plan_with in (packing.schedule, packing.context_schedule):
        plan = plan_with([3, 4, 5], 12, ranks=1, loss_tokens=[2, 0, 4])
        plan.save(tmp_path / "plan.json")
        assert plan.__getstate__()["format"] == 3
        assert loss_scale(packing.load(tmp_path / "plan.json"), "sample") == 1 / 2
    assert packing.schedule([3, 4], 12, loss_tokens=[2, 1]).__getstate__()["format"] == 1
