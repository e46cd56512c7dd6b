"""verl from PyPI, with and without us, on two CPU ranks. `make test-verl` installs it."""

import re
from importlib.util import find_spec

import pytest

from tests.loopback import on_ranks, on_two_ranks, run_closed

pytestmark = [
    pytest.mark.verl,
    pytest.mark.skipif(not find_spec("verl"), reason="needs verl: run make test-verl"),
]


def test_its_worker_gives_the_same_from_fewer_tokens():
    assert on_two_ranks("-m", "tests.verl.two_ranks").count("every case passed") == 2


def test_its_triton_head(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert on_two_ranks("-m", "tests.verl.triton_head").count("passed") == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("verl.__version__ = '0.10.0.dev'", "we have not tested verl 0.10.0.dev"),
        ("del verl.workers.utils.losses.sft_loss", "cannot import name 'sft_loss'"),
    ],
)
def test_a_verl_that_we_do_not_know_runs_as_it_is(change, cause):
    output = on_ranks(1, "-m", "tests.verl.unknown", change)
    assert "passed" in output and re.search(f"with packing off, because.*{cause}", output)


def test_its_sft_trainer_from_the_command_line(tmp_path):
    output = on_two_ranks("-m", "tests.verl.sft", tmp_path)
    steps = [dict(re.findall(r"(\S+):(\S+)", x)) for x in re.findall(r"step:\d.*/loss.*", output)]
    theirs, ours = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    assert ["val/loss" in each for each in ours] == [False, False, True]
    for mine, other in zip(ours, theirs, strict=True):
        for name in other.keys() & {"train/loss", "train/grad_norm", "val/loss"}:
            assert float(mine[name]) == pytest.approx(float(other[name]), rel=1e-4)
        assert "packing/saved_share" not in other
    assert float(ours[0]["packing/saved_share"]) > 0.5
    # The trainer on Ray sends its workers a config that has been built.
    code = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb')); sys.modules['packing.verl']"
    run_closed("-c", code, tmp_path / "config-0.pickle")
