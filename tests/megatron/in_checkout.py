"""slime's or miles' own passes on two gloo ranks, with and without `packing.slime.init`."""

import contextlib
import random
import sys

from tests.megatron.checkouts import Checkout, arguments, sample_of

# isort: split
import pytest
import torch
import torch.distributed as dist

from packing.compat._sharing import INIT_PATH
from tests.megatron.models import VOCABULARY, make_chunks, parallel
from tests.megatron.two_ranks import EXPERTS, PIPELINE, TENSOR, telling
from tests.support.closeness import assert_close

CAP, PADDING = 128, 16


def groups(*, equal_responses=False):
    rng, samples = random.Random(0), []
    for group in range(4):
        prompt = rng.choices(range(VOCABULARY), k=10 if equal_responses else 40 + 5 * group)
        usual = rng.choices(range(VOCABULARY), k=20 + 8 * group)
        for _ in range(6):
            own = rng.choices(range(VOCABULARY), k=rng.randint(1, 12))
            samples.append(sample_of(prompt, usual if equal_responses else own, rng.gauss(0, 1)))
    return samples


def prompt_loss(args, batch, logits, sum_of_sample_mean):
    """It reads every token's logits."""
    loss = logits[0, : sum(batch["total_lengths"])].square().sum() / 100
    return loss, {"loss": loss.detach()}


def run(checkout, samples, settings, *, init, tokens, **flags):
    args = arguments(max_tokens_per_gpu=CAP, vocab_size=VOCABULARY, **flags)
    args.custom_megatron_init_path = INIT_PATH if init else None
    checkout.start_worker(args)
    chunks, rows = make_chunks(**settings), []
    data = checkout.share_of(args, samples, tokens)
    chunks[0].module.register_forward_hook(lambda _, __, output: rows.append(output.shape[:2]))
    log_probs = checkout.log_probs(args, chunks, data)
    found = [None, None]
    dist.all_gather_object(found, dict(zip(data["partition"], log_probs or (), strict=False)))
    log_probs = found[0] | found[1]
    data["log_probs"] = [log_probs[at] + 0.1 * (at % 5 - 2) for at in data["partition"]]
    metrics, gradient = checkout.train(args, chunks, data)
    assert max(map(max, rows)) <= CAP + PADDING  # of logits, or of a stage's states
    return torch.cat([log_probs[at] for at in sorted(log_probs)]), gradient, metrics


def compare(checkout, settings, samples=None, *, init=True, tokens=True, expected=None, **flags):
    """Gives the saved share, on a rank that logs."""
    print(settings, flags, flush=True)
    samples = samples or groups()
    with parallel(**settings):
        *theirs, their_metrics = run(checkout, samples, settings, init=False, tokens=False, **flags)
        with expected or contextlib.nullcontext():
            *ours, metrics = run(checkout, samples, settings, init=init, tokens=tokens, **flags)
    for pair in zip(ours, theirs, strict=True):
        assert_close(*pair)
    saved = metrics.pop("packing/saved_share", None)
    assert metrics == pytest.approx(their_metrics, abs=1e-4, rel=1e-4)
    return saved


if __name__ == "__main__":
    dist.init_process_group("gloo")
    checkout = Checkout(sys.argv[1])
    assert compare(checkout, {}) > 0.65
    assert compare(checkout, TENSOR | {"sequence_parallel": True}, loss_type="sft_loss") > 0.65
    assert (compare(checkout, PIPELINE) is None) == (dist.get_rank() == 0)
    assert compare(checkout, EXPERTS | {"expert_model_parallel_size": 2}) > 0.65
    # The plan by tree would give too many logits.
    assert compare(checkout, {}, groups(equal_responses=True)) > 0.3
    # One half is missing, or the model will not share.
    assert 0 < compare(checkout, {}, tokens=False) < 0.65
    without_init = pytest.warns(UserWarning, match="add --custom-megatron-init-path")
    assert compare(checkout, {}, init=False, expected=without_init) is None
    assert compare(checkout, {"qk_clip": True}, expected=telling("largest logit")) == 0
    own_loss = {"loss_type": "custom_loss", "custom_loss_function_path": "__main__.prompt_loss"}
    assert compare(checkout, {}, **own_loss) is not None
    print("every check passed", flush=True)
    dist.destroy_process_group()
