"""Which keys each token of a packed row sees, in the forms that kernels take.

The row is a prefix tree in depth-first order, and a token sees its ancestors. The CPU's kernel
takes that as rectangles of scores, the tiles. A GPU's kernels take it as sequences of different
lengths, the runs, whose keys are gathered from the row.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from packing._core.lazy import cached
from packing._core.types import Int64s
from packing.torch._model.core.packed_row import stretch_edges, walk

BLOCK = 512  # queries under one mask
_MOST_GATHERED = 5  # keys for each token, past which long prefixes get a call of their own
_Result = TypeVar("_Result")


class Settings(NamedTuple):
    """Each token sees `back` tokens back and `ahead` ahead, where -1 is all the way."""

    back: int
    ahead: int
    scale: float
    dropout: float = 0.0


class Tile(NamedTuple):
    """A rectangle of scores. If causal, its first query stands at its first key."""

    queries: slice
    keys: slice
    is_causal: bool = False
    is_masked: bool = False


class Runs(NamedTuple):
    """The row as variable-length kernels take it. A run's queries are the last of its keys."""

    layout: tuple[torch.Tensor, torch.Tensor, int, int]  # both `cu_seqlens`, and the longest runs
    query_indices: torch.Tensor | None  # the runs' queries end to end, if those are not the row
    key_indices: torch.Tensor | None  # and their keys
    places: torch.Tensor  # `[2, queries]`: each one's run, and its place there


def on_device(values: Any, device: torch.device) -> torch.Tensor:
    """Copies an array without waiting for a GPU."""
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")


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
    _kept: dict[object, Any] = field(default_factory=dict)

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
        end = int(self.ends[start])
        shift = start - int(self.depths[start])
        first = self.first[start:end] + shift
        last = self.last[start:end] + shift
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

    @cached
    def edges(self) -> Int64s:
        """Where each run starts, and the end. A run is the tokens that one more sample adds."""
        return np.append(0, np.flatnonzero(self.ends == np.arange(1, len(self.ends) + 1)) + 1)

    @cached
    def copies(self) -> float:
        """The keys for each token of the row, if each run gathers all of its own."""
        return float((self.depths[self.edges[1:] - 1] + 1).sum() / max(len(self.depths), 1))

    @property
    def has_long_prefixes(self) -> bool:
        return self.copies > _MOST_GATHERED

    def kept(
        self, make: Callable[["Pattern", torch.device], _Result], device: torch.device
    ) -> _Result:
        """`make(self, device)`, made once for all layers."""
        if (make, device) not in self._kept:
            with torch.inference_mode(False):  # training may use it next
                self._kept[make, device] = make(self, device)
        found: _Result = self._kept[make, device]
        return found

    def runs(self, device: torch.device) -> Runs:
        """Each run with all of its keys."""
        return self.kept(_whole_runs, device)

    def calls(self, device: torch.device) -> tuple[Runs, Runs | None]:
        """The runs, and any long prefixes that they leave out, each with all of its queries."""
        if self.has_long_prefixes:
            return self.kept(_cut_runs, device)
        return self.runs(device), None


def _runs(queries: list[Int64s], keys: list[Int64s], count: int, device: torch.device) -> Runs:
    """From each run's queries and keys, as tokens of a row of `count`."""

    def indices(parts: list[Int64s]) -> torch.Tensor | None:
        tokens = np.concatenate(parts)
        return None if np.array_equal(tokens, np.arange(count)) else on_device(tokens, device)

    query_lengths = list(map(len, queries))
    key_lengths = list(map(len, keys))
    cu_q = np.cumsum([0, *query_lengths], dtype=np.int32)
    cu_k = np.cumsum([0, *key_lengths], dtype=np.int32)
    run = np.arange(len(queries)).repeat(query_lengths)
    places = np.stack([run, np.arange(len(run)) - cu_q[run]])
    layout = on_device(cu_q, device), on_device(cu_k, device), max(query_lengths), max(key_lengths)
    return Runs(layout, indices(queries), indices(keys), on_device(places, device))


def _whole_runs(pattern: Pattern, device: torch.device) -> Runs:
    count = len(pattern.ends)
    edges = pattern.edges
    queries = np.split(np.arange(count), edges[1:-1])
    return _runs(queries, [*walk(edges, pattern.depths)], count, device)


def _cut_runs(pattern: Pattern, device: torch.device) -> tuple[Runs, Runs | None]:
    """Under a window, a run needs no more than its last keys.

    Otherwise neighbours that share about as much form a group, whose prefix is gathered once.
    """
    count = len(pattern.ends)
    edges = pattern.edges
    paths = [*walk(edges, pattern.depths)]
    shared = pattern.depths[edges[:-1]]
    cuts = pattern.first[edges[:-1]]
    followers = []
    prefixes = []
    if not pattern.first.any():
        starts = [0]
        for run, depth in enumerate(shared):
            if not shared[starts[-1]] / 2 <= depth <= shared[starts[-1]] * 2:
                starts.append(run)
        for start, stop in itertools.pairwise([*starts, len(paths)]):
            if stop - start > 1 and (depth := shared[start:stop].min()):
                cuts[start:stop] = depth
                followers.append(np.arange(edges[start], edges[stop]))
                prefixes.append(paths[start][:depth])
    keys = [path[cut:] for path, cut in zip(paths, cuts, strict=True)]
    runs = _runs(np.split(np.arange(count), edges[1:-1]), keys, count, device)
    return runs, _runs(followers, prefixes, count, device) if prefixes else None


@functools.lru_cache(maxsize=4)
def _read(data: bytes) -> Pattern:
    ends, depths, first, last = np.frombuffer(data, np.int64).reshape(4, -1)
    return Pattern(ends, depths, first, last)
