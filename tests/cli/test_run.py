"""`packing run`, in real processes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.versions

ROOT = Path(__file__).parents[2]
PROBE = """
import json, multiprocessing, os, sys
import neighbour

class Sample:
    pass

def name_of(sample):
    return type(sample).__name__

if __name__ == "__main__":
    heavy = sorted({"torch", "transformers"} & set(sys.modules))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        name = pool.apply(name_of, [Sample()])
    own = sys.modules["__main__"].Sample is Sample
    state = [sys.argv, sys.path, __file__, __package__, dict(os.environ), sys.stdout.errors]
    print(json.dumps([*state, heavy, name, own]))
"""


def python(*arguments, folder=ROOT):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def run(*arguments, folder=ROOT):
    return python("-m", "packing", "run", *arguments, folder=folder)


@pytest.mark.parametrize("command", [["inner/probe.py"], ["-m", "inner.probe"]])
def test_a_script_sees_what_python_would_show_it(tmp_path, command):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/probe.py").write_text(PROBE)
    (tmp_path / ("neighbour.py" if "-m" in command else "inner/neighbour.py")).touch()
    command = [*command, "--help", "--capacity", "x", "--", "-m", "", "--version", "-h"]
    found = run("--capacity", "9", *command, folder=tmp_path)
    assert found.returncode == 0, found.stderr
    assert json.loads(found.stdout) == json.loads(python(*command, folder=tmp_path).stdout)
    assert "probe" in found.stderr and "ended without training" in found.stderr


@pytest.mark.parametrize("command", [["fails.py"], ["-m", "fails"]])
@pytest.mark.parametrize("code", ["raise SystemExit(7)", "import absent", "open('absent')"])
def test_a_failure_is_the_scripts_own(tmp_path, command, code):
    (tmp_path / "fails.py").write_text(code)
    found, expected = run(*command, folder=tmp_path), python(*command, folder=tmp_path)
    assert found.returncode == expected.returncode
    assert found.stderr.endswith("".join(expected.stderr.splitlines(keepends=True)[-3:]))
    assert "packing: error" not in found.stderr


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("absent.py", 1, "packing: error: cannot open the script absent.py: No such file"),
        ("trl grpo --config a.yaml", 1, "write -m trl.scripts.grpo"),
        ("-m absent.train", 1, "packing: error: cannot run the module absent.train: "),
        ("-m", 2, "required: SCRIPT"),
        ("--capacity 0 absent.py", 2, "'0' is not a whole number of at least 1"),
    ],
)
def test_what_cannot_start(command, status, message):
    found = run(*command.split())
    assert found.returncode == status
    assert message in found.stderr and "Traceback" not in found.stderr


def test_every_trainer_is_packed():
    pytest.importorskip("trl")
    found = run("--capacity", "150", "-m", "tests.cli.trains")
    assert found.returncode == 1
    assert found.stdout.endswith("only the last is left\n"), found.stderr
    assert "PackingError: BloomForCausalLM cannot be packed" in found.stderr
    assert "ended without training" not in found.stderr
