"""What every reader is asked, what it returns, and how it words a fault."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from packing import PackingError
from packing._types import Int64s

Comma: TypeAlias = Literal["separator", "thousands", "decimal"]


@dataclass(frozen=True)
class LengthsFile:
    """A file's lengths, with `counts` for a histogram and `labels` under `together`."""

    lengths: Int64s
    counts: Int64s | None
    labels: list[str] | None
    locate: Callable[[int], str] = field(default="item {}".format, repr=False, compare=False)

    def where(self, index: int) -> str:
        """Where item `index` came from: "data.csv, line 7" or "data.npy, item 6"."""
        return self.locate(index)


@dataclass(frozen=True)
class Request:
    """The file's name as messages show it, and the flags that say how to read it."""

    name: str
    column: str | None
    together: str | None
    comma: Comma | None

    def at_line(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def error(self, message: str, line: int | None = None) -> PackingError:
        return PackingError(f"{self.name if line is None else self.at_line(line)}: {message}")

    def require_no_columns(self) -> None:
        """Refuse the flags that make no sense for a bare list of lengths."""
        if self.together is not None:
            raise self.error("has no column of labels; add one, or leave out --together")
        if self.column not in (None, "1", "all"):
            raise self.error(f"has no column {shown(self.column)}; leave out --column")


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shown(value: object) -> str:
    """`value` quoted, shortened and safe to print on a terminal."""
    text = str(value)
    return f"'{printable(text[:40])}{'...' if len(text) > 40 else ''}'"
