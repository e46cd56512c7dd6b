"""Reads lengths from a file or standard input. This module only picks the format."""

import io
import zlib
from pathlib import PurePath
from typing import BinaryIO

from packing import PackingError
from packing._cli.reading.decoding import open_bytes, read_as_text
from packing._cli.reading.json_files import looks_like_json, read_json
from packing._cli.reading.model import Comma, LengthsFile, Request, printable
from packing._cli.reading.npy import read_npy
from packing._cli.reading.parquet import read_parquet
from packing._cli.reading.tables import read_table

__all__ = ["LengthsFile", "read_lengths"]

_READERS_BY_MAGIC = {b"\x93NUMPY": read_npy, b"PAR1": read_parquet}
_JSON_LINES_SUFFIXES = {".jsonl", ".ndjson"}


def read_lengths(
    path: str,
    *,
    column: str | None = None,
    together: str | None = None,
    comma: Comma | None = None,
) -> LengthsFile:
    """Read `path`, or standard input for "-". Every fault raises `PackingError`."""
    name = "standard input" if path == "-" else printable(path)
    request = Request(name, column, together, comma)
    suffix = PurePath(path.lower().removesuffix(".gz")).suffix
    try:
        with open_bytes(path) as stream:
            return _read(stream, suffix, request)
    except PackingError:
        raise
    except MemoryError:
        raise request.error("too large for the memory available; split the file") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        reason = printable(getattr(error, "strerror", None) or str(error))
        raise request.error(f"cannot be read ({reason}); check the path and the file") from None


def _read(stream: BinaryIO, suffix: str, request: Request) -> LengthsFile:
    magic = stream.read(8)
    stream.seek(0)
    for prefix, reader in _READERS_BY_MAGIC.items():
        if magic.startswith(prefix):
            return reader(stream, request)

    def read_text(text: io.TextIOWrapper) -> LengthsFile:
        if looks_like_json(text):
            return read_json(text, request, by_line=suffix in _JSON_LINES_SUFFIXES)
        return read_table(text.read(), request)

    return read_as_text(stream, read_text, request)
