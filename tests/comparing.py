"""Compares a packed model with its untouched self, on a GPU where there is one."""

import pytest
import torch

from packing.torch import enable_packing, packing_stats

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
every_mode = pytest.mark.parametrize("share", [False, True], ids=["packed", "shared"])


def moved(batch):
    return {
        name: each.to(DEVICE) if torch.is_tensor(each) else each for name, each in batch.items()
    }


def outputs_and_gradients(model, batch, **options):
    batch = moved(batch)
    output = model(**batch, **options)
    values = output.logits if "logits" in output else output.last_hidden_state
    if values.ndim == 3:
        values = values[batch.get("attention_mask", torch.ones_like(values[..., 0])) > 0]
    weights = torch.randn(values.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    model.zero_grad()
    ((values * weights).mean() + (output.get("aux_loss") or 0)).backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return values.detach(), torch.cat(gradients)


def check_alike(model, batch, share=False, tolerance=1e-4, **options):
    model.to(DEVICE)
    expected = outputs_and_gradients(model, batch, **options)
    assert enable_packing(model, share_prefixes=share) is model
    for ours, theirs in zip(outputs_and_gradients(model, batch, **options), expected, strict=True):
        assert (ours - theirs).float().norm() <= tolerance * theirs.float().norm()
    stats = packing_stats(model)
    assert stats["saved_tokens"] > 0
    assert (stats["computed_tokens"] < stats["real_tokens"]) is share
    return stats


def traces(model):
    return [sorted(vars(module)) for module in model.modules()], model.config._attn_implementation
