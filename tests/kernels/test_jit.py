"""The JIT policy, tried on copies of the package in fresh processes."""

import importlib
import inspect
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import packing
from packing._kernels.jit import KERNELS
from tests.core.test_inputs import FORMS, LENGTHS

pytestmark = pytest.mark.planners

SCRIPT = (
    "import packing; packing._kernels.jit.stop_interpreting(); "
    "print(packing.worst_fit([6, 7, 8, 9, 3, 2], 10).tolist())"
)
ANSWER = "[[0, 4], [1, 5], [2], [3]]"


class Install:
    def __init__(self, root):
        self.root = root
        self.kernels = root / "packing" / "_kernels"

    def start(self, before="", **variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA", "XDG"))}
        environment.update(PYTHONPATH=str(self.root), HOME=str(self.root / "home"), **variables)
        environment.update(NUMBA_DEBUG_CACHE="1", PYTHONDONTWRITEBYTECODE="1")
        return subprocess.Popen(
            [sys.executable, "-c", before + SCRIPT],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, before="", **variables):
        return finish(self.start(before, **variables))


def finish(process):
    """The answer, and whether anything was compiled and saved or loaded."""
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return output.splitlines()[-1], {
        verb for verb in ("saved", "loaded") if f"data {verb}" in output
    }


@pytest.fixture
def cold(tmp_path):
    source = Path(packing.__file__).parent
    shutil.copytree(source, tmp_path / "packing", ignore=shutil.ignore_patterns("__pycache__"))
    return Install(tmp_path)


def test_the_cache_is_used_and_heals(cold):
    assert cold.run() == (ANSWER, {"saved"})
    assert cold.run() == (ANSWER, {"loaded"})
    for path in cold.kernels.rglob("*.nb?"):
        path.write_bytes(b"")
    assert cold.run() == (ANSWER, {"saved"})
    assert cold.run() == (ANSWER, {"loaded"})
    for path in cold.kernels.rglob("*.nbc"):
        data = path.read_bytes()
        path.write_bytes(data[:2000] + bytes(2000) + data[4000:])
    answer, actions = cold.run()
    assert answer == ANSWER
    assert "saved" in actions


def test_an_edited_callee_is_not_stale(cold):
    assert cold.run()[0] == ANSWER
    callee = cold.kernels / "bins.py"
    # Same size and time stamp, in another file than its caller.
    stamp = callee.stat()
    callee.write_text(callee.read_text().replace("least = min(", "least = max("))
    os.utime(callee, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert cold.run()[0] == cold.run(NUMBA_DISABLE_JIT="1")[0] != ANSWER


def test_an_edited_constant_is_not_stale(cold):
    (cold.kernels / "setting.py").write_text("EXTRA = 0\n")
    rule = cold.kernels / "worst_fit.py"
    source = rule.read_text().replace("room -= size", "room -= size + setting.EXTRA")
    rule.write_text(f"from packing._kernels import setting\n{source}")
    assert cold.run()[0] == ANSWER
    (cold.kernels / "setting.py").write_text("EXTRA = 2\n")
    assert cold.run()[0] == cold.run(NUMBA_DISABLE_JIT="1")[0] != ANSWER


def test_a_new_error_message_keeps_the_cache(cold):
    assert cold.run() == (ANSWER, {"saved"})
    with (cold.root / "packing" / "_core" / "inputs.py").open("a") as source:
        source.write("# another wording\n")
    assert cold.run() == (ANSWER, {"loaded"})


def test_kernels_read_nothing_that_the_cache_key_leaves_out():
    packing.warmup()
    for kernel in KERNELS:
        function = kernel.function
        for name in set(function.__code__.co_names) & function.__globals__.keys():
            home = sys.modules[function.__module__]
            imports = re.findall(r"(?m)^from (packing\S*) import (.*)", inspect.getsource(home))
            for module in (module for module, names in imports if name in names.split(", ")):
                assert re.match(r"packing\.(_kernels|_core\.(loads|types)$)", module), name


def test_an_upgrade_under_a_running_process_saves_nothing(cold):
    edit = f"import packing; open({str(cold.kernels / 'bins.py')!r}, 'a').write('#'); "
    assert cold.run(edit) == (ANSWER, set())


@pytest.mark.parametrize(
    "change",
    [
        "del caching.CompileResultCacheImpl",
        "del caching.FunctionCache",
        "del cpu.CPUTargetOptions.__base__._nrt",
        "del cpu.CPUTargetOptions.__base__.no_cfunc_wrapper",
    ],
)
@pytest.mark.long
def test_numba_may_lose_its_private_parts(cold, change):
    imports = "import numba; from numba.core import caching, cpu"
    assert cold.run(f"{imports}; numba.njit(lambda: 0)(); {change}; ")[0] == ANSWER


def test_nowhere_to_write(cold):
    # Files in place of the folders stop root too, which permissions would not.
    (cold.kernels / "__pycache__").touch()
    (cold.root / "home").touch()
    assert cold.run() == (ANSWER, set())


@pytest.mark.skipif(sys.platform == "win32", reason="needs a file size limit")
@pytest.mark.long
def test_a_full_disk(cold):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); "
    assert cold.run(limit) == (ANSWER, set())
    assert cold.run() == (ANSWER, {"saved"})


@pytest.mark.long
def test_eight_processes_on_a_cold_cache(cold):
    processes = [cold.start() for _ in range(8)]
    assert {finish(process)[0] for process in processes} == {ANSWER}
    assert cold.run() == (ANSWER, {"loaded"})


def test_import_is_light():
    heavy = {"numba", "llvmlite", "torch", "rich", "highspy", "scipy", "pyarrow"}
    code = f"import sys, packing; packing.lower_bound([1], 2); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_one_specialisation_a_kernel_and_no_gil():
    packing.warmup()
    for packer in packing.ALGORITHMS.values():
        for form in FORMS.values():
            packer(form(LENGTHS), np.int32(110), max_items=np.uint8(2))
    for each in KERNELS:
        assert len(each.compiled.signatures) == 1
        assert each.compiled.targetoptions["nogil"] != each.function.__module__.endswith("lists")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods()))
)
def test_workers_agree_with_the_parent(method):
    lengths = np.random.default_rng(0).integers(0, 100, 500)
    expected = [packer(lengths, 128) for packer in packing.ALGORITHMS.values()]
    with multiprocessing.get_context(method).Pool(1) as pool:
        results = [pool.apply(packer, (lengths, 128)) for packer in packing.ALGORITHMS.values()]
    assert results == expected


@pytest.mark.parametrize("name", packing.ALGORITHMS)
def test_memory_does_not_follow_the_capacity(name):
    lengths = [2**39 + 1, 2**39, 2**31, 7]
    packing.pack(lengths, 2**40, algorithm=name)
    tracemalloc.start()
    result = packing.pack(lengths, 2**40, algorithm=name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.is_optimal
    assert peak < 2**20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("pause", [0.01, 0.1, 0.3, 1])
@pytest.mark.long
def test_a_fork_during_another_threads_first_call(cold, pause):
    code = f"""
import os, signal, threading, time, packing
def call():
    return packing.pack([6, 7, 3], 10, algorithm="worst_fit").fingerprint
threading.Thread(target=call).start()
time.sleep({pause})
if not os.fork():
    signal.alarm(100)
    os._exit(len(call()))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 16
"""
    assert cold.run(code)[0] == ANSWER


@pytest.mark.parametrize(
    ("names", "call"),
    [
        ("first_fit_decreasing", "first_fit_decreasing(lengths, 1000, align=2)"),
        ("best_fit_decreasing limits", "best_fit_decreasing(lengths, 1000, limits=limits)"),
        ("fewest_bins thorough", "fewest_bins(lengths, 1000, effort='thorough')"),
        ("pack_histogram", "pack_histogram(dict.fromkeys(lengths, 3), 1000, max_items=3)"),
        ("schedule", "schedule(lengths, 1000, ranks=4, seed=1, objective='total')"),
        ("schedule padded", "schedule(lengths, 1000, ranks=4, padded=True, max_items=3)"),
        (
            "schedule PrefixTree",
            "schedule(PrefixTree([[n % 3] * n for n in lengths]), 999, ranks=4)",
        ),
        ("context_schedule", "context_schedule(lengths, 400, ranks=4)"),
    ],
)
@pytest.mark.long
def test_warmup_takes_what_a_job_needs_and_not_all(names, call):
    code = f"""
from packing import *
from packing._kernels.jit import KERNELS
count = lambda: sum(each.compiled is not None for each in KERNELS)
warmup(*{names.split()})
ready = count()
lengths = [250 + 37 * n * n % 251 for n in range(60)]
limits = dict(tiles=([n % 5 for n in lengths], 6))
{call}.validate()
assert count() == ready, [each.function for each in KERNELS if each.compiled]
warmup()
assert ready < count() == len(KERNELS)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_warmup_knows_every_kernel_and_refuses_other_names():
    for path in (Path(packing.__file__).parent / "_kernels").glob("[a-z]*.py"):
        importlib.import_module(f"packing._kernels.{path.stem}")
    packing.warmup()
    assert all(each.compiled for each in KERNELS)
    with pytest.raises(packing.PackingError, match=r"'shedule'.*schedule"):
        packing.warmup("shedule")
