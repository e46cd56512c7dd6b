"""Packs a table: plan from the offsets, then copy the tokens a bounded batch at a time."""

import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packing import OversizeError, PackingError, pack
from packing._arrow.columns import Column, ListColumn, as_list_type, holds_numbers, is_list, ranges
from packing._core.errors import bad_argument, bad_item, with_context
from packing._core.inputs import as_sequence, flag, whole_number
from packing._core.options import with_amounts
from packing._core.types import Int64s

SEQ_LENGTHS = "seq_lengths"
# Trainer drops columns that the model does not name. This one survives, and marks the same edges.
POSITIONS = "position_ids"
# Under any mask, even one of ones, a row's samples see each other. Collators make one unless the
# row has this column. As a null, transformers' default collator skips it, and those that pad fail.
MASK = "attention_mask"
FORMAT = 3
MAX_BIN = 2**31 - 1
_BATCH_BYTES = 2**24
_MOST_THREADS = 4
_ROW = "row {index} of {field!r}"


class Losses(NamedTuple):
    empty_rows: int = 0
    dropped_rows: int = 0
    lost_tokens: int = 0

    def warn(self, where: str = "") -> None:
        parts = [f"{self.empty_rows:,} rows with no tokens were left out"] * (self.empty_rows > 0)
        if self.lost_tokens:
            parts.append(
                f"oversize cost {self.lost_tokens:,} tokens; {self.dropped_rows:,} rows dropped"
            )
        if parts:
            warnings.warn(where + "; ".join(parts), stacklevel=3)


@dataclass(frozen=True)
class Request:
    """How to pack any table of one schema."""

    capacity: int
    column: str = "input_ids"
    token_columns: Collection[str] = ()
    sample_columns: Collection[str] = ()
    together: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    positions: bool = True

    def __post_init__(self) -> None:
        for name in ("token_columns", "sample_columns"):
            names = getattr(self, name) or ()
            object.__setattr__(self, name, (names,) if isinstance(names, str) else tuple(names))
        object.__setattr__(self, "positions", flag(self.positions, "position_ids"))
        # Checks the options now, before any work, and not later on a worker.
        pack([], self.capacity, **{**self.options, **self.by_row(lambda *_: [])})

    @property
    def null_mask(self) -> bool:
        return self.positions and self.column == "input_ids"

    def by_row(self, read: Callable[[Any, str], Any]) -> dict[str, Any]:
        """The options that name a column or have a value per row, each as `read` gives it."""
        labels = {"together": self.together, "classes": self.options.get("classes")}
        found = {name: read(given, name) for name, given in labels.items() if given is not None}
        return {**found, "limits": with_amounts(self.options.get("limits"), read)}

    def refuse_values_by_row(self, source: str) -> None:
        def check(given: Any, name: str) -> None:
            if not isinstance(given, str):
                raise bad_argument(name, f"has no order to follow in {source}", "name a column")

        self.by_row(check)

    def per_token(self, schema: Any) -> list[str]:
        """The columns that are joined. The one that gives the lengths comes first."""
        named = [self.column, *self.token_columns, *self.sample_columns]
        self.by_row(lambda given, _: named.append(given))
        for name in named:
            if isinstance(name, str) and name not in schema.names:
                raise PackingError(f"there is no column {name!r}; the columns are {schema.names}")
        if SEQ_LENGTHS in schema.names or len(set(schema.names)) < len(schema.names):
            raise PackingError(
                f"the columns {schema.names} must be distinct, and not include {SEQ_LENGTHS!r}; "
                "is the data packed already?"
            )
        for name in (self.column, *self.token_columns):
            if not is_list(as_list_type(schema.field(name).type)):
                raise PackingError(
                    f"column {name!r} holds {schema.field(name).type}, not lists; "
                    "name the column of token ids"
                )
        tokens = as_list_type(schema.field(self.column).type)
        if self.column == "input_ids" and is_list(tokens.value_type):
            raise _nested(self.column)
        numeric = [
            each.name
            for each in schema
            if holds_numbers(each.type) and each.name not in self.sample_columns
        ]
        return list(dict.fromkeys([self.column, *self.token_columns, *numeric]))

    def packed_schema(self, schema: Any) -> Any:
        joined = self.per_token(schema)
        fields = [
            (name, pa.list_(as_list_type(kind).value_type if name in joined else kind))
            for name, kind in zip(schema.names, schema.types, strict=True)
        ]
        number = FORMAT if self.null_mask else 2 if self.adds_positions(schema) else 1
        version = {"packing_format": str(number)}
        fields.append(pa.field(SEQ_LENGTHS, pa.list_(pa.int32()), metadata=version))
        if self.adds_positions(schema):
            short = (
                whole_number(self.capacity, "capacity") <= 2**15
                and self.options.get("oversize") != "alone"
            )
            fields.append((POSITIONS, pa.list_(pa.int16() if short else pa.int32())))
        by_name = {each.name: each for each in pa.schema(fields)}
        if self.null_mask:
            by_name[MASK] = pa.field(MASK, pa.null())
        return pa.schema(by_name.values())

    def adds_positions(self, schema: Any) -> bool:
        return self.positions and POSITIONS not in schema.names


def _nested(column: str) -> PackingError:
    advice = "take [0] of what the tokenizer gives for a batch of one"
    return bad_argument(
        f"column {column!r}", "holds lists of lists, not one list of tokens per row", advice
    )


class PackedTable:
    """The packing of `table`, or of its `rows` in order."""

    def __init__(self, table: Any, request: Request, rows: Int64s | None = None) -> None:
        self.schema = request.packed_schema(table.schema)
        self._joined = {name: ListColumn(table[name]) for name in request.per_token(table.schema)}
        self._listed = {n: Column(table[n]) for n in table.schema.names if n not in self._joined}
        rows = np.arange(len(table)) if rows is None else rows
        lengths = self._checked_lengths(request.column, rows)
        if lengths.max(initial=0) == 1 and is_list(
            self.schema.field(request.column).type.value_type
        ):
            raise _nested(request.column)

        if request.null_mask and MASK in self._joined:
            _refuse_padding(table[MASK], rows)
            del self._joined[MASK]

        kept = np.flatnonzero(lengths)
        self._rows = rows[kept]
        by_row = request.by_row(lambda given, name: _values(table, given, name, rows, kept))
        try:
            self.plan = pack(lengths[kept], request.capacity, **{**request.options, **by_row})
        except PackingError as error:
            if error.index is None:
                raise
            row = int(kept[error.index])
            if isinstance(error, OversizeError):
                raise with_context(error, subject=_ROW, index=row, field=request.column) from None
            raise with_context(error, index=row) from None
        if self.plan.loads.max(initial=0) > MAX_BIN:
            raise PackingError(f"a packed row would pass {MAX_BIN:,} tokens; lower the capacity")
        self._places = None
        if request.adds_positions(table.schema):
            kind = self.schema.field(POSITIONS).type.value_type
            self._places = pa.array(np.arange(self.plan.sizes.max(initial=0)), kind)
        self.losses = Losses(len(rows) - len(kept), len(self.plan.dropped), self.plan.lost_tokens)
        tokens = max(int(self._joined[request.column].lengths.sum()), 1)
        self._bytes_a_token = table.nbytes / tokens
        self.nbytes = int(self._bytes_a_token * int(lengths.sum()))

    def _checked_lengths(self, column: str, rows: Int64s) -> Int64s:
        lengths = self._joined[column].lengths[rows]
        for name, values in self._joined.items():
            nulls = values.nulls(inside=name == column)[rows]
            if nulls.any():
                raise bad_item(
                    int(nulls.argmax()),
                    name,
                    "is null or holds a null",
                    "filter such rows out, or fill them in",
                    _ROW,
                )
            unequal = values.lengths[rows] != lengths
            if unequal.any():
                at = int(unequal.argmax())
                raise bad_item(
                    at,
                    name,
                    f"has {values.lengths[rows[at]]} values in {name!r} "
                    f"and {lengths[at]} in {column!r}",
                    f"if {name!r} is not per-token, name it as a sample column or remove it",
                    "row {index}",
                )
        return lengths

    def batches(self) -> Iterator[Any]:
        """The packed rows, in the order of the plan's bins."""
        ends = self.plan.loads.cumsum()
        step = max(int(_BATCH_BYTES / max(self._bytes_a_token, 1)), 1)
        first = 0
        pending: deque[Future[Any]] = deque()
        threads = min(pa.cpu_count(), _MOST_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            while first < len(ends):
                reach = ends[first] - self.plan.loads[first] + step
                last = max(int(np.searchsorted(ends, reach, "right")), first + 1)
                pending.append(pool.submit(self._batch, self.plan.offsets[first : last + 1]))
                first = last
                if len(pending) > threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def table(self) -> Any:
        return pa.Table.from_batches(self.batches(), self.schema)

    def _batch(self, offsets: Int64s) -> Any:
        span = slice(offsets[0], offsets[-1])
        rows = self._rows[self.plan.indices[span]]
        starts, sizes = self.plan.starts[span], self.plan.sizes[span]
        by_sample = (offsets - offsets[0]).astype(np.int32)
        by_token = np.append(0, sizes.cumsum())[by_sample].astype(np.int32)
        columns = {SEQ_LENGTHS: (by_sample, pa.array(sizes.astype(np.int32)))}
        for name, joined in self._joined.items():
            values = joined.gather(rows, starts, sizes)
            if name == "labels" and pa.types.is_signed_integer(values.type):
                values = _without_firsts(values, sizes)
            columns[name] = by_token, values
        if self._places is not None:
            columns[POSITIONS] = by_token, ranges(self._places, np.zeros_like(sizes), sizes)
        for name, listed in self._listed.items():
            columns[name] = by_sample, listed.take(rows)
        arrays = [
            pa.ListArray.from_arrays(*columns[each.name])
            if is_list(each.type)
            else pa.nulls(len(offsets) - 1)
            for each in self.schema
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)


def _without_firsts(labels: Any, sizes: Int64s) -> Any:
    """Sets each sample's first label to -100: the sample before it would learn to predict that."""
    firsts = np.zeros(len(labels), bool)
    firsts[sizes.cumsum() - sizes] = True
    return pc.if_else(firsts, pa.scalar(-100, labels.type), labels)


def _refuse_padding(masks: Any, rows: Int64s) -> None:
    padded = np.zeros(len(masks), bool)
    for chunk, first in zip(masks.chunks, np.cumsum([0, *map(len, masks.chunks)]), strict=False):
        if not (real := pc.list_flatten(chunk).cast(pa.bool_())).false_count:
            continue
        padded[first + np.asarray(pc.list_parent_indices(chunk).filter(pc.invert(real)))] = True
    if padded[rows].any():
        advice = "tokenize without padding, or remove that column to pack the padding too"
        raise bad_item(int(padded[rows].argmax()), MASK, "has zeros", advice, _ROW)


def counted_from(first_row: int, error: PackingError) -> PackingError:
    """A `PackedTable`'s error, for a table that starts at `first_row` of a larger one."""
    return error if error.index is None else with_context(error, index=first_row + error.index)


def _values(table: Any, given: Any, name: str, rows: Int64s, kept: Int64s) -> Any:
    if not isinstance(given, str):
        values = as_sequence(given, name, len(rows))
        return (
            values[kept] if isinstance(values, np.ndarray) else [values[at] for at in kept.tolist()]
        )
    nulls = np.asarray(table[given].is_null())[rows]
    if nulls.any():
        raise bad_item(int(nulls.argmax()), given, "is null", f"{name} needs a value per row", _ROW)
    return table[given].to_numpy()[rows[kept]]
