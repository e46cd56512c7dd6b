"""The collator beside transformers' own, and the sampler's speed and mix."""

import numpy as np
import pytest

from bench.measure import run_once, run_timed
from bench.workloads import load

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from packing.torch import PackedBatchSampler, PackedCollator  # noqa: E402

ROWS = {"2 x 16 tokens": [16] * 2, "8 x 256 tokens": [256] * 8, "14 x 2,300 tokens": [2300] * 14}
MIXES = (
    ("log-normal", 2000),
    ("log-normal", 20_000),
    ("azure_2023_conv", 100_000),
    ("azure_2023_conv", 1_000_000),
)
FORMS = ("lists", "tensors")
COLLATORS = {
    "ours": PackedCollator(),
    "theirs": transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    ),
}


@pytest.mark.parametrize("method", COLLATORS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("row", ROWS)
def test_collator(benchmark, row, form, method):
    tokens = [torch.arange(length) for length in ROWS[row]]
    samples = [{"input_ids": each.tolist() if form == "lists" else each} for each in tokens]
    info = {"kind": "collator", "workload": row, "form": form, "method": method}
    batch = run_timed(benchmark, lambda: COLLATORS[method](samples), **info)
    assert batch["input_ids"].shape == (1, sum(ROWS[row]))


@pytest.mark.parametrize("step", ["plan", "state"])
def test_sampler(benchmark, step):
    lengths, capacity = load("long tail", 1_000_000)
    PackedBatchSampler(lengths[:500], capacity, num_replicas=8, rank=0)

    def make():
        return PackedBatchSampler(lengths, capacity, num_replicas=8, rank=0)

    if step == "plan":
        assert len(run_once(benchmark, make, kind="sampler", method=step))
    else:
        sampler = make()
        batches = iter(sampler)
        state = run_timed(
            benchmark, lambda: next(batches) and sampler.state_dict(), kind="sampler", method=step
        )
        assert state["position"]


@pytest.mark.parametrize(("name", "items"), MIXES)
def test_mix(benchmark, name, items):
    """How evenly steps hold samples, beside the same batches dealt at random."""
    rng = np.random.default_rng(0)
    if name == "log-normal":
        lengths, capacity = rng.lognormal(np.log(600), 1, items).clip(1, 2048).astype(int), 2048
    else:
        lengths, capacity = load(name)
        lengths = rng.choice(lengths, items)
    info = {"kind": "mix", "workload": name, "items": items}
    plan = run_once(
        benchmark,
        lambda: PackedBatchSampler(lengths, capacity, num_replicas=8, rank=0).plan,
        **info,
    )
    counts = np.diff(plan.offsets)

    def spread(batches):
        steps = batches.reshape(8, -1).sum(axis=0)
        return steps.std() / steps.mean()

    dealt = np.mean([spread(rng.permutation(counts)) for _ in range(20)])
    benchmark.extra_info.update(spread=spread(counts), dealt=dealt, lockstep=plan.lockstep)
    assert counts.sum() == items
