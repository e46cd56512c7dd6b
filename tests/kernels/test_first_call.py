"""A process's first small calls are interpreted, and give the compiled kernels' plans."""

import inspect
import random
import subprocess
import sys

import pytest

import packing

pytestmark = [pytest.mark.planners, pytest.mark.versions]


def run(program):
    command = [
        sys.executable,
        "-W",
        "error::RuntimeWarning",
        "-c",
        f"import sys, packing\n{program}",
    ]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def fingerprints():
    rng, found = random.Random(0), []
    for _ in range(60):
        capacity = rng.choice([1, 10, 4096, 2**31 - 1, packing.MAX_LENGTH])
        most = rng.choice([capacity, capacity // 7, min(capacity, 3)])
        lengths = [rng.randint(0, most) for _ in range(rng.choice([1, 5, 40, 150]))]
        tiles = {"tiles": ([rng.randint(0, 4) for _ in lengths], 9)}
        classes = [rng.randint(0, 2) for _ in lengths]
        options = rng.choice([{}, {}, {"max_items": 3}, {"limits": tiles}, {"classes": classes}])
        for name in packing.ALGORITHMS.keys() - {"fewest_bins"}:
            plan = packing.pack(lengths, capacity, algorithm=name, **options)
            found.append((plan.fingerprint, plan.lower_bound, plan.tolist()))
    return sorted(found)


def test_the_plans_are_the_same_without_numba():
    budget = "import random; packing._kernels.jit._seconds_left = 1e9"
    ending = "print(fingerprints()); assert 'numba' not in sys.modules"
    interpreted = run(f"{budget}\n{inspect.getsource(fingerprints)}\n{ending}")
    packing.warmup("first_fit")
    assert interpreted == f"{fingerprints()}\n"


def test_a_small_call_and_a_small_file_import_no_numba(tmp_path):
    (file := tmp_path / "lengths.txt").write_text("\n".join(map(str, range(1, 513))))
    run(
        "from packing._cli.main import main\n"
        "print(packing.best_fit_decreasing(list(range(512)), 2048))\n"
        f"assert main(['pack', {str(file)!r}, '--capacity', '2048']) == 0\n"
        "assert 'numba' not in sys.modules"
    )


@pytest.mark.parametrize(
    "calls",
    [
        "packing.next_fit([1] * 10**5, 9)",
        "while 'numba' not in sys.modules: packing.next_fit([1] * 999, 9)",
    ],
)
def test_a_large_call_or_many_small_ones_load_the_kernels(calls):
    assert run(f"{calls}\nprint('numba' in sys.modules)") == "True\n"
