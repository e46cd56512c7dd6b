"""The packed row: which of a batch's tokens it holds, and the way back to the padded shape.

The decoder runs one row in place of the batch. It has no padding, and holds a shared prefix once:

    batch:   a b c .      row:      a b c d e
             a b d e      depths:   0 1 2 2 3
                          inverse:  0 1 2 5 / 0 1 3 4

A run is the tokens that one sample adds, here `a b c` and `d e`. A token's depth is its position in
its sample. `inverse` brings the outputs back, and has 5, the row's length, for padding.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packing import PackingError
from packing._core.types import Int64s
from packing.torch._batch.samples import Samples


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedRow:
    """The samples' distinct tokens in depth-first order, and then any padding that must run too."""

    samples: Samples
    indices: torch.Tensor  # by token of the row: its index in the flattened batch
    inverse: torch.Tensor  # by index in the flattened batch: its token, or `len(self)` for none
    host_inverse: Int64s  # the same
    distinct: Int64s  # by real token of the row: its index among the samples' tokens
    depths: Int64s  # by token: how many come before it in its sample
    parents: Int64s  # by token: the one before it in its sample, or -1
    ends: Int64s  # by token: one past the last token that follows it in some sample
    unattended: torch.Tensor | None  # by token: whether it is padding, which attends to nothing

    def __len__(self) -> int:
        return len(self.depths)

    def unpad(self, values: torch.Tensor) -> torch.Tensor:
        """`[B, T, ...]` to `[1, tokens, ...]`."""
        return values.flatten(0, 1).index_select(0, self.indices.to(values.device))[None]

    def columns(self) -> Int64s:
        """By token: its column in the padded batch, or in its own sample of a collated row."""
        samples = self.samples
        indices = self.indices.cpu().numpy()
        starts = samples.starts.repeat(samples.lengths)[self.distinct]
        return np.append(indices[: len(starts)] - starts, indices[len(starts) :] % samples.shape[1])

    def visible(self, back: int, ahead: int, by_column: bool) -> Int64s:
        """`[2, tokens]`: the depths of the first and the last token within a window of each.

        The window counts tokens, or the batch's columns. A side of -1 has no limit.
        """
        samples = self.samples
        distinct = self.distinct
        depths = self.depths[: len(self.distinct)]
        back, ahead = (samples.size if side < 0 else side for side in (back, ahead))
        first = distinct - back
        last = distinct + ahead
        starts = distinct - depths
        if by_column:
            first = samples.indices.searchsorted(samples.indices[distinct] - back)
            last = samples.indices.searchsorted(samples.indices[distinct] + ahead, "right") - 1
        if ahead:
            sample_ends = samples.offsets[samples.offsets.searchsorted(distinct, "right")]
            last = np.minimum(last, sample_ends - 1)
        seen = np.zeros((2, len(self)), np.int64)
        seen[:, : len(distinct)] = np.maximum(first - starts, 0), last - starts
        return seen


def plan_row(
    samples: Samples,
    keys: Sequence[torch.Tensor],
    device: torch.device,
    read: Int64s,
    unread: Int64s,
) -> PackedRow:
    """Merges the tokens that `keys` show to be the same.

    `read` and `unread` are indices of padding to compute as well. Only the first have outputs.
    """
    distinct, tokens, cu_seqlens = samples.merged(keys)
    indices = np.concatenate([samples.indices[distinct], read, unread])
    inverse = np.full(samples.size, len(indices))
    inverse[samples.indices] = tokens
    inverse[read] = len(distinct) + np.arange(len(read))
    depths = np.zeros_like(indices)
    depths[: len(distinct)] = distinct - samples.offsets[:-1].repeat(samples.lengths)[distinct]
    ends, parents = branches(cu_seqlens, depths)
    unattended = torch.arange(len(indices), device=device) >= len(distinct) if len(read) else None
    return PackedRow(
        samples=samples,
        host_inverse=inverse,
        indices=torch.from_numpy(indices).to(device, non_blocking=True),
        inverse=torch.from_numpy(inverse).to(device, non_blocking=True),
        distinct=distinct,
        depths=depths,
        parents=parents,
        ends=ends,
        unattended=unattended,
    )


def branches(cu_seqlens: Int64s, depths: Int64s) -> tuple[Int64s, Int64s]:
    """A `PackedRow`'s `ends` and `parents`. Tokens after the last run stand alone."""
    ends = np.arange(1, len(depths) + 1)
    parents = np.full(len(depths), -1)
    for path in walk(cu_seqlens, depths):
        ends[path] = path[-1] + 1
        parents[path[1:]] = path[:-1]
    return ends, parents


def walk(cu_seqlens: Int64s, depths: Int64s) -> Iterator[Int64s]:
    """Each run's path: the earlier tokens that it shares, and then its own.

    >>> [path.tolist() for path in walk(np.array([0, 3, 4, 5]), np.array([0, 1, 2, 2, 0]))]
    [[0, 1, 2], [0, 1, 3], [4]]
    """
    path = np.empty(0, np.int64)
    for start, stop in itertools.pairwise(cu_seqlens.tolist()):
        path = np.concatenate([path[: depths[start]], np.arange(start, stop)])
        yield path


def stretch_edges(ends: Int64s) -> Int64s:
    """Where each stretch of tokens with no branch in it starts, and the end."""
    return np.concatenate([[0], np.flatnonzero(np.diff(ends)) + 1, [len(ends)]])


def select(values: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """`values[tokens]`, with a repeated token's gradients added up in float32 on a GPU."""
    tokens = tokens.to(values.device, non_blocking=values.is_cuda)
    if values.is_cuda and values.is_floating_point():
        flat = torch.nn.functional.embedding(tokens, values.flatten(1))
        return flat.view(len(tokens), *values.shape[1:])
    return values.index_select(0, tokens)


def repad(values: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
    """`values[inverse]`, with zeros where `inverse` is `len(values)`. No loss may read those."""
    spread: torch.Tensor = _Repad.apply(values, inverse.to(values.device))  # type: ignore[no-untyped-call]
    return spread


class _Repad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
        ctx.inverse = inverse
        ctx.count = len(values)
        ctx.padding = (inverse == len(values)).nonzero()[:, 0]
        spread = values.index_select(0, inverse.clamp(max=len(values) - 1))
        return spread.index_fill_(0, ctx.padding, 0)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        wide = torch.promote_types(gradient.dtype, torch.float32)
        total = gradient.new_zeros(ctx.count + 1, *gradient.shape[1:], dtype=wide)
        rows = max(2**22 // max(gradient[:1].numel(), 1), 1)  # converted at a time
        for inverse, part in zip(ctx.inverse.split(rows), gradient.split(rows), strict=True):  # type: ignore[no-untyped-call]
            total.index_add_(0, inverse, part.to(wide))
        # An overflow in float16 leaves NaN everywhere, which is not above zero.
        if len(ctx.padding) and total[-1].abs().max() > 0:
            raise PackingError(
                "the loss reads outputs at padding, which a packed model does not compute. Mask "
                "them out (a label that follows padding too), pool at a real token, or give the "
                "model its labels"
            )
        return total[:-1].to(gradient.dtype), None
