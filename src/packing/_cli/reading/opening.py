"""Turns a path into bytes."""

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

NPY_MAGIC = b"\x93NUMPY"
ARROW_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")


@contextmanager
def open_bytes(path: str) -> Iterator[io.BufferedReader]:
    """The unzipped bytes of a file or of "-". Binary formats can seek, and text is streamed."""
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        stream: Any = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
        is_binary = stream.peek(8).startswith((NPY_MAGIC, *ARROW_MAGIC))
        if is_binary and (stream is not file or not file.seekable()):
            stream = io.BufferedReader(io.BytesIO(stream.read()))
        yield stream
