"""Our extras install beside the inference engines and frameworks, and change none of their choices.

uv resolves from the packages' metadata, so nothing large is downloaded.
"""

import functools
import re
import subprocess
import sys

import pytest

from tests.loopback import ROOT

pytestmark = [pytest.mark.resolving, pytest.mark.long]
EXTRAS = "torch,transformers,trl,datasets,ray,tune,plot"
ENGINES = ("vllm", "sglang", "unsloth", "verl")
SHARED = (*ENGINES, "trl", "transformers", "torch", "numba", "numpy", "datasets", "accelerate")


@functools.cache
def resolved(*requirements):
    """The version of each package on a GPU machine, by name."""
    target = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_39"]
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", *target]
    command += ["--only-binary=:all:", "--no-binary=rl-packing"]
    done = subprocess.run(
        command, input="\n".join(requirements), cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return dict(re.findall(r"(?m)^([\w-]+)==(\S+)", done.stdout))


@pytest.mark.parametrize(
    ("theirs", "extras"),
    [
        ("trl[vllm]", EXTRAS),
        ("sglang", EXTRAS),
        ("unsloth", EXTRAS),
        ("verl[vllm]", f"{EXTRAS},verl"),
    ],
)
def test_an_installed_stack_keeps_its_versions(theirs, extras):
    alone = resolved(theirs)
    installed = [f"{name}=={alone[name]}" for name in SHARED if name in alone]
    together = resolved(theirs, f".[{extras}]", *installed)
    assert {name: together[name] for name in SHARED if name in alone}.items() <= alone.items()


def test_one_command_gets_the_vllm_that_trl_chooses():
    assert resolved("trl[vllm]", ".[trl]")["vllm"] == resolved("trl[vllm]")["vllm"]
