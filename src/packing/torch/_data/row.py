"""A collator's settings, where they put samples in a row, and the fields that describe it."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packing import Layout, layout
from packing._rows import MAX_ROW
from packing.torch._batch.images import own_axes
from packing.torch._batch.names import BOUNDARY_FIELDS, FIRST_LABELS
from packing.torch._data.fields import Sample

_MIN_POSITIONS = 32  # what any model's table of positions holds
# What the collator adds to describe the row.
ROW_FIELDS = (*BOUNDARY_FIELDS, FIRST_LABELS, "position_ids", "num_items_in_batch", "use_cache")


@dataclass(frozen=True, kw_only=True)
class RowSettings:
    """The checked arguments of a `PackedCollator`."""

    pad_token_id: int
    align: int
    pad_to_multiple: int
    pad_values: Mapping[str, float]
    response_fields: tuple[str, ...]
    sample_fields: tuple[str, ...]
    token_fields: tuple[str, ...]
    media_fields: tuple[str, ...]
    image_token_ids: tuple[int, ...] | None
    vision_positions: bool | None
    fixed_shape: tuple[int, int] | None
    shifts_labels: bool = True  # the model predicts each label from the token before it


def lay_out(lengths: list[int], settings: RowSettings) -> Layout:
    """The row for samples of these lengths, or a dummy row if they have no tokens."""
    align = settings.align
    multiple = settings.pad_to_multiple
    shape = settings.fixed_shape
    if align == multiple == 1 and not shape and 0 < sum(lengths) <= MAX_ROW:
        edges = np.array([0, *itertools.accumulate(lengths)], np.int32)
        return Layout(edges, edges, max(lengths), 1)
    row = layout(lengths, align=align, pad_to_multiple=multiple, fixed_shape=shape)
    if row.max_seqlen:
        return row
    # Models crash on an empty row, and a rank that skipped its turn would hang the others.
    width = math.lcm(align, multiple, 2)
    return Layout(np.zeros(2, np.int32), np.array([0, width], np.int32), width, 1)


def describe(
    samples: list[Sample], lengths: list[int], row: Layout, settings: RowSettings, has_media: bool
) -> dict[str, object]:
    """The fields that tell a model where each sample is."""
    # An empty sample has no sequence in the row: some attention kernels fail on one.
    edges = row.cu_seqlens_padded if all(lengths) else np.unique(row.cu_seqlens_padded)
    counts = np.array(lengths, np.int64)
    fixed = {}
    if settings.fixed_shape:
        most = settings.fixed_shape[1]
        edges = np.pad(edges, (0, most + 2 - len(edges)), "edge")
        counts = np.pad(counts, (0, most - len(counts)))
        fixed = {"num_samples": torch.tensor(len(lengths))}
    positions = _positions(samples, lengths, row, settings)
    cu_seq_lens = torch.from_numpy(edges)
    for_kernels = {
        "cu_seq_lens_q": cu_seq_lens,
        "cu_seq_lens_k": cu_seq_lens,
        "max_length_q": row.max_seqlen,
        "max_length_k": row.max_seqlen,
    }
    return {
        "position_ids": positions,
        "seq_idx": torch.from_numpy(row.seq_idx[None]),
        # LLaVA's tower would take them for its own. FlashAttention then reads the positions.
        **({} if has_media and positions.ndim == 2 else for_kernels),
        "seq_lengths": torch.from_numpy(counts),
        # With a cache, transformers does not look for the samples' boundaries.
        "use_cache": False,
        **fixed,
    }


def with_mask(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A collated row with an `attention_mask` for its padding. Only a packed model may run it."""
    seq_idx = batch["seq_idx"][0].long()
    starts = torch.searchsorted(seq_idx, seq_idx)
    places = torch.arange(len(seq_idx), device=seq_idx.device) - starts
    real = places < torch.nn.functional.pad(batch["seq_lengths"], (0, 1))[seq_idx]
    edges = torch.cat([starts.unique(), starts.new_tensor([len(seq_idx)])]).int()  # type: ignore[no-untyped-call]
    return {"cu_seq_lens_q": edges, **batch, "attention_mask": real[None].long()}


def _positions(
    samples: list[Sample], lengths: list[int], row: Layout, settings: RowSettings
) -> torch.Tensor:
    """`position_ids` of shape `[1, T]`, or `[4, 1, T]` for a vision model."""
    counted = row.position_ids
    if len(row.cu_seqlens) > len(lengths) + 1:
        # Tail padding starts again and again, to stay within a model's table of positions.
        counted[row.cu_seqlens_padded[len(lengths)] :] %= max(*lengths, _MIN_POSITIONS, 0)
    positions = torch.from_numpy(counted[None])
    if (axes := own_axes(samples, settings.media_fields, settings.vision_positions)) is not None:
        positions = positions.repeat(4, 1, 1)
        for start, own in zip(row.cu_seqlens_padded.tolist(), axes, strict=False):
            if own is not None:
                positions[1:, 0, start : start + own.shape[1]] = own
    return positions
