"""The packed row: which of a batch's tokens it holds, and the way back to the padded shape."""

from collections.abc import Sequence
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
    owners: Int64s  # by real token of the row: its index among the samples' tokens
    depths: Int64s  # by token: how many come before it in its sample
    ends: Int64s  # by token: one past the last token that follows it in some sample
    blind: torch.Tensor | None  # by token: whether it is padding, which attends to nothing

    def __len__(self) -> int:
        return len(self.depths)

    @property
    def is_shared(self) -> bool:
        return len(self.owners) < len(self.samples.indices)

    def pack(self, values: torch.Tensor) -> torch.Tensor:
        """`[B, T, ...]` to `[1, tokens, ...]`."""
        return values.flatten(0, 1).index_select(0, self.indices.to(values.device))[None]

    def columns(self) -> Int64s:
        """By token: its column in the padded batch, or in its own sample of a collated row."""
        samples, indices = self.samples, self.indices.cpu().numpy()
        starts = samples.starts.repeat(samples.lengths)[self.owners]
        return np.append(indices[: len(starts)] - starts, indices[len(starts) :] % samples.shape[1])

    def visible(self, back: int, ahead: int, by_column: bool) -> Int64s:
        """`[2, tokens]`: the depths of the first and the last token within a window of each.

        The window counts tokens, or the batch's columns. A side of -1 has no limit.
        """
        samples, owners, depths = self.samples, self.owners, self.depths[: len(self.owners)]
        back, ahead = (samples.size if side < 0 else side for side in (back, ahead))
        first, last, starts = owners - back, owners + ahead, owners - depths
        if by_column:
            first = samples.indices.searchsorted(samples.indices[owners] - back)
            last = samples.indices.searchsorted(samples.indices[owners] + ahead, "right") - 1
        if ahead:
            last = np.minimum(
                last, samples.offsets[samples.offsets.searchsorted(owners, "right")] - 1
            )
        seen = np.zeros((2, len(self)), np.int64)
        seen[:, : len(owners)] = np.maximum(first - starts, 0), last - starts
        return seen


def plan_row(
    samples: Samples, keys: Sequence[torch.Tensor], device: Any, read: Int64s, unread: Int64s
) -> PackedRow:
    """Merges the tokens that `keys` show to be the same.

    `read` and `unread` are indices of padding to compute as well. Only the first have outputs.
    """
    count, added = len(samples.indices), samples.lengths
    owners = tokens = np.arange(count)
    shared = np.zeros_like(added)
    if keys and len(added) > 1 and (tree := samples.tree(keys)).tokens() < count:
        layout = tree.layout(np.arange(len(added)))
        distinct = samples.offsets[layout.sample_ids] + layout.position_ids
        paths = np.concatenate(layout.paths)
        if samples.agree(keys, samples.indices[distinct[paths]]):
            owners, tokens, added = distinct, paths, np.diff(layout.cu_seqlens_q).astype(np.int64)
            shared = np.diff(layout.cu_seqlens_k) - added

    indices = np.concatenate([samples.indices[owners], read, unread])
    inverse = np.full(samples.size, len(indices))
    inverse[samples.indices], inverse[read] = tokens, len(owners) + np.arange(len(read))
    padding = len(indices) - len(owners)
    added, shared = (
        np.append(added, np.ones(padding, int)),
        np.append(shared, np.zeros(padding, int)),
    )
    return PackedRow(
        samples=samples,
        indices=torch.from_numpy(indices).to(device),
        inverse=torch.from_numpy(inverse).to(device),
        owners=owners,
        depths=np.arange(len(indices)) - (added.cumsum() - added - shared).repeat(added),
        ends=_ends(added, shared),
        blind=torch.arange(len(indices), device=device) >= len(owners) if len(read) else None,
    )


def _ends(added: Int64s, shared: Int64s) -> Int64s:
    """By token: where the first later run starts that does not share it.

    >>> _ends(np.array([3, 1, 1]), np.array([0, 2, 0])).tolist()
    [4, 4, 3, 4, 5]
    """
    stops = added.cumsum()
    ends: Int64s = stops.repeat(added)
    path = np.empty(0, np.int64)
    for run in np.flatnonzero(np.append(shared[1:], 0) + shared):
        ends[path[: shared[run]]] = stops[run]
        path = np.append(path[: shared[run]], np.arange(stops[run] - added[run], stops[run]))
    return ends


def select(values: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """`values[tokens]`, with a repeated token's gradients added up in float32 on a GPU."""
    tokens = tokens.to(values.device)
    if values.is_cuda and values.is_floating_point():
        flat = torch.nn.functional.embedding(tokens, values.flatten(1))
        return flat.view(len(tokens), *values.shape[1:])
    return values.index_select(0, tokens)


def unpack(values: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
    """`values[inverse]`, with zeros where `inverse` is `len(values)`. No loss may read those."""
    spread: torch.Tensor = _Unpack.apply(values, inverse.to(values.device))  # type: ignore[no-untyped-call]
    return spread


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
        ctx.inverse, ctx.count = inverse, len(values)
        ctx.padding = (inverse == len(values)).nonzero()[:, 0]
        return values.index_select(0, inverse.clamp(max=len(values) - 1)).index_fill_(
            0, ctx.padding, 0
        )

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
