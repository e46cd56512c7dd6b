"""Reads sequences of token ids, with no copy of those that are arrays already."""

import array
from collections.abc import Hashable, Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from packing._core.errors import bad_argument, bad_item
from packing._core.inputs import MAX_ITEMS, MAX_LENGTH, as_sequence, show, size_of, whole_number
from packing._core.types import Int64s

Marks = Iterable[Mapping[int, Hashable] | None]
_FIRST_MARK = -(2**62)  # no token has such an id
_IN_PLACE = (np.dtype(np.int64), np.dtype(np.int32))


@dataclass(frozen=True, kw_only=True, eq=False)
class Tokens:
    """Where each sequence lies in memory, for as long as `owners` live."""

    addresses: Int64s
    lengths: Int64s
    width: int
    owners: list[Any]


def read_tokens(sequences: Any, marks: Marks | None) -> Tokens:
    if not _is_series(sequences):
        raise bad_argument(
            "sequences", f"is {show(sequences)}", "give one list of token ids per sample"
        )
    if isinstance(sequences, Sized) and size_of(sequences) > MAX_ITEMS:
        raise bad_argument("sequences", f"has over {MAX_ITEMS:,} items", "plan them in parts")
    rows = [_as_array(row, index) for index, row in enumerate(sequences)]
    lengths = np.array([len(row) for row in rows], np.int64)
    for index in np.flatnonzero(lengths > MAX_LENGTH)[:1].tolist():
        reason = f"has {lengths[index]:,} tokens, past the limit of {MAX_LENGTH:,}"
        raise bad_item(index, "sequences", reason, "give the token ids of one sample")
    if marks is not None:
        if not _is_series(marks):
            raise bad_argument("marks", f"is {show(marks)}", "give one mapping, or None, a sample")
        _apply(as_sequence(marks, "marks", len(rows)), rows)
    kinds = {row.dtype for row in rows}
    kind = kinds.pop() if len(kinds) == 1 and kinds <= set(_IN_PLACE) else _IN_PLACE[0]
    rows = [np.ascontiguousarray(row, kind) for row in rows]
    addresses = np.array([row.ctypes.data for row in rows], np.int64)
    return Tokens(addresses=addresses, lengths=lengths, width=kind.itemsize, owners=rows)


def _is_series(values: Any) -> bool:
    is_flat = isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0
    return isinstance(values, Iterable) and not is_flat


def _hashes_by_value(key: Any) -> bool:
    """A tensor would hash by identity, and nothing would be shared."""
    if isinstance(key, tuple | frozenset):
        return all(map(_hashes_by_value, key))
    return isinstance(key, Hashable) and not hasattr(key, "detach")


def _as_array(row: Any, index: int) -> Any:
    if type(row) is np.ndarray and row.ndim == 1 and row.dtype.kind in "iu":
        return row
    tokens = row
    try:
        if isinstance(row, range):
            if len(row) > MAX_LENGTH:
                return row  # for `read_tokens` to refuse
            tokens = np.arange(len(row), dtype=np.int64) * row.step + row.start
        elif isinstance(row, list | tuple):
            tokens = np.frombuffer(array.array("q", row), np.int64)
        elif hasattr(row, "as_py"):  # an Arrow list
            tokens = row.values.to_numpy() if len(row) else np.empty(0, np.int64)
        elif hasattr(row, "detach"):
            tokens = row.detach().cpu().numpy()
        elif isinstance(row, array.array):
            tokens = np.asarray(row)
    except (TypeError, ValueError, OverflowError, AttributeError):
        tokens = None
    if isinstance(tokens, np.ndarray) and tokens.ndim == 1:
        if tokens.dtype.kind in "iu" and not np.ma.is_masked(tokens):
            return tokens
        if not len(tokens):
            return np.empty(0, np.int64)
    raise bad_item(
        index,
        "sequences",
        f"is {show(row)}, not a flat sequence of token ids",
        "give whole numbers, without padding; for lengths alone, use PrefixTree.from_parents",
    )


def _apply(marks: Marks, rows: list[Any]) -> None:
    """Give each marked token an id of its own for each mark."""
    ids: dict[tuple[int, Hashable], int] = {}
    for index, own in enumerate(marks):
        if own is None:
            continue
        if not isinstance(own, Mapping):
            raise bad_item(index, "marks", f"is {show(own)}", "map positions to keys, or give None")
        rows[index] = row = rows[index].astype(np.int64)
        for position, key in own.items():
            at = whole_number(position, f"a position in item {index} of marks", 0, len(row) - 1)
            if not _hashes_by_value(key):
                raise bad_item(index, "marks", f"has the key {show(key)}", "give a name or a hash")
            row[at] = ids.setdefault((int(row[at]), key), _FIRST_MARK - len(ids))
