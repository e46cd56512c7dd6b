"""The CPU kernel: each key meets all its queries in one call, and log-sum-exps merge the parts.

No key is copied. Tensors are `[tokens, heads, size]`, and log-sum-exps `[tokens, heads]`.
"""

from typing import Any

import torch
from torch import Tensor

from packing.torch._model.attention.pattern import Pattern, Settings, Tile

_NOTHING = -1e30  # the log-sum-exp of no keys; two infinities would merge to NaN


def _by_group(tensors: list[Tensor], key: Tensor, heads: int) -> list[Tensor]:
    """Views of `[key heads, query heads for each, tokens, ...]`, in which keys repeat.

    The kernel so sees as many key heads as query heads. Given fewer, it writes out of bounds
    before torch 2.9.
    """
    shape = key.shape[1], heads // key.shape[1]
    views = (torch.unflatten(tensor.movedim(0, 1), 0, (shape[0], -1)) for tensor in tensors)
    return [view.expand(*shape, *view.shape[2:]) for view in views]


def _bias(pattern: Pattern, tile: Tile, like: Tensor) -> Tensor | None:
    if not tile.is_masked:
        return None
    first = pattern.first[tile.queries, None]
    last = pattern.last[tile.queries, None]
    unseen = (pattern.depths[tile.keys] < first) | (pattern.depths[tile.keys] > last)
    return like.new_zeros(unseen.shape).masked_fill_(torch.from_numpy(unseen), -torch.inf)


def forward(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, settings: Settings
) -> tuple[Tensor, Tensor, list[Any]]:
    if settings.dropout:
        raise NotImplementedError("no dropout")
    wide = torch.promote_types(query.dtype, torch.float32)
    output = query.new_empty(query.shape, dtype=wide)
    lse = query.new_empty(query.shape[:2], dtype=wide)
    queries, keys, values, outputs, sums = _by_group(
        [query, key, value, output, lse], key, query.shape[1]
    )
    outputs = outputs.movedim(2, 0)
    sums = sums.movedim(2, 0)
    written = 0  # a sample's first tile reaches its queries before any other does
    for tile in pattern.tiles:
        rows = tile.queries
        bias = _bias(pattern, tile, query)
        parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries[:, :, rows],
            keys[:, :, tile.keys],
            values[:, :, tile.keys],
            is_causal=tile.is_causal,
            attn_mask=bias,
            scale=settings.scale,
        )
        part, part_lse = (part.movedim(2, 0) for part in parts)
        if bias is not None:
            part_lse.masked_fill_(bias.amax(dim=1)[:, None, None] < 0, _NOTHING)
        if rows.start == written:
            outputs[rows] = part
            sums[rows] = part_lse
        else:
            output[written : rows.stop] = 0
            lse[written : rows.stop] = _NOTHING
            outputs[rows].lerp_(part.to(wide), (part_lse - sums[rows]).sigmoid()[..., None])
            sums[rows] = torch.logaddexp(sums[rows], part_lse)
        written = max(written, rows.stop)
    return output.to(query.dtype), lse, []


def backward(
    gradient: Tensor, saved: list[Tensor], state: list[Any], pattern: Pattern, settings: Settings
) -> list[Tensor]:
    """Given the merged output and log-sum-exp, each tile's gradients are its share of the whole."""
    query, key, value, output, lse = saved
    sums = [tensor.new_zeros(tensor.shape, dtype=lse.dtype) for tensor in (query, key, value)]
    for tile in pattern.tiles:
        rows = tile.queries
        keys = tile.keys
        given = [gradient[rows], query[rows], key[keys], value[keys], output[rows], lse[rows]]
        parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_by_group(given, key, query.shape[1]),
            0.0,
            tile.is_causal,
            attn_mask=_bias(pattern, tile, query),
            scale=settings.scale,
        )
        for total, place, part in zip(sums, (rows, keys, keys), parts, strict=True):
            target = torch.unflatten(total[place], 1, (key.shape[1], -1))
            if target.shape[2] < part.shape[1]:  # a key's gradient, from each query head
                part = part.sum(dim=1, keepdim=True, dtype=total.dtype)
            target.add_(part.movedim(2, 0))
    return [total.to(query.dtype) for total in sums]
