"""Packs a Ray Dataset across a cluster. Needs the extra `ray`."""

import contextlib
import pickle
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from packing import PackingError, best_fit_decreasing
from packing._core.inputs import flag, whole_number
from packing._core.types import Int64s
from packing._extras import needs_extra

with needs_extra("ray", "packing.ray"):
    import pyarrow as pa
    import ray.data

    from packing._arrow.columns import Column
    from packing._arrow.plain import plain_schema, with_plain_types
    from packing._arrow.tables import (
        POSITIONS,
        SEQ_LENGTHS,
        Losses,
        PackedTable,
        Request,
        counted_from,
    )

__all__ = ["pack_dataset"]

_FULL = 0.9995  # a bin this full needs no second try
_SLACK = 1.0004  # with the line above, this keeps the count within 0.1% of one machine's
_MOST_ROUNDS = 4
_MOST_SAMPLED = 2_000_000
# Between steps each row has a role: a part-filled bin, a full bin in one of several lots, or the
# one row a block that carries only its report.
_ROLE, _REPORT = "__packing_role", "__packing_report"
_PART_FILLED, _LOTS = -1, 8
_COUNTS = ("figures", "lengths", "in_full", "in_part_filled")
_REPORT_TYPE = pa.struct(
    [(name, pa.list_(pa.int64())) for name in _COUNTS]
    + [(name, pa.list_(pa.string())) for name in ("columns", "joined")]
    + [("schema", pa.binary())]
)
_BY_BLOCK: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}


def pack_dataset(
    dataset: ray.data.Dataset,
    capacity: int,
    *,
    column: str = "input_ids",
    token_columns: Collection[str] = (),
    sample_columns: Collection[str] = (),
    task_bytes: int = 2**27,
    position_ids: bool = True,
    progress: bool = True,
    **options: Any,
) -> ray.data.Dataset:
    """`packing.datasets.pack_dataset` for Ray Data, on the cluster that Ray is connected to.

    Workers pack each block. Part-filled bins are then taken apart, shuffled into blocks of about
    `task_bytes`, and packed again. Only counts reach the driver. The packing runs at once, into
    Ray's object store; the order of the rows is not fixed.
    """
    if options.pop("together", None) is not None:
        raise PackingError(
            "together needs all rows of a label in one block, which Ray cannot promise; "
            "join those rows first"
        )
    request = Request(capacity, column, token_columns, sample_columns, None, options, position_ids)
    request.refuse_values_by_row("a Ray dataset")
    task_bytes = whole_number(task_bytes, "task_bytes")
    bars = flag(progress, "progress") and dataset.context.enable_progress_bars
    with _setting(dataset.context, "enable_progress_bars", bars):
        # Ray may drop a block that fails. That is for the caller's own steps, and never for ours.
        if allowed := dataset.context.max_errored_blocks:
            dataset = dataset.materialize()
        with _setting(dataset.context, "max_errored_blocks", 0):
            packed = _pack_in_rounds(dataset, request, task_bytes)
    packed.context.max_errored_blocks = allowed
    return packed


@contextlib.contextmanager
def _setting(holder: Any, name: str, value: Any) -> Iterator[None]:
    """For a while only, as the caller's dataset shares its context with those made from it."""
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)


def _pack_in_rounds(
    dataset: ray.data.Dataset, request: Request, task_bytes: int
) -> ray.data.Dataset:
    schema = _arrow_schema(dataset)
    if not len(schema):  # Ray keeps none for some empty datasets
        return dataset
    request.per_token(schema)
    results = []
    last = False
    for turn in range(1, _MOST_ROUNDS + 1):
        packed = _pack_blocks(dataset, request, last or turn == _MOST_ROUNDS)
        figures, histograms, joined, common = _add_up(packed.map_batches(_reports, **_BY_BLOCK))
        *losses, full_bins, full_bytes, loose_bytes = figures.tolist()
        Losses(*losses).warn()
        if not histograms.any() and turn == 1:
            return ray.data.from_arrow(request.packed_schema(schema).empty_table())
        # Later rounds are shuffled, so their blocks are alike.
        lots = _lots_to_reopen(full_bins, histograms, request) if turn == 1 and loose_bytes else 0
        results.append(packed.map_batches(_rows, fn_args=[common, lots, _LOTS], **_BY_BLOCK))
        if not loose_bytes:
            break
        blocks = -(-(loose_bytes + full_bytes * lots // _LOTS) // task_bytes)
        last = blocks == 1
        dataset = packed.map_batches(
            _leftovers, fn_args=[common, lots, joined, request.adds_positions(schema)], **_BY_BLOCK
        )
        dataset = dataset.repartition(blocks, shuffle=not last)
    return results[0].union(*results[1:]) if len(results) > 1 else results[0]


def _arrow_schema(dataset: ray.data.Dataset) -> Any:
    schema = dataset.schema()
    if schema is not None and not isinstance(schema.base_schema, pa.Schema):
        # Blocks in pandas do not know the types of their lists.
        schema = dataset.map_batches(lambda block: block, **_BY_BLOCK).schema()
    if schema is None:
        return pa.schema([])
    return plain_schema(schema.base_schema)


def _pack_blocks(dataset: ray.data.Dataset, request: Request, last: bool) -> ray.data.Dataset:
    try:
        return dataset.map_batches(_pack_block, fn_args=[request, last], **_BY_BLOCK).materialize()
    except ray.exceptions.RayTaskError as error:
        # Ray keeps only the text of what a worker raised, and a block does not know its place.
        if re.search(r"^packing\.\w+Error: ", str(error), re.MULTILINE):
            _raise_first_fault(dataset, request)
        raise


def _raise_first_fault(dataset: ray.data.Dataset, request: Request) -> None:
    first_row = 0
    with _setting(dataset.context.execution_options, "preserve_order", True):
        for found in dataset.map_batches(_find_fault, fn_args=[request], **_BY_BLOCK).iter_rows():
            if found["fault"]:
                raise counted_from(first_row, pickle.loads(found["fault"])) from None
            first_row += found["rows"]


def _find_fault(block: Any, request: Request) -> Any:
    fault = b""
    try:
        PackedTable(with_plain_types(block), request)
    except PackingError as error:
        fault = pickle.dumps(error)
    return pa.table({"rows": [len(block)], "fault": [fault]})


def _pack_block(block: Any, request: Request, last: bool) -> Any:
    block = with_plain_types(block)
    packed = PackedTable(block, request)
    loads = packed.plan.loads
    align = request.options.get("align", 1)
    loose = (loads < _FULL * (packed.plan.capacity // align * align)) & (not last)
    sizes = [
        int(np.ceil(packed.nbytes * loads[each].sum() / max(loads.sum(), 1)))
        for each in (~loose, loose)
    ]
    lengths, kinds = np.unique(packed.plan.sizes, return_inverse=True)
    in_loose = loose.repeat(np.diff(packed.plan.offsets))
    report = {
        "figures": [*packed.losses, int((~loose).sum()), *sizes],
        "lengths": lengths,
        "in_full": np.bincount(kinds[~in_loose], minlength=len(lengths)),
        "in_part_filled": np.bincount(kinds[in_loose], minlength=len(lengths)),
        "columns": sorted(block.schema.names),
        "joined": sorted(request.per_token(block.schema)),
        "schema": packed.schema.serialize().to_pybytes(),
    }

    blank = pa.table([pa.nulls(1, each.type) for each in packed.schema], schema=packed.schema)
    table = pa.concat_tables([packed.table(), blank])
    roles = np.append(np.where(loose, _PART_FILLED, np.arange(len(loads)) % _LOTS), _LOTS)
    table = table.append_column(_ROLE, pa.array(roles.astype(np.int8)))
    return table.append_column(_REPORT, pa.array([*[None] * len(loads), report], _REPORT_TYPE))


def _reports(block: Any) -> Any:
    return block.select([_REPORT]).drop_null()


def _add_up(reports: ray.data.Dataset) -> tuple[Int64s, Int64s, list[str], Any]:
    """The figures, counts by length in full and part-filled bins, joined columns and schema."""
    figures, histograms = np.zeros(6, np.int64), np.zeros((2, 0), np.int64)
    shapes, schemas = set(), set()
    for batch in reports.iter_batches(batch_format="pyarrow"):
        for report in batch[_REPORT]:
            own, lengths, *counts = (report[name].values.to_numpy() for name in _COUNTS)
            missing = int(lengths.max(initial=0)) + 1 - histograms.shape[1]
            if missing > 0:
                histograms = np.pad(histograms, ((0, 0), (0, missing)))
            histograms[:, lengths] += counts
            figures += own
            if len(lengths):
                shapes.add((tuple(report["columns"].as_py()), tuple(report["joined"].as_py())))
                schemas.add(report["schema"].as_py())
    if len(shapes) > 1:
        one, other = (
            f"{[*columns]} with {[*joined]} per token" for columns, joined in [*shapes][:2]
        )
        raise PackingError(
            f"one block has the columns {one}, and another {other}; give all rows the same "
            "columns, and name those that are not per-token in sample_columns"
        )
    if not shapes:
        return figures, histograms, [], None
    return figures, histograms, list(shapes.pop()[1]), _common_schema(schemas)


def _common_schema(serialized: set[bytes]) -> Any:
    """Each block has its own types: where a file has only nulls in a column, that has none."""
    schemas = [pa.ipc.read_schema(pa.py_buffer(each)) for each in sorted(serialized)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise PackingError(
            f"the blocks' types differ ({error}); cast that column to one type, or drop it"
        ) from None


def _lots_to_reopen(full_bins: int, histograms: Int64s, request: Request) -> int:
    """Where blocks differ, the full bins of one may hold the short rows that another needs."""
    options = {
        name: request.options[name] for name in ("align", "max_items") if name in request.options
    }

    def bins_for(counts: Any) -> float:
        scale = max(float(counts.sum()) / _MOST_SAMPLED, 1)
        sample = np.diff((counts.cumsum() / scale).round(), prepend=0).astype(np.int64)
        lengths = np.arange(len(counts)).repeat(sample)
        return scale * len(
            best_fit_decreasing(lengths, request.capacity, oversize="alone", **options)
        )

    in_full, in_part_filled = histograms
    goal = _SLACK * bins_for(in_full + in_part_filled)
    for lots in (0, 1, 2, 4):
        share = lots / _LOTS
        if (1 - share) * full_bins + bins_for(in_part_filled + share * in_full) <= goal:
            return lots
    return _LOTS


def _rows(block: Any, schema: Any, low: int, high: int) -> Any:
    roles = block[_ROLE].to_numpy()
    rows = block.filter((low <= roles) & (roles < high))
    if not len(rows):
        return schema.empty_table()
    return pa.table([_cast(rows[each.name], each.type) for each in schema], schema=schema)


def _cast(column: Any, kind: Any) -> Any:
    if column.type == kind:
        return column
    # Arrow's cast gives a nested field that stays null the wrong length.
    return pa.array(column.to_pylist(), kind) if ": null" in str(kind) else column.cast(kind)


def _leftovers(block: Any, schema: Any, lots: int, joined: list[str], added: bool) -> Iterator[Any]:
    """The samples of the bins that are packed again, one per row.

    Their order is random, as Ray's shuffle moves runs of rows, and bins stand in order of length.
    """
    tables = []
    for batch in _rows(block, schema, _PART_FILLED, lots).to_batches():
        kept = (each.name for each in batch.schema if each.type != pa.null())  # all but the mask
        columns = {name: batch[name].flatten() for name in kept}
        offsets = np.append(0, np.cumsum(columns.pop(SEQ_LENGTHS).to_numpy())).astype(np.int32)
        if added:
            del columns[POSITIONS]
        for name in joined:
            values = columns[name] if name in columns else np.ones(offsets[-1], np.int8)
            columns[name] = pa.ListArray.from_arrays(offsets, values)
        tables.append(pa.table(columns))
    if count := sum(map(len, tables)):
        table, order = pa.concat_tables(tables), np.random.default_rng(0).permutation(count)
        yield pa.table({name: Column(table[name]).take(order) for name in table.column_names})
