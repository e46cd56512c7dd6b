"""Files that appear whole or not at all."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def written_whole(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that becomes `path` once the block ends well.

    On Linux it has no name until then, so that not even a kill leaves anything behind. Elsewhere
    a kill leaves a hidden `.partial` file.
    """
    target = Path(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    if not target.parent.is_dir():  # or the error would name the hidden file
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(Path(path).parent))
    nameless = _open_nameless(target.parent)
    try:
        with nameless or partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:
                # A folder argument makes Python follow the link, as it must.
                link = f"/proc/self/fd/{file.fileno()}"
                os.link(link, partial, src_dir_fd=file.fileno(), follow_symlinks=True)
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> BinaryIO | None:
    if not hasattr(os, "O_TMPFILE") or not Path("/proc/self/fd").is_dir():
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:  # not on this file system
        return None
