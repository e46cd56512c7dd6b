"""`TreeLayout`."""

from dataclasses import dataclass

import numpy as np

from packing._core.lazy import cached
from packing._core.types import Int32s, Int64s


@dataclass(frozen=True, eq=False)
class TreeLayout:
    """One row that holds each distinct token of some samples once.

    The row is a series of *runs*. A run is the tokens that one sample adds. Its queries attend to
    that sample's whole path, causally and aligned at the bottom right, which is how
    variable-length kernels such as FlashAttention's treat more keys than queries.
    """

    indices: Int64s  # the samples, as they were asked for
    _order: Int64s  # where they stand in `indices`, in the row's order
    _lengths: Int64s  # in the row's order, as is the next
    _shared: Int64s

    def __len__(self) -> int:
        """The tokens in the row."""
        return int(self._added.sum())

    @property
    def _added(self) -> Int64s:
        return self._lengths - self._shared

    @cached
    def sample_ids(self) -> Int64s:
        """By token: a sample that has it. The token is `sequences[sample_id][position_id]`."""
        return self.indices[self._order].repeat(self._added)

    @cached
    def position_ids(self) -> Int64s:
        """By token: its place in every sample that has it."""
        shifts: Int64s = self._added.cumsum() - self._lengths
        return np.arange(len(self), dtype=np.int64) - shifts.repeat(self._added)

    @cached
    def paths(self) -> tuple[Int64s, ...]:
        """Beside `indices`: where each of the sample's tokens stands in the row."""
        paths = [np.empty(0, np.int64)] * len(self.indices)
        path, end = np.empty(0, np.int64), 0
        for at, length, shared in zip(self._order, self._lengths, self._shared, strict=True):
            start, end = end, end + length - shared
            paths[at] = path = np.concatenate([path[:shared], np.arange(start, end)])
        return tuple(paths)

    @cached
    def cu_seqlens_q(self) -> Int32s:
        """Where each run starts in the row."""
        return np.append(0, self._added[self._added > 0].cumsum()).astype(np.int32)

    @cached
    def cu_seqlens_k(self) -> Int32s:
        """Where each run's keys start in `key_indices`."""
        return np.append(0, self._lengths[self._added > 0].cumsum()).astype(np.int32)

    @cached
    def key_indices(self) -> Int64s:
        """The runs' keys, end to end, as places in the row."""
        paths = [self.paths[at] for at in self._order[self._added > 0]]
        return np.concatenate([np.empty(0, np.int64), *paths])
