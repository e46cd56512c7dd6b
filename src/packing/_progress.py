"""Shows how a long search is going."""

import contextlib
from collections.abc import Callable, Iterator

Report = Callable[[int, int], None]


@contextlib.contextmanager
def reporter(progress: bool | Report) -> Iterator[Report]:
    """A function to call with (bins, bound): the caller's, or one that shows them if asked to."""
    with status_line(bool(progress) and not callable(progress)) as display:

        def show(bins: int, bound: int) -> None:
            display(f"{bins:,} bins, lower bound {bound:,}")

        yield progress if callable(progress) else show


def shifted(report: Report, other_bins: int, other_bound: int) -> Report:
    """For the search in one class, beside which the others stand still."""
    return lambda bins, bound: report(bins + other_bins, bound + other_bound)


@contextlib.contextmanager
def status_line(shown: bool) -> Iterator[Callable[[str], None]]:
    """A function that puts plain text beside a spinner on stderr."""
    if not shown:
        yield lambda text: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as display:
        task = display.add_task("")
        yield lambda text: display.update(task, description=text)
