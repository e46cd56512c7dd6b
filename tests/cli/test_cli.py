import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from packing import ALGORITHMS, Cost, schedule
from packing._cli.main import main

pytestmark = pytest.mark.planners


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line on `text`, saved as `name`, and gives (status, output, errors)."""
    monkeypatch.chdir(tmp_path)

    def run(command, text="5\n2\n8\n4\n", name="in.txt"):
        (tmp_path / name).write_text(text)
        status = main([name if word == "FILE" else word for word in command.split()])
        return status, *capsys.readouterr()

    return run


def test_pack(run):
    report = json.loads(run("pack FILE --capacity 10 --json")[1])
    assert report["bins"] == [[1, 2], [0, 3]]
    assert (report["num_bins"], report["lower_bound"], report["utilization"]) == (2, 2, 0.95)
    assert (
        "2 bins by best_fit_decreasing; lower bound 2 (optimal)"
        in run("pack FILE --capacity 10")[1]
    )


@pytest.mark.parametrize(
    ("flags", "bins"),
    [
        ("--capacity 10 --algorithm next_fit", [[0, 1], [2], [3]]),
        ("--capacity 12 --align 4", [[0, 1], [2, 3]]),
        ("--capacity 99 --max-items 3", [[0, 2, 3], [1]]),
        ("--capacity 7 --oversize drop", [[0, 1], [3]]),
        ("--capacity 7 --oversize split", [[2], [0, 1], [2, 3]]),
        ("--capacity 13 --together pair", [[0, 2], [1, 3]]),
    ],
)
def test_options_are_flags(run, flags, bins):
    text = "length,pair\n5,a\n2,b\n8,a\n4,b\n"
    assert json.loads(run(f"pack FILE --json {flags}", text, "in.csv")[1])["bins"] == bins


def test_losses_are_reported(run):
    for command in ("pack", "compare"):
        assert "1 tokens" in run(f"{command} FILE --capacity 7 --oversize truncate")[1]
    report = json.loads(run("pack FILE --capacity 7 --oversize truncate --json")[1])
    assert (report["pieces"][0], report["lost_tokens"]) == ([[2, 0, 7]], 1)


def test_compare(run):
    report = json.loads(run("compare FILE --capacity 10 --json", "4 3 3 4 3 3")[1])
    gaps = {row["algorithm"]: row["gap"] for row in report["results"]}
    assert list(gaps) == list(ALGORITHMS)
    assert (report["lower_bound"], gaps["first_fit"], gaps["best_fit_decreasing"]) == (2, 0, 1)
    status, output, _ = run("compare")
    assert status == 0
    assert all(word in output for word in ("generated rollouts", "spread", *ALGORITHMS))


def test_effort_chooses_fewest_bins(run):
    for flags in ("--effort fast", "--effort thorough", "--algorithm fewest_bins"):
        report = json.loads(run(f"pack FILE --capacity 10 --json {flags}", "4 4 3 3 3 3")[1])
        assert (report["algorithm"], report["num_bins"]) == ("fewest_bins", 2)


def test_a_histogram_packs_as_patterns(run):
    text = "length,count\n4,1500\n3,4000\n4,500\n"
    report = json.loads(run("pack FILE --capacity 10 --json", text)[1])
    assert (report["num_bins"], report["bins"]) == (2000, [{"lengths": [4, 3, 3], "repeats": 2000}])
    assert "2,000 bins by fewest_bins" in run("pack FILE --capacity 10", text)[1]
    assert json.loads(run("compare FILE --capacity 10 --json", text)[1])["items"] == 6000
    dropped = json.loads(run("pack FILE --capacity 3 --oversize drop --json", text)[1])
    assert (dropped["num_bins"], len(dropped["dropped"])) == (4000, 2000)


def test_schedule(run, tmp_path):
    text = "7 3 6 4 5 5 2 8"
    report = json.loads(run("schedule FILE --capacity 10 --ranks 2 --json", text)[1])
    assert (report["num_microbatches"], report["lockstep"], len(report["ranks"])) == (2, 1, 2)
    flags = "--ranks 2 --multiple-of 3 --cost 10,1 --objective total --plot out.png"
    status, output, _ = run(f"schedule FILE --capacity 10 {flags}", text)
    assert status == 0
    assert "first-fit" in output
    assert (tmp_path / "out.png").exists()
    assert "proven impossible" in run("schedule FILE --capacity 10 --ranks 9", text)[2]
    assert run("schedule FILE --capacity 9 --ranks 2 --shortfall empty --plot o.png", "5")[0] == 0


@pytest.mark.parametrize("text", ["", "length\n", "[]", "length,count\n5,0\n"])
def test_no_items(run, text):
    for command in ("pack", "compare", "schedule", "size --step-size 1"):
        found = run(f"{command} FILE --capacity 10", text)
        assert found == (1, "", "packing: error: in.txt has no items\n")


def test_a_file_name_stays_text(run, tmp_path):
    name = "[bold]$x^^$:smile:\x1b[2J.txt"
    status, output, _ = run("compare FILE --capacity 10 --plot out.png", name=name)
    assert status == 0
    assert "[bold]$x^^$:smile:\\x1b[2J.txt" in output
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("pack FILE --capacity 7", "# note\n5\n8\n", "in.txt, line 3: item 1 has length 8"),
        ("compare FILE --capacity 7", "5\n-8\n", "in.txt, line 2"),
        ("pack FILE --capacity 0", "5", "capacity is 0"),
        ("pack absent.txt --capacity 7", "", "absent.txt"),
        ("pack FILE --capacity 7", "length,count\n5,2\n8,1\n", "in.txt, line 3"),
        ("pack FILE --capacity 7 --classes k", "length,count,k\n5,2,a\n", "is a histogram"),
        ("pack FILE --capacity 7 --effort fast --algorithm next_fit", "5", "is for fewest_bins"),
        ("compare FILE", "5", "give --capacity"),
        ("compare --plot out.txt", "", "end the name in one of .png"),
        ("compare --plot absent/out.png", "", "does not exist"),
    ],
)
def test_faults_are_one_line(run, command, text, message):
    status, output, errors = run(command, text)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


def test_standard_input_through_python_m():
    command = [sys.executable, "-m", "packing", "pack", "-", "--capacity", "10", "--json"]
    output = subprocess.check_output(command, input=b"5 2 8 4")
    assert json.loads(output)["bins"] == [[1, 2], [0, 3]]


def report_of(run, command, text, name="in.csv"):
    status, output, errors = run(f"{command} --json", text, name)
    assert status == 0, errors
    return json.loads(output)


TREE = "parent,shared,length\n-1,0,3\n0,2,3\n"
RULES = "length,tiles,kind\n5,2,a\n2,2,b\n8,0,a\n4,1,a\n"


@pytest.mark.parametrize(
    ("flags", "bins"),
    [
        ("--limit tiles=2", [[0, 2], [3], [1]]),
        ("--classes kind", [[0, 2, 3], [1]]),
        ("--padded", [[0, 2], [1, 3]]),
    ],
)
def test_what_a_bin_may_hold(run, flags, bins):
    found = report_of(run, f"pack FILE --capacity 17 {flags} --plot out.png", RULES)["bins"]
    assert sorted(found) == sorted(bins)
    for command in ("compare", "schedule", "size --step-size 4"):
        assert run(f"{command} FILE --capacity 17 {flags}", RULES)[0] == 0
    assert report_of(run, f"schedule FILE --capacity 17 {flags}", RULES)["num_microbatches"] == len(
        bins
    )


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("[[1, 2, 3], [1, 2, 4], [1, 2, 5]]", "--lists count"),
        (
            "".join(f'{{"p": [1, 2], "r": [{n}.0]}}\n' for n in (3, 4, 5)),
            "--column p --column r --lists count",
        ),
        ("parent,shared,length\n-1,0,3\n0,2,3\n0,2,3\n", ""),
        ("parent,shared,length\n-1,0,9\n-1,0,3\n1,2,3\n1,2,3\n", "--skip 1"),
        ("step,parent,shared,length\na,-1,0,9\nb,-1,0,3\nb,0,2,3\nb,1,2,3\n", "--skip 1"),
    ],
)
def test_shared_prefixes(run, text, flags):
    flags = f"FILE --capacity 5 --share-prefixes {flags}"
    assert report_of(run, f"pack {flags}", text)["bins"] == [[0, 1, 2]]
    assert report_of(run, f"schedule {flags}", text)["saved_tokens"] == 4
    assert report_of(run, f"size {flags} --step-size 2", text)["results"][0]["utilization"] == 0.8
    compared = report_of(run, f"compare {flags}", text)
    assert [compared[key][-1]["num_bins"] for key in ("results", "shared")] == [3, 1]
    assert "saves 4 of 9 tokens" in run(f"compare {flags} --plot out.png", text)[1]


def test_context_parallel_groups(run, tmp_path):
    command = "schedule FILE --capacity 8 --ranks 4 --max-cp 4 --communication 1 --plot out.png"
    assert report_of(run, command, "16 8 8")["cp_sizes"] == [[2], [2], [1], [1]]
    assert "all groups of 2" in run(command, "16 8 8")[1]


def test_size_takes_means_over_whole_steps(run, tmp_path):
    lengths = np.random.default_rng(0).integers(1, 90, 70)
    lengths[40] = 100
    config = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "vocab_size": 9,
        "model_type": "gpt2",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = "size FILE --step-size 32 --capacity 200,99 --ranks 2,4,64 --config . --plot out.png"
    text = "\n".join(map(str, lengths))
    rows = report_of(run, command, text)["results"]
    assert [(row["capacity"], row["ranks"]) for row in rows if row["fits"]] == [(200, 2), (200, 4)]
    assert "in step 1, item 40 has length 100" in rows[0]["reason"]
    times = []
    for row in rows[3:5]:
        cost = Cost.from_config(config)
        plans = [
            schedule(step, 200, ranks=row["ranks"], cost=cost)
            for step in lengths[:64].reshape(2, 32)
        ]
        for name in ("num_microbatches", "lockstep", "utilization"):
            assert row[name] == pytest.approx(np.mean([getattr(plan, name) for plan in plans]))
        times.append(sum(plan.costs.max(axis=0).sum() for plan in plans))
        assert row["speed"] == pytest.approx(times[0] / times[-1])
    assert run(command, text)[1].count("does not fit") == 4
    assert "planned as one step" in run("schedule FILE --capacity 200", text)[1]


LISTED = '{"input": 300, "output": [9000, 7000]}\n'


@pytest.mark.parametrize(
    ("text", "flags", "lengths", "said"),
    [
        (
            "prompt,response\n8,1\n7,2\n",
            "--column prompt --column response",
            [9, 9],
            "column 'prompt' plus column 'response'",
        ),
        ("4\n10\n6\n6\n4\n4\n", "--skip 2", [6, 6, 4, 4], "the file's numbers"),
        ("4\n10\n6\n6\n4\n4\n", "--skip 0", [4, 10, 6, 6, 4, 4], "the file's numbers"),
        (LISTED * 2, "--column output --lists count", [2, 2], "the sizes of the lists in"),
        (
            LISTED * 2,
            "--column output --lists lengths",
            [9000, 7000] * 2,
            "the numbers in the lists",
        ),
        (
            LISTED,
            "--column output --column input --lists lengths",
            [9300, 7300],
            "plus column 'input'",
        ),
        ("uid,out_len\na,1\nb,0\n", "", [1, 0], "Lengths are column 'out_len'."),
    ],
)
@pytest.mark.parametrize("name", ["in.txt", "in.jsonl"])
def test_the_output_says_how_the_file_was_read(run, name, text, flags, lengths, said):
    flags = f"FILE --capacity 200000 --max-items 1 {flags}"
    report = report_of(run, f"schedule {flags}", text, name)
    assert sorted(report["loads"][0]) == sorted(lengths)
    assert said in " ".join(report["read"])
    for command in ("pack", "compare", "schedule", "size --step-size 1"):
        assert said in run(f"{command} {flags}", text, name)[1]


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("pack --capacity 10", "4\n10\n6\n6\n4\n4\n", "BPPLIB instance, .* --skip 2"),
        ("pack --capacity 99", "10\n9\n" + "4\n" * 10, "BPPLIB instance, .* --skip 2"),
        ("pack --capacity 5 --skip 1", "9\n1\n6\n", "line 3: item 1 has length 6"),
        ("pack --capacity 9", '{"id": 1, "messages": [{"role": "user"}]}\n' * 2, "tokenize first"),
        ("pack --capacity 9", '[{"role": "user"}]\n' * 2, "tokenize it first"),
        ("pack --capacity 9 --column 1 --column length", RULES, "names one column twice"),
        ("pack --capacity 9 --limit tiles=1", RULES, "line 2: item 0 has 2 of 'tiles'"),
        ("pack --capacity 9 --limit kind=1", RULES, "line 2: the 'kind' amount 'a' is not a"),
        ("pack --capacity 9 --classes kind", "5\n", "no column 'kind'"),
        ("pack --capacity 9 --padded --algorithm first_fit", "5", "--padded is for fewest_bins"),
        ("pack --capacity 9 --share-prefixes --algorithm first_fit", "5", "needs --algorithm"),
        ("pack --capacity 9 --share-prefixes", "5", "needs lists of token ids"),
        (
            "pack --capacity 9 --share-prefixes --lists count",
            '[["a"], ["b"]]',
            "item 0 .* token ids",
        ),
        (
            "pack --capacity 9 --share-prefixes --align 2 --lists count",
            "[[1]]",
            "--align cannot be combined",
        ),
        ("schedule --capacity 9 --max-cp 1 --padded", "5", "--padded cannot be combined"),
        ("pack --capacity 9 --share-prefixes --skip 1", TREE, "line 3: --skip leaves out its"),
        ("pack --capacity 9 --share-prefixes", f"{TREE}0,4,5\n", "line 4: .* from 0 in the file"),
        (
            "pack --capacity 9 --share-prefixes",
            "step,parent,shared,length\n0,-1,0,3\n1,1,1,3\n",
            "line 3: its step has no row 1",
        ),
        ("compare --capacity 9 --share-prefixes --padded", "[[1]]", "--padded cannot be combined"),
        ("schedule --capacity 1 --max-cp 1", "5", "set --oversize to 'drop'"),
        ("size --capacity 9 --step-size 1 --ranks 1,9999999", "5", "--ranks is 9999999"),
        (
            "size --capacity 9 --step-size 2 --together pair --classes kind",
            "length,pair,kind\n1,a,x\n1,b,x\n1,c,x\n1,c,y\n",
            "line 4: item 2 of classes",
        ),
        ("schedule --capacity 9 --min-cp 1", "5", "need --max-cp"),
        ("schedule --capacity 9 --config in.txt", "5", "is no model's config"),
        ("size --capacity 9 --step-size 2", "5", "less than one step"),
        ("size --capacity 9 --step-size 2", "length,count\n5,2\n", "has no steps"),
    ],
)
def test_more_faults_are_one_line(run, command, text, message):
    status, output, errors = run(f"{command} FILE", text)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert re.search(message, errors)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a shell and /dev/full")
@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
def test_output_that_cannot_be_written_is_one_line(redirection):
    command = f"{shlex.quote(sys.executable)} -m packing pack - --capacity 9 {redirection}"
    done = subprocess.run(command, shell=True, input="5", capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
