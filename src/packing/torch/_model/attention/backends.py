"""The ways to attend over a packed row, and what each of them can do.

Each layer takes the first of these that gives exactly its own attention:

1. The model's own FlashAttention, if it has that, and shared prefixes are short.
2. A fused kernel of torch's, through our operator. It keeps each shared key once.
3. Padded batches of runs of about one length. They can do anything, and are the slowest.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from packing import PackingError
from packing.torch._model.attention.buckets import by_bucket
from packing.torch._model.attention.kernels import choose_kernel
from packing.torch._model.attention.mask import PackedMask, is_flash
from packing.torch._model.attention.operator import attention
from packing.torch._model.attention.pattern import Settings
from packing.torch._model.core.families import family_named
from packing.torch._model.core.packed_row import select
from packing.torch._model.core.patching import implementation
from packing.torch._model.core.state import LAYOUT
from packing.torch._model.core.types import Arguments, Layer
from packing.torch._model.core.warning import warn_slow

# cuDNN would build a graph for each bucket's shape.
_SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MOST_SAVED = 2  # gathered keys for each token, past which the backward pass gathers them again
_NOT_REPRODUCED = {
    "position_bias": "a position bias",
    "head_mask": "a head mask",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


class LayerCall(NamedTuple):
    """One layer's call. `options` are its keywords, with `dropout` and `scaling`."""

    module: Layer
    mask: PackedMask
    options: Arguments


def attend(
    module: Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: `[1, heads, tokens, size]` in, tokens before heads out."""
    mask = attention_mask
    name = type(module).__name__
    for option, what in _NOT_REPRODUCED.items():
        if options.get(option) is not None:
            raise PackingError(f"{name} has {what}, which we do not reproduce")
    if (
        not isinstance(mask, PackedMask)
        or not query.shape[2] == key.shape[2] == mask.fields.shape[1]
    ):
        raise PackingError(f"{name} attends to more than its own row's tokens")
    options.pop(LAYOUT, None)
    if mask.columns is not None:  # the layer has scaled its queries by their places in our row
        scales = family_named(module.config.model_type).query_scales
        assert scales is not None
        places = torch.arange(query.shape[2], device=query.device)
        ratios = scales(module, mask.columns.to(query.device)) / scales(module, places)
        query = (query * ratios[:, None]).to(query.dtype)
    by_token = [tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value)]
    query, key, value = _as_autocast_would(*by_token)
    if mask.unattended is not None:
        value = value.masked_fill(mask.unattended[:, None, None].to(value.device), 0)
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    call = LayerCall(module, mask, {**options, "dropout": dropout, "scaling": scaling})
    return _route(call, query, key, value)[None], None


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: PackedMask,
    *,
    scale: float | None,
    dropout: float = 0.0,
) -> Tensor:
    """For any other model. Tensors are `[tokens, heads, size]`."""
    options = {"dropout": dropout, "scaling": query.shape[-1] ** -0.5 if scale is None else scale}
    no_module = cast(Layer, None)  # only a model's own kernels and soft caps read it
    call = LayerCall(no_module, mask, options)
    output: Tensor = _route(call, *_as_autocast_would(query, key, value))
    return output


def _as_autocast_would(*tensors: Tensor) -> list[Tensor]:
    kind = tensors[0].device.type
    if not torch.is_autocast_enabled(kind):
        return list(tensors)
    return [tensor.to(torch.get_autocast_dtype(kind)) for tensor in tensors]


def _route(call: LayerCall, query: Tensor, key: Tensor, value: Tensor) -> Any:
    """The model's FlashAttention, or else a fused kernel, or else padded buckets."""
    mask = call.mask
    is_capped = call.options.get("softcap") is not None
    # The model's gives no log-sum-exp, so it needs a long prefix's keys once for each run.
    has_flash = mask.window is not None and is_flash(mask.implementation)
    if has_flash and not mask.has_long_prefixes:
        return _gathering(_flash, "", call, query, key, value)
    if is_capped:
        kernel = ""
        cause = "only FlashAttention has a soft cap"
    elif mask.window is None and not query.is_cpu:
        kernel = ""
        cause = "its mask is no plain window"
    else:
        back, ahead = mask.window or (-1, 0)
        has_window = bool(back >= 0)
        is_causal = bool(ahead == 0)
        has_dropout = bool(call.options["dropout"])
        size = int(max(query.shape[2], value.shape[2]))
        kernel, cause = choose_kernel(
            query.device, query.dtype, size, has_window, is_causal, has_dropout
        )
    if kernel:
        return _fused(kernel, call, query, key, value)
    if has_flash:
        return _gathering(_flash, "", call, query, key, value)
    if query.is_cpu and (is_capped or call.options["dropout"]):
        cause = ""  # nothing is faster there
    return _gathering(_buckets, cause, call, query, key, value)


def _fused(kernel: str, call: LayerCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Our operator. Its kernels want heads of one size, which zeros make them."""
    size = value.shape[2]
    options = call.options
    if size != query.shape[2]:
        widest = max(size, query.shape[2])
        query, key, value = (
            pad(tensor, (0, widest - tensor.shape[2])) for tensor in (query, key, value)
        )
    back, ahead = call.mask.window or (-1, 0)
    settings = Settings(back, ahead, float(options["scaling"]), options["dropout"])
    output = attention(query, key, value, options.get("s_aux"), kernel, call.mask, settings)
    return output if size == output.shape[2] else output[..., :size]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gathering(way: Callable[..., Tensor], cause: str, call: LayerCall, *tensors: Tensor) -> Tensor:
    """Runs a way to attend that copies keys, which autograd would save once for each run."""
    if cause:
        warn_slow(f"packed attention runs on padded batches, which is slower, because {cause}")
    if call.mask.pattern.copies <= _MOST_SAVED or not torch.is_grad_enabled():
        return way(call, *tensors)
    output: Tensor = checkpoint(way, call, *tensors, use_reentrant=False)
    return output


def _flash(call: LayerCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The model's own FlashAttention, in one call."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    runs = call.mask.pattern.runs(query.device)
    name = call.mask.implementation
    if runs.key_indices is not None:
        key = select(key, runs.key_indices)
        value = select(value, runs.key_indices)
    names = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
    with implementation(call.module.config, name):
        output: Tensor = ALL_ATTENTION_FUNCTIONS[name](
            call.module,
            *(tensor.transpose(0, 1)[None] for tensor in (query, key, value)),
            None,
            **call.options,
            **dict(zip(names, runs.layout, strict=True)),
        )[0]
    return output.reshape(*query.shape[:2], -1)


def _buckets(call: LayerCall, *tensors: Tensor) -> Tensor:
    """SDPA, or the model's own eager attention for what SDPA lacks."""
    module = call.module
    options = call.options
    needs = [need for need in ("softcap", "s_aux") if options.get(need) is not None]
    if not needs:
        with sdpa_kernel(_SDPA_KERNELS):
            return by_bucket(functools.partial(_sdpa, options), call.mask.pattern, *tensors)
    eager = inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")
    if eager is None:
        name = type(module).__name__
        what = " and ".join(needs)
        raise PackingError(f"{name} has {what}, but no eager attention that does so")
    return by_bucket(
        lambda *batch: eager(module, *batch, **options)[0], call.mask.pattern, *tensors
    )


def _sdpa(options: Arguments, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    if key.shape[1] != query.shape[1]:  # the fused kernel that takes a mask takes no grouped heads
        key, value = (
            tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value)
        )
    dropout = options["dropout"]
    scale = options["scaling"]
    output = scaled_dot_product_attention(query, key, value, bias, dropout, scale=scale)
    return output.transpose(1, 2)
