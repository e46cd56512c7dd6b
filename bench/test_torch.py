"""The collator beside transformers' own, and the sampler on a million samples."""

import pytest

from bench.measure import run_once, run_timed
from bench.workloads import load

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from packing.torch import PackedBatchSampler, PackedCollator  # noqa: E402

ROWS = {"2 x 16 tokens": [16] * 2, "8 x 256 tokens": [256] * 8, "14 x 2,300 tokens": [2300] * 14}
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
