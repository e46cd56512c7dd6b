import gzip
import io
import json
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from packing import MAX_ITEMS, MAX_LENGTH, PackingError
from packing._cli.reading import read_file

pytestmark = pytest.mark.planners

LENGTHS = [512, 0, 1200]


def npy(values, **options):
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(values, **options))
    return buffer.getvalue()


def npy_header(shape):
    buffer = io.BytesIO()
    header = {"descr": "<i8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer, header)
    return buffer.getvalue()


def short_id(value):
    return ascii(value)[:50]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading")

    def read(content, name="data", **flags):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_file(str(folder / name), **flags)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "512\n0\n1200",
        "512 0  1200\n",
        "512,0,1200",
        "512; 0; 1200;",
        "512.0\n0.0\n1.2e3\n",
        "# run 7\n\n512 # long\n  \n0\n1200\n",
        "Lengths of run 7\n512\n0\n1200\n",
        "lengths\n512, 0, 1200\n",
        "size\n512\n0\n1200\n",
        "sep=,\n0\n512\n0\n1200\n",
        "Report, May\n\nid,Seq Len\n1,512\n,\n2,0\n3,1200\n",
        "Rows,3\nname,length\na,512\nb,0\nc,1200\n",
        "sep=;\nname;length\na;512,0\nb;0,0\nc;1200,0\n",
        'text\tlength\n"Hi" she said\t512\nb\t0\nc\t1200\n',
        'text,length\n"a\n# b, 3\n\nc",512\n"#d",0\ne,1200\n',
        f"text,length\n{'a' * 200_000},512\nb,0\nc,1200\n",
        "name   length\na   512\nb     0\nc  1200\n",
        "name,length,p\n&lt;,512,0.5\n&gt;,0,1\n&amp;,1200,1\n",
        "length,,\n512,,\n0,,\n1200,,\n",
        "text,length\na\t7,512\nb,0\nc,1200\n",
        "id|length\n1|512\n2|0\n3|1200\n",
        ",0\n0,512\n1,0\n2,1200\n",
        ",size\n7,512\n3,0\n5,1200\n",
        "Unnamed: 0,size\n0,512\n1,0\n2,1200\n",
        "[512, 0.0, 1.2e3]",
        '// note\n{"lengths": [512, 0, 1200], "capacity": 100}',
        '[{"id": 1, "length": 512}, {"id": 2, "length": 0}, {"id": 3, "length": "1200"}]',
        '{"id": {"0": 5, "1": 6, "2": 7}, "length": {"0": 512, "1": 0, "2": 1200}}',
        '{"0": {"0": 512, "1": 0, "2": 1200}}',
        '{"0": 512, "1": 0, "2": 1200}',
        '{"data": [{"len": 512}, {"len": 0}, {"len": 1200}]}',
        json.dumps({"input_ids": [[7] * n for n in LENGTHS], "labels": [1, 2, 3]}),
        json.dumps({"input_ids": [[7] * n for n in LENGTHS], "meta": [{"n": 1}] * 3}),
        "\n".join(json.dumps({"labels": [1], "input_ids": [7] * n}) for n in LENGTHS),
        *("length\r\n512\r\n0\r\n1200\r\n".encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-be")),
        "name,length\ncaf\u00e9,512\nb,0\nc,1200\n".encode("cp1252"),
        gzip.compress(b"512\n0\n1200\n", mtime=0),
        npy(LENGTHS, dtype=">u2"),
        npy(LENGTHS, dtype="float16"),
        npy([[n] for n in LENGTHS]),
    ],
    ids=short_id,
)
def test_every_form_gives_the_same_lengths(read, content):
    found = read(content)
    assert found.lengths.tolist() == LENGTHS
    assert (found.lengths.dtype, found.counts, found.labels) == (np.int64, None, None)


@pytest.mark.parametrize(
    "content", ["", "\n\n", "# note\n", "length\n", "a,length\n", "[]", npy([])]
)
def test_no_items(read, content):
    assert read(content).lengths.size == 0


@pytest.mark.parametrize(
    ("content", "flag", "value", "expected"),
    [
        (json.dumps([[7] * n for n in LENGTHS]), "lists", "count", LENGTHS),
        ("\n".join(json.dumps([7] * n) for n in LENGTHS), "lists", "count", LENGTHS),
        ('{"length": [1]}\n{"length": [2, 3]}', "lists", "lengths", [1, 2, 3]),
        ("a,512\nb,0\nc,1200\n", "column", "2", LENGTHS),
        ("0,512\n1,0\n2,1200\n", "column", "2", LENGTHS),
        ("name,size\na,5\n", "column", "size", [5]),
        ('{"length": [5, 6], "caps": [9]}', "column", "length", [5, 6]),
        ('{"tokens": [5, 6]}', "column", "tokens", [5, 6]),
        ('{"tokens": [5, 6]}', "lists", "count", [2]),
        ("1,200\n3,400\n", "comma", "thousands", [1200, 3400]),
        ("1,200\n3,400\n", "comma", "separator", [1, 200, 3, 400]),
        ("1,200\n3,400\n", "column", "2", [200, 400]),
        ("512\n1,200\n7\n", "comma", "thousands", [512, 1200, 7]),
        ("length\n1,200\n3,400\n", "comma", "thousands", [1200, 3400]),
        ("length\n5\n6\n3,400\n", "comma", "thousands", [5, 6, 3400]),
        ("512,0\n7,0\n", "comma", "decimal", [512, 7]),
        ('id,length\n1,"1,200"\n', "comma", "thousands", [1200]),
        ("512\n2.000\n", "comma", "decimal", [512, 2000]),
        ("5, 6,\n7\n", "column", "all", [5, 6, 7]),
        ("5 6\n7 8\n", "column", "all", [5, 6, 7, 8]),
        ("5 6\n7\n9 8\n", "column", "1", [5, 7, 9]),
        ("prompt,total\n1,2\n", "column", "TOTAL", [2]),
        ('{"a": [1], "b": [2]}', "column", "b", [2]),
        ('{"a": 1, "b": 2}\n{"a": 3, "b": 4}', "column", "2", [2, 4]),
        (npy([[1, 2], [3, 4]]), "column", "2", [2, 4]),
    ],
    ids=short_id,
)
def test_ambiguity_names_the_flag_that_settles_it(read, content, flag, value, expected):
    with pytest.raises(PackingError, match=f"--{flag}"):
        read(content)
    assert read(content, **{flag: value}).lengths.tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("-5\n6\n", "line 1: .*'-5' is negative"),
        ("5\n\n6.5\n", "line 3: .*'6.5' is not a whole"),
        ("12x\n6\n", "line 1: .*not a number"),
        ("NaN\n6\n", "line 1: .*missing"),
        ("hello\n", "line 1: .*not a number"),
        ("5\n#N/A\n6\n", "line 2: .*missing"),
        ("5,,6", "line 1: .*missing"),
        ("5 x 6", "line 1: .*'x'"),
        ("5\n6\nend\n", "line 3: .*'end'"),
        ("5\n\x1b[2J\n", r"line 2: .*\\x1b"),
        ("512\n1 200\n7\n", "line 2: .*plain digits"),
        ("size\n512\n1\u00a0200\n", "line 3: .*plain digits"),
        ("| id | length |\n|---|---|\n| 1 | 512 |\n", "line 2: .*Markdown"),
        ("name,length\na,5\nb,6\nGesamt,11\n", "line 4: .*sum of the rows above"),
        ("length\n5\n6\n7\n8\n9\n35\n", "line 7: .*sum of the rows above"),
        ("name,length\na,5\nSubtotal,5\nb,6\n", "line 3: .*summary"),
        ("length,count\n5,2\n6,3\nTotal,5\n", "line 4: .*'Total'"),
        ('{"columns": ["length"], "index": [0], "data": [[5]]}', "orient='records'"),
        ('{"0": {"length": 5}, "1": {"length": 6}}', "orient='records'"),
        ("[1,\n\n2,\n3 4]", "line 4: not valid JSON"),
        ("length\noops\n6\n", "line 2: .*'oops'"),
        ("size\noops\n6\n", "line 2: .*'oops'"),
        ('length\n5\n""\n6\n', "line 3: .*missing"),
        ("name,length\na,\nb,6\n", "line 2: .*missing"),
        ("name,length\na,4\nb,8\nMean,6\nc,1\n", "line 4: .*summary"),
        ("name,length\na,1,200\nb,6\nc,7\n", "line 2: .*3 cells"),
        ('name,length\n"a,5\nb,6\n', "line 2: .*quotes"),
        ("text,length\na,4\n# Heading,5\nb,6\n", "line 3: .*comment"),
        ("id,name,length\n1,a,5\n2,b,6\n,Total,12\n", "line 4: .*summary"),
        ("name,length\n#1,5\nb,6\n", "line 2: .*comment"),
        ("name,length\na,5\nb,6\nTotal,12\n", "line 4: .*summary"),
        ("name,length\na,5\nb,6\n,11\n", "line 4: .*summary"),
        ("length,count\n5,-1\n", "line 2: the count '-1'"),
        (f"length,count\n5,{MAX_ITEMS + 1}\n", "more than"),
        (f"{MAX_LENGTH + 1}\n", "line 1: .*limit"),
        ("9" * 10_000, r"line 1: .*\.\.\.' is over"),
        ("1e999999999999999999999", "line 1"),
        ("[1,\n[2],\n3]", "item 1: .*nested"),
        ("[[1],\n[[2], 3]]", "item 1: .*nested"),
        ("[1, true]", "item 1: .*'true'"),
        ('{"n": 1,\n"lengths": [1,\nnull]}', "item 1: .*missing"),
        ('{"length": 1}\n\n{"other": 2}', "line 3: .*missing"),
        ('{"length": 1}\n{"length": \n', "line 2: not valid JSON"),
        ("[" * 200_000, "too deeply"),
        (f"[{'9' * 10_000}]", "line 1"),
        (bytes(range(256)), "not readable as text"),
        (gzip.compress(b"1\n" * 99, mtime=0)[:-9], "cannot be read"),
        (npy([1, -2]), "item 1: .*negative"),
        (npy([1, np.nan]), "item 1: .*missing"),
        (npy([2**63], dtype="uint64"), "item 0: .*limit"),
        (npy([1, None], dtype=object), "integer array"),
        (npy_header((MAX_ITEMS + 1,)), "more than"),
        (npy_header((MAX_ITEMS,)), "cut short"),
        (b"\x93NUMPY\x01\x00\x02\x00((", "damaged"),
        ("[np.int64(5), np.int64(7)]", "line 1"),
    ],
    ids=short_id,
)
def test_faults_name_the_file_and_the_place(read, content, message):
    with pytest.raises(PackingError, match=f"data.*{message}"):
        read(content)


def test_a_first_row_without_its_length_is_no_title(read):
    with pytest.raises(PackingError, match=r"line 1: .*missing"):
        read("a,\nb,6\nc,7\n", column="2")


@pytest.mark.parametrize("name", ["absent.txt", ".", "a\0b"], ids=short_id)
def test_unreadable_paths(tmp_path, name):
    with pytest.raises(PackingError, match="cannot be read"):
        read_file(f"{tmp_path}/{name}")


@pytest.mark.parametrize(
    "content",
    [
        "Count;LENGTH\n2;5\n3;6\n",
        "length,frequency\n5,2\n6,3\n",
        "# length count\n5 2\n6 3\n",
        '{"lengths": [5, 6], "counts": [2, 3]}',
    ],
)
def test_histograms(read, content):
    found = read(content)
    assert (found.lengths.tolist(), found.counts.tolist()) == ([5, 6], [2, 3])
    assert read(content, column="1").counts is None


@pytest.mark.parametrize(
    "content",
    [
        "group,size\n7,5\n8,6\n",
        '{"group": 7, "size": 5}\n{"group": 8, "size": 6}',
        '{"size": [5, 6], "group": [7, 8]}',
    ],
)
def test_labels(read, content):
    found = read(content, together="Group")
    assert (found.lengths.tolist(), found.labels) == ([5, 6], ["7", "8"])
    with pytest.raises(PackingError, match=r"(line|item) \d.*label for --together is missing"):
        read(content.replace("8", "null"), together="group")
    with pytest.raises(PackingError, match="no column 'team'; pass --together"):
        read(content, together="team")


@pytest.mark.parametrize(
    ("content", "place"),
    [
        ("5\n\n6\n", "line 3"),
        ('text,length\n"a\nb",5\nc,6\n', "line 4"),
        ("[5,\n6]", "item 1"),
        (npy([5, 6]), "item 1"),
    ],
    ids=short_id,
)
def test_where(read, content, place):
    assert read(content).where(1).endswith(f"data, {place}")


def test_a_legacy_encoding_keeps_names_labels_and_numbers(read):
    content = "Gruppe;L\u00e4nge;n\ncaf\u00e9;1200;1\ncaf\u00e8;6;1\n".encode("cp1252")
    found = read(content, column="L\u00e4nge", together="Gruppe")
    assert (found.lengths.tolist(), len(set(found.labels))) == ([1200, 6], 2)


def test_the_suffix_says_what_a_lone_list_is(read):
    assert read("[5, 6]", "one.json").lengths.tolist() == [5, 6]
    assert read("[5, 6]", "one.jsonl", lists="count").lengths.tolist() == [2]


@pytest.mark.parametrize("zipped", [bytes, gzip.compress])
@pytest.mark.parametrize("content", [b"512 0 1200", b"[512, 0, 1200]", npy(LENGTHS)], ids=short_id)
def test_standard_input(content, zipped):
    (pipe, writer), saved = os.pipe(), os.dup(0)
    os.write(writer, zipped(content))
    os.close(writer)
    os.dup2(pipe, 0)
    try:
        found = read_file("-")
    finally:
        os.dup2(saved, 0)
        os.close(saved)
        os.close(pipe)
    assert found.lengths.tolist() == LENGTHS
    assert found.where(0).startswith("standard input, ")


def test_json_lines_does_not_keep_the_tokens(read):
    content = (json.dumps({"input_ids": list(range(1000, 1500))}) + "\n").encode() * 600
    tracemalloc.start()
    try:
        assert read(content).lengths.sum() == 300_000
        assert tracemalloc.get_traced_memory()[1] < len(content) / 2
    finally:
        tracemalloc.stop()


WRITERS = [
    lambda lengths: "\n".join(map(str, lengths)),
    lambda lengths: ", ".join(map(str, lengths)),
    lambda lengths: "id;length\r\n" + "".join(f"{i};{n}.0\r\n" for i, n in enumerate(lengths)),
    lambda lengths: json.dumps({"lengths": lengths}, indent=1),
    lambda lengths: "\n".join(json.dumps({"len": n}) for n in lengths),
]


@seed(1)
@settings(deadline=None, database=None)
@given(
    st.lists(st.integers(0, MAX_LENGTH), max_size=20),
    st.sampled_from(WRITERS),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_round_trip(read, lengths, write, encoding):
    assert read(write(lengths).encode(encoding), skip=0).lengths.tolist() == lengths


FRAGMENTS = [*'01,;\t\n "[]{}:#.-e|\0', "length", "count", "Total", "null", "sep=", '"0":', "200"]


@seed(1)
@settings(deadline=None, database=None, max_examples=400)
@given(
    st.binary() | st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join),
    st.sampled_from([{}, {"column": "2"}, {"together": "1"}, {"comma": "decimal"}]),
)
def test_junk_is_read_or_refused(read, content, flags):
    try:
        found = read(content, **flags)
    except PackingError as error:
        assert str(error).isprintable()
    else:
        assert all(found.where(i) for i in range(len(found.lengths)))
