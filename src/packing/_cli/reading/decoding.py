"""Turns a path into seekable bytes, and bytes into text."""

import codecs
import gzip
import io
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from packing._cli.reading.model import LengthsFile, Request

_PIPE_BYTES_IN_MEMORY = 2**26
_ENCODINGS_BY_MARK = {  # UTF-32 first, as its mark starts with that of UTF-16.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY_MAGIC = re.compile(rb"PK\x03\x04|ARROW1|\x80[\x02-\x05]|\xd0\xcf\x11|BZh\d1AY|\xfd7zX")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
# A Markdown fence counts as a comment. Spreadsheet errors such as #N/A are bad values.
_COMMENT = re.compile(r"\s*(//|```|#(?!N/A|[A-Z/0]+[!?]))")


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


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


def read_as_text(
    stream: BinaryIO, read: Callable[[io.TextIOWrapper], LengthsFile], request: Request
) -> LengthsFile:
    """Call `read` on the stream's text, in the first likely encoding that decodes it."""
    start = stream.read(4096)
    for encoding in _likely_encodings(start):
        sample = start.decode(encoding, "replace")
        if _BINARY_MAGIC.match(start) or len(_CONTROL.findall(sample)) > 1 + len(sample) // 50:
            break
        stream.seek(0)
        text = io.TextIOWrapper(stream, encoding)
        try:
            return read(text)
        except UnicodeError:
            continue
        finally:
            text.detach()  # Or the wrapper would close the stream before the next attempt.
    raise request.error("not readable as text; save it as UTF-8 text, CSV, JSON or .npy")


def _likely_encodings(start: bytes) -> list[str]:
    for mark, encoding in _ENCODINGS_BY_MARK.items():
        if start.startswith(mark):
            return [encoding]
    # Without a mark, UTF-16 shows as a zero in every other byte.
    for encoding, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
        if high_bytes.count(0) > len(start) // 4:
            return [encoding]
    return ["utf-8-sig", "cp1252", "latin-1"]
