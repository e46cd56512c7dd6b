"""What every reader is asked, what it returns, and how it words a fault."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from packing import PackingError, PrefixTree
from packing._core.inputs import printable
from packing._core.types import Int64s

Comma: TypeAlias = Literal["separator", "thousands", "decimal"]
Where: TypeAlias = Callable[[int], str]  # a row's place: "data.csv, line 7", "data.npy, item 6"
LABEL_FLAGS = {
    "label": "--together",
    "class": "--classes",
    "step": "--step-column",
    "group": "--group-column",
}
LEAST_RUN = 3  # of one id, at either end of a list, that may be padding
# Spreadsheet errors such as #N/A are bad values.
_COMMENT = re.compile(r"\s*(//|#(?!N/A|[A-Z/0]+[!?]))")


@dataclass(frozen=True)
class Columns:
    """What a reader found, by role: "length", "count", a tree's, and those of `Flags.others`.

    "stated" is a length beside token ids, and "doubt" is a column that could hold counts.
    An attention mask has two roles: "mask N" is listed like tokens, and "padding N" is its zeros.
    """

    cells: dict[str, Any]  # a list or an array for each role, not yet checked
    where: Where
    names: dict[str, str] = field(default_factory=dict)
    listed: Collection[str] = ()  # had a list per row, and hold its size unless `keeps_lists`
    notes: Sequence[str] = ()
    # For lists of tokens: how many begin or end with a run of each id, which may be padding.
    runs: Counter[Any] = field(default_factory=Counter)


@dataclass(frozen=True, kw_only=True)
class LengthsFile:
    """A file's lengths, and what the flags or its columns put beside them."""

    lengths: Int64s
    where: Where
    notes: list[str]  # how it was read
    counts: Int64s | None = None  # of a histogram
    labels: list[str] | None = None
    classes: list[str] | None = None
    amounts: dict[str, Int64s] = field(default_factory=dict)  # by limit
    tree: PrefixTree | None = None
    steps: list[str] | None = None  # from a column, or else the places of several files

    def item_lengths(self) -> Int64s:
        """One length per item, with a histogram written out."""
        return self.lengths if self.counts is None else self.lengths.repeat(self.counts)


@dataclass(frozen=True, kw_only=True)
class Flags:
    """The file's name as messages show it, and the flags that say how to read it."""

    name: str
    column: str | None = None
    added: Sequence[str] = ()  # to `column`
    count: str | None = None  # "none" says that no column holds counts
    together: str | None = None
    classes: str | None = None
    step: str | None = None
    group: str | None = None
    limits: Sequence[str] = ()
    comma: Comma | None = None
    lists: Literal["count", "lengths"] | None = None
    share_prefixes: bool = False
    needs_tree: bool = True  # otherwise prefixes are shared only if the file shows them
    finds_step: bool = False  # by its name, where `step` gives none
    skip: int | None = None  # With a number, no first row is left out unasked.

    @property
    def others(self) -> dict[str, tuple[str, str]]:
        """By role: the flag and the name of each column that is asked for beside `column`."""
        names = (self.together, self.classes, self.step, self.group)
        labels = dict(zip(LABEL_FLAGS, zip(LABEL_FLAGS.values(), names, strict=True), strict=True))
        labels["count"] = ("--count-column", None if self.count == "none" else self.count)
        return {
            **{f"length {at}": ("--column", name) for at, name in enumerate(self.added, 2)},
            **{role: (flag, name) for role, (flag, name) in labels.items() if name is not None},
            **{f"limit {name}": ("--limit", name) for name in self.limits},
        }

    def keeps_lists(self, role: str) -> bool:
        """Otherwise a list is counted as it is read, and never held."""
        is_tokens = role.startswith(("length", "mask"))
        return self.lists == "lengths" or (self.share_prefixes and is_tokens)

    def at_line(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def error(self, message: str, line: int | None = None) -> PackingError:
        return PackingError(f"{self.name if line is None else self.at_line(line)}: {message}")

    def require_no_columns(self) -> None:
        """Refuse the flags that make no sense for a bare list of lengths."""
        for flag, name in self.others.values():
            raise self.error(f"has no column {shown(name)}; add one, or leave out {flag}")
        if self.column not in (None, "1", "all"):
            raise self.error(f"has no column {shown(self.column)}; leave out --column")


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def shown(value: object) -> str:
    """`value` quoted, shortened and safe to print on a terminal."""
    text = str(value)
    return f"'{printable(text[:40])}{'...' if len(text) > 40 else ''}'"
