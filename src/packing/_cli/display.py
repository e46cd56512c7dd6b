"""Terminal output. Users' text is never read as markup or as control codes."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from packing._cli.reading.model import printable


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def say(text: str) -> None:
    _console().print(printable(text), soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is left-aligned; the others hold figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column, name in enumerate(header):
        table.add_column(name, justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    _console().print(table)


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def shortened(values: Sequence[object], most: int = 8) -> str:
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return " ".join(map(str, values[:most])) + rest
