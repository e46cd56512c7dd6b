"""Reads every column of a corpus as Arrow, for `--output`. Needs the extra `datasets`."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from packing import PackingError
from packing._cli.reading.arrow import Shards, files_in
from packing._cli.reading.json_files import looks_like_json, read_records
from packing._cli.reading.model import Flags
from packing._cli.reading.opening import ARROW_MAGIC, NPY_MAGIC, decoded, open_bytes, worded_faults
from packing._cli.reading.validator import require_tokens
from packing._core.inputs import printable

_RECORDS_AT_ONCE = 512


def read_corpus(paths: list[Path], lists: str | None) -> tuple[Any, Iterable[Any]]:
    """The schema and the batches of all the files. `lists` is the flag's value."""
    tables = [_json_tables(path, lists) for path in paths]
    if all(each is None for each in tables):
        shards = Shards(
            [f for path in paths for f in (files_in(path) if path.is_dir() else [path])]
        )
        return shards.schema, shards.batches()
    if None in tables:
        raise PackingError("JSON is mixed with Parquet or Arrow; pack each kind alone")
    parts = [table for each in tables for table in each or ()] or [pa.table({"input_ids": []})]
    try:
        table = pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise PackingError(f"{error}; give it the same type in every row") from None
    return table.schema, table.to_batches()


def _json_tables(path: Path, lists: str | None) -> list[Any] | None:
    """The file's records, in tables of a few. None stands for Parquet or Arrow."""
    if path.is_dir():
        return None
    flags = Flags(name=printable(str(path)))
    with worded_faults(flags), open_bytes(str(path)) as stream:
        if stream.peek(8).startswith(ARROW_MAGIC):
            return None
        first, lines = ("", iter(())) if stream.peek(8).startswith(NPY_MAGIC) else decoded(stream)
        if not looks_like_json(first):
            raise flags.error("--output needs token lists, in JSON, Parquet or Arrow")
        records, where = read_records(lines, flags)
        tables = []
        while some := list(islice(records, _RECORDS_AT_ONCE)):
            if lists is None and any(isinstance(each, list) for _, each in some):
                require_tokens(None, flags)
            rows = [each if isinstance(each, dict) else {"input_ids": each} for _, each in some]
            try:
                tables.append(pa.Table.from_struct_array(pa.array(rows)))
            except (pa.ArrowException, OverflowError) as error:
                raise PackingError(
                    f"{where(some[0][0])} or below: a field has no one type ({error}); give it "
                    "the same type in every row"
                ) from None
        return tables
