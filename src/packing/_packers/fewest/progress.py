"""Shows a long search's bins and bound as it goes."""

import contextlib
from collections.abc import Callable, Iterator

Report = Callable[[int, int], None]


@contextlib.contextmanager
def reporter(progress: bool | Report, extra_bins: int = 0) -> Iterator[Report]:
    """A function to call with (bins, bound), which adds the bins settled outside the search."""
    with contextlib.ExitStack() as stack:
        show = progress if callable(progress) else None
        if show is None and progress:
            show = stack.enter_context(_status_line())

        def report(bins: int, bound: int) -> None:
            if show is not None:
                show(bins + extra_bins, bound + extra_bins)

        yield report


@contextlib.contextmanager
def _status_line() -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), "{task.description}", TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as display:
        task = display.add_task("packing")
        yield lambda bins, bound: display.update(
            task, description=f"{bins:,} bins, lower bound {bound:,}"
        )
