"""Compares a packed model with its untouched self, on a GPU where there is one."""

import copy

import pytest
import torch

from packing.torch import disable_packing, enable_packing, packing_stats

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


def rounding(model, batch, expected, **options):
    """How far the untouched float32 model is from its float64 self, which differs by processor."""
    if expected[0].dtype != torch.float32 or torch.is_autocast_enabled(DEVICE):
        return 0.0, 0.0
    wide = {
        k: v.double() if getattr(v, "dtype", 0) == torch.float32 else v for k, v in batch.items()
    }
    exact = outputs_and_gradients(disable_packing(copy.deepcopy(model)).double(), wide, **options)
    return [(ours - theirs).norm() for ours, theirs in zip(expected, exact, strict=True)]


def check_alike(model, batch, share=False, tolerance=1e-4, **options):
    model.to(DEVICE)
    expected = outputs_and_gradients(model, batch, **options)
    assert enable_packing(model, share_prefixes=share) is model
    for at, ours in enumerate(outputs_and_gradients(model, batch, **options)):
        gap = (ours - expected[at]).float().norm()
        if not gap <= tolerance * expected[at].float().norm():
            assert gap <= 4 * rounding(model, batch, expected, **options)[at]
    stats = packing_stats(model)
    assert stats["saved_tokens"] > 0
    assert (stats["computed_tokens"] < stats["real_tokens"]) is share
    return stats


def traces(model):
    return [sorted(vars(module)) for module in model.modules()], model.config._attn_implementation


def by_logits(model, input_ids, attention_mask, mask=None, temperature=1.0, entropy=False, **rest):
    """`token_logprobs`, from all of the logits."""
    logits = model(input_ids=input_ids, attention_mask=attention_mask, **rest).logits
    logprobs = (logits[:, -input_ids.shape[1] :].float() / temperature).log_softmax(-1)
    found = logprobs.new_zeros(2, *input_ids.shape)
    for row, real in enumerate(attention_mask):
        columns = real.nonzero()[:, 0]
        before = logprobs[row, columns[:-1]]
        found[0, row, columns[1:]] = before.gather(1, input_ids[row, columns[1:], None])[:, 0]
        found[1, row, columns[1:]] = -(before.exp() * before).sum(-1)
    found = found if mask is None else found * mask.to(found)
    return tuple(found) if entropy else found[0]


def saved_bytes(model, function):
    """What autograd keeps for the backward pass of `function()`, weights aside."""

    def storage(tensor):
        return getattr(tensor, "held", tensor).untyped_storage()  # `held` on the simulated GPU

    storages, weights = {}, {storage(each).data_ptr() for each in model.parameters()}

    def note(tensor):
        storages[storage(tensor).data_ptr()] = storage(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function()
    return sum(each.nbytes() for at, each in storages.items() if at not in weights)
