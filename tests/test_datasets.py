import re
import subprocess
import sys
import warnings

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict, concatenate_datasets
from hypothesis import given, settings
from hypothesis import strategies as st

from packing import ALGORITHMS, OversizeError, PackingError, best_fit_decreasing
from packing._arrow import tables
from packing.datasets import pack_dataset
from tests.support.corpora import check_packed, make_rows
from tests.support.models import tiny_model

LENGTHS = np.random.default_rng(0).integers(1, 30, 50).tolist()
ROWS = make_rows(LENGTHS)
TABLE = pa.Table.from_pylist(ROWS)
VIEWS = {
    "plain": lambda data: data,
    "sliced": lambda data: data.select(range(7, 40)),
    "shuffled": lambda data: data.shuffle(seed=0).select(range(30)),
    "filtered": lambda data: data.filter(lambda row: len(row["input_ids"]) % 2),
    "chunked": lambda data: concatenate_datasets([data.select(range(a, a + 9)) for a in (30, 2)]),
    "large lists": lambda data: data.cast_column(
        "input_ids", datasets.LargeList(datasets.Value("int32"))
    ),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=list(VIEWS))
@pytest.mark.parametrize("on_disk", [False, True])
def test_every_token_once(view, on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_BATCH_BYTES", 2000)
    data = Dataset(TABLE)
    if on_disk:
        monkeypatch.setattr("packing.datasets._MOST_IN_MEMORY", 0)
        data.save_to_disk(tmp_path)
        data = Dataset.load_from_disk(tmp_path)
    data = view(data)
    packed = pack_dataset(data, 64)
    check_packed(packed, data.to_list(), 64)
    assert len(packed) == len(best_fit_decreasing(map(len, data["input_ids"]), 64))
    assert bool(packed.cache_files) == on_disk


@settings(max_examples=settings().max_examples // 4)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=20),
    st.sampled_from(list(ALGORITHMS)),
    st.integers(1, 7),
)
@pytest.mark.filterwarnings("ignore:.*no tokens")
def test_splitting_loses_nothing(lengths, algorithm, chunk):
    rows = make_rows([3, *lengths])
    table = pa.Table.from_batches(pa.Table.from_pylist(rows).to_batches(chunk)).slice(1)
    packed = pack_dataset(
        Dataset(table), 16, oversize="split", algorithm=algorithm, align=2, progress=False
    )
    check_packed(packed, rows[1:], 16)


def test_fixed_size_and_nested_lists():
    pairs = pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2))
    top = [[[1], [2, 2]], [[3], []], [[5], None]]
    packed = pack_dataset(
        Dataset(pa.table({"input_ids": pairs, "top": top}).slice(1)), 4, position_ids=False
    )
    assert packed.to_list() == [
        {"input_ids": [3, 4, 5, 6], "top": top[1] + top[2], "seq_lengths": [2, 2]}
    ]


def test_past_two_to_the_31_tokens():
    row = np.arange(2**20).astype(np.int8)
    chunk = pa.ListArray.from_arrays([0, len(row) - 1, len(row)], row)
    packed = tables.PackedTable(
        pa.table({"input_ids": pa.chunked_array([chunk] * 2049)}), tables.Request(2**20)
    )
    tokens = 0
    for batch in packed.batches():
        values = batch["input_ids"].values.to_numpy().reshape(-1, len(row))
        assert (values.sum(axis=1, dtype=np.int8) == row.sum(dtype=np.int8)).all()
        assert np.array_equal(np.sort(values[-1], kind="stable"), np.sort(row, kind="stable"))
        tokens += values.size
    assert tokens == 2049 * 2**20 > 2**31


def test_empty_input_keeps_its_schema():
    features = pack_dataset(Dataset(TABLE), 64).features
    assert pack_dataset(Dataset(TABLE).select([]), 64).features == features
    with pytest.warns(UserWarning, match="2 rows with no tokens"):
        packed = pack_dataset(Dataset(pa.Table.from_pylist(make_rows([0, 0]), TABLE.schema)), 64)
    assert (len(packed), packed.features) == (0, features)
    untyped = pack_dataset(Dataset.from_dict({"input_ids": []}), 64)
    assert untyped.column_names == ["input_ids", "seq_lengths", "position_ids", "attention_mask"]
    no_tools = Dataset.from_dict({"input_ids": [[1], [2]], "tools": [[], []]})
    assert pack_dataset(no_tools, 64)["tools"] == [[[], []]]


def test_splits_features_and_formats_stay():
    data = Dataset.from_dict({"input_ids": [[1], [2]], "kind": [1, 0], "box": [[1, 2], [3, 4, 5]]})
    data = data.cast_column("kind", ClassLabel(names=["no", "yes"])).with_format("torch")
    packed = pack_dataset(DatasetDict(train=data, test=data.select([1])), 4, sample_columns=["box"])
    assert packed["train"].features["kind"].feature.names == ["no", "yes"]
    assert torch.equal(packed["train"][0]["seq_lengths"], torch.tensor([1, 1]))
    assert packed["test"].with_format(None)[0]["box"] == [[3, 4, 5]]


def test_a_transform_is_refused_and_string_views_are_kept():
    with pytest.raises(PackingError, match="has a transform"):
        pack_dataset(Dataset(TABLE).with_transform(dict), 64)
    table = pa.table({"input_ids": [[1], [2]], "name": pa.array(["a", "b"], pa.string_view())})
    assert pack_dataset(Dataset(table), 4)["name"] == [["a", "b"]]


def test_options():
    data = Dataset.from_dict({"input_ids": [[1] * 3, [2] * 9, [3] * 3, [4]], "pair": list("abca")})
    with pytest.warns(UserWarning, match="9 tokens; 1 rows dropped"):
        packed = pack_dataset(data, 4, oversize="drop", together="pair")
    assert packed["pair"] == [["a", "a"], ["c"]]
    with pytest.warns(UserWarning, match="5 tokens"):
        assert pack_dataset(data, 4, oversize="truncate")[0]["input_ids"] == [2] * 4
    with pytest.raises(OversizeError, match="row 0 of 'input_ids' has length 9"):
        pack_dataset(data.select([1, 0]), 4)
    with pytest.raises(OversizeError, match="in split 'test', row 1"):
        pack_dataset(DatasetDict(test=data), 4)


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("typed", [True, False])
def test_iterable_datasets(typed):
    stream = Dataset(TABLE).to_iterable_dataset(num_shards=2)
    packed = pack_dataset(stream if typed else stream.map(lambda row: row), 64, buffer_size=20)
    check_packed(packed, ROWS, 64)
    check_packed(torch.utils.data.DataLoader(packed, batch_size=None, num_workers=2), ROWS, 64)
    with pytest.raises(PackingError, match=f"row {LENGTHS.index(29)} of"):
        list(pack_dataset(stream, 28, buffer_size=4))
    with pytest.raises(PackingError, match="a stream cannot promise"):
        pack_dataset(stream, 64, together="name")


def python_stream(rows, features=None):
    return datasets.IterableDataset.from_generator(lambda: iter(rows), features)


@pytest.mark.parametrize("typed", [True, False])
def test_python_rows_whose_inferred_types_differ(typed):
    columns = {"input_ids": [[1], [], [2, 3]], "url": [None, "a", "b"], "reward": [0, 1, 0.5]}
    features = Dataset.from_dict(columns).features if typed else None
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    with pytest.warns(UserWarning, match="in rows 0 to 2, 1 rows with no tokens"):
        (packed,) = pack_dataset(python_stream(rows, features), 4)
    assert [packed[name] for name in columns] == [[1, 2, 3], [None, "b"], [0, 0.5]]
    rows = [rows[0], {**rows[2], "input_ids": None}]
    with pytest.raises(PackingError, match="row 1 of 'input_ids' is null"):
        list(pack_dataset(python_stream(rows, features), 4, buffer_size=1))


@pytest.mark.parametrize("source", [python_stream(ROWS), Dataset(TABLE).to_iterable_dataset(2)])
def test_a_stream_resumes_at_every_row(source):
    packed, served = pack_dataset(source, 64, buffer_size=20), []
    for row in packed:
        served.append(row)
        resumed = pack_dataset(source, 64, buffer_size=20)
        resumed.load_state_dict(packed.state_dict())
        check_packed([*served, *resumed], ROWS, 64)


def test_a_stream_reports_every_loss():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        stream = python_stream([{"input_ids": [1] * 9}, {"input_ids": [2]}] * 5)
        assert len(list(pack_dataset(stream, 4, oversize="drop", buffer_size=2))) == 5
    assert sum("cost 9 tokens" in str(each.message) for each in caught) == 5


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"tokens": [[1]]}, "there is no column 'input_ids'; the columns are ['tokens']"),
        ({"input_ids": ["a"]}, "holds string, not lists"),
        ({"input_ids": [None]}, "row 0 of 'input_ids' is null"),
        ({"input_ids": [[1], None]}, "row 1 of 'input_ids' is null"),
        ({"input_ids": [[1], [2, None]]}, "row 1 of 'input_ids' is null or holds a null"),
        ({"input_ids": [[1], [2]], "labels": [[1], None]}, "row 1 of 'labels' is null"),
        (
            {"input_ids": [[1], [2]], "labels": [[1], [1, 2]]},
            "row 1 has 2 values in 'labels' and 1",
        ),
        ({"input_ids": [[1]], "seq_lengths": [[1]]}, "packed already"),
    ],
)
def test_bad_rows(columns, message):
    with pytest.raises(PackingError, match=re.escape(message)):
        pack_dataset(Dataset.from_dict(columns), 8)


@pytest.mark.parametrize("extra", ["datasets", "ray", "torch"])
def test_a_missing_extra_says_what_to_install(extra):
    code = f"import sys; sys.modules[{extra!r}] = None; import packing.{extra}"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert f"pip install 'rl-packing[{extra}]'" in errors


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_sft_trainer_keeps_the_samples_apart(attention, tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    samples = [np.random.default_rng(n).integers(3, 50, n).tolist() for n in (9, 5, 7, 2, 12)]
    model = tiny_model(attention=attention)
    total = sum(
        model(*[torch.tensor([s])], labels=torch.tensor([s])).loss.item() * (len(s) - 1)
        for s in samples
    )
    words = models.WordLevel({str(index): index for index in range(50)}, unk_token="0")
    trainer = SFTTrainer(
        model,
        SFTConfig(
            tmp_path,
            packing=False,
            max_length=None,
            use_cpu=True,
            bf16=False,
            max_steps=1,
            report_to="none",
        ),
        train_dataset=pack_dataset(Dataset.from_dict({"input_ids": samples}), 20),
        processing_class=PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(words), pad_token="0", eos_token="2"
        ),
    )
    expected = total / sum(len(sample) - 1 for sample in samples)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("column", ["input_ids", "tokens"])
def test_a_batch_of_one_is_not_one_token(column):
    rows = datasets.Dataset.from_dict({column: [[[1, 2, 3]], [[4, 5, 6]]]})
    for each in (rows, rows.to_iterable_dataset()):
        with pytest.raises(PackingError, match="lists of lists"):
            list(pack_dataset(each, 4, column=column))


@pytest.mark.parametrize("file", [None, "mapped.arrow"])
def test_a_map_that_ran_anew_is_packed_anew(tmp_path, file):
    def mapped(label):
        rows = datasets.Dataset.from_dict({"input_ids": [[1]]})
        options = {"cache_file_name": file and str(tmp_path / file), "load_from_cache_file": False}
        return rows.map(lambda _: {"weights": [label]}, new_fingerprint="same", **options)

    for label in (1, 2):
        rows = mapped(label)
        for each in (rows, rows, datasets.concatenate_datasets([rows, rows])):
            packed = pack_dataset(each, 4, cache_dir=tmp_path)
            assert packed[0]["weights"] == [label] * len(each)
    assert len(list(tmp_path.glob("cache-*"))) == 4


@pytest.mark.parametrize("streaming", [False, True])
def test_limits_and_classes_by_column(streaming):
    rows = [
        {**row, "tiles": at % 4, "kind": "ab"[at % 3 % 2]}
        for at, row in enumerate(make_rows([3] * 30))
    ]
    dataset = datasets.Dataset.from_list(rows).shuffle(0)
    dataset = dataset.to_iterable_dataset() if streaming else dataset
    options = {"limits": {"tiles": ("tiles", 5)}, "classes": "kind", "progress": False}
    packed = list(pack_dataset(dataset, 12, **options))
    check_packed(packed, make_rows([3] * 30), 12)
    assert all(sum(row["tiles"]) <= 5 and len(set(row["kind"])) == 1 for row in packed)


def test_faults_in_a_limit_name_their_row():
    rows = {
        "input_ids": [[], [1], [2]],
        "over": [0, 1, 9],
        "minus": [0, 1, -1],
        "null": [0, 1, None],
    }
    dataset = datasets.Dataset.from_dict(rows)
    for amounts, message in [
        ("over", "row 2 of 'input_ids' has 9 of 'tiles', over its cap of 5"),
        ("minus", "item 2 of the limit 'tiles' is -1"),
        ("null", "row 2 of 'null' is null"),
        ("absent", "there is no column 'absent'"),
        ([1, 2], "has 2 values for 3 items"),
    ]:
        with pytest.raises(PackingError, match=message):
            pack_dataset(dataset, 5, limits={"tiles": (amounts, 5)})
    with pytest.raises(PackingError, match="classes has no order to follow in a stream"):
        pack_dataset(dataset.to_iterable_dataset(), 5, classes=[1, 2, 3])
