"""`forward` and `forward_backward`, against the same GRPO step on padded micro-batches."""

import re
from functools import partial

import numpy as np
import pytest

from bench.measure import run_in_turns, run_once
from bench.workloads import load_tree, make_sequences
from packing import Cost, PrefixTree
from tests.loopback import on_two_ranks

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from bench.training.models import VOCABULARY, make_model  # noqa: E402
from bench.training.rollouts import padded, rollouts  # noqa: E402
from packing.torch import forward, forward_backward  # noqa: E402
from packing.torch._step.entries import Offer, Place, entry_of  # noqa: E402
from packing.torch._step.planning import Planner  # noqa: E402
from packing.torch._step.rows import read_rows  # noqa: E402

pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.slow]
NO_GAIN = "nothing shared or padded"
WORKLOADS = ("rl_video", "rl_dapo", NO_GAIN)
RANKS = (8, 32)
ROWS, SHRINK = 8, 8  # of a padded micro-batch; what real lengths are divided by


def step_of(name, groups=4):
    if name == NO_GAIN:
        tokens = np.random.default_rng(0).integers(VOCABULARY, size=(groups * ROWS, 256))
        batch = padded(tokens[:, :1], tokens[:, 1:])
    else:
        batch = rollouts(name, groups, SHRINK)
    rows, width = batch["input_ids"].shape
    prompt_width = width - batch["response_mask"].shape[1]
    batch["response_mask"] = torch.nn.functional.pad(batch["response_mask"], (prompt_width, 0))
    batch["advantages"] = torch.linspace(-1, 1, rows)[:, None].to(batch["input_ids"].device)
    return batch


def loss_of(log_probs, part):
    drift = part["reference"] - log_probs
    gains = (log_probs - part["old"]).exp() * part["advantages"] - 0.01 * (drift.exp() - drift - 1)
    return -(gains * part["response_mask"]).sum()


def padded_log_probs(model, part):
    """It leaves out the columns that are padding in every row, and the logits of the prompts."""
    real = part["attention_mask"].any(0).nonzero()
    start, stop = int(real[0]), int(real[-1]) + 1
    first = int(part["response_mask"].any(0).nonzero()[0])
    ids, mask = (part[name][:, start:stop] for name in ("input_ids", "attention_mask"))
    logits = model(ids, mask, logits_to_keep=stop - first + 1, use_cache=False).logits[:, :-1]
    chosen = logits.float().log_softmax(-1).gather(-1, ids[:, first - start :, None])[..., 0]
    return torch.nn.functional.pad(chosen, (first, part["input_ids"].shape[1] - stop))


def padded_step(model, reference, batch):
    loss = 0.0
    for start in range(0, len(batch["input_ids"]), ROWS):
        part = {name: column[start : start + ROWS] for name, column in batch.items()}
        with torch.no_grad():
            part["old"] = padded_log_probs(model, part)
            part["reference"] = padded_log_probs(reference, part)
        own = loss_of(padded_log_probs(model, part), part)
        own.backward()
        loss += own.item()
    return loss


def packed_step(model, reference, batch, **options):
    options |= {"capacity": ROWS * batch["input_ids"].shape[1], "mask": "response_mask"}
    batch = dict(batch)
    batch["old"] = forward(model, batch, **options).log_probs
    batch["reference"] = forward(reference, batch, **options).log_probs
    result = forward_backward(model, batch, lambda x, part: loss_of(x.log_probs, part), **options)
    return result.loss.item()


@pytest.mark.parametrize("name", WORKLOADS)
def test_grpo_step(benchmark, name):
    batch = step_of(name)
    calls = {
        way: partial(step, make_model("padded"), make_model("padded"), batch)
        for way, step in (("padded", padded_step), ("ours", packed_step))
    }
    assert calls["ours"]() == pytest.approx(calls["padded"](), rel=1e-2, abs=1e-2)
    run_in_turns(benchmark, calls, 2, kind="loop", workload=name)


def test_two_ranks(benchmark):
    batch = step_of("rl_video", 8)
    output = run_once(benchmark, lambda: on_two_ranks("-m", "bench.test_loop"), kind="loop_ranks")
    computed = [int(each) for each in re.findall(r"tokens (\d+)\.", output)]
    rows = zip(batch["input_ids"].cpu(), batch["attention_mask"].cpu(), strict=True)
    distinct = PrefixTree([ids[mask != 0].numpy() for ids, mask in rows]).tokens()
    benchmark.extra_info["excess"] = max(computed) / (distinct / 2)
    assert len(computed) == 2


@pytest.mark.parametrize("ranks", RANKS)
def test_plan_for_many_ranks(benchmark, ranks):
    """Each group is dealt among the ranks. The baseline is one rank's plan of all the rows."""
    sequences = make_sequences(load_tree("rl_video"), VOCABULARY, SHRINK)[:1024]
    rows = [read_rows({"input_ids": torch.tensor(each)[None]}, {})[0] for each in sequences]
    tree, capacity = PrefixTree(sequences), ROWS * max(map(len, sequences))
    planner = Planner(capacity=capacity, largest=capacity, shares=True, cost=Cost(), trains=True)

    def tokens(count):
        offers = []
        for rank in range(count):
            own = enumerate(rows[rank::count])
            entries = [entry_of(row, Place(rank, 0, at), 1, label=at) for at, row in own]
            offers.append(Offer([entries], set(), capacity, False))
        bins = (each for slot in planner.plan(offers, 1).slots for each in slot)
        return sum(tree.tokens([x.row * count + x.rank for x in each]) for each in bins if each)

    found = run_once(benchmark, lambda: tokens(ranks), kind="loop_plan", ranks=ranks)
    benchmark.extra_info["excess"] = found / tokens(1)


def _count_on_this_rank():
    """The tokens with gradients at the third step, which is the first with no audit."""
    from torch import distributed

    distributed.init_process_group("gloo")
    rank, model, tokens = distributed.get_rank(), make_model("padded"), []
    batch = {name: column[rank::2] for name, column in step_of("rl_video", 8).items()}
    parallel, reference = torch.nn.parallel.DistributedDataParallel(model), make_model("padded")
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, inputs, __: tokens.append(inputs[0].shape[:2].numel() * torch.is_grad_enabled())
    )
    for _ in range(3):
        tokens.clear()
        packed_step(parallel, reference, batch, group=distributed.group.WORLD)
    print(f"tokens {sum(tokens)}.", flush=True)
    distributed.barrier()


if __name__ == "__main__":
    _count_on_this_rank()
