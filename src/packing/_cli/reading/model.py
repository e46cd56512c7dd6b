"""What every reader is asked, what it returns, and how it words a fault."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from packing import PackingError
from packing._core.types import Int64s

Comma: TypeAlias = Literal["separator", "thousands", "decimal"]
# A Markdown fence counts as a comment. Spreadsheet errors such as #N/A are bad values.
_COMMENT = re.compile(r"\s*(//|```|#(?!N/A|[A-Z/0]+[!?]))")


@dataclass(frozen=True)
class LengthsFile:
    """A file's lengths, with `counts` for a histogram and `labels` under `together`."""

    lengths: Int64s
    counts: Int64s | None
    labels: list[str] | None
    where: Callable[[int], str]  # an item came from: "data.csv, line 7" or "data.npy, item 6"


@dataclass(frozen=True)
class Flags:
    """The file's name as messages show it, and the flags that say how to read it."""

    name: str
    column: str | None
    together: str | None
    comma: Comma | None

    def at_line(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def at_lines(self, lines: Sequence[int] | Int64s) -> Callable[[int], str]:
        return lambda row: self.at_line(lines[row])

    def error(self, message: str, line: int | None = None) -> PackingError:
        return PackingError(f"{self.name if line is None else self.at_line(line)}: {message}")

    def require_no_columns(self) -> None:
        """Refuse the flags that make no sense for a bare list of lengths."""
        if self.together is not None:
            raise self.error("has no column of labels; add one, or leave out --together")
        if self.column not in (None, "1", "all"):
            raise self.error(f"has no column {shown(self.column)}; leave out --column")


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shown(value: object) -> str:
    """`value` quoted, shortened and safe to print on a terminal."""
    text = str(value)
    return f"'{printable(text[:40])}{'...' if len(text) > 40 else ''}'"
