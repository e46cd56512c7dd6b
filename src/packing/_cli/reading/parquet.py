"""Reads lengths from Parquet: a column of numbers, or of token lists whose lengths count."""

from typing import Any, BinaryIO

from packing import MAX_ITEMS
from packing._cli.reading.columns import choose_columns, names_lengths
from packing._cli.reading.model import Flags, LengthsFile, printable, shown
from packing._cli.reading.validator import validated
from packing._extras import needs_extra

ROWS_AT_ONCE = 512


def open_parquet(source: Any) -> Any:
    with needs_extra("datasets", "Parquet"):
        import pyarrow.parquet as pq
    # Buffered reads, or a whole row group of tokens is loaded at once.
    return pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False)


def data_fields(file: Any) -> list[Any]:
    """The file's columns, without the unnamed index that pandas saves."""
    return [each for each in file.schema_arrow if not each.name.startswith("__index_level_")]


def read_parquet(stream: BinaryIO, flags: Flags) -> LengthsFile:
    with needs_extra("datasets", "Parquet"):
        import pyarrow as pa
    try:
        return _read_file(open_parquet(stream), flags)
    except pa.ArrowException as error:
        raise flags.error(f"cannot be read ({printable(str(error))}); save it again") from None


def _read_file(file: Any, flags: Flags) -> LengthsFile:
    import pyarrow as pa

    from packing._arrow.columns import holds_numbers

    if file.metadata.num_rows > MAX_ITEMS:
        raise flags.error(f"holds more than {MAX_ITEMS:,} rows; split the file")
    fields = data_fields(file)
    numeric = [holds_numbers(pa.list_(each.type)) for each in fields]
    roles = choose_columns([each.name for each in fields], numeric, flags)
    columns = {role: _cells(file, fields[at], role, flags) for role, at in roles.items()}
    return validated(columns, lambda row: f"{flags.name}, row {row}", flags)


def _cells(file: Any, field: Any, role: str, flags: Flags) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    from packing._arrow.columns import is_list

    counted = is_list(field.type) and role != "label"
    if counted and pa.types.is_struct(field.type.value_type):
        raise flags.error(f"column {shown(field.name)} holds records, not tokens; tokenize first")
    if counted and is_list(field.type.value_type):
        raise flags.error(f"column {shown(field.name)} is nested; save one flat list a row")
    if counted and names_lengths(field.name):
        raise flags.error(f"column {shown(field.name)} is nested; pass --column with the tokens'")
    chunks = (batch[0] for batch in file.iter_batches(ROWS_AT_ONCE, columns=[field.name]))
    parts = list(map(pc.list_value_length, chunks) if counted else chunks)
    if parts and all(pa.types.is_integer(part.type) and not part.null_count for part in parts):
        return pa.chunked_array(parts).to_numpy()
    return [cell for part in parts for cell in part.to_pylist()]
