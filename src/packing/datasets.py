"""Packs Hugging Face datasets. Needs the extra `datasets`."""

import functools
import hashlib
import itertools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from packing import PackingError
from packing._core.errors import with_context
from packing._core.inputs import flag, whole_number
from packing._core.types import Int64s, Labels
from packing._extras import needs_extra
from packing._files import written_whole
from packing._imports import when_imported
from packing._private_names import require

with needs_extra("datasets", "packing.datasets"):
    import datasets
    import pyarrow as pa
    from datasets.fingerprint import get_temporary_cache_files_directory
    from datasets.table import InMemoryTable, MemoryMappedTable

    from packing._arrow.tables import FORMAT, MASK, PackedTable, Request, counted_from
    from packing._arrow.trl_guard import guard_sft_trainer

__all__ = ["pack_dataset"]

_MOST_IN_MEMORY = 2**28  # bytes, for a dataset that lives on disk
_ROWS_HASHED_AT_ONCE = 1000

when_imported("trl.trainer.sft_trainer", guard_sft_trainer)


def pack_dataset(
    dataset: Any,
    capacity: int,
    *,
    column: str = "input_ids",
    token_columns: Collection[str] = (),
    sample_columns: Collection[str] = (),
    together: str | Labels | None = None,
    buffer_size: int = 10_000,
    cache_dir: str | os.PathLike[str] | None = None,
    load_from_cache_file: bool = True,
    position_ids: bool = True,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Pack rows into rows of at most `capacity` tokens, and add `seq_lengths` and `position_ids`.

    A `Dataset` is packed as a whole, a dict of them split by split, and an `IterableDataset` as it
    streams, `buffer_size` rows at a time. Rows with no tokens, and whatever `oversize` loses, are
    reported by a warning. So that samples stay apart under `Trainer`, `attention_mask` is null, and
    each sample's first value in `labels` is -100.

    Args:
        column: the column whose lengths count. It and every list of numbers are joined; any other
            column becomes a list with one value per sample.
        token_columns, sample_columns: the exceptions to that rule.
        together: a column of labels, or one label per row.
        cache_dir: write the result there. By default a large dataset on disk gets its result beside
            it, and any other in memory.
        load_from_cache_file: as in `Dataset.map`. False writes the result anew.
        position_ids: False leaves that column out. `Trainer` drops `seq_lengths`, and without
            either a row would be taken for one sample.
        options: those of `packing.pack`. A column's name may stand for `classes`, and for the
            amounts in `limits`, as in `{"tiles": ("num_tiles", 14)}`.

    >>> rows = datasets.Dataset.from_dict({"input_ids": [[1, 2], [3, 4, 5], [6]], "id": [7, 8, 9]})
    >>> row = pack_dataset(rows, 4, progress=False)[0]
    >>> row["input_ids"], row["id"], row["seq_lengths"], row["position_ids"]
    ([3, 4, 5, 6], [8, 9], [3, 1], [0, 1, 2, 0])
    """
    require("datasets")
    request = Request(
        capacity, column, token_columns, sample_columns, together, options, position_ids
    )
    buffer_size, progress = whole_number(buffer_size, "buffer_size"), flag(progress, "progress")
    load_from_cache_file = flag(load_from_cache_file, "load_from_cache_file")

    def pack_one(split: Any) -> Any:
        if isinstance(split, datasets.IterableDataset):
            return _pack_streaming(split, request, buffer_size)
        if isinstance(split, datasets.Dataset):
            return _pack_whole(split, request, cache_dir, load_from_cache_file, progress)
        raise PackingError(
            f"dataset is a {type(split).__name__}; give a Dataset, IterableDataset or DatasetDict"
        )

    if not isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        return pack_one(dataset)
    packed = type(dataset)()
    for name, split in dataset.items():
        try:
            packed[name] = pack_one(split)
        except PackingError as error:
            raise with_context(error, place=f"in split {name!r}, ") from None
    return packed


def _packed_features(features: Any, request: Request) -> Any:
    """Keeps what Arrow's types do not say, such as the names of classes."""
    packed = datasets.Features.from_arrow_schema(request.packed_schema(features.arrow_schema))
    joined = request.per_token(features.arrow_schema)
    for name, feature in features.items():
        if name == MASK and request.null_mask:
            continue
        if name not in joined:
            packed[name] = datasets.List(feature)
        elif hasattr(feature, "feature"):
            packed[name] = datasets.List(feature.feature)
    return packed


def _pack_whole(dataset: Any, request: Request, cache_dir: Any, reuse: bool, progress: bool) -> Any:
    if dataset.format["type"] == "custom":
        raise PackingError(
            "the dataset has a transform, which would change rows after they were packed; "
            "apply it with map, or remove it with with_format(None)"
        )
    # A shuffled or filtered dataset is the old table and a list of rows. The public ways to
    # apply that list copy the table, or make an object for every row.
    rows = None if dataset._indices is None else np.asarray(dataset._indices.column(0), np.int64)
    packed = PackedTable(dataset.data.table, request, rows)
    packed.losses.warn()
    features = _packed_features(dataset.features, request)
    identity = hashlib.sha256(
        repr((FORMAT, dataset._fingerprint, packed.plan.fingerprint, features)).encode()
    )

    def batches() -> Iterator[Any]:
        bar = datasets.utils.tqdm(
            total=len(packed.plan), desc="Packing", unit=" rows", disable=not progress
        )
        with bar:
            for batch in packed.batches():
                yield batch
                bar.update(len(batch))

    if cache_dir is None and dataset.cache_files and packed.nbytes > _MOST_IN_MEMORY:
        cache_dir = Path(dataset.cache_files[0]["filename"]).parent
        if not (datasets.is_caching_enabled() and os.access(cache_dir, os.W_OK)):
            cache_dir = get_temporary_cache_files_directory()
    if cache_dir is None:
        table = InMemoryTable(pa.Table.from_batches(batches(), packed.schema))
    else:
        _add_contents(identity, dataset.data, rows)
        path = Path(cache_dir) / f"cache-{identity.hexdigest()[:16]}.arrow"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (reuse and path.exists() and datasets.is_caching_enabled()):
            with written_whole(path) as file, pa.ipc.new_stream(file, packed.schema) as writer:
                for batch in batches():
                    writer.write_batch(batch)
        table = MemoryMappedTable.from_file(str(path))

    info = dataset.info.copy()
    info.features = features
    result = datasets.Dataset(table, info, dataset.split, fingerprint=identity.hexdigest()[:16])
    shown, added = dataset.format, packed.schema.names[len(dataset.column_names) :]
    columns = None if shown["columns"] is None else [*shown["columns"], *added]
    if shown["type"] or shown["columns"] != dataset.column_names:
        result.set_format(
            shown["type"], columns, shown["output_all_columns"], **shown["format_kwargs"]
        )
    return result


def _add_contents(digest: Any, table: Any, rows: Int64s | None) -> None:
    """A `map` that is run anew keeps its fingerprint, though its values may differ."""
    digest.update(b"" if rows is None else rows.tobytes())
    for block in itertools.chain(*getattr(table, "blocks", [[table]])):
        batches = block.table.to_batches(_ROWS_HASHED_AT_ONCE)
        if isinstance(block, MemoryMappedTable) and Path(block.path).exists():
            # The file's time stands for all but its first rows, so that a hit reads little.
            batches = batches[:1]
            digest.update(str(Path(block.path).stat().st_mtime_ns).encode())
        for batch in batches:
            digest.update(batch.serialize())


def _pack_streaming(dataset: Any, request: Request, buffer_size: int) -> Any:
    if request.together is not None:
        raise PackingError(
            "together needs all rows of a label at hand, which a stream cannot promise; "
            "use a Dataset, or join those rows first"
        )
    request.refuse_values_by_row("a stream")
    features = dataset.features and _packed_features(dataset.features, request)
    # datasets would turn Python rows to Arrow one by one, and fail when their types differ.
    in_arrow = dataset._ex_iterable.iter_arrow is not None
    # As a map, it keeps the dataset's shards, epochs and resumable state.
    packed = dataset.with_format("arrow" if in_arrow else None).map(
        functools.partial(_pack_buffer, request=request)
        if in_arrow
        else functools.partial(_pack_python_buffer, request=request, features=dataset.features),
        with_indices=True,
        batched=True,
        batch_size=buffer_size,
        features=features,
    )
    return packed.with_format(dataset._formatting and dataset._formatting.format_type)


def _pack_buffer(table: Any, indices: list[int], request: Request) -> Any:
    first = indices[0] if indices else 0
    try:
        packed = PackedTable(table, request)
    except PackingError as error:
        raise counted_from(first, error) from None
    # The rows also make each warning distinct: Python shows a repeated text only once.
    packed.losses.warn(f"in rows {first:,} to {first + len(table) - 1:,}, ")
    return packed.table()


def _pack_python_buffer(columns: Any, indices: list[int], request: Request, features: Any) -> Any:
    table = datasets.Dataset.from_dict(dict(columns), features).data.table
    return _pack_buffer(table, indices, request).to_pydict()
