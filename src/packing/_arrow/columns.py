"""Reads columns by row across chunks, with no copy of a whole column."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from packing import PackingError
from packing._core.types import Bools, Int64s
from packing._kernels.ranges import join_ranges


def is_list(kind: Any) -> bool:
    return bool(
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def holds_numbers(kind: Any) -> bool:
    """Whether `kind` is a list of numbers, at any depth."""
    if not is_list(kind):
        return False
    inner = kind.value_type
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    return holds_numbers(inner) or any(test(inner) for test in tests)


def as_list_type(kind: Any) -> Any:
    """Arrow gives no type to a column with no rows, or only null ones."""
    return pa.list_(pa.int64()) if pa.types.is_null(kind) else kind


def _offsets(chunk: Any) -> Int64s:
    """Where each row starts in `chunk.values`, which ignores any slicing of the chunk."""
    if pa.types.is_fixed_size_list(chunk.type):
        rows = np.arange(chunk.offset, chunk.offset + len(chunk) + 1, dtype=np.int64)
        return rows * int(chunk.type.list_size)
    return np.asarray(chunk.offsets, np.int64)


class Column:
    def __init__(self, column: Any) -> None:
        self._type = column.type
        self._chunks = [chunk for chunk in column.chunks if len(chunk)]
        self._firsts = np.cumsum([0, *map(len, self._chunks)])

    def _by_chunk(self, rows: Int64s) -> tuple[Int64s, Iterator[tuple[int, int, int]]]:
        """An order of `rows` by chunk, and each chunk's (number, start, end) in that order."""
        chunks = np.searchsorted(self._firsts, rows, "right") - 1
        order = np.argsort(chunks.astype(np.min_scalar_type(len(self._chunks))), kind="stable")
        starts = np.flatnonzero(np.diff(chunks[order], prepend=-1))
        ends = [*starts[1:].tolist(), len(rows)]
        return order, zip(chunks[order[starts]].tolist(), starts.tolist(), ends, strict=True)

    def take(self, rows: Int64s) -> Any:
        """Chunk by chunk: Arrow's own `take` joins all chunks first, and can overflow doing so."""
        order, spans = self._by_chunk(rows)
        if "_view" in str(self._type):  # Arrow cannot `take` string views
            chunks = np.searchsorted(self._firsts, rows, "right") - 1
            places = zip(chunks, rows - self._firsts[chunks], strict=True)
            return pa.concat_arrays([self._chunks[chunk].slice(at, 1) for chunk, at in places])
        parts = [
            self._chunks[chunk].take(rows[order[start:end]] - self._firsts[chunk])
            for chunk, start, end in spans
        ]
        return pa.concat_arrays(parts).take(order.argsort())


class ListColumn(Column):
    def __init__(self, column: Any) -> None:
        super().__init__(column.cast(as_list_type(column.type)))
        offsets = [_offsets(chunk) for chunk in self._chunks]
        none = np.empty(0, np.int64)  # A column may have no chunks.
        starts = np.concatenate([none, *(each[:-1] for each in offsets)])
        self.lengths: Int64s = np.concatenate([none, *map(np.diff, offsets)])
        self._values = [chunk.values for chunk in self._chunks]
        for edges, values in zip(offsets, self._values, strict=True):
            if edges.min() < 0 or edges.max() > len(values):
                raise PackingError("the Arrow data is damaged: a row lies outside its values")
        self._starts = starts
        if (whole := _as_one_array(self._values)) is not None:
            values, places = whole
            self._values, self._starts = [values], starts + places.repeat(np.diff(self._firsts))

    def nulls(self, inside: bool) -> Bools:
        """The rows that are null, or with `inside` also those that hold a null."""
        flags = np.zeros(len(self.lengths), bool)
        for chunk, first in zip(self._chunks, self._firsts, strict=False):
            own = flags[first : first + len(chunk)]
            if chunk.null_count:
                own |= np.asarray(chunk.is_null())
            if inside and chunk.values.null_count:
                holes = np.flatnonzero(np.asarray(chunk.values.is_null()))
                own |= np.diff(np.searchsorted(holes, _offsets(chunk))) > 0
        return flags

    def gather(self, rows: Int64s, starts: Int64s, sizes: Int64s) -> Any:
        """The values `row[start:start + size]` of each row, end to end."""
        begins = self._starts[rows] + starts
        if len(self._values) == 1:
            return ranges(self._values[0], begins, sizes)
        order, spans = self._by_chunk(rows)
        begins, ordered = begins[order], sizes[order]
        parts = [
            ranges(self._values[chunk], begins[start:end], ordered[start:end])
            for chunk, start, end in spans
        ]
        places = np.empty_like(begins)
        places[order] = ordered.cumsum() - ordered
        return ranges(pa.concat_arrays(parts), places, sizes)


def ranges(values: Any, begins: Int64s, sizes: Int64s) -> Any:
    """`values[begin:begin + size]` for each pair, end to end."""
    kind, count = values.type, int(sizes.sum())
    is_within = (
        count and min(begins.min(), sizes.min()) >= 0 and (begins + sizes).max() <= len(values)
    )
    if not (is_within and _is_numeric(kind)) or values.null_count:
        return pa.LargeListViewArray.from_arrays(begins, sizes, values).flatten()
    joined, width = pa.allocate_buffer(count * kind.byte_width), kind.byte_width
    source = values.buffers()[1].address + values.offset * width
    join_ranges(
        joined.address, source, np.array(begins, np.int64), np.array(sizes, np.int64), width
    )
    return pa.Array.from_buffers(kind, count, [None, joined])


def _is_numeric(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _as_one_array(chunks: list[Any]) -> tuple[Any, Int64s] | None:
    """Plain numbers as one array, gaps and all, and where each chunk starts in it.

    It is never copied, and only read inside a chunk. `ranges` draws on one array, and going by
    way of a second takes over twice as long.
    """
    kind = chunks[0].type if chunks else pa.null()
    if not _is_numeric(kind) or any(chunk.null_count or not len(chunk) for chunk in chunks):
        return None
    width = kind.byte_width
    addresses = np.array([chunk.buffers()[1].address + chunk.offset * width for chunk in chunks])
    places, misaligned = np.divmod(addresses - addresses.min(), width)
    if misaligned.any():
        return None
    count = int((places + [len(chunk) for chunk in chunks]).max())
    memory = pa.foreign_buffer(int(addresses.min()), count * width, base=chunks)
    return pa.Array.from_buffers(kind, count, [None, memory]), places
