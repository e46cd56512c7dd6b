"""The CUDA kernel: all runs in one call of torch's FlashAttention.

Each pass gathers the runs' keys anew, so that only the distinct ones are saved. Tensors are
`[tokens, heads, size]`, and log-sum-exps `[tokens, heads]`. The operators are called as in
torch 2.11, and take grouped heads as they come.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from packing.torch._model.attention.pattern import Pattern, Runs


def _operators() -> Any:
    importlib.import_module("torch.nn.attention.varlen")  # registers them
    return torch.ops.torch_attn


def _tensors(query: Tensor, key: Tensor, value: Tensor, runs: Runs) -> list[Tensor]:
    if runs.key_indices is not None:
        key, value = (each.index_select(0, runs.key_indices) for each in (key, value))
    return [each.contiguous() for each in (query, key, value)]


def _layout(runs: Runs, window: list[int]) -> tuple[Any, ...]:
    is_causal = window == [-1, 0]
    return runs.cu_seqlens_q, runs.cu_seqlens_k, max(runs.queries), max(runs.keys), is_causal


def forward(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, window: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    runs = pattern.runs(query.device)
    output, lse, _ = _operators()._varlen_attn(
        *_tensors(query, key, value, runs), *_layout(runs, window), scale, window
    )
    return output, lse.T.contiguous()


def backward(
    gradient: Tensor, saved: list[Tensor], pattern: Pattern, window: list[int], scale: float
) -> list[Tensor]:
    query, key, value, output, lse = saved
    runs = pattern.runs(query.device)
    for_query, *by_run = _operators()._varlen_attn_backward(
        gradient.contiguous(),
        *_tensors(query, key, value, runs),
        output,
        lse.T.contiguous(),
        *_layout(runs, window),
        query.new_zeros(2, dtype=torch.uint64),  # dropout's random state
        scale,
        window,
    )
    if runs.key_indices is not None:
        sums = (key.new_zeros(key.shape, dtype=torch.float32) for _ in by_run)
        by_run = [
            total.index_add_(0, runs.key_indices, each.float()).to(key.dtype)
            for total, each in zip(sums, by_run, strict=True)
        ]
    return [for_query, *by_run]
