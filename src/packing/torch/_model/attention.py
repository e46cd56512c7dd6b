"""Attention over a packed row, run by run."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from packing import PackingError
from packing._core.types import Int64s
from packing.torch._model.row import Row, select
from packing.torch._model.varlen import attend_at_once, suits_varlen

_BLOCK = 512  # queries under one mask
_NOT_REPRODUCED = {
    "softcap": "a soft cap",
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
    "head_mask": "a head mask",
}


@dataclass(frozen=True, eq=False)
class Sight:
    """Stands in for a layer's mask, and so reaches it again when a checkpoint is recomputed."""

    row: Row
    is_causal: bool
    reach: int | None  # the farthest that a token sees, under a sliding window


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """transformers' attention interface: `[1, heads, tokens, size]` in, tokens before heads out."""
    sight = attention_mask
    for name, what in _NOT_REPRODUCED.items():
        if options.get(name) is not None:
            raise PackingError(f"{type(module).__name__} has {what}, which we do not reproduce")
    if not isinstance(sight, Sight) or not query.shape[2] == key.shape[2] == len(sight.row):
        raise PackingError(f"{type(module).__name__} attends to more than its own row's tokens")
    row = sight.row
    tensors = [each.squeeze(0).transpose(0, 1) for each in (query, key, value)]
    if torch.is_autocast_enabled(query.device.type):
        tensors = [each.to(torch.get_autocast_dtype(query.device.type)) for each in tensors]
    query, key, value = tensors
    if row.key_tokens is not None:
        key, value = select(key, row.key_tokens), select(value, row.key_tokens)
    if not dropout and (sight.reach is None or row.columns is None) and suits_varlen(query, value):
        back = -1 if sight.reach is None else sight.reach
        window = back, 0 if sight.is_causal else back
        return attend_at_once(query, key, value, row, window, scaling)[None], None

    if query.is_cuda and key.shape[1] != query.shape[1]:
        # Only one of the fused kernels takes grouped queries, and it takes no mask.
        key, value = (
            each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value)
        )
    sdpa = functools.partial(
        scaled_dot_product_attention,
        dropout_p=dropout,
        scale=scaling,
        enable_gqa=key.shape[1] != query.shape[1],
    )
    runs = zip(query.split(row.queries), key.split(row.keys), value.split(row.keys), strict=True)  # type: ignore[no-untyped-call]
    outputs = []
    for end, count, run in zip(itertools.accumulate(row.keys), row.keys, runs, strict=True):
        columns = None if row.columns is None else row.columns[end - count : end]
        parts = _one_run(sdpa, *(each.transpose(0, 1)[None] for each in run), sight, columns)  # type: ignore[call-arg]
        outputs += [part.transpose(1, 2) for part in parts]
    return torch.cat(outputs, dim=1), None


def _one_run(
    sdpa: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sight: Sight,
    columns: Int64s | None,
) -> list[torch.Tensor]:
    count = key.shape[2]
    before = count - query.shape[2]
    span = count - 1 if columns is None else int(columns[-1] - columns[0])
    if sight.reach is None or span <= sight.reach:
        if not before:
            return [sdpa(query, key, value, is_causal=sight.is_causal)]
        if before < query.shape[2]:
            # Queries of zeros for the prefix cost less than a mask does.
            return [sdpa(pad(query, (0, 0, before, 0)), key, value, is_causal=True)[:, :, before:]]
        columns = None
    reach = span if sight.reach is None else sight.reach
    parts = []
    blocks = query.split(_BLOCK, dim=2)  # type: ignore[no-untyped-call]
    for first, block in zip(range(before, count, _BLOCK), blocks, strict=True):
        last = first + block.shape[2]
        seen = slice(max(first - reach, 0), last if sight.is_causal else min(last + reach, count))
        mask = _mask(sight, slice(first, last), seen, reach, columns, query)
        parts.append(sdpa(block, key[:, :, seen], value[:, :, seen], attn_mask=mask))
    return parts


def _mask(
    sight: Sight,
    queries: slice,
    keys: slice,
    reach: int,
    columns: Int64s | None,
    like: torch.Tensor,
) -> torch.Tensor:
    """What to add to one block's scores. All layers share it."""
    ours, theirs = (
        np.arange(part.start, part.stop) if columns is None else columns[part]
        for part in (queries, keys)
    )
    ours, theirs = ours - theirs[0], theirs - theirs[0]
    name = (ours.tobytes(), theirs.tobytes(), reach, sight.is_causal, like.dtype, like.device)
    if name not in sight.row.made:
        at, seen = (torch.from_numpy(each).to(like.device) for each in (ours[:, None], theirs))
        hidden = (seen < at - reach) | (seen > at + (0 if sight.is_causal else reach))
        # Rows that start at multiples of 16, as the fused kernels want.
        mask = like.new_zeros(len(ours), len(theirs) + -len(theirs) % 16)[:, : len(theirs)]
        sight.row.made[name] = mask.masked_fill_(hidden, -torch.inf)
    found: torch.Tensor = sight.row.made[name]
    return found
