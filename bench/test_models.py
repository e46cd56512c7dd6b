"""`enable_packing` against the same model on the same padded batch, forward and backward."""

from functools import partial

import numpy as np
import pytest

from bench.measure import run_in_turns

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from bench.training.memory import watch_memory  # noqa: E402
from bench.training.models import DEVICE, MODES, VOCABULARY, make_model  # noqa: E402
from bench.training.rollouts import backward, padded, rollouts  # noqa: E402
from packing.torch import PackedCollator, packing_stats  # noqa: E402

pytestmark = pytest.mark.usefixtures("one_thread")
NO_GAIN = "no padding, nothing shared"
BATCHES = ("rl_video", "rl_dapo", "rl_search_r1", NO_GAIN)
ROWS = (512, 4096)


@pytest.mark.parametrize("name", BATCHES)
def test_padded_batch(benchmark, name):
    if name == NO_GAIN:
        tokens = np.random.default_rng(0).integers(VOCABULARY, size=(8, 320))
        batch = padded(tokens[:, :64], tokens[:, 64:])
    else:
        batch = rollouts(name, groups=2)
    models = {mode: make_model(mode) for mode in MODES}
    losses, peaks = [], {}
    for mode, model in models.items():
        backward(model, batch)
        peak = watch_memory(DEVICE)
        losses.append(backward(model, batch))
        peaks[mode] = peak()
    stats = {key: count // 2 for key, count in packing_stats(models["shared"]).items()}
    calls = {mode: partial(backward, model, batch) for mode, model in models.items()}
    run_in_turns(
        benchmark, calls, 4, kind="model", workload=name, device=DEVICE, peaks=peaks, **stats
    )
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-5 if DEVICE == "cpu" else 1e-2)


def test_collated_rows(benchmark):
    """One layer of SmolLM2-135M, on rows of samples of 50 to 400 tokens."""
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 1}
    shape.update(num_attention_heads=9, num_key_value_heads=3)
    rng, calls = np.random.default_rng(0), {}

    def step(model, batch):
        loss = model(**batch).loss
        loss.backward()
        return loss.item()

    for tokens in ROWS:
        ends = np.unique(rng.integers(50, 400, 100).cumsum().clip(max=tokens))
        samples = torch.randint(VOCABULARY, (tokens,), device=DEVICE).tensor_split(
            ends[:-1].tolist()
        )
        for mode in MODES[:2]:
            calls[f"{mode} {tokens}"] = partial(
                step, make_model(mode, "llama", **shape), PackedCollator()(samples)
            )
    run_in_turns(benchmark, calls, kind="rows", device=DEVICE)
    assert calls["padded 512"]() == pytest.approx(calls["packed 512"](), rel=1e-2)
