"""Attention through a fused kernel, which saves each key once.

`torch.compile` gets one operator that it does not look into. Otherwise a plain function runs, which
costs far less Python.
"""

from typing import Any

import torch
from torch import Tensor

from packing.torch._model.attention.kernels import KERNELS
from packing.torch._model.attention.mask import PackedMask
from packing.torch._model.attention.pattern import Pattern, Settings
from packing.torch._model.attention.varlen import Result

# torch 2.6 cannot read the schemas from annotations.
_SETTINGS = "str kernel, Tensor fields, SymInt back, SymInt ahead, float scale"
_FORWARD = (
    f"(Tensor query, Tensor key, Tensor value, Tensor? sinks, {_SETTINGS}) -> (Tensor, Tensor)"
)
_BACKWARD = f"(Tensor gradient, Tensor[] saved, {_SETTINGS}) -> Tensor[]"


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    kernel: str,
    mask: PackedMask,
    settings: Settings,
) -> Tensor:
    """Tensors are `[tokens, heads, size]`. Dropout stays out of a graph, which may run it twice."""
    output: Tensor
    if torch.compiler.is_compiling() and not settings.dropout:
        layout = kernel, mask.fields, settings.back, settings.ahead, settings.scale
        output = _operator(query, key, value, sinks, *layout)[0]
    else:
        output = _uncompiled(query, key, value, sinks, kernel, mask, settings)
    return output


def _forward(
    tensors: list[Tensor], sinks: Tensor | None, kernel: str, pattern: Pattern, settings: Settings
) -> Result:
    output, lse, state = KERNELS[kernel].forward(*tensors, pattern, settings)
    if sinks is not None:  # one more key for each head, with a fixed score and a zero value
        output.mul_((lse - sinks).sigmoid()[..., None])
        lse = torch.logaddexp(lse, sinks.to(lse.dtype))
    return output, lse, state


def _for_sinks(gradient: Tensor, sinks: Tensor | None, saved: list[Tensor]) -> Tensor | None:
    if sinks is None:
        return None
    *_, output, lse = saved
    drawn = (sinks - lse).exp() * (gradient.to(lse.dtype) * output).sum(dim=-1)
    return -drawn.sum(dim=0).to(sinks.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, sinks, ctx.kernel, mask, settings = inputs
        output, lse, state = _forward(tensors, sinks, ctx.kernel, mask.pattern, settings)
        ctx.layout = mask.pattern, settings
        ctx.save_for_backward(sinks, *tensors, output, lse, *state)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sinks, query, key, value, output, lse, *state = ctx.saved_tensors
        saved = [query, key, value, output, lse]
        gradients = KERNELS[ctx.kernel].backward(gradient, saved, state, *ctx.layout)
        return *gradients, _for_sinks(gradient, sinks, saved), None, None, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _uncompiled(*inputs: Any) -> Any:
    return _Attention.apply(*inputs)  # type: ignore[no-untyped-call]


@torch.library.custom_op("packing::attention", mutates_args=(), schema=_FORWARD)
def _operator(*inputs: Any) -> tuple[Tensor, Tensor]:
    *tensors, sinks, kernel, fields, back, ahead, scale = inputs
    return _forward(tensors, sinks, kernel, Pattern.of(fields), Settings(back, ahead, scale))[:2]


@torch.library.custom_op("packing::attention_backward", mutates_args=(), schema=_BACKWARD)
def _operator_backward(*inputs: Any) -> Any:
    gradient, saved, kernel, fields, *settings = inputs
    return KERNELS[kernel].backward(gradient, saved, [], Pattern.of(fields), Settings(*settings))


@_operator.register_fake
def _(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide)


@_operator_backward.register_fake
def _(gradient: Tensor, saved: list[Tensor], *_: object) -> list[Tensor]:
    query, key, value, _output, _lse = saved
    return [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, sinks, *ctx.layout = inputs
    attended, lse = output
    ctx.mark_non_differentiable(lse)
    ctx.save_for_backward(sinks, query, key, value, attended, lse)


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    sinks, *saved = ctx.saved_tensors
    gradients = _operator_backward(gradient, saved, *ctx.layout)
    return *gradients, _for_sinks(gradient, sinks, saved), *[None] * len(ctx.layout)


_operator.register_autograd(_backward, setup_context=_save)
