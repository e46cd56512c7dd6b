"""Which keys each token of a packed row sees, in the forms that kernels take."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from packing._core.lazy import cached
from packing._core.types import Int64s
from packing.torch._model.row import stretch_edges, walk

BLOCK = 512  # queries under one mask


class Tile(NamedTuple):
    """A rectangle of scores. If causal, its first query stands at its first key."""

    queries: slice
    keys: slice
    is_causal: bool = False
    is_masked: bool = False


class Runs(NamedTuple):
    """The row as variable-length kernels take it. A run's queries are the last of its keys."""

    queries: list[int]  # lengths, by run
    keys: list[int]
    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    key_indices: torch.Tensor | None  # the runs' keys end to end, if those are not just the row


@dataclass(frozen=True, eq=False)
class Pattern:
    """A forest of tokens in depth-first order. Each field has one value per token.

    Token `j` comes before token `i` in some sample if `j < i < ends[j]`. A token sees those of its
    sample whose depths lie between its `first` and its `last`.
    """

    ends: Int64s
    depths: Int64s
    first: Int64s
    last: Int64s
    _runs: dict[torch.device, Runs] = field(default_factory=dict)

    @staticmethod
    def of(fields: torch.Tensor) -> "Pattern":
        """From `[4, tokens]`. Equal tensors give one object, so all layers share its work."""
        return _read(fields.numpy().tobytes())

    @cached
    def tiles(self) -> list[Tile]:
        """Each stretch with no branch in it, as keys, against all the queries that follow it."""
        edges = stretch_edges(self.ends).tolist()
        return [tile for pair in itertools.pairwise(edges) for tile in self._tiles(*pair)]

    def _tiles(self, start: int, stop: int) -> Iterator[Tile]:
        end, shift = int(self.ends[start]), start - int(self.depths[start])
        first, last = self.first[start:end] + shift, self.last[start:end] + shift
        if first.max() <= start and (self.last[start:stop] == self.depths[start:stop]).all():
            yield Tile(slice(start, end), slice(start, stop), is_causal=True)
        elif first.max() <= start and last.min() >= stop - 1:
            yield Tile(slice(start, end), slice(start, stop))
        else:
            for at in range(0, end - start, BLOCK):
                low = max(int(first[at : at + BLOCK].min()), start)
                high = min(int(last[at : at + BLOCK].max()) + 1, stop)
                if low < high:
                    queries = slice(start + at, min(start + at + BLOCK, end))
                    yield Tile(queries, slice(low, high), is_masked=True)

    def bias(self, queries: slice, depths: Int64s, like: torch.Tensor) -> torch.Tensor:
        """`[queries, keys]`, to add to the scores of the keys at these depths."""
        first, last, seen = (
            torch.tensor(each, device=like.device)
            for each in (self.first[queries, None], self.last[queries, None], depths)
        )
        # Rows start at multiples of 16, as the fused kernels want.
        bias = like.new_zeros(len(first), len(seen) + -len(seen) % 16)[:, : len(seen)]
        return bias.masked_fill_((seen < first) | (seen > last), -torch.inf)

    @torch.inference_mode(False)  # training may use them next
    def runs(self, device: torch.device) -> Runs:
        if device not in self._runs:
            count = len(self.ends)
            edges = np.append(0, np.flatnonzero(self.ends == np.arange(1, count + 1)) + 1)
            queries, keys = np.diff(edges), self.depths[edges[1:] - 1] + 1
            offsets = np.stack([edges, np.append(0, keys.cumsum())]).astype(np.int32)
            indices = None
            if keys.sum() > count:
                indices = torch.from_numpy(np.concatenate([*walk(edges, self.depths)])).to(device)
            cu_q, cu_k = (torch.from_numpy(each).to(device) for each in offsets)
            self._runs[device] = Runs(queries.tolist(), keys.tolist(), cu_q, cu_k, indices)
        return self._runs[device]


@functools.lru_cache(maxsize=4)
def _read(data: bytes) -> Pattern:
    ends, depths, first, last = np.frombuffer(data, np.int64).reshape(4, -1)
    return Pattern(ends, depths, first, last)
