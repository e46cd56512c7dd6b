import base64
import functools
import gzip
import json
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packing import PackingError
from packing._cli.main import main
from packing._cli.reading import read_file
from packing._files import written_whole
from tests.support.corpora import check_packed, make_rows

pytestmark = pytest.mark.planners

ROWS = make_rows([5, 0, 9, 30, 2, 7] * 5)
COMMAND = [
    "pack",
    "in.parquet",
    "--capacity",
    "16",
    "--oversize",
    "split",
    "--output",
    "out.parquet",
]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs nameless files and limits")


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.Table.from_pylist(ROWS), "in.parquet", row_group_size=7)


def test_a_corpus_is_packed(capsys):
    assert main([*COMMAND, "--json", "--column", "1"]) == 0
    packed = pq.read_table("out.parquet").to_pylist()
    check_packed(packed, ROWS, 16)
    report = json.loads(capsys.readouterr().out)
    assert (report["num_bins"], report["empty_rows"]) == (len(packed), 5)


@pytest.mark.parametrize(("column", "flags"), [("tokens", []), ("Ids", ["--column", "ids"])])
def test_output_finds_columns_and_unzips_as_reading_does(column, flags, tmp_path):
    pq.write_table(pa.table({"id": [7, 8], column: [[1, 2], [3]]}), "in.parquet")
    source, output = tmp_path / "in.parquet", tmp_path / "out.parquet"
    source.write_bytes(gzip.compress(source.read_bytes()))
    output.touch(0o600)
    mode = output.stat().st_mode
    assert main([*COMMAND, *flags]) == 0
    assert pq.read_table(output)[column].to_pylist() == [[1, 2, 3]]
    assert output.stat().st_mode == mode


def test_no_rows():
    pq.write_table(pa.Table.from_pylist(ROWS).slice(0, 0), "in.parquet")
    assert main(COMMAND) == 0
    added = ["seq_lengths", "position_ids", "attention_mask"]
    assert pq.read_schema("out.parquet").names == [*ROWS[0], *added]


@pytest.mark.parametrize(
    ("columns", "bins"),
    [
        ({"input_ids": [[1] * 6, [1] * 7, [1] * 4], "labels": [[0], [0], [0]]}, [[1], [0, 2]]),
        ({"Length": [6.0, 7.0, 4.0], "id": [1, 2, 3]}, [[1], [0, 2]]),
        ({"input_ids": [[1] * 6], "length": [6], "count": [9]}, [[0]]),
        ({"length": [5], "count": [4]}, [{"lengths": [5, 5], "repeats": 2}]),
    ],
)
def test_lengths_are_read(columns, bins, capsys):
    pd.DataFrame(columns).rename(index=lambda row: 7 * row + row**2).to_parquet(
        "in.parquet", index=True
    )
    assert main(["pack", "in.parquet", "--capacity", "10", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bins"] == bins


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"input_ids": [[1], None]}, "", "row 1: the length 'null' is missing"),
        ({"length": [1, 99]}, "", "in.parquet, row 1: item 1 has length 99"),
        ({"count": [2, 1]}, "", "pass --column with one of: 'count'"),
        ({"messages": [[{"role": "user"}]]}, "", "holds records, not tokens"),
        ({"input_ids": [[1] * 11]}, "--output out.parquet", "set --oversize to"),
        ({"input_ids": [[1]]}, "--output=", "not a file"),
        ({"a": [1], "b": [2]}, "", "pass --column with one of: 'a', 'b'"),
        ({"length": [1]}, "--output out.parquet", "in.parquet: no column holds token lists"),
        ({"input_ids": [[1]]}, "--output in.parquet", "is the input"),
    ],
)
def test_faults(columns, flags, message, capsys, tmp_path):
    pq.write_table(pa.table(columns), "in.parquet")
    assert main(["pack", "in.parquet", "--capacity", "10", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.parquet"]


def test_a_file_cut_short(tmp_path, capsys):
    path = tmp_path / "in.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    for command in (COMMAND, COMMAND[:4]):
        assert main(command) == 1
        assert "in.parquet" in capsys.readouterr().err


def test_a_type_that_arrow_does_not_have(capsys):
    table = pa.table({"length": [1]})
    schema = table.schema.serialize().to_pybytes()
    wider = schema.replace((64).to_bytes(4, "little"), (128).to_bytes(4, "little"))
    with pq.ParquetWriter("in.parquet", table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(wider)})
    for command in (COMMAND, COMMAND[:4]):
        assert main(command) == 1
        assert "more than 64 bits" in capsys.readouterr().err


@linux_only
@pytest.mark.parametrize(
    "trouble",
    [
        "setrlimit(RLIMIT_FSIZE, (1000, 1000))",
        "pq.ParquetWriter.write_batch = lambda *_: setrlimit(RLIMIT_FSIZE, (9, 9))",
        "pq.ParquetWriter.close = lambda _: os.kill(os.getpid(), 9)",
    ],
    ids=["full while reading", "full while writing", "killed"],
)
def test_output_is_whole_or_absent(trouble, tmp_path):
    (tmp_path / "out.parquet").write_text("earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code = (
        "import os, sys, pyarrow.parquet as pq; from packing._cli.main import main; "
        "from resource import RLIMIT_FSIZE, setrlimit; "
        f"{trouble}; sys.exit(main({COMMAND}))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode in (1, -9)
    assert "Traceback" not in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_whole_files_without_nameless_ones(tmp_path, monkeypatch):
    monkeypatch.delattr("os.O_TMPFILE", raising=False)
    with pytest.raises(KeyError), written_whole("a"):
        raise KeyError
    with written_whole("b") as file:
        file.write(b"all")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "in.parquet"]
    assert (tmp_path / "b").read_bytes() == b"all"


def write_shards(table):
    Path("data/more").mkdir(parents=True)
    pq.write_table(table[:11], "data/a.parquet")
    pq.write_table(table[11:], "data/more/b.parquet")
    Path("data/_SUCCESS").touch()
    return "data"


def write_saved(table):
    datasets.Dataset(table).save_to_disk("data", num_shards=2)
    datasets.load_from_disk("data").map(lambda row: {"other": 1})  # leaves a cache file there
    return "data"


def write_arrow(table, new=pa.ipc.new_file):
    with new("data.arrow", table.schema) as writer:
        writer.write_table(table, 7)
    return "data.arrow"


def write_views(table):
    lists = table["input_ids"].combine_chunks()
    order = list(range(len(lists)))[::-1]
    views = pa.ListViewArray.from_arrays(lists.offsets[:-1], lists.value_lengths(), lists.values)
    return write_arrow(table.set_column(0, "input_ids", views).take(order), pa.ipc.new_stream)


@pytest.mark.parametrize("write", [write_shards, write_saved, write_arrow, write_views])
def test_folders_and_arrow_files(write, capsys):
    path = write(pa.Table.from_pylist(ROWS))
    assert sorted(read_file(path).lengths) == sorted(len(row["input_ids"]) for row in ROWS)
    assert read_file(path, share_prefixes=True).tree.tokens() == 265
    assert main(["pack", path, *COMMAND[2:]]) == 0
    check_packed(pq.read_table("out.parquet").to_pylist(), ROWS, 16)


def test_folders_that_are_not_one_table():
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk("splits")
    with pytest.raises(PackingError, match="name the folder of one: 'train'"):
        read_file("splits")
    write_shards(pa.Table.from_pylist(ROWS))
    pq.write_table(pa.table({"other": [1]}), "data/c.parquet")
    with pytest.raises(PackingError, match=r"c\.parquet has no column 'input_ids'"):
        read_file("data")


def test_narrow_dictionaries_that_differ_by_row_group():
    def part(first):
        names = pa.array([f"name {first + at}" for at in range(100)])
        kinds = pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), names)
        return pa.table({"input_ids": [[first + at] for at in range(100)], "kind": kinds})

    with pq.ParquetWriter("in.parquet", part(0).schema) as writer:
        for first in (0, 100, 200):
            writer.write_table(part(first))
    assert len(set(read_file("in.parquet", together="kind").labels)) == 300
    assert main(COMMAND) == 0
    rows = pq.read_table("out.parquet").to_pylist()
    assert all(row["kind"] == [f"name {token}" for token in row["input_ids"]] for row in rows)


def test_names_of_classes_limits_and_classes_under_output():
    kind = datasets.ClassLabel(names=["no", "yes"])
    rows = datasets.Dataset.from_dict(
        {"input_ids": [[1]] * 6, "kind": [0, 1] * 3, "tiles": [2] * 6}
    )
    rows.cast_column("kind", kind).to_parquet("in.parquet")
    assert main([*COMMAND, "--classes", "kind", "--limit", "tiles=4"]) == 0
    packed = datasets.Dataset.from_parquet("out.parquet", cache_dir="cache")
    assert packed.features["kind"] == datasets.List(kind)
    assert sorted(packed["kind"]) == [[0], [0, 0], [1], [1, 1]]


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "parquet", "npy"])
def test_labels_follow_one_rule_in_every_format(suffix):
    def saved(labels):
        frame, path = pd.DataFrame({"length": [3, 4, 5], "group": labels}), f"labels.{suffix}"
        {
            "csv": frame.to_csv,
            "json": frame.to_json,
            "jsonl": functools.partial(frame.to_json, orient="records", lines=True),
            "parquet": frame.to_parquet,
            "npy": functools.partial(np.save, arr=frame.to_numpy()),
        }[suffix](path)
        return read_file(path, together="2" if suffix == "npy" else "group")

    assert saved([1, 1.0, 2.5]).labels == ["1", "1", "2.5"]
    with pytest.raises(PackingError, match="the label for --together is missing"):
        saved([1, None, 2])
