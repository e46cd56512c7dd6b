"""Checks on a real local Ray. `test_ray.py` starts this, once, with only loopback up."""

import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packing import OversizeError, PackingError, best_fit_decreasing
from tests.loopback import local_ray
from tests.support.corpora import check_packed, make_rows

LENGTHS = np.random.default_rng(0).lognormal(3.5, 0.8, 6000).clip(1, 250).astype(int).tolist()


def blocks_of(ray, rows, size=1000):
    table = pa.Table.from_pylist(rows)
    return ray.data.from_arrow([table.slice(at, size) for at in range(0, len(rows), size)])


def leftovers_are_packed_again(ray, pack_dataset, _):
    for lengths in (LENGTHS, sorted(LENGTHS)):
        rows = make_rows(lengths)
        packed = pack_dataset(blocks_of(ray, rows), 256, task_bytes=2**21).take_all()
        check_packed(packed, rows, 256)
        assert len(packed) <= 1.001 * len(best_fit_decreasing(lengths, 256))


def a_killed_worker_loses_nothing(ray, pack_dataset, folder):
    driver, marker = os.getpid(), Path(folder) / "killed"

    class FatalCapacity:
        """Kills the first worker that begins to pack with it."""

        def __index__(self):
            if os.getpid() != driver and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return 128

    rows = make_rows(LENGTHS[:2000])
    options = {"algorithm": "fewest_bins", "progress": False, "oversize": "split"}
    packed = pack_dataset(blocks_of(ray, rows), FatalCapacity(), **options)
    check_packed(packed.take_all(), rows, 128)
    assert marker.exists()


def losses_faults_and_empty_input(ray, pack_dataset, _):
    rows = make_rows([3, 0, 99, 4])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        packed = pack_dataset(ray.data.from_items(rows), 8, oversize="drop")
        empty = pack_dataset(blocks_of(ray, rows), 2, oversize="drop")
    assert any(
        "1 rows with no tokens" in str(w.message) and "99 tokens" in str(w.message) for w in caught
    )
    check_packed(packed.take_all(), [rows[0], rows[3]], 8)
    added = ["seq_lengths", "position_ids", "attention_mask"]
    assert (empty.count(), empty.schema().names) == (0, [*rows[0], *added])
    with pytest.raises(PackingError, match="no column 'tokens'"):
        pack_dataset(blocks_of(ray, rows), 8, column="tokens")
    with pytest.raises(OversizeError, match="row 2 of 'input_ids' has length 99") as raised:
        pack_dataset(blocks_of(ray, rows, 1), 8)
    assert (raised.value.index, raised.value.length) == (2, 99)
    with pytest.raises(PackingError, match="row 1 of 'input_ids' is null"):
        pack_dataset(ray.data.from_items([{"input_ids": [1]}, {"input_ids": None}]), 8)


def blocks_whose_types_differ(ray, pack_dataset, _):
    rows = make_rows([0, 3, 4, 2, 5, 1])
    for row in rows[:3]:
        row["tags"] = []
    tables = [pa.Table.from_pylist([row]) for row in rows]
    check_packed(pack_dataset(ray.data.from_arrow(tables), 8).take_all(), rows, 8)
    tables[3] = tables[3].drop_columns(["mask"])
    with pytest.raises(PackingError, match="give all rows the same columns"):
        pack_dataset(ray.data.from_arrow(tables), 8)


def tokens_that_a_map_made_as_arrays(ray, pack_dataset, _):
    def tokenize(row):
        return {"input_ids": np.arange(1 + row["id"] % 5), "id": row["id"]}

    packed = pack_dataset(ray.data.range(20, override_num_blocks=2).map(tokenize), 6).take_all()
    assert sorted(index for row in packed for index in row["id"]) == list(range(20))
    assert all(
        list(row["input_ids"]) == [t for i in row["id"] for t in range(1 + i % 5)] for row in packed
    )


def limits_and_classes_hold_through_every_round(ray, pack_dataset, _):
    rows = make_rows(LENGTHS[:2000])
    marked = [{**row, "tiles": at % 4, "kind": at % 3} for at, row in enumerate(rows)]
    marked = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in marked]
    options = {"limits": {"tiles": ("tiles", 9)}, "classes": "kind"}
    packed = pack_dataset(blocks_of(ray, marked, 500), 256, **options).take_all()
    check_packed(packed, rows, 256)
    assert all(sum(row["tiles"]) <= 9 and len(set(row["kind"])) == 1 for row in packed)
    assert all(row["attention_mask"] is None for row in packed)


def long_files_and_then_short_ones(ray, pack_dataset, _):
    """The leftovers fill several tasks, and each needs its share of every length."""
    rng = np.random.default_rng(0)
    files = [*rng.integers(520, 900, (2, 4000)), *rng.integers(100, 480, (2, 4000))]
    tables = [
        pa.table({"input_ids": pa.ListArray.from_arrays(ends, np.ones(ends[-1], np.int8))})
        for ends in (np.append(0, lengths.cumsum()) for lengths in files)
    ]
    packed = pack_dataset(ray.data.from_arrow(tables), 1000, task_bytes=2**22, position_ids=False)
    rows = [row["seq_lengths"] for row in packed.select_columns("seq_lengths").take_all()]
    assert sorted(np.concatenate(rows)) == sorted(np.concatenate(files))
    fewest = len(best_fit_decreasing(np.concatenate(files), 1000))
    assert len(rows) <= 1.001 * fewest, len(rows) / fewest


def columns_that_some_files_leave_null(ray, pack_dataset, folder):
    rows = make_rows(LENGTHS[:400])
    for at, row in enumerate(rows):
        known = at // 100 % 2
        row["source"] = "web" if known else None
        row["meta"] = {"id": at, "score": 0.5 if known else None, "note": None}
        row["spans"] = [1, 2] if known else []
    tables = [pa.Table.from_pylist(rows[at : at + 100]) for at in range(0, 400, 100)]
    out, options = Path(folder) / "packed", {"sample_columns": ["spans"], "task_bytes": 2**17}
    pack_dataset(ray.data.from_arrow(tables), 256, **options).write_parquet(out)
    packed = pa.concat_tables(map(pq.read_table, out.iterdir())).to_pylist()
    check_packed(packed, make_rows(LENGTHS[:400]), 256)
    for name in ("source", "meta", "spans"):
        found = {n: v for row in packed for n, v in zip(row["name"], row[name], strict=True)}
        assert found == {row["name"]: row[name] for row in rows}
    mixed = ray.data.range(2, override_num_blocks=2).map(
        lambda row: {"input_ids": [1], "source": "web" if row["id"] else 7}
    )
    with pytest.raises(PackingError, match=r"types differ.*source"):
        pack_dataset(mixed, 8)


def max_errored_blocks_covers_only_the_users_steps(ray, pack_dataset, _):
    def read(block):
        assert block["name"][0].as_py() != "row 0", "a damaged file"
        return block

    rows = make_rows([1, 2, 3, 4, 99, 5])
    source = blocks_of(ray, rows, 2)
    source.context.max_errored_blocks = -1
    with pytest.raises(OversizeError, match="row 4 of 'input_ids' has length 99"):
        pack_dataset(source, 8)
    assert source.context.max_errored_blocks == -1
    damaged = source.map_batches(read, batch_size=None, batch_format="pyarrow")
    check_packed(pack_dataset(damaged, 128).take_all(), rows[2:], 128)


CHECKS = [
    long_files_and_then_short_ones,
    columns_that_some_files_leave_null,
    max_errored_blocks_covers_only_the_users_steps,
    limits_and_classes_hold_through_every_round,
    leftovers_are_packed_again,
    a_killed_worker_loses_nothing,
    losses_faults_and_empty_input,
    blocks_whose_types_differ,
    tokens_that_a_map_made_as_arrays,
]

if __name__ == "__main__":
    with local_ray() as ray:
        from packing.ray import pack_dataset

        for check in CHECKS:
            check(ray, pack_dataset, sys.argv[1])
            print(f"passed {check.__name__}", flush=True)
