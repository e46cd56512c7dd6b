"""What attention asks of a GPU, in counts. One test runs the others on the simulated GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

IS_SIMULATED = torch.cuda.is_available() and not torch.backends.cuda.is_built()
CASES = ()
if IS_SIMULATED:
    from tests.support.attention_counts import CASES, attention_counts
simulated = pytest.mark.skipif(not IS_SIMULATED, reason="it runs in a process of its own")


@pytest.mark.skipif(
    IS_SIMULATED or torch.backends.cuda.is_built() or torch.__version__ < "2.13",
    reason="it starts the simulated GPU, which needs a CPU build of torch 2.13",
)
@pytest.mark.frameworks
def test_on_the_simulated_gpu():
    files = __file__, "tests/torch/model/test_attention.py"
    chosen = "counts or torchs or long_prompts or otherwise"
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.on_device", *files]
    subprocess.run([*command, "-q", "-k", chosen], cwd=Path(__file__).parents[2], check=True)


@simulated
@pytest.mark.filterwarnings("ignore:packed attention runs on padded batches")
@pytest.mark.parametrize(
    ("case", "share"), [*((each, True) for each in CASES), ("soft cap, eager", False)]
)
def test_short_rows_launch_and_wait_about_as_often_as_untouched(case, share):
    untouched, packed = attention_counts(case, share, layers=4)
    theirs, ours = untouched.totals(), packed.totals()
    assert ours["launches"] <= 1.3 * theirs["launches"]
    assert ours["syncs"] <= theirs["syncs"] + 25
    assert ours["gigabytes"] <= theirs["gigabytes"]
    assert not [place for place, _ in packed.syncs() if "attention/" in place]


@simulated
@pytest.mark.filterwarnings("ignore:packed attention runs on padded batches")
@pytest.mark.parametrize("case", ["soft cap, eager", "dropout", "float32"])
def test_waits_do_not_grow_with_depth_or_rows(case):
    few, many = (attention_counts(case, layers=n, rows=16 * n)[1].totals() for n in (1, 3))
    assert few["syncs"] == many["syncs"]


@simulated
@pytest.mark.parametrize(("rows", "calls"), [(4, 1), (32, 2)])
def test_only_a_prompt_with_many_rows_gets_a_call_of_its_own(rows, calls):
    shape = {"rows": rows, "group": rows, "prompt": 1000, "response": 16}
    packed = attention_counts("bfloat16", layers=1, **shape)[1]
    assert packed.totals()["attention_calls"] == {"flash": 2 * calls}  # forward and backward
    gathers = [each for each in packed.events if "varlen" in each.place and "select" in each.name]
    row = (1000 + 16 * rows) * 4 * 128 * 2  # the bytes of the distinct keys, at most
    assert max(each.bytes for each in gathers) <= 2 * 5 * row  # read and written
