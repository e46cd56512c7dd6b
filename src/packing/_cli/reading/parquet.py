"""Reads lengths from Parquet: a column of numbers, or of token lists whose lengths count."""

from typing import Any, BinaryIO

from packing import MAX_ITEMS, PackingError
from packing._cli.reading.columns import choose_columns, names_lengths
from packing._cli.reading.model import LengthsFile, Request, printable, shown
from packing._extras import needs_extra
from packing._inputs import read_lengths
from packing._types import Int64s

ROWS_AT_ONCE = 512


def open_parquet(source: Any) -> Any:
    with needs_extra("datasets", "Parquet"):
        import pyarrow.parquet as pq
    # Buffered reads, or a whole row group of tokens is loaded at once.
    return pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False)


def data_fields(file: Any) -> list[Any]:
    """The file's columns, without the unnamed index that pandas saves."""
    return [each for each in file.schema_arrow if not each.name.startswith("__index_level_")]


def read_parquet(stream: BinaryIO, request: Request) -> LengthsFile:
    with needs_extra("datasets", "Parquet"):
        import pyarrow as pa
    try:
        return _read_file(open_parquet(stream), request)
    except pa.ArrowException as error:
        raise request.error(f"cannot be read ({printable(str(error))}); save it again") from None


def _read_file(file: Any, request: Request) -> LengthsFile:
    import pyarrow as pa

    from packing._arrow.columns import holds_numbers

    if file.metadata.num_rows > MAX_ITEMS:
        raise request.error(f"holds more than {MAX_ITEMS:,} rows; split the file")
    fields = data_fields(file)
    numeric = [holds_numbers(pa.list_(each.type)) for each in fields]
    columns = choose_columns([each.name for each in fields], numeric, request)

    def locate(row: int) -> str:
        return f"{request.name}, row {row}"

    lengths = _read_column(file, fields[columns.length], request)
    counts = None if columns.counts is None else _read_column(file, fields[columns.counts], request)
    labels = None
    if columns.label is not None:
        name = fields[columns.label].name
        labels = file.read([name])[name].to_pylist()
        if None in labels:
            raise PackingError(f"{locate(labels.index(None))}: the label is missing; fill it in")
        labels = list(map(str, labels))
    return LengthsFile(lengths, counts, labels, locate)


def _read_column(file: Any, field: Any, request: Request) -> Int64s:
    import pyarrow as pa
    import pyarrow.compute as pc

    from packing._arrow.columns import is_list

    if is_list(field.type) and pa.types.is_struct(field.type.value_type):
        raise request.error(f"column {shown(field.name)} holds records, not tokens; tokenize first")
    if is_list(field.type) and names_lengths(field.name):
        raise request.error(f"column {shown(field.name)} is nested; pass --column with the tokens'")
    chunks = (batch[0] for batch in file.iter_batches(ROWS_AT_ONCE, columns=[field.name]))
    parts = list(map(pc.list_value_length, chunks) if is_list(field.type) else chunks)
    try:
        return read_lengths(pa.chunked_array(parts) if parts else [], f"column {shown(field.name)}")
    except PackingError as error:
        message = str(error).replace("item", "row", 1).replace("is nan, which is", "is")
        raise request.error(message) from None
