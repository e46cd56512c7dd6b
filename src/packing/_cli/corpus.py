"""`packing pack --output`: Parquet in, packed Parquet out."""

import argparse
import mmap
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from packing import Packing, PackingError
from packing._cli.reading import model
from packing._cli.reading.columns import find_column, names_token_ids
from packing._cli.reading.opening import open_bytes
from packing._cli.reading.parquet import ROWS_AT_ONCE, data_fields, open_parquet
from packing._cli.source import packing_options, with_flags
from packing._extras import needs_extra
from packing._files import written_whole

with needs_extra("datasets", "--output"):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from packing._arrow.columns import holds_numbers
    from packing._arrow.tables import Losses, PackedTable, Request


def pack_corpus(arguments: argparse.Namespace, options: dict[str, Any]) -> tuple[Packing, Losses]:
    source, output = Path(arguments.file), Path(arguments.output)
    _check_paths(source, output)
    try:
        with open_bytes(str(source)) as stream:
            file = open_parquet(stream)
            fields = data_fields(file)
            column, together = _named_columns(fields, arguments)
            request = Request(
                arguments.capacity,
                column,
                sample_columns=arguments.sample_column,
                together=together,
                options={**packing_options(arguments), **options},
            )
            request.per_token(file.schema_arrow)
            table = _unpacked(file, output.parent).select([each.name for each in fields])
        packed = PackedTable(table, request)
        bar = Progress(console=Console(stderr=True), disable=not sys.stderr.isatty())
        with (
            bar,
            written_whole(output) as target,
            pq.ParquetWriter(target, packed.schema) as writer,
        ):
            task = bar.add_task("Writing", total=len(packed.plan))
            for batch in packed.batches():
                writer.write_batch(batch)
                bar.advance(task, len(batch))
    except (PackingError, pa.ArrowException) as error:
        raise PackingError(f"{source}: {with_flags(error, arguments.align)}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise OSError(f"{output} was not written from {source}: {error}") from error
    return packed.plan, packed.losses


def _named_columns(fields: list[Any], arguments: argparse.Namespace) -> tuple[str, str | None]:
    """The tokens' and the labels' columns, named as for reading lengths."""
    names = [each.name for each in fields]
    reading = model.Flags("the file", arguments.column, arguments.together, None)
    if arguments.column is not None:
        column = names[find_column(names, arguments.column, "--column", reading)]
    else:
        lists = [each.name for each in fields if holds_numbers(each.type)]
        likely = [name for name in names if names_token_ids(name)] or lists
        column = likely[0] if len(likely) == 1 else "input_ids"
    if arguments.together is None:
        return column, None
    return column, names[find_column(names, arguments.together, "--together", reading)]


def _check_paths(source: Path, output: Path) -> None:
    if not source.is_file():
        raise PackingError(f"{source} is not a file; --output needs a Parquet file to read")
    if output.exists() and (output.samefile(source) or not output.is_file()):
        raise PackingError(f"--output {output} is the input, or not a file; choose another name")
    if not output.parent.is_dir():
        raise PackingError(f"--output {output}: the folder {output.parent} does not exist")


def _unpacked(file: Any, folder: Path) -> Any:
    """The table, decoded into a nameless file and mapped, so that any row is near at hand."""
    with tempfile.TemporaryFile(dir=folder) as scratch:
        with pa.ipc.new_stream(scratch, file.schema_arrow) as writer:
            for batch in file.iter_batches(ROWS_AT_ONCE):
                writer.write_batch(batch)
        scratch.flush()
        mapped = mmap.mmap(scratch.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()
