"""Files as tokenizers, pandas and RL trainers save them, in every format that can hold them."""

import gzip
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packing import MAX_ITEMS, PrefixTree, schedule
from packing._cli.main import main
from tests.support.corpora import check_packed, make_rows

NESTING = ["jsonl", "records.json", "lists.json", "pandas.json", "parquet", "arrow"]
TABLES = [*NESTING, "csv"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(rows, kind, stem="in"):
    path = Path(f"{stem}.{kind}")
    if kind == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif kind == "records.json":
        path.write_text(json.dumps(rows, indent=1))
    elif kind == "lists.json":
        path.write_text(json.dumps({name: [row[name] for row in rows] for name in rows[0]}))
    elif kind == "pandas.json":
        pd.DataFrame(rows).to_json(path)
    elif kind == "csv":
        pd.DataFrame(rows).to_csv(path, index=False)
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    else:
        table = pa.Table.from_pylist(rows)
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table, 2)
    return path


@pytest.fixture
def report(capsys):
    def report(command):
        status = main([*command.split(), "--json"])
        output, errors = capsys.readouterr()
        assert status == 0, errors
        return json.loads(output)

    return report


@pytest.fixture
def lengths(report):
    def lengths(words):
        flags = "--capacity 99999 --algorithm next_fit --oversize split"
        pieces = report(f"pack {words} {flags}")["pieces"]
        return [stop - start for each in pieces for _, start, stop in each]

    return lengths


@pytest.fixture
def fault(capsys):
    def fault(command):
        status = main([*command.split(), "--capacity", "99"])
        output, errors = capsys.readouterr()
        assert (status, output, errors.count("\n")) == (1, "", 1)
        return errors

    return fault


def padded(tokens="input_ids", mask="attention_mask", kind=int):
    pairs = [([0, 0, 1, 2], "0011"), ([1, 2, 3, 0], "1110"), ([1, 2, 3, 4], "1111")]
    return [{tokens: ids, mask: [kind(int(bit)) for bit in bits]} for ids, bits in pairs]


@pytest.mark.parametrize("kind", NESTING)
@pytest.mark.parametrize(
    "rows",
    [
        padded(),
        padded(kind=bool),
        padded("output", kind=float),
        padded("chosen_input_ids", "chosen_attention_mask"),
        [{"id": "a", "encoded": row} for row in padded()],
    ],
)
def test_padding_is_no_token(kind, rows, lengths, report):
    path = save(rows, kind)
    flags = "--column encoded.input_ids" * ("encoded" in rows[0])
    flags += "--column output" * ("output" in rows[0])
    assert lengths(f"{path} {flags}") == [2, 3, 4]
    assert report(f"pack {path} {flags} --capacity 4 --share-prefixes")["saved_tokens"] == 5


@pytest.mark.parametrize("kind", TABLES)
def test_a_length_beside_a_mask(kind, lengths):
    rows = [{**row, "length": sum(row["attention_mask"])} for row in padded()]
    assert lengths(save(rows, kind)) == [2, 3, 4]
    assert lengths(save([{**row, "length": 4} for row in rows], kind)) == [2, 3, 4]


@pytest.mark.parametrize("kind", NESTING)
def test_one_mask_over_two_lists(kind, lengths, fault):
    rows = [{"prompts": [0, 5], "responses": [6, 7, 0], "attention_mask": [0, 1, 1, 1, 0]}] * 2
    path = save(rows, kind)
    assert "each list that the mask covers" in fault(f"pack {path} --column responses")
    assert lengths(f"{path} --column prompts --column responses") == [3, 3]


@pytest.mark.parametrize("kind", NESTING)
def test_a_mask_of_text(kind, fault):
    assert "flat list of 0 and 1" in fault(f"pack {save(padded(kind=str), kind)}")


def test_a_mask_in_some_rows(lengths, fault):
    bare = [{"input_ids": [1]}] * 30
    assert lengths(save(padded() + bare, "jsonl"))[:4] == [2, 3, 4, 1]
    assert "line 31: has an attention_mask" in fault(f"pack {save(bare + padded(), 'jsonl')}")


@pytest.mark.parametrize("kind", NESTING)
def test_padding_is_not_written(kind, report):
    rows = [{**row, "labels": row["input_ids"], "id": at} for at, row in enumerate(padded())]
    report(f"pack {save(rows, kind)} --capacity 9 --algorithm next_fit --output out.parquet")
    (row,) = pq.read_table("out.parquet").to_pylist()
    assert row["input_ids"] == [1, 2, 1, 2, 3, 1, 2, 3, 4]
    assert row["attention_mask"] is None  # under one of ones, the samples would see each other
    assert row["labels"] == [-100, 2, -100, 2, 3, -100, 2, 3, 4]
    assert (row["seq_lengths"], row["id"]) == ([2, 3, 4], [0, 1, 2])


def test_padding_in_lists_of_a_fixed_size(lengths, report):
    fixed = pa.schema(dict.fromkeys(padded()[0], pa.list_(pa.int32(), 4)))
    pq.write_table(pa.Table.from_pylist(padded(), fixed), "in.parquet")
    assert lengths("in.parquet") == [2, 3, 4]
    report("pack in.parquet --capacity 9 --algorithm next_fit --output out.parquet")
    assert pq.read_table("out.parquet")["seq_lengths"].to_pylist() == [[2, 3, 4]]


SERIES = pd.Series([512, 7, 1200])


@pytest.mark.parametrize(
    ("frame", "index", "flags"),
    [
        (SERIES, False, ""),
        (SERIES, False, "--skip 1"),
        (SERIES, True, ""),
        (SERIES.rename_axis("index"), True, ""),
        (SERIES.set_axis(["a", "b", "c"]).rename_axis("uid"), True, "--column 0"),
        (pd.DataFrame(zip("abc", SERIES, strict=True)), False, "--column 2"),
        (pd.DataFrame(zip([4, 4, 9], SERIES, strict=True)), False, "--column 2"),
    ],
)
def test_the_header_of_pandas_is_no_sample(frame, index, flags, lengths):
    frame.to_csv("in.csv", index=index)
    assert lengths(f"in.csv {flags}") == [512, 7, 1200]


def test_a_first_zero_can_be_kept(report, lengths):
    Path("in.txt").write_text("0\n5\n")
    assert "pass --skip 0" in report("pack in.txt --capacity 9")["read"][-1]
    assert lengths("in.txt --skip 0") == [0, 5]
    Path("in.txt").write_text("0,1\n1,5\n2,6\n")
    assert lengths("in.txt --column 2 --skip 0") == [1, 5, 6]


@pytest.mark.parametrize("kind", NESTING)
@pytest.mark.parametrize("count", [1, 3])
def test_nested_fields(kind, count, lengths, fault, report):
    rows = [
        {"created": 9, "usage": {"total_tokens": 5 + at, "of": {"user": "ab"[at % 2], "n": 1}}}
        for at in range(count)
    ]
    path = save(rows, kind)
    assert "'usage.total_tokens'" in fault(f"pack {path}")
    assert lengths(f"{path} --column usage.total_tokens --column usage.of.n") == [6, 7, 8][:count]
    flags = "--capacity 99 --column usage.total_tokens --classes usage.of.user"
    assert report(f"pack {path} {flags}")["num_bins"] == min(count, 2)


def test_a_list_in_a_nested_object(lengths):
    Path("in.json").write_text('{"run": {"name": "a", "sizes": [5, 6]}}')
    assert lengths("in.json --column run.sizes --lists lengths") == [5, 6]


@pytest.mark.parametrize("kind", NESTING)
@pytest.mark.parametrize("name", ["output", "output_tokens", "lengths"])
def test_lists_that_may_be_lengths(kind, name, lengths, fault):
    path = save([{"prompt": "a", name: [310, 95, 4410]}, {"prompt": "b", name: [7]}], kind)
    path = f"{path} --column output" if name == "output" else path
    for flags in ("", "--share-prefixes", "--output out.parquet"):
        assert "--lists count" in fault(f"pack {path} {flags}")
    assert lengths(f"{path} --lists lengths") == [310, 95, 4410, 7]
    assert lengths(f"{path} --lists count") == [3, 1]


@pytest.mark.parametrize("text", ["[[512],[1200]]", "[512]\n[1200]\n"])
def test_bare_lists(text, lengths, fault, report):
    Path("in.json").write_text(text)
    for flags in ("", "--output out.parquet"):
        assert "--lists count" in fault(f"pack in.json {flags}")
    assert lengths("in.json --lists lengths") == [512, 1200]
    assert lengths("in.json --lists count") == [1, 1]
    report("pack in.json --capacity 2 --lists count --output out.parquet")
    assert pq.read_table("out.parquet")["input_ids"].to_pylist() == [[512, 1200]]


@pytest.mark.parametrize("name", ["input_ids", "prompt_token_ids", "tokens"])
def test_names_that_tell_tokens(name, lengths):
    assert lengths(save([{name: [310, 95]}] * 2, "jsonl")) == [2, 2]


def test_what_does_not_tell_tokens(fault):
    rows = [{"uid": "a", "input": 9, "output": [310, 95], "attention_mask": [1, 1, 1]}] * 2
    for flags in ("", "--column input --share-prefixes --group-column uid"):
        assert "--lists count" in fault(f"pack {save(rows, 'jsonl')} {flags} --column output")


def test_a_limit_on_lists(fault, report):
    path = save([{"length": 1, "tiles": [4, 6]}] * 2, "jsonl")
    assert "--lists count" in fault(f"pack {path} --limit tiles=3")
    assert report(f"pack {path} --capacity 9 --limit tiles=3 --lists count")["num_bins"] == 2


def rollouts():
    """Steps of unequal size, whose groups are numbered anew in each."""
    rng = np.random.default_rng(0)
    return [
        [
            {"uid": f"g{uid}", "prompt_len": int(prompt), "response_length": int(response)}
            for uid, prompt in enumerate(rng.integers(5, 30, groups))
            for response in rng.integers(1, 60, 3)
        ]
        for groups in (4, 2, 3)
    ]


def check_steps(found, steps, shares):
    def planned(rows):
        tokens = [
            [int(row["uid"][1:])] * row["prompt_len"] + [100 + at] * row["response_length"]
            for at, row in enumerate(rows)
        ]
        return PrefixTree(tokens) if shares else list(map(len, tokens))

    plans = [schedule(planned(rows), 150, ranks=2) for rows in steps]
    assert found["steps"] == len(steps)
    for name in ("num_microbatches", "utilization", "lockstep"):
        mean = np.mean([getattr(plan, name) for plan in plans])
        assert found["results"][0][name] == pytest.approx(mean)


SIZE = "--capacity 150 --ranks 2 --column prompt_len --column response_length"
SHARING = "--share-prefixes --group-column uid"


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("sharing", ["", SHARING])
def test_steps_and_groups(kind, sharing, report):
    steps = rollouts()
    files = " ".join(str(save(rows, kind, at)) for at, rows in enumerate(steps))
    check_steps(report(f"size {files} {SIZE} {sharing}"), steps, sharing)
    for name, flags in (("step", ""), ("round", "--step-column round")):
        numbered = [
            (at, {name: step, **row}) for step in range(3) for at, row in enumerate(steps[step])
        ]
        mixed = [row for _, row in sorted(numbered, key=lambda pair: pair[0])]
        files = f"{save(mixed[:10], kind, 'a')} {save(mixed[10:], kind, 'b')}"
        check_steps(report(f"size {files} {SIZE} {sharing} {flags}"), steps, sharing)


def test_a_step_size_mixes_no_steps(report, fault):
    steps = rollouts()
    rows = [{"step": at, **row} for at, rows in enumerate(steps) for row in rows]
    command = f"size {save(rows, 'csv')} {SIZE}"
    check_steps(report(f"{command} --step-size 9"), [steps[0][:9], steps[2]], False)
    assert "--step-column none" in fault(f"{command} --step-size 13")
    mixed = report(f"{command} --step-size 13 --step-column none")
    check_steps(mixed, [rows[:13], rows[13:26]], False)


def test_a_row_of_responses_is_a_group(report):
    path = save([{"input": 10, "output": [3, 4]}, {"input": 10, "output": [5]}], "jsonl")
    flags = "--column input --column output --lists lengths --share-prefixes --capacity 99"
    assert report(f"pack {path} {flags}")["saved_tokens"] == 10


def test_several_files(report, fault, lengths):
    for name, text in {"a": "5\n6\n", "none": "", "b": "7\n100\n", "c": "size\n1\n"}.items():
        Path(name).write_text(text)
    assert lengths("a none b") == [5, 6, 7, 100]
    assert "b, line 2: item 3 has length 100" in fault("pack a none b")
    assert "c, line 2 has other columns" in fault("pack a c")
    Path("tree").write_text("parent,shared,length\n-1,0,3\n0,2,3\n")
    assert report("pack tree tree --share-prefixes --capacity 99")["saved_tokens"] == 4


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pack in.csv --sample-column uid", "--sample-column needs --output"),
        ("pack in.csv --group-column uid", "--group-column needs --share-prefixes"),
        ("schedule in.csv --step-column uid", "--step-column needs"),
        ("pack in.csv --column 2 --lists count", "leave out --lists"),
        ("pack in.csv --column 2 --lists lengths", "leave out --lists"),
        ("pack in.csv in.csv --skip 1", "--skip takes one file"),
        ("size in.csv --column 2", "marks no steps"),
        (f"pack in.csv --column 2 {SHARING}", "--column PROMPT --column RESPONSE"),
        (f"pack in.csv --column 3 --column 2 {SHARING}", "line 3: its prompt has"),
        ("pack in.jsonl --share-prefixes --group-column 1", "leave out --group-column"),
        ("compare --comma decimal", "--comma cannot be combined"),
        ("pack in.jsonl --output o --comma decimal", "--comma cannot be combined"),
        ("pack in.jsonl --output o --step-column a", "--step-column cannot be combined"),
        ("pack in.jsonl --output o --limit n=1 --limit n=2", "one column twice"),
        ("pack in.jsonl --output o --sample-column input_ids", "gives the lengths"),
        ("pack in.csv --output o", "--output needs token lists"),
    ],
)
def test_no_flag_is_ignored(command, message, fault):
    save(rollouts()[0], "csv")
    save([{"n": 1, "input_ids": [1]}] * 2, "jsonl")
    assert message in fault(command)


@pytest.mark.parametrize("text", ["prompt,quality\na,1\n", "name,reward\na,1\n"])
def test_a_score_is_no_length(text, fault, lengths):
    Path("in.csv").write_text(text)
    assert "pass --column" in fault("pack in.csv")
    assert lengths("in.csv --column 2") == [1]


@pytest.mark.parametrize("kind", NESTING)
def test_a_corpus_in_every_format(kind, report):
    rows = make_rows([5, 0, 9, 30, 2, 7] * 3)
    files = f"{save(rows[:7], kind, 'a')} {save(rows[7:], kind, 'b')}"
    report(f"pack {files} --capacity 16 --oversize split --output out.parquet")
    check_packed(pq.read_table("out.parquet").to_pylist(), rows, 16)


def test_json_fields_are_written_as_they_are(report, fault):
    rows = [{"input_ids": [1], "day": "2024-01-02", "score": 1}] * 600
    path = save([*rows, {"input_ids": [2], "score": 0.5, "late": "x"}], "jsonl")
    path.write_bytes(gzip.compress(path.read_text().encode("utf-16")))
    report(f"pack {path} --capacity 999 --output out.parquet")
    (row,) = pq.read_table("out.parquet").to_pylist()
    assert (row["day"][0], row["score"][-2:], row["late"][-2:]) == (
        "2024-01-02",
        [1, 0.5],
        [None, "x"],
    )
    for good in (rows[:1], rows[:512]):
        path = save([*good, {"input_ids": [2], "score": "high"}], "jsonl")
        assert "same type in every row" in fault(f"pack {path} --output out.parquet")


def test_a_column_of_a_later_shard_is_not_lost(fault):
    save([{"input_ids": [1]}], "parquet", "a")
    save([{"input_ids": [1], "labels": [2]}], "parquet", "b")
    assert "b.parquet has a column 'labels'" in fault("pack a.parquet b.parquet --output o")


@pytest.mark.parametrize("opened", [open, gzip.open])
@pytest.mark.parametrize("shape", [(MAX_ITEMS + 1,), (1, MAX_ITEMS + 1), (MAX_ITEMS + 1, 2)])
def test_an_array_past_the_limit_is_refused_from_its_header(opened, shape, fault):
    with opened("in.npy", "wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(bytes(2**22))
    tracemalloc.start()
    try:
        assert f"more than {MAX_ITEMS:,}" in fault("pack in.npy")
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_an_array_in_column_order(lengths):
    np.save("in.npy", np.array([[1, 2, 3], [4, 5, 6]]).T)
    assert lengths("in.npy --column 2") == [4, 5, 6]


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("answer", ["70", 70])
def test_a_column_is_not_taken_for_holding_numbers(kind, answer, fault, lengths):
    path = save([{"question": "7 times 10?", "answer": answer}] * 2, kind)
    assert "tokenize first" in fault(f"pack {path}")
    assert lengths(f"{path} --column answer") == [70, 70]


@pytest.mark.parametrize("name", ["char_len", "max_length", "prompt_len", "size"])
def test_a_name_of_another_length(name, fault):
    assert "pass --column" in fault(f"pack {save([{'text': 'a', name: 1}], 'csv')}")


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("name", ["cnt", "count_star()", "n", "how_many"])
def test_counts_under_any_name(kind, name, fault, report):
    path = save([{"length": 5, name: 1200}, {"length": 7, name: 300}], kind)
    command = f"pack {path} --capacity 7"
    if name in ("n", "how_many"):
        assert f"--count-column '{name}'" in fault(command)
    else:
        assert report(command)["num_bins"] == 1500
    assert report(f"{command} --count-column {name}")["num_bins"] == 1500
    assert report(f"{command} --count-column none")["num_bins"] == 2


def test_a_log_of_another_figure(fault):
    assert "pass --column" in fault(f"size {save([{'step': 1, 'reward': 1}], 'csv')}")


def test_ids_come_before_the_words(lengths):
    assert lengths(save([{"tokens": ["a"], "input_ids": [1, 2]}] * 2, "jsonl")) == [2, 2]


def test_naming_the_lengths_drops_no_counts(fault, report):
    path = save([{"size": 5, "count": 3}, {"size": 7, "count": 3}], "csv")
    assert "--count-column 'count'" in fault(f"pack {path} --column size")
    Path("bare").write_text("5 3\n7 3\n")
    assert "--count-column NUMBER" in fault("pack bare")
    for words in (f"{path} --column size", "bare --column 1"):
        assert report(f"pack {words} --count-column 2 --capacity 7")["num_bins"] == 6


@pytest.mark.parametrize("flags", ["", "--skip 2"])
def test_sizes_and_demands(flags, report):
    Path("in.txt").write_text("2\n100\n60 3\n40 3\n")
    bins = report(f"pack in.txt --capacity 100 {flags}")["bins"]
    assert bins == [{"lengths": [60, 40], "repeats": 3}]


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("name", ["input_ids", "tokens"])
def test_a_length_that_disagrees_with_the_tokens(kind, name, fault, lengths):
    path = save([{"text": "hello there", "length": 11, name: [1, 2]}] * 2, kind)
    assert f"--column '{name}' or --column 'length'" in fault(f"pack {path}")
    assert lengths(f"{path} --column {name}") == [2, 2]
    assert lengths(f"{path} --column length") == [11, 11]


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("wrap", [list, lambda ids: [ids]])
def test_token_lists_in_a_cell_or_a_batch_of_one(kind, wrap, lengths, report):
    rows = [{"id": "a", **{name: wrap(ids) for name, ids in row.items()}} for row in padded()]
    path = save(rows, kind)
    assert lengths(path) == [2, 3, 4]
    assert report(f"pack {path} --capacity 4 --share-prefixes")["saved_tokens"] == 5
    if kind != "csv":
        report(f"pack {path} --capacity 9 --algorithm next_fit --output out.parquet")
        assert pq.read_table("out.parquet")["seq_lengths"].to_pylist() == [[2, 3, 4]]


def test_arrays_as_numpy_prints_them(lengths, fault):
    assert lengths(save([{"id": 1, "input_ids": np.array([1, 20, 3])}], "csv")) == [3]
    assert "line 2" in fault(f"pack {save([{'id': 1, 'input_ids': np.arange(2000)}], 'csv')}")


@pytest.mark.parametrize("task", ["sum", "mean", "Average"])
def test_a_task_is_no_total(task, lengths):
    Path("in.csv").write_text(f"task,length\nqa,512\n{task},77\nqa,99\n{task},5\n")
    assert lengths("in.csv") == [512, 77, 99, 5]


@pytest.mark.parametrize(
    ("sizes", "kept"),
    [([8, 8, 8, 1], 3), ([8, 7], 1), ([2, 8, 8, 7], 2), ([8, 9, 7, 3], 3), ([8, 9, 7, 6], 4)],
)
def test_part_steps_are_left_out(sizes, kept, report):
    rows = [{"step": 10 * at, "length": 5} for at, size in enumerate(sizes) for _ in range(size)]
    found = report(f"size {save(rows, 'csv')} --capacity 99 --ranks 4")
    assert (found["steps"], found["results"][0]["fits"]) == (kept, True)
    assert sum("part step" in note for note in found["read"]) == len(sizes) - kept


def test_errors_name_flags_and_the_files_own_labels(report, fault):
    path = save([{"step": step, "length": 5} for step in (70, 80)], "csv", "max_items")
    reason = report(f"size {path} --capacity 9 --ranks 2")["results"][0]["reason"]
    assert reason.startswith("in step 70, ")
    for message in (reason, fault(f"schedule {path} --ranks 3")):
        assert (
            "--shortfall empty, add items, or change --capacity, --ranks, --multiple-of" in message
        )
    assert report(f"size {path} --capacity 9 --ranks 2 --shortfall empty")["results"][0]["fits"]
    assert "max_items.csv: --max-items is 0" in fault(f"pack {path} --max-items 0")
    files = " ".join(str(save([{"length": n}], "csv", n)) for n in (5, 50))
    reason = report(f"size {files} --capacity 9")["results"][0]["reason"]
    assert reason.startswith("in step 2 (50.csv), ")
    assert reason.endswith("(50.csv, line 2)")


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("side", [1, -1])
def test_padding_that_no_mask_marks_is_a_question(kind, side, fault, lengths):
    save([{"input_ids": [*range(5, 5 + n), *[0] * (9 - n)][::side]} for n in (1, 2, 9)], kind)
    for output in ("", "--output out.parquet"):
        assert "Is that padding?" in fault(f"pack in.{kind} {output}")
    assert lengths(f"in.{kind} --lists count") == [9] * 3
    save([{"input_ids": [*range(n, n + 9)]} for n in range(3)], kind)
    assert lengths(f"in.{kind}") == [9] * 3
