import json
import subprocess
import sys

import pytest

from packing import ALGORITHMS
from packing._cli.main import main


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
    assert run("schedule FILE --capacity 9 --ranks 2 --shortfall empty --plot o.png", "")[0] == 0


def test_no_items(run):
    assert json.loads(run("pack FILE --capacity 10 --json", "")[1])["bins"] == []
    assert run("compare FILE --capacity 10 --plot out.png", "")[0] == 0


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
        ("pack FILE --capacity 7 --oversize drop", "length,count\n5,2\n", "is a histogram"),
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
