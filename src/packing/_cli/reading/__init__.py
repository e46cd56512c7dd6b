"""Reads lengths from a file. Each format gives `Columns`, which one validator checks."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from packing._cli.reading.json_files import looks_like_json, read_json
from packing._cli.reading.model import Columns, Flags, LengthsFile, shown
from packing._cli.reading.npy import read_npy
from packing._cli.reading.opening import ARROW_MAGIC, NPY_MAGIC, decoded, open_bytes, worded_faults
from packing._cli.reading.text import read_text
from packing._cli.reading.validator import validated
from packing._core.inputs import printable

__all__ = ["LengthsFile", "name_of", "read_file"]


def name_of(*paths: str) -> str:
    first = "standard input" if paths[0] == "-" else printable(paths[0])
    return first + f" and {len(paths) - 1:,} more" * (len(paths) > 1)


def read_file(*paths: str, **given: Any) -> LengthsFile:
    """Read the files as one, with "-" for standard input, under `Flags`."""
    flags = Flags(name=name_of(*paths), **given)
    if flags.skip and len(paths) > 1:
        raise flags.error("--skip takes one file; remove those rows, or name each file alone")
    parts = []
    for path in paths:
        own = replace(flags, name=name_of(path))
        with worded_faults(own):
            parts.append(_read(path, own))
    with worded_faults(flags):
        return validated(parts[0] if len(parts) == 1 else _joined(parts, paths, flags), flags)


def _joined(parts: list[Columns], paths: tuple[str, ...], flags: Flags) -> Columns:
    """The rows of all, with each one's file in the role "file"."""
    files = [f"{at + 1} ({name_of(path)})" for at, path in enumerate(paths)]
    files = [file for file, part in zip(files, parts, strict=True) for _ in part.cells["length"]]
    parts = [part for part in parts if len(part.cells["length"])] or parts[:1]
    first = parts[0]
    for part in parts:
        if (part.names, set(part.listed)) != (first.names, set(first.listed)):
            ours, theirs = (", ".join(map(shown, p.names.values())) for p in (first, part))
            raise flags.error(
                f"{part.where(0)} has other columns or types ({theirs or 'no names'}) than "
                f"{first.where(0)} ({ours or 'no names'}); save the files alike"
            )
    cells = {role: list(chain(*(part.cells[role] for part in parts))) for role in first.cells}
    cells["file"] = files
    starts = [0, *accumulate(len(part.cells["length"]) for part in parts[:-1])]

    def where(row: int) -> str:
        at = bisect_right(starts, row) - 1
        return parts[at].where(row - starts[at])

    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    return Columns(cells, where, first.names, first.listed, notes)


def _read(path: str, flags: Flags) -> Columns:
    if path not in ("-", "") and Path(path).is_dir():
        return _read_arrow(Path(path), flags)
    with open_bytes(path) as stream:
        start = stream.peek(8)
        if start.startswith(NPY_MAGIC):
            return read_npy(stream, flags)
        if start.startswith(ARROW_MAGIC):
            return _read_arrow(stream, flags)
        first, lines = decoded(stream)
        return read_json(lines, flags) if looks_like_json(first) else read_text(list(lines), flags)


def _read_arrow(source: Any, flags: Flags) -> Columns:
    from packing._cli.reading.arrow import read_arrow  # needs pyarrow

    return read_arrow(source, flags)
