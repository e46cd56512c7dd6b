"""`packing pack --output`: Parquet in, packed Parquet out."""

import argparse
import mmap
import sys
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from packing import Packing, PackingError
from packing._cli.reading.parquet import ROWS_AT_ONCE, open_parquet
from packing._extras import needs_extra
from packing._files import written_whole

with needs_extra("datasets", "--output"):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from packing._arrow.tables import Losses, PackedTable, Request


def pack_corpus(arguments: argparse.Namespace, options: dict[str, Any]) -> tuple[Packing, Losses]:
    source, output = Path(arguments.file), Path(arguments.output)
    _check_paths(source, output)
    shared = {name: getattr(arguments, name) for name in ("oversize", "align", "max_items")}
    try:
        file = open_parquet(source)
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        numbered = {str(at): name for at, name in enumerate(names, 1) if str(at) not in names}
        request = Request(
            arguments.capacity,
            numbered.get(arguments.column, arguments.column) or "input_ids",
            sample_columns=arguments.sample_column,
            together=numbered.get(arguments.together, arguments.together),
            options={**shared, **options},
        )
        request.per_token(file.schema_arrow)
        packed = PackedTable(_unpacked(file, output.parent).select(names), request)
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
        raise PackingError(f"{source}: {error}") from error
    except OSError as error:
        raise OSError(f"{output} was not written: {error}") from error
    return packed.plan, packed.losses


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
