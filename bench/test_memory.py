"""What a packed model saves for the backward pass, and `token_logprobs` with a real vocabulary."""

from functools import partial

import pytest

from bench.measure import run_in_turns, run_once

torch = pytest.importorskip("torch")
trl = pytest.importorskip("trl")

from bench.training.memory import watch_memory  # noqa: E402
from bench.training.models import DEVICE, VOCABULARY, make_model  # noqa: E402
from bench.training.trainers import skipping_head  # noqa: E402
from packing.torch import token_logprobs  # noqa: E402
from tests.support.comparing import saved_bytes  # noqa: E402

pytestmark = pytest.mark.usefixtures("one_thread")
ROWS = (1, 16, 64)
WORDS = 49_152
SHAPES = {"8 x 256, nothing shared": (8, 0, 256), "8 x 512, 448 shared": (8, 448, 64)}


def batch_of(rows, prompt, response):
    tokens = torch.randint(VOCABULARY, (rows, prompt + response), generator=torch.manual_seed(0))
    tokens[:, :prompt], tokens[:, prompt] = tokens[0, :prompt].clone(), torch.arange(rows)
    return tokens.to(DEVICE)


def test_shared_keys(benchmark):
    model = make_model("shared", hidden_size=128, intermediate_size=512, num_hidden_layers=8)

    def saved(rows):
        return saved_bytes(model, partial(model.model, batch_of(rows, 768, 256 // rows)))

    found = run_once(benchmark, lambda: list(map(saved, ROWS)), kind="keys", device=DEVICE)
    benchmark.extra_info.update(bytes=found)
    assert min(found) > 0


@pytest.mark.parametrize("shape", SHAPES)
def test_head(benchmark, shape):
    """A forward and a backward pass of a packed model, with a loss on the responses."""
    model, tokens = make_model("shared", vocab_size=WORDS), batch_of(*SHAPES[shape])
    mask = (torch.arange(tokens.shape[1], device=DEVICE) >= max(SHAPES[shape][1], 1)).expand_as(
        tokens
    )
    trl.trainer.add_fused_lm_head(model)

    def by_logits():
        logprobs = model(tokens, use_cache=False).logits[:, :-1].float().log_softmax(dim=-1)
        return logprobs.gather(2, tokens[:, 1:, None])[..., 0] * mask[:, 1:]

    def by_trl():
        with skipping_head():
            return model(
                tokens, labels=tokens.masked_fill(~mask, -100), fused_lm_head=True
            ).log_probs

    def step(logprobs):
        loss = logprobs().sum()
        loss.backward()
        return loss.item()

    ways = {"`log_softmax` and `gather`": by_logits, "TRL's chunked head": by_trl}
    ways["`token_logprobs`"] = partial(token_logprobs, model, tokens, mask=mask)
    calls, peaks, losses = {name: partial(step, way) for name, way in ways.items()}, {}, []
    step(ways["`token_logprobs`"])  # so that the gradients exist
    for name, call in calls.items():
        peak = watch_memory(DEVICE)
        losses.append(call())
        peaks[name] = peak()
    run_in_turns(benchmark, calls, 2, kind="head", workload=shape, device=DEVICE, peaks=peaks)
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-4 if DEVICE == "cpu" else 1e-2)
