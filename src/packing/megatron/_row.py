"""Merges the samples of a THD row, which lie end to end, into a row of their distinct tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packing import PrefixTree
from packing._core.types import Int64s
from packing.torch._model.attention.mask import PackedMask
from packing.torch._model.core.packed_row import branches

# The attribute of a `PackedSeqParams` that holds our mask. Megatron hands that object to every
# layer, also when it recomputes one, so the mask needs no other state.
MASK = "shared_prefixes"


@dataclass(frozen=True, kw_only=True, eq=False)
class SharedRow:
    """What the decoder runs in place of a THD row.

    Attributes:
        sources: for each of our tokens, a place in the THD row that holds it.
        places: for each token of the THD row, its place in ours.
        depths: for each of our tokens, its position in its samples.
    """

    sources: Int64s
    places: Int64s
    depths: Int64s
    mask: PackedMask

    def __len__(self) -> int:
        return len(self.sources)

    def params(self, given: Any) -> Any:
        """To Megatron, the row is one sequence."""
        edges: Tensor = torch.tensor([0, len(self)]).to(given.cu_seqlens_q)
        params = type(given)(
            qkv_format="thd",
            cu_seqlens_q=edges,
            cu_seqlens_kv=edges,
            max_seqlen_q=len(self),
            max_seqlen_kv=len(self),
        )
        setattr(params, MASK, self.mask)
        return params


def merge(ids: Int64s, edges: Int64s, multiple: int, wanted: Int64s | None = None) -> SharedRow:
    """`edges` are the samples' starts and the row's end. A sample with no wanted token is left out.

    The result is padded to a multiple of `multiple`, so that tensor-parallel ranks can divide it.

    >>> row = merge(np.array([5, 6, 7, 5, 6, 8]), np.array([0, 3, 6]), 1)
    >>> row.places.tolist(), row.depths.tolist()
    ([0, 1, 2, 0, 1, 3], [0, 1, 2, 2])
    """
    starts = edges[:-1]
    kept = np.arange(len(starts))
    if wanted is not None:
        kept = np.unique(np.searchsorted(edges, wanted, side="right") - 1)
    layout = PrefixTree(np.split(ids, starts[1:])).layout(kept)
    places = np.zeros(len(ids), np.int64)
    for sample, path in zip(kept, layout.paths, strict=True):
        places[edges[sample] : edges[sample + 1]] = path
    sources = padded_to(multiple, starts[layout.sample_ids] + layout.position_ids)
    depths = padded_to(multiple, layout.position_ids)
    ends, _ = branches(layout.cu_seqlens_q.astype(np.int64), depths)
    mask = PackedMask.causal(ends, depths, window=None)
    return SharedRow(sources=sources, places=places, depths=depths, mask=mask)


def padded_to(multiple: int, indices: Int64s) -> Int64s:
    return np.pad(indices, (0, -len(indices) % multiple))
