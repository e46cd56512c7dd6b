"""Turns a path into seekable bytes, and bytes into text."""

import gzip
import io
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

_PIPE_BYTES_IN_MEMORY = 2**26


@contextmanager
def open_bytes(path: str) -> Iterator[BinaryIO]:
    """The file's bytes, unzipped, in a stream that can be rewound after sniffing."""
    if path == "-" and sys.stdin is None:
        raise OSError("it is closed")
    with ExitStack() as stack:
        stream = sys.stdin.buffer if path == "-" else stack.enter_context(Path(path).open("rb"))
        if path == "-" or not stream.seekable():
            pipe, start = stream, stream.read(_PIPE_BYTES_IN_MEMORY)
            stream = io.BytesIO(start)
            if len(start) == _PIPE_BYTES_IN_MEMORY:
                stream = stack.enter_context(tempfile.TemporaryFile())
                stream.write(start)
                shutil.copyfileobj(pipe, stream)
                stream.seek(0)
        zipped = stream.read(2) == b"\x1f\x8b"
        stream.seek(0)
        if zipped:
            unzipped = stack.enter_context(gzip.open(stream))
            stream = cast(BinaryIO, unzipped)
            if unzipped.peek(4).startswith(b"PAR1"):  # each seek back would unzip it all again
                stream = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(unzipped, stream)
                stream.seek(0)
        yield stream


def open_text(stream: BinaryIO) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32. Bytes of any other encoding pass through, and stay distinct."""
    start = stream.read(4)
    stream.seek(0)
    return io.TextIOWrapper(stream, json.detect_encoding(start), "surrogateescape")
