"""All of a row's runs in one call of torch's FlashAttention. On a GPU, a call for each is slow."""

import functools
import inspect
from typing import Any

import numpy as np
import torch

from packing.torch._model.row import Row


@functools.cache
def _kernel() -> Any:
    """None unless torch has one that takes a scale and a window."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    takes = inspect.signature(varlen_attn).parameters.keys()
    return varlen_attn if {"scale", "window_size"} <= takes else None


def _has_flash(query: torch.Tensor) -> bool:
    if not query.is_cuda or torch.version.hip or query.shape[2] % 8:
        return False
    probe = query[:1, :, None]
    settings = torch.backends.cuda.SDPAParams(probe, probe, probe, None, 0.0, False, False)
    return bool(torch.backends.cuda.can_use_flash_attention(settings))


def suits_varlen(query: torch.Tensor, value: torch.Tensor) -> bool:
    return (
        query.shape[2] == value.shape[2]
        and _has_flash(query)
        and _kernel() is not None
        and _attends_as_we_do(query.device, query.dtype)
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
@functools.cache
@torch.no_grad()
def _attends_as_we_do(device: torch.device, dtype: torch.dtype) -> bool:
    """Kernels differ on where fewer queries than keys stand, and on a window's edge. So try it."""
    query, key = (torch.zeros(count, 1, 16, device=device, dtype=dtype) for count in (3, 8))
    # Under equal scores, these values show which keys a query saw.
    value = torch.eye(8, 16, device=device, dtype=dtype)[:, None]
    ends = torch.tensor([[0, 3], [0, 8]], dtype=torch.int32, device=device)
    gaps = torch.arange(5, 8, device=device)[:, None] - torch.arange(8, device=device)
    windows = {(-1, 0): gaps >= 0, (2, 0): (gaps >= 0) & (gaps <= 2), (1, 1): gaps.abs() <= 1}
    attend = functools.partial(_kernel(), query, key, value, *ends, 3, 8, scale=1.0)
    try:
        return all(
            torch.equal(attend(window_size=window)[:, 0, :8] > 0, seen)
            for window, seen in windows.items()
        )
    except RuntimeError:
        return False


def attend_at_once(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    row: Row,
    window: tuple[int, int],
    scale: float | None,
) -> torch.Tensor:
    """`window` is how far a token sees back and ahead, where -1 is all the way."""
    if query.device not in row.made:
        ends = np.cumsum([[0, *row.queries], [0, *row.keys]], axis=1, dtype=np.int32)
        row.made[query.device] = torch.from_numpy(ends).to(query.device)
    if key.shape[1] != query.shape[1]:
        key, value = (
            each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value)
        )
    output: torch.Tensor = _kernel()(
        *(each.contiguous() for each in (query, key, value)),
        *row.made[query.device],
        max(row.queries),
        max(row.keys),
        scale=scale,
        window_size=window,
    )
    return output
