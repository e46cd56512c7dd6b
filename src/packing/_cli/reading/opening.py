"""Turns a path into bytes or lines."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from packing import PackingError
from packing._cli.reading.model import Flags, is_comment
from packing._core.inputs import printable

NPY_MAGIC = b"\x93NUMPY"
ARROW_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")


@contextmanager
def open_bytes(path: str) -> Iterator[io.BufferedReader]:
    """The unzipped bytes of a file or of "-". Parquet and Arrow can seek; the rest is streamed."""
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        stream: Any = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
        if stream.peek(8).startswith(ARROW_MAGIC) and (stream is not file or not file.seekable()):
            stream = io.BufferedReader(io.BytesIO(stream.read()))
        yield stream


def decoded(stream: io.BufferedReader) -> tuple[str, Iterator[str]]:
    """The first line that is neither blank nor a comment, and all the lines."""
    # Bytes of an older encoding pass through, and stay distinct.
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(8)), "surrogateescape")
    lines = (line.lstrip("\ufeff") for line in text)  # Joined files have a mark in the middle.
    head, first = [], ""
    for line in lines:
        head.append(line)
        if line.strip() and not is_comment(line):
            first = line
            break
    if re.search(r"[\0-\x08]", "".join(head)):
        raise UnicodeError
    return first, chain(head, lines)


@contextmanager
def worded_faults(flags: Flags) -> Iterator[None]:
    """Raises whatever goes wrong in reading as a `PackingError` that names the file."""
    try:
        yield
    except PackingError:
        raise
    except UnicodeError:
        raise flags.error("not readable as text; save it as UTF-8, Parquet or .npy") from None
    except MemoryError:
        raise flags.error("too large for the memory available; split the file") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        reason = printable(getattr(error, "strerror", None) or str(error))
        raise flags.error(f"cannot be read ({reason}); check the path and the file") from None
