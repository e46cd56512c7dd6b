"""The ways to attend over a packed row, and what each of them can do."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from packing import PackingError
from packing.torch._model.attention.mask import PackedMask, is_flash
from packing.torch._model.attention.operator import attention, kernel_fault
from packing.torch._model.attention.pattern import BLOCK, Pattern
from packing.torch._model.fallback import warn_slow
from packing.torch._model.families import family_named
from packing.torch._model.patching import implementation
from packing.torch._model.row import select
from packing.torch._model.state import LAYOUT
from packing.torch._model.types import Arguments, Layer

# cuDNN would build a graph for each run's length.
_SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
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
    mask, name = attention_mask, type(module).__name__
    for option, what in _NOT_REPRODUCED.items():
        if options.get(option) is not None:
            raise PackingError(f"{name} has {what}, which we do not reproduce")
    if (
        not isinstance(mask, PackedMask)
        or not query.shape[2] == key.shape[2] == mask.pattern.shape[1]
    ):
        raise PackingError(f"{name} attends to more than its own row's tokens")
    options.pop(LAYOUT, None)
    if mask.columns is not None:  # the layer has scaled its queries by their places in our row
        scales = family_named(module.config.model_type).query_scales
        assert scales is not None
        places = torch.arange(query.shape[2], device=query.device)
        ratios = scales(module, mask.columns.to(query.device)) / scales(module, places)
        query = (query * ratios[:, None]).to(query.dtype)
    tensors = [each.squeeze(0).transpose(0, 1) for each in (query, key, value)]
    if torch.is_autocast_enabled(query.device.type):
        tensors = [each.to(torch.get_autocast_dtype(query.device.type)) for each in tensors]
    if mask.unattended is not None:
        tensors[2] = tensors[2].masked_fill(mask.unattended[:, None, None].to(value.device), 0)
    needs = [each for each in ("softcap", "s_aux") if options.get(each) is not None]
    needs += ["dropout"] if dropout else []
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    call = LayerCall(module, mask, {**options, "dropout": dropout, "scaling": scaling})
    if not mask.is_shared and mask.window is not None and is_flash(mask.implementation):
        return _flash(call, *tensors)[None], None
    cause = _obstacle(mask, tensors[0], needs)
    if needs in ([], ["s_aux"]) and not cause:
        return _fused(call, *tensors)[None], None
    if needs in ([], ["dropout"]):
        return _by_run(_sdpa_run, cause, call, *tensors)[None], None
    if _own_eager(call) is None:
        raise PackingError(f"{name} has {' and '.join(needs)}, but no eager attention that does so")
    return _by_run(_eager_run, cause, call, *tensors)[None], None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _flash(call: LayerCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The model's own FlashAttention, in one call."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    runs, name = Pattern.of(call.mask.pattern).runs(query.device), call.mask.implementation
    with implementation(call.module.config, name):
        output: Tensor = ALL_ATTENTION_FUNCTIONS[name](
            call.module,
            *(each.transpose(0, 1)[None] for each in (query, key, value)),
            None,
            **call.options,
            cu_seq_lens_q=runs.cu_seqlens_q,
            cu_seq_lens_k=runs.cu_seqlens_k,
            max_length_q=max(runs.queries),
            max_length_k=max(runs.keys),
        )[0]
    return output.reshape(*query.shape[:2], -1)


def _fused(call: LayerCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Our operator. Its kernels want heads of one size, which zeros make them."""
    size = value.shape[2]
    if size != query.shape[2]:
        widest = max(size, query.shape[2])
        query, key, value = (pad(each, (0, widest - each.shape[2])) for each in (query, key, value))
    sinks, window = call.options.get("s_aux"), list(call.mask.window or ())
    output: Tensor = attention(
        query, key, value, sinks, call.mask.pattern, window, float(call.options["scaling"])
    )[0]
    return output if size == output.shape[2] else output[..., :size]


def _obstacle(mask: PackedMask, query: Tensor, needs: list[str]) -> str:
    """What takes this call off a faster kernel, if anything. The CPU's is a loop in any case."""
    is_cpu = query.device.type == "cpu"
    if lacking := [each for each in needs if each != "s_aux"]:
        return "" if is_cpu else "the kernel has no " + " or ".join(lacking)
    if mask.window is None and not is_cpu:
        return "its mask is no plain window"
    fault: str = kernel_fault(query.device, query.dtype, int(query.shape[2]))
    return fault


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _by_run(
    one_run: Callable[..., Iterator[Tensor]],
    cause: str,
    call: LayerCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    """Calls `one_run` on each run's `[1, heads, tokens, size]`, and joins what it yields."""
    if cause:
        warn_slow(f"packed attention runs sample by sample, which is slower, because {cause}")
    pattern = Pattern.of(call.mask.pattern)
    runs = pattern.runs(query.device)

    def all_runs(query: Any, key: Any, value: Any) -> Tensor:
        if runs.key_indices is not None:
            key, value = select(key, runs.key_indices), select(value, runs.key_indices)
        parts = zip(
            query.split(runs.queries), key.split(runs.keys), value.split(runs.keys), strict=True
        )
        outputs: list[Tensor] = []
        start = 0
        with sdpa_kernel(_SDPA_KERNELS) if query.is_cuda else contextlib.nullcontext():
            for run in parts:
                outputs += one_run(call, pattern, start, *(x.transpose(0, 1)[None] for x in run))
                start += len(run[0])
        return torch.cat(outputs)

    if runs.key_indices is None or not torch.is_grad_enabled():
        return all_runs(query, key, value)
    # Autograd would save a shared prefix's keys once for each run.
    output: Tensor = checkpoint(all_runs, query, key, value, use_reentrant=False)
    return output


def _blocks(pattern: Pattern, start: int, query: Any, key: Tensor, value: Tensor) -> Iterator[Any]:
    """A run's queries a block at a time, with the keys and values that they may see, and a bias."""
    for block in query.split(BLOCK, dim=2):
        rows = slice(start, start := start + block.shape[2])
        low, high = int(pattern.first[rows].min()), int(pattern.last[rows].max()) + 1
        bias = pattern.bias(rows, np.arange(low, high), query)
        yield block, key[:, :, low:high], value[:, :, low:high], bias[None, None]


def _sdpa_run(
    call: LayerCall, pattern: Pattern, start: int, query: Tensor, key: Tensor, value: Tensor
) -> Iterator[Tensor]:
    if query.is_cuda and key.shape[1] != query.shape[1]:
        # Only one of the fused kernels takes grouped queries, and it takes no mask.
        key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    sdpa = functools.partial(
        scaled_dot_product_attention,
        dropout_p=call.options["dropout"],
        scale=call.options["scaling"],
        enable_gqa=key.shape[1] != query.shape[1],
    )
    rows, before = slice(start, start + query.shape[2]), key.shape[2] - query.shape[2]
    is_causal = bool((pattern.last[rows] == pattern.depths[rows]).all())
    sees_all = not pattern.first[rows].any() and (
        is_causal or pattern.last[start] == key.shape[2] - 1
    )
    if sees_all and before < query.shape[2]:
        # Queries of zeros for a short prefix cost less than a mask does.
        query = pad(query, (0, 0, before, 0)) if before else query
        yield sdpa(query, key, value, is_causal=is_causal)[0, :, before:].transpose(0, 1)
    else:
        for block in _blocks(pattern, start, query, key, value):
            yield sdpa(*block)[0].transpose(0, 1)


def _own_eager(call: LayerCall) -> Any:
    return inspect.unwrap(type(call.module).forward).__globals__.get("eager_attention_forward")


def _eager_run(call: LayerCall, pattern: Pattern, start: int, *tensors: Tensor) -> Iterator[Tensor]:
    for block in _blocks(pattern, start, *tensors):
        yield _own_eager(call)(call.module, *block, **call.options)[0][0]
