import re

import pytest
import torch

from packing import schedule
from packing.torch import (
    PackedCollator,
    check_agreement,
    gather,
    loss_scale,
    scatter,
    sum_loss,
)
from tests.loopback import on_ranks, on_two_ranks, run_closed
from tests.torch.distributed.two_ranks import CHECKS


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return on_two_ranks(
        "-m", "tests.torch.distributed.two_ranks", str(tmp_path_factory.mktemp("ranks"))
    )


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
@pytest.mark.frameworks
def test_on_two_ranks(output, name):
    assert output.count(f"passed {name}") == 2


@pytest.mark.long
def test_context_parallel_shards_give_the_unsharded_output():
    assert on_ranks(4, "-m", "tests.torch.distributed.four_ranks").count("passed") == 4


def test_one_process_needs_no_group():
    plan = schedule([3, 9, 4], 10)
    share = scatter("abc", plan)
    check_agreement(plan)
    assert gather([text.upper() for batch in share for text in batch], share) == ["A", "B", "C"]


@pytest.mark.parametrize("capacity", [9, 10])
def test_the_loss_does_not_depend_on_the_split(capacity):
    samples = [{"input_ids": [0] * n, "loss": [loss] * n} for n, loss in ((1, 4.0), (9, 1.0))]
    plan = schedule([1, 9], capacity, loss_tokens=[1, 9])
    batches = [PackedCollator()([samples[i] for i in each]) for each in plan[0]]
    total = sum(sum_loss(b["loss"], torch.ones_like(b["loss"]), b) for b in batches)
    assert total * loss_scale(plan) == pytest.approx(1.3)


@pytest.mark.long
def test_the_grpo_example_learns():
    steps = re.findall(r"reward ([\d.]+), (\d+)%", on_two_ranks("examples/grpo.py"))
    assert float(steps[0][0]) < 0.6 < 0.8 < float(steps[-1][0])
    assert min(int(saved) for _, saved in steps) > 50


@pytest.mark.long
def test_the_trainer_example_learns():
    losses = re.findall(r"loss ([\d.]+) after", on_two_ranks("examples/trainer.py"))
    assert max(map(float, losses)) < 3.9  # chance is log(64) = 4.16


@pytest.mark.frameworks
def test_lightning_on_two_ranks(tmp_path):
    closed = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    assert (
        run_closed(
            "-m", "tests.torch.distributed.on_lightning", tmp_path, timeout=300, **closed
        ).count("passed")
        == 2
    )
