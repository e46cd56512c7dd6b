"""Reads lengths from a file. Each format gives `Columns`, which one validator checks."""

import io
import json
import re
import zlib
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

from packing import PackingError
from packing._cli.reading.json_files import looks_like_json, read_json
from packing._cli.reading.model import Columns, Flags, LengthsFile, is_comment
from packing._cli.reading.npy import read_npy
from packing._cli.reading.opening import ARROW_MAGIC, NPY_MAGIC, open_bytes
from packing._cli.reading.text import read_text
from packing._cli.reading.validator import validated
from packing._core.inputs import printable

__all__ = ["LengthsFile", "read_file"]


def read_file(path: str, **given: Any) -> LengthsFile:
    """Read `path`, or standard input for "-", under `Flags`. A fault raises `PackingError`."""
    flags = Flags(name="standard input" if path == "-" else printable(path), **given)
    try:
        return validated(_read(path, flags), flags)
    except PackingError:
        raise
    except UnicodeError:
        raise flags.error("not readable as text; save it as UTF-8, Parquet or .npy") from None
    except MemoryError:
        raise flags.error("too large for the memory available; split the file") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        reason = printable(getattr(error, "strerror", None) or str(error))
        raise flags.error(f"cannot be read ({reason}); check the path and the file") from None


def _read(path: str, flags: Flags) -> Columns:
    if path not in ("-", "") and Path(path).is_dir():
        return _read_arrow(Path(path), flags)
    with open_bytes(path) as stream:
        start = stream.peek(8)
        if start.startswith(NPY_MAGIC):
            return read_npy(stream, flags)
        if start.startswith(ARROW_MAGIC):
            return _read_arrow(stream, flags)
        # Bytes of an older encoding pass through, and stay distinct.
        text = io.TextIOWrapper(stream, json.detect_encoding(start), "surrogateescape")
        lines = (line.lstrip("\ufeff") for line in text)  # Joined files have a mark in the middle.
        head = []
        for line in lines:
            head.append(line)
            if line.strip() and not is_comment(line):
                break
        if re.search(r"[\0-\x08]", "".join(head)):
            raise UnicodeError
        if head and looks_like_json(head[-1]):
            suffix = PurePath(path.lower().removesuffix(".gz")).suffix
            return read_json(chain(head, lines), flags, suffix in (".jsonl", ".ndjson"))
        return read_text([*head, *lines], flags)


def _read_arrow(source: Any, flags: Flags) -> Columns:
    from packing._cli.reading.arrow import read_arrow  # needs pyarrow

    return read_arrow(source, flags)
