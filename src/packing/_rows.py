"""Where samples stand in one packed row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from packing._core.errors import PackingError, bad_argument
from packing._core.inputs import read_lengths, show, whole_number
from packing._core.lazy import cached
from packing._core.options import aligned, sharding_unit
from packing._core.types import Int32s, Int64s, Numbers

MAX_ROW = 2**31 - 1
_MOST_FIXED_ITEMS = 2**24


@dataclass(frozen=True, eq=False)
class Layout:
    """The offsets and per-token arrays of a row.

    Tail padding is one more sequence, with no real tokens.
    """

    cu_seqlens: Int32s  # cumulative real tokens
    cu_seqlens_padded: Int32s  # where each sequence starts in the row
    max_seqlen: int  # the longest sequence, with its padding
    cp: int

    @cached
    def position_ids(self) -> Int64s:
        """Each token's place in its sequence. Padding counts on from the real tokens."""
        starts = self.cu_seqlens_padded[:-1].astype(np.int64).repeat(self._widths)
        positions = np.arange(len(starts), dtype=np.int64)
        positions -= starts
        return positions

    @cached
    def seq_idx(self) -> Int32s:
        """Each token's sequence."""
        return np.arange(len(self._widths), dtype=np.int32).repeat(self._widths)

    @cached
    def token_indices(self) -> Int64s:
        """Where the real tokens stand in the row."""
        shifts = (self.cu_seqlens_padded - self.cu_seqlens)[:-1].repeat(np.diff(self.cu_seqlens))
        return np.arange(len(shifts), dtype=np.int64) + shifts

    @cached
    def _widths(self) -> Int64s:
        edges = self.cu_seqlens_padded.astype(np.int64)
        return edges[1:] - edges[:-1]

    def cp_indices(self, cp_rank: int) -> Int64s:
        """The row's positions for one context-parallel rank.

        Each sequence is cut into `2 * cp` chunks, and the rank takes one from each end, which
        evens out the work of causal attention.
        """
        cp_rank = whole_number(cp_rank, "cp_rank", 0, self.cp - 1)
        if self.cp == 1:
            return np.arange(self.cu_seqlens_padded[-1], dtype=np.int64)
        chunks = self._widths // (2 * self.cp)
        places = np.array([cp_rank, 2 * self.cp - 1 - cp_rank])
        starts = (self.cu_seqlens_padded[:-1, None] + chunks[:, None] * places).ravel()
        sizes = chunks.repeat(2)
        shifts: Int64s = (starts - (sizes.cumsum() - sizes)).repeat(sizes)
        return np.arange(len(shifts), dtype=np.int64) + shifts


def layout(
    lengths: Numbers,
    *,
    align: int = 1,
    pad_to_multiple: int = 1,
    cp: int = 1,
    fixed_shape: tuple[int, int] | None = None,
) -> Layout:
    """Lay samples end to end, each padded to `align` and the row to `pad_to_multiple`. O(N).

    With `cp > 1`, both are also padded to a multiple of `2 * cp`. The packer must have charged for
    all of this: give it the same `align`, and a capacity that `pad_to_multiple` divides.

    With `fixed_shape=(capacity, max_items)`, every row has `capacity` tokens, which is also its
    `max_seqlen`, and `max_items + 2` offsets, of which the last repeat.

    >>> row = layout([5, 3], cp=2)
    >>> row.cu_seqlens.tolist(), row.cu_seqlens_padded.tolist(), row.cp_indices(0).tolist()
    ([0, 5, 8], [0, 8, 12], [0, 1, 6, 7, 8, 11])
    """
    checked = read_lengths(lengths)
    cp = whole_number(cp, "cp", high=MAX_ROW)
    align = sharding_unit(whole_number(align, "align", high=MAX_ROW), cp)
    multiple = sharding_unit(whole_number(pad_to_multiple, "pad_to_multiple", high=MAX_ROW), cp)
    widths = aligned(checked, align)
    used = int(np.minimum(widths, MAX_ROW + 1).sum())
    tail = -used % multiple
    if used + tail > MAX_ROW:
        raise PackingError(
            f"the row would hold {sum(widths.tolist()) + tail:,} tokens, past the int32 limit of "
            f"{MAX_ROW:,} that attention kernels have; pack fewer in a row"
        )
    count, offsets, longest = len(checked), 1 + len(checked) + (tail > 0), 0
    if fixed_shape is not None:
        longest, most = _read_shape(fixed_shape, multiple)
        if used > longest or count > most:
            raise PackingError(
                f"a row of {used:,} tokens and {count:,} samples passes fixed_shape="
                f"{(longest, most)}; give the packer these as capacity and max_items"
            )
        tail, offsets = longest - used, most + 2
    totals = np.zeros((2, offsets), np.int32)
    totals[:, 1 : 1 + count] = checked, widths
    totals[1, 1 + count : 2 + count] = tail
    real, padded = totals.cumsum(axis=1, dtype=np.int32)
    return Layout(real, padded, longest or int(totals[1].max()), cp)


def _read_shape(shape: Any, multiple: int) -> tuple[int, int]:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise bad_argument("fixed_shape", f"is {show(shape)}", "give (capacity, max_items)")
    width = whole_number(shape[0], "the capacity in fixed_shape", 2, MAX_ROW)
    if width % multiple:
        raise bad_argument("fixed_shape", f"has {width} tokens", f"give a multiple of {multiple}")
    return width, whole_number(shape[1], "the max_items in fixed_shape", 1, _MOST_FIXED_ITEMS)
