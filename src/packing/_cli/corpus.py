"""`packing pack --output`: Parquet or Arrow in, packed Parquet out."""

import argparse
import json
import mmap
import tempfile
import zlib
from pathlib import Path
from typing import Any

from packing import Packing, PackingError
from packing._cli.display import progress_bar
from packing._cli.reading import model
from packing._cli.reading.columns import find_column, names_token_ids
from packing._cli.source import packing_options, refuse_flags, with_flags
from packing._extras import needs_extra
from packing._files import written_whole

with needs_extra("datasets", "--output"):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from packing._arrow.columns import holds_numbers
    from packing._arrow.tables import Losses, PackedTable, Request
    from packing._cli.reading.arrow import Shards, files_in

_FEATURES = b"huggingface"


def pack_corpus(
    arguments: argparse.Namespace, options: dict[str, Any]
) -> tuple[Packing, Losses, str]:
    """The plan, what it lost, and the column that gave the lengths."""
    source, output = Path(arguments.file), Path(arguments.output)
    _check_paths(source, output)
    refuse_flags(arguments, "--output", "padded", "share_prefixes", "skip", "lists")
    try:
        shards = Shards(files_in(source) if source.is_dir() else [source])
        request = _request(shards.schema, arguments, options)
        joined = request.per_token(shards.schema)
        packed = PackedTable(_mapped(shards, output.parent), request)
        schema = _with_features(packed.schema, shards.schema, joined)
        with (
            progress_bar("Writing", len(packed.plan)) as advance,
            written_whole(output) as target,
            pq.ParquetWriter(target, schema) as writer,
        ):
            for batch in packed.batches():
                writer.write_batch(batch)
                advance(len(batch))
    except (PackingError, pa.ArrowException) as error:
        raise PackingError(f"{source}: {with_flags(error, arguments.align)}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise OSError(f"{output} was not written from {source}: {error}") from error
    return packed.plan, packed.losses, request.column


def _request(schema: Any, arguments: argparse.Namespace, options: dict[str, Any]) -> Request:
    """With the columns named as for reading lengths."""

    def named(given: str | None, flag: str) -> Any:
        flags = model.Flags(name="the file")
        return given and schema.names[find_column(schema.names, given, flag, flags)]

    if len(arguments.column) > 1:
        raise PackingError("--output takes one --column; join the columns' tokens first")
    lists = [each.name for each in schema if holds_numbers(each.type)]
    likely = [name for name in schema.names if names_token_ids(name)] or lists
    by_column = {
        "classes": named(arguments.classes, "--classes"),
        "limits": {name: (named(name, "--limit"), cap) for name, cap in arguments.limit} or None,
    }
    return Request(
        arguments.capacity,
        named(arguments.column[0], "--column")
        if arguments.column
        else likely[0]
        if len(likely) == 1
        else "input_ids",
        sample_columns=arguments.sample_column,
        together=named(arguments.together, "--together"),
        options={**packing_options(arguments), **by_column, **options},
    )


def _check_paths(source: Path, output: Path) -> None:
    if not source.is_file() and not source.is_dir():
        raise PackingError(f"{source} is not a file; --output needs Parquet or Arrow to read")
    if output.exists() and (output.samefile(source) or not output.is_file()):
        raise PackingError(f"--output {output} is the input, or not a file; choose another name")
    if source.resolve() in output.resolve().parents:
        raise PackingError(f"--output {output} would become part of the input; put it elsewhere")
    if not output.parent.is_dir():
        raise PackingError(f"--output {output}: the folder {output.parent} does not exist")


def _mapped(shards: Shards, folder: Path) -> Any:
    """The table, decoded into a nameless file and mapped, so that any row is near at hand."""
    with tempfile.TemporaryFile(dir=folder) as scratch:
        with pa.ipc.new_stream(scratch, shards.schema) as writer:
            for batch in shards.batches(shards.schema.names):
                writer.write_batch(batch)
        scratch.flush()
        mapped = mmap.mmap(scratch.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()


def _with_features(packed: Any, given: Any, joined: list[str]) -> Any:
    """Keeps what Hugging Face's datasets note beside the types, such as the names of classes."""
    try:
        features = json.loads(given.metadata[_FEATURES])["info"]["features"]
        kept = {
            name: {"feature": each.get("feature") if name in joined else each, "_type": "List"}
            for name, each in features.items()
            if name not in joined or "feature" in each
        }
    except (TypeError, LookupError, ValueError, AttributeError):
        return packed
    return packed.with_metadata({_FEATURES: json.dumps({"info": {"features": kept}})})
