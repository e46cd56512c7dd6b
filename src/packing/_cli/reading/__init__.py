"""Reads lengths from a file or standard input. This module only picks the format."""

import re
import zlib
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from packing import PackingError
from packing._cli.reading.json_files import looks_like_json, read_json
from packing._cli.reading.model import Flags, LengthsFile
from packing._cli.reading.npy import read_npy
from packing._cli.reading.opening import open_bytes, open_text
from packing._cli.reading.tables import read_table
from packing._core.inputs import printable

__all__ = ["LengthsFile", "read_file"]

_ARROW_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_JSON_LINES_SUFFIXES = {".jsonl", ".ndjson"}
_NOT_TEXT = "not readable as text; save it as UTF-8 text, CSV, JSON or .npy"
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\ue000-\uf8ff]")


def read_file(path: str, **given: Any) -> LengthsFile:
    """Read `path`, or standard input for "-", under `Flags`. A fault raises `PackingError`."""
    name = "standard input" if path == "-" else printable(path)
    flags = Flags(name=name, **given)
    suffix = PurePath(path.lower().removesuffix(".gz")).suffix
    try:
        if path not in ("-", "") and Path(path).is_dir():
            return _read_arrow(Path(path), flags)
        with open_bytes(path) as stream:
            return _read(stream, suffix, flags)
    except PackingError:
        raise
    except UnicodeError:
        raise flags.error(_NOT_TEXT) from None
    except MemoryError:
        raise flags.error("too large for the memory available; split the file") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        reason = printable(getattr(error, "strerror", None) or str(error))
        raise flags.error(f"cannot be read ({reason}); check the path and the file") from None


def _read_arrow(source: Path | BinaryIO, flags: Flags) -> LengthsFile:
    from packing._cli.reading.arrow import read_arrow  # needs pyarrow

    return read_arrow(source, flags)


def _read(stream: BinaryIO, suffix: str, flags: Flags) -> LengthsFile:
    magic = stream.read(8)
    stream.seek(0)
    if magic.startswith(b"\x93NUMPY"):
        return read_npy(stream, flags)
    if magic.startswith(_ARROW_MAGIC):
        return _read_arrow(stream, flags)
    text = open_text(stream)
    start = text.read(4096)
    text.seek(0)
    if len(_CONTROL.findall(start)) > 1 + len(start) // 50:
        raise flags.error(_NOT_TEXT)
    if looks_like_json(text):
        return read_json(text, flags, by_line=suffix in _JSON_LINES_SUFFIXES)
    return read_table(text.read(), flags)
