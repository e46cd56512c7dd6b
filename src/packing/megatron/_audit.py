"""The audit, for one chunk of a model: a short row runs with and without sharing.

A chunk may have no embedding and no head. So a table gives each token a made-up state, and we
compare the decoder's outputs and that table's gradient. No message passes between stages. Ranks
that share layers or experts make the same passes, whatever each of them finds.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from packing._core.options import aligned
from packing.megatron._patches import own_part, run, take, whole
from packing.megatron._row import merge
from packing.torch._model.checks.audit import side_effect, what_differs
from packing.torch._model.checks.limits import nudge
from packing.torch._model.checks.sampling import Sample
from packing.torch._model.checks.snapshot import Snapshot, leaving_no_trace
from packing.torch._model.core.dropout import devices_of, drawing_from, has_drawn, random_state
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.warning import Obstacle

_ATTEMPTS = 2  # a router may choose another expert by rounding alone
_WORDS = 16
_PROMPTS = (11, 11, 0, 11)  # by sample: how many tokens it shares with the first
_LENGTH = 16


def audit(model: Any) -> Obstacle | None:
    before = random_state(devices_of(model))
    with leaving_no_trace(model), drawing_from(before), _frozen_in_training(model):
        _sample(model, 0)  # a layer may set itself up in its first call
        modules = Snapshot(model.modules())
        idle = _sample(model, 1, loss_weight=0.0)
        cause = side_effect(modules, idle.gradients)
        differing = []
        for seed in range(_ATTEMPTS):
            expected = _sample(model, seed)
            rounded = _sample(model, seed, is_nudged=True)
            differing.append(what_differs(_sample(model, seed, shares=True), expected, rounded))
        if has_drawn(before):
            cause = "a layer draws random numbers for each sample"
    if all(differing):
        cause = cause or f"it gives other {differing[0]} on shared tokens"
    return Obstacle(cause, "To get the gain, train without that layer or hook") if cause else None


@contextlib.contextmanager
def _frozen_in_training(model: Any) -> Iterator[None]:
    """Megatron's backward pass writes straight to a weight's gradient, unless it is frozen."""
    with contextlib.ExitStack() as stack:
        for weight in model.parameters():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        for module in model.modules():
            stack.enter_context(overriding(module, training=True))
        stack.enter_context(torch.enable_grad())
        yield


def _sample(
    model: Any,
    seed: int,
    *,
    shares: bool = False,
    is_nudged: bool = False,
    loss_weight: float = 1.0,
) -> Sample:
    from megatron.core.packed_seq_params import PackedSeqParams

    config = model.config
    weight = next(model.decoder.parameters(), None)
    device = (next(model.parameters()) if weight is None else weight).device
    random = np.random.default_rng(seed)
    ranks = config.tensor_model_parallel_size
    length = aligned(_LENGTH, ranks)
    samples = random.integers(_WORDS, size=(len(_PROMPTS), length))
    for sample, prompt in zip(samples, _PROMPTS, strict=True):
        sample[:prompt] = samples[0, :prompt]
    ids = samples.flatten()
    edges = np.arange(len(samples) + 1) * length
    row = merge(ids, edges, ranks) if shares else None

    def normal(rows: int) -> torch.Tensor:
        values = random.standard_normal((rows, 1, config.hidden_size), np.float32)
        return torch.from_numpy(values).to(device, config.params_dtype)

    table = normal(_WORDS).requires_grad_()
    states = take(nudge(table, seed) if is_nudged else table, 0, ids[row.sources] if row else ids)
    states = own_part(model, states)
    starts = torch.from_numpy(edges).to(device, torch.int32)
    call = {
        "input_ids": torch.from_numpy(ids)[None].to(device),
        "position_ids": None,
        "attention_mask": None,
        "packed_seq_params": PackedSeqParams(
            "thd", starts, starts, max_seqlen_q=length, max_seqlen_kv=length
        ),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(overriding(model, post_process=False))
        stack.enter_context(overriding(model.decoder, input_tensor=states))
        if model.pre_process:
            add_states = model.embedding.register_forward_hook(lambda _, __, out: out + states)
            stack.enter_context(add_states)
        output = whole(model, run(model, call, row, None))
    output = take(output, 0, row.places) if row else output
    torch.autograd.backward(output, normal(len(ids)) * loss_weight)
    assert table.grad is not None
    return Sample(output.detach(), [table.grad])
