"""Reads Parquet and Arrow, from a file or a folder. Needs the extra `datasets`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from packing import MAX_ITEMS, PackingError
from packing._cli.reading.columns import choose_columns
from packing._cli.reading.model import LABEL_FLAGS, LEAST_RUN, Columns, Flags, shown
from packing._cli.reading.opening import open_bytes
from packing._core.inputs import printable
from packing._core.types import Int64s
from packing._extras import needs_extra

with needs_extra("datasets", "Parquet or Arrow"):
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    from packing._arrow.columns import holds_numbers, is_list
    from packing._arrow.plain import plain_schema, with_plain_types

_ROWS_AT_ONCE = 512


class Shards:
    """Files that make one table, which is read a batch at a time."""

    def __init__(self, files: Sequence[Path | BinaryIO]) -> None:
        self.files = files
        with _opened(files[0]) as first:
            schema = first.schema_arrow if isinstance(first, pq.ParquetFile) else first.schema
        self.schema = plain_schema(pa.schema(_own_fields(schema), schema.metadata))
        if sum(map(_declared_rows, files)) > MAX_ITEMS:
            raise PackingError(f"holds more than {MAX_ITEMS:,} rows; split it")

    def batches(self, names: list[str] | None = None) -> Iterator[Any]:
        """Of these columns, or of all, which every file must then have alike."""
        wanted = pa.schema(map(self.schema.field, names)) if names else self.schema
        for file in self.files:
            with _opened(file) as reader:
                for batch in _batches(reader, names):
                    found = {each.name for each in _own_fields(batch.schema)}
                    if missing := set(wanted.names) - found:
                        raise PackingError(
                            f"{file} has no column {shown(min(missing))}, unlike the first"
                        )
                    if not names and (extra := found - set(wanted.names)):
                        raise PackingError(
                            f"{file} has a column {shown(min(extra))}, unlike the first"
                        )
                    table = with_plain_types(pa.table(batch.select(wanted.names)))
                    yield from table.cast(wanted).to_batches()


def _own_fields(schema: Any) -> list[Any]:
    """Without the unnamed index, which pandas saves as a column."""
    return [each for each in schema if not each.name.startswith("__index_level_")]


def _declared_rows(file: Path | BinaryIO) -> int:
    with _opened(file) as reader:
        return int(reader.metadata.num_rows) if isinstance(reader, pq.ParquetFile) else 0


@contextmanager
def _opened(file: Path | BinaryIO) -> Iterator[Any]:
    if isinstance(file, Path):
        with open_bytes(str(file)) as stream, _opened(stream) as reader:
            yield reader
        return
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    if magic == b"ARRO":
        yield pa.ipc.open_file(file)
    elif magic == b"\xff\xff\xff\xff":
        yield pa.ipc.open_stream(file)
    else:  # Buffered reads, or a whole row group of tokens is loaded at once.
        yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def _batches(reader: Any, names: list[str] | None) -> Any:
    if isinstance(reader, pa.RecordBatchFileReader):
        return map(reader.get_batch, range(reader.num_record_batches))
    if not isinstance(reader, pq.ParquetFile):
        return reader
    # By row group: a batch cannot span two whose dictionaries differ.
    groups = range(reader.num_row_groups)
    return (b for at in groups for b in reader.iter_batches(_ROWS_AT_ONCE, [at], names))


def files_in(folder: Path) -> list[Path]:
    """Those of a `save_to_disk` folder, or else the Parquet shards in the order of their names."""
    if (folder / "dataset_dict.json").is_file():
        splits = ", ".join(sorted(shown(each.name) for each in folder.iterdir() if each.is_dir()))
        raise PackingError(f"holds several splits; name the folder of one: {splits}")
    if (state := folder / "state.json").is_file():
        try:
            files = [
                folder / each["filename"] for each in json.loads(state.read_bytes())["_data_files"]
            ]
        except (ValueError, LookupError, TypeError):
            raise PackingError("its state.json lists no data files; save it again") from None
    else:
        found = (each.relative_to(folder) for each in folder.rglob("*.parquet") if each.is_file())
        files = sorted(folder / each for each in found if not any(p[0] in "._" for p in each.parts))
    if not files:
        raise PackingError(
            "cannot be read: the folder has no Parquet files or saved dataset; name its files"
        )
    return files


def open_shards(source: Path | BinaryIO, flags: Flags) -> Shards:
    """`source` is a folder or an open file."""
    try:
        return Shards(files_in(source) if isinstance(source, Path) else [source])
    except PackingError as error:
        raise flags.error(str(error)) from None
    except pa.ArrowException as error:
        raise _unreadable(error, flags) from None


def read_arrow(source: Path | BinaryIO, flags: Flags) -> Columns:
    shards = open_shards(source, flags)
    fields = [(each, [each.name]) for each in shards.schema]
    for field, path in fields:  # A struct's own come after them, with names such as `usage.total`.
        if pa.types.is_struct(field.type):
            inner = zip(field.flatten(), field.type, strict=True)
            fields.extend((named, [*path, own.name]) for named, own in inner)
    numeric = [holds_numbers(pa.list_(each.type)) and not is_list(each.type) for each, _ in fields]
    roles = choose_columns([field.name for field, _ in fields], numeric, flags)
    chosen = {role: fields[at] for role, at in roles.items()}
    names = {role: field.name for role, (field, _) in chosen.items()}
    listed = [role for role in chosen if role not in LABEL_FLAGS and is_list(chosen[role][0].type)]
    for role in listed:
        kind, name = chosen[role][0].type, shown(names[role])
        if role.startswith("mask") and not holds_numbers(kind):
            raise flags.error(f"column {name} is not a flat list of 0 and 1")
        if pa.types.is_struct(kind.value_type):
            raise flags.error(f"column {name} holds records, not tokens; tokenize first")
    runs: Counter[Any] = Counter()
    samples_by_row = [np.empty(0, np.int64)]
    parts: dict[str, list[Any]] = {role: [] for role in names}
    try:
        for batch in shards.batches(list(dict.fromkeys(path[0] for _, path in chosen.values()))):
            found = {
                role: pc.struct_field(batch[path[0]], path[1:]) if path[1:] else batch[path[0]]
                for role, (_, path) in chosen.items()
            }
            found, sizes = _ungrouped(found, listed if flags.lists != "lengths" else [])
            samples_by_row.append(sizes)
            for role, column in found.items():
                if role in listed:
                    column = unbatched(column, names[role])
                if role in listed and role == "length" and flags.lists is None:
                    runs.update(runs_at_the_ends(column))
                if role in listed and role.startswith("padding"):
                    column = pa.array(count_zeros(column))
                elif role in listed and not flags.keeps_lists(role):
                    column = pc.list_value_length(column)
                parts[role].append(column)
    except (PackingError, pa.ArrowException) as error:
        raise _unreadable(error, flags) from None
    columns = {role: _cells(chunks) for role, chunks in parts.items()}
    notes = []
    if isinstance(source, Path):
        first, last = (shown(Path(str(shards.files[at])).relative_to(source)) for at in (0, -1))
        notes.append(f"The files are {len(shards.files):,}, from {first} to {last}.")
    ends = np.concatenate(samples_by_row).cumsum()

    def where(sample: int) -> str:
        return f"{flags.name}, row {ends.searchsorted(sample, side='right')}"

    return Columns(columns, where, names, listed, notes, runs)


def _ungrouped(columns: dict[str, Any], listed: list[str]) -> tuple[dict[str, Any], Int64s]:
    """A row may hold a group of token lists, each of which is a sample. Also gives their counts."""
    nested = [role for role in listed if is_list(columns[role].type.value_type)]
    sizes = [columns[role].value_lengths().fill_null(0).to_numpy() for role in nested]
    if not nested or not all(np.array_equal(each, sizes[0]) and each.all() for each in sizes):
        return columns, np.ones(len(columns["length"]), np.int64)
    rows = np.arange(len(sizes[0])).repeat(sizes[0])
    flat = {
        k: column.flatten() if k in nested else column.take(rows) for k, column in columns.items()
    }
    return flat, sizes[0].astype(np.int64)


def runs_at_the_ends(lists: Any) -> list[Any]:
    """For each list that begins or ends with a run of one id, that id, if all are as long."""
    sizes = pc.unique(pc.list_value_length(lists)).to_pylist()
    if len(sizes) != 1 or (sizes[0] or 0) < LEAST_RUN:
        return []
    tokens = lists.flatten().to_numpy(zero_copy_only=False).reshape(len(lists), -1)
    first, last = tokens[:, :LEAST_RUN], tokens[:, -LEAST_RUN:]
    begins, ends = ((end == end[:, :1]).all(axis=1) for end in (first, last))
    return [*last[ends, 0].tolist(), *first[begins & ~ends, 0].tolist()]


def count_zeros(lists: Any) -> Int64s:
    """How many each of the lists holds."""
    zeros = np.flatnonzero(lists.flatten().to_numpy(zero_copy_only=False) == 0)
    ends = pc.list_value_length(lists).fill_null(0).to_numpy().cumsum()
    return np.asarray(np.diff(zeros.searchsorted(ends), prepend=0), np.int64)


def _unreadable(error: Exception, flags: Flags) -> PackingError:
    return flags.error(f"cannot be read ({printable(str(error))}); save it again")


def unbatched(lists: Any, name: str) -> Any:
    """The lists, without the batch of one that a tokenizer may put around each."""
    if not is_list(lists.type.value_type):
        return lists
    if is_list(lists.type.value_type.value_type) or set(lists.value_lengths().to_pylist()) - {1}:
        raise PackingError(f"column {shown(name)} is nested, and needs one flat list per row")
    return lists.flatten()


def _cells(chunks: list[Any]) -> Any:
    if chunks and all(pa.types.is_integer(each.type) and not each.null_count for each in chunks):
        return pa.chunked_array(chunks).to_numpy()
    if chunks and holds_numbers(chunks[0].type):
        return [cell for chunk in chunks for cell in chunk.to_numpy(zero_copy_only=False)]
    return [cell for chunk in chunks for cell in chunk.to_pylist()]
