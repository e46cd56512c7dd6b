"""Attention as one operator, which `torch.compile` does not look into. It saves each key once."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from packing.torch._model.attention import tiles, varlen
from packing.torch._model.attention.pattern import Pattern

KERNELS: dict[str, ModuleType] = {"cpu": tiles, "cuda": varlen}
# torch 2.6 cannot read the schemas from these annotations.
_SETTINGS = "Tensor pattern, SymInt[] window, float scale"
_FORWARD = (
    f"(Tensor query, Tensor key, Tensor value, Tensor? sinks, {_SETTINGS}) -> (Tensor, Tensor)"
)
_BACKWARD = f"(Tensor gradient, Tensor[] saved, {_SETTINGS}) -> Tensor[]"


@torch.library.custom_op("packing::attention", mutates_args=(), schema=_FORWARD)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    pattern: Tensor,
    window: list[int],
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The output `[tokens, heads, size]` and its log-sum-exp `[tokens, heads]`."""
    kernel = KERNELS[query.device.type]
    output, lse = kernel.forward(query, key, value, Pattern.of(pattern), window, scale)
    if sinks is not None:  # one more key for each head, with a fixed score and a zero value
        output.mul_((lse - sinks).sigmoid()[..., None])
        lse = torch.logaddexp(lse, sinks.to(lse.dtype))
    return output, lse


@torch.library.custom_op("packing::attention_backward", mutates_args=(), schema=_BACKWARD)
def _attention_backward(
    gradient: Tensor, saved: list[Tensor], pattern: Tensor, window: list[int], scale: float
) -> list[Tensor]:
    kernel = KERNELS[gradient.device.type]
    found: list[Tensor] = kernel.backward(gradient, saved, Pattern.of(pattern), window, scale)
    return found


@attention.register_fake
def _(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide)


@_attention_backward.register_fake
def _(gradient: Tensor, saved: list[Tensor], *_: object) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in saved[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, sinks, ctx.pattern, ctx.window, ctx.scale = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*tensors, *output, sinks)


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, sinks = ctx.saved_tensors
    gradients = _attention_backward(gradient, saved, ctx.pattern, ctx.window, ctx.scale)
    if sinks is not None:
        output, lse = saved[3:]
        drawn = (sinks - lse).exp() * (gradient.to(lse.dtype) * output).sum(dim=-1)
        sinks = -drawn.sum(dim=0).to(sinks.dtype)
    return *gradients, sinks, None, None, None


attention.register_autograd(_backward, setup_context=_save)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def kernel_fault(device: torch.device, dtype: torch.dtype, size: int) -> str:
    """Why the device has no kernel for heads of this size that attends as we do. Else empty."""
    if device.type not in KERNELS:
        return f"there is no kernel for {device.type}"
    fault = _try(KERNELS[device.type], device, dtype, size)
    return fault and f"the kernel of torch {torch.__version__}, on {dtype} heads of {size}, {fault}"


@functools.cache
def _try(kernel: ModuleType, device: torch.device, dtype: torch.dtype, size: int) -> str:
    """Tries it, because kernels differ on where queries stand, and on a window's edge.

    Two samples share their first four tokens, and two query heads share one key head.
    """
    ends, depths = torch.tensor(
        [[9] * 4 + [6] * 2 + [9] * 3, [0, 1, 2, 3, 4, 5, 4, 5, 6]], device="cpu"
    )
    generator = torch.Generator("cpu").manual_seed(0)
    gradient, *tensors = (
        torch.randn(9, heads, size, generator=generator, device="cpu").to(dtype)
        for heads in (2, 2, 1, 1)
    )
    for back in (-1, 2):
        first = (depths - back).clamp(min=0) * (back >= 0)
        places = torch.arange(9, device="cpu")[:, None]
        seen = (places >= places.T) & (places < ends) & (depths >= first[:, None])
        settings = Pattern.of(torch.stack([ends, depths, first, depths])), [back, 0], size**-0.5
        moved = [each.to(device) for each in (gradient, *tensors)]
        try:
            output, lse = kernel.forward(*moved[1:], *settings)
            found = [output, lse, *kernel.backward(moved[0], [*moved[1:], output, lse], *settings)]
        except (RuntimeError, ImportError, AttributeError) as error:  # not in this build or GPU
            return f"raises {error!r}"
        for ours, theirs in zip(found, _by_hand(gradient, tensors, seen), strict=True):
            if not (ours.cpu() - theirs).norm() <= 0.03 * theirs.norm():
                return "gives other values"
    return ""


def _by_hand(gradient: Tensor, tensors: list[Tensor], seen: Tensor) -> list[Tensor]:
    """The output, the log-sum-exp and the three gradients, for one key head."""
    gradient, query, key, value = (each.double().transpose(0, 1) for each in (gradient, *tensors))
    scale = query.shape[-1] ** -0.5
    scores = (query @ key.mT * scale).masked_fill(~seen, -torch.inf)
    weights = scores.softmax(dim=-1)
    output = weights @ value
    for_scores = weights * (gradient @ value.mT - (gradient * output).sum(-1, True)) * scale
    by_head = for_scores.mT @ query, weights.mT @ gradient
    found = output, scores.logsumexp(-1), for_scores @ key, *(each.sum(0, True) for each in by_head)
    return [each.transpose(0, 1) for each in found]
