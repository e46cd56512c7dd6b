"""Terminal output. Users' text is never read as markup or as control codes."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from packing._core.inputs import printable


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def say(text: str) -> None:
    _console().print(printable(text), soft_wrap=True)


def tell(kind: str, message: str) -> None:
    print(f"packing: {kind}: {printable(message)}", file=sys.stderr)


def print_json(report: Mapping[str, object], notes: Sequence[str]) -> None:
    """`notes` say how the file was read."""
    print(json.dumps({**report, "read": notes}))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is left-aligned; the others hold figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column, name in enumerate(header):
        table.add_column(name, justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    _console().print(table)


@contextlib.contextmanager
def progress_bar(what: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """A function that advances a bar, which shows only on a terminal."""
    if not on_a_terminal():
        yield lambda steps: None
        return
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(what, total=total)
        yield lambda steps: bar.advance(task, steps)


def on_a_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def shortened(values: Sequence[object], most: int = 8) -> str:
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return " ".join(map(str, values[:most])) + rest
