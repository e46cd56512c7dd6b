"""Attention as a few padded batches, for what no variable-length kernel does.

Each row of a bucket is a block of one run's queries, with the keys that those may see.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from packing._core.types import Int64s
from packing.torch._model.attention.pattern import BLOCK, Pattern, on_device
from packing.torch._model.core.packed_row import select, walk

# One more bucket must save this many scores in each head. A GPU's figure is an estimate.
_CPU_CALL = 2**12
_GPU_CALL = 2**21


class _Buckets(NamedTuple):
    queries: Tensor  # the tokens of all buckets, end to end; padding repeats a row's last
    keys: Tensor
    outputs: Tensor  # by token: its place among `queries`
    spans: list[Tensor]  # by bucket, `[2, rows, 1, queries, 1]`: the first and last column seen
    columns: list[Tensor]  # by bucket, 0 to its keys' width


def by_bucket(
    attend: Callable[..., Tensor], pattern: Pattern, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """`attend` takes `[rows, heads, tokens, size]` and a bias, and gives tokens before heads."""
    plan = pattern.kept(_plan, query.device)
    query_counts = []
    key_counts = []
    for spans, columns in zip(plan.spans, plan.columns, strict=True):
        _, rows, _, height, _ = spans.shape
        query_counts.append(rows * height)
        key_counts.append(rows * len(columns))
    queries = torch.split(select(query, plan.queries), query_counts)
    keys = torch.split(select(key, plan.keys), key_counts)
    values = torch.split(select(value, plan.keys), key_counts)
    outputs = []
    for (first, last), columns, *parts in zip(
        plan.spans, plan.columns, queries, keys, values, strict=True
    ):
        unseen = (columns < first) | (columns > last)
        bias = torch.zeros_like(unseen, dtype=query.dtype).masked_fill_(unseen, -torch.inf)
        batch = (torch.unflatten(part, 0, (len(bias), -1)).transpose(1, 2) for part in parts)
        outputs.append(attend(*batch, bias).flatten(0, 1))
    return (torch.cat(outputs) if outputs[1:] else outputs[0]).index_select(0, plan.outputs)


def _plan(pattern: Pattern, device: torch.device) -> _Buckets:
    edges = pattern.edges
    starts = np.concatenate([np.arange(a, b, BLOCK) for a, b in itertools.pairwise(edges)])
    paths = [*walk(edges, pattern.depths)]
    offsets = np.cumsum([0, *map(len, paths)])[edges.searchsorted(starts, "right") - 1]
    lows = np.minimum.reduceat(pattern.first, starts)
    heights = np.diff(starts, append=edges[-1])
    widths = np.maximum.reduceat(pattern.last, starts) + 1 - lows
    cost = _CPU_CALL if device.type == "cpu" else _GPU_CALL
    queries = []
    keys = []
    spans = []
    columns = []
    for rows in _split(np.stack([heights, widths]), cost):
        queries.append(_padded(starts[rows], heights[rows]))
        keys.append(_padded((offsets + lows)[rows], widths[rows]))
        seen = np.stack([pattern.first[queries[-1]], pattern.last[queries[-1]]]) - lows[rows, None]
        spans.append(on_device(seen[:, :, None, :, None], device))
        columns.append(torch.arange(keys[-1].shape[1], device=device))
    query_tokens = np.concatenate(queries, axis=None)
    key_tokens = np.concatenate(paths)[np.concatenate(keys, axis=None)]
    _, outputs = np.unique(query_tokens, return_index=True)
    return _Buckets(
        queries=on_device(query_tokens, device),
        keys=on_device(key_tokens, device),
        outputs=on_device(outputs, device),
        spans=spans,
        columns=columns,
    )


def _padded(starts: Int64s, lengths: Int64s) -> Int64s:
    found: Int64s = starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    return found


def _split(sizes: Int64s, cost: int) -> Iterator[Int64s]:
    """Cuts blocks of `[2, blocks]` sizes in two, by height or width, while that saves `cost`."""
    waiting = [np.arange(sizes.shape[1])]
    while waiting:
        rows = waiting.pop()
        orders = rows[sizes[:, rows].argsort(axis=1)]
        counts = np.arange(1, len(rows) + 1)
        # The scores in one bucket of the first so many blocks, and in one of the last so many.
        heads = np.maximum.accumulate(sizes[:, orders], axis=2).prod(axis=0) * counts
        tails = np.maximum.accumulate(sizes[:, orders[:, ::-1]], axis=2).prod(axis=0) * counts
        scores = heads[:, :-1] + tails[:, -2::-1]
        if len(rows) > 1 and scores.min() + cost < heads[0, -1]:
            order, at = np.unravel_index(scores.argmin(), scores.shape)
            waiting += np.split(orders[order], [at + 1])
        else:
            yield rows
