"""`compare`: every packer on the same lengths, with its bins and its runtime."""

import functools
import html
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import numpy as np
from typing_extensions import Unpack

from packing import _plots
from packing._core.options import with_amounts
from packing._core.prefixes import Sequences
from packing._core.types import Numbers
from packing._kernels.jit import stop_interpreting
from packing._packers.table import ALGORITHMS, SHARING, PackOptions, check_options
from packing._plans.packed import Packing

__all__ = ["SHARING", "Comparison", "PackerResult", "compare", "duration", "timed"]

Result = TypeVar("Result")
_HEADER = ("algorithm", "bins", "gap", "utilization", "spread", "runtime")
_MOST_CALLS, _MOST_SECONDS = 20, 0.1  # of the timed calls of one packer


@dataclass(frozen=True, kw_only=True)
class PackerResult:
    """One row of a `Comparison`.

    Attributes:
        algorithm: the packer's name. With ", shared" after it, it counted a shared prefix once.
        num_bins, utilization: as in its `Packing`.
        spread: the standard deviation of the bins' fill.
        seconds: the least time of a few calls, with the kernels compiled.
        gap: its bins over the best lower bound that any packer of its kind has proved.
        packing: the result itself.
    """

    __module__ = "packing"

    algorithm: str
    num_bins: int
    utilization: float
    spread: float
    seconds: float
    gap: int
    packing: Packing

    def _cells(self) -> tuple[str, ...]:
        counts = f"{self.num_bins:,}", f"{self.gap:+,}"
        shares = f"{self.utilization:.2%}", f"{self.spread:.2%}"
        return self.algorithm, *counts, *shares, duration(self.seconds)


class Comparison(Sequence[PackerResult]):
    """What `compare` returns: a `PackerResult` for each packer. It prints as a table."""

    __module__ = "packing"

    def __init__(self, rows: Sequence[PackerResult]) -> None:
        self._rows = tuple(rows)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> PackerResult: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[PackerResult]: ...
    def __getitem__(self, index: int | slice) -> PackerResult | Sequence[PackerResult]:
        return self._rows[index]

    @property
    def lower_bound(self) -> int:
        """No packing without shared prefixes has fewer bins."""
        return self[0].num_bins - self[0].gap

    def __repr__(self) -> str:
        table = [_HEADER, *(row._cells() for row in self)]
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in table)
        return "\n".join(map("   ".join, lines))

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(each)}</{tag}>' for each in cells)}</tr>"

        body = "".join(line("td", row._cells()) for row in self)
        return f"<table><thead>{line('th', _HEADER)}</thead><tbody>{body}</tbody></table>"

    def plot(self, path: str | os.PathLike[str] | None = None, *, title: str | None = None) -> Any:
        """A matplotlib figure of bins, utilization and runtime. With `path`, it is saved too."""
        packing = self[0].packing
        title = title or f"{len(packing.bin_of):,} items, capacity {packing.capacity:,}"
        figure = _plots.draw_comparison(title, self, [duration(row.seconds) for row in self])
        if path is not None:
            _plots.write(figure, path)
        return figure


def compare(
    lengths: Numbers | Sequences, capacity: int, **options: Unpack[PackOptions]
) -> Comparison:
    """Run every packer on these lengths, and give each one's bins, utilization and runtime.

    The options are those of `pack`. A `PrefixTree` adds rows for the packers that share prefixes.
    It times compiled code, so the first call on a machine waits for the compiler.

    >>> rows = compare([6, 8, 5, 2, 4], 10)
    >>> [(row.algorithm, row.num_bins) for row in rows[:2]]
    [('next_fit', 4), ('first_fit', 3)]
    """
    given: dict[str, Any] = {name: _reusable(value) for name, value in options.items()}
    if isinstance(given.get("limits"), dict):
        given["limits"] = with_amounts(given["limits"], lambda amounts, _: _reusable(amounts))
    names = ["fewest_bins"] if given.get("padded") else list(ALGORITHMS)
    if not isinstance(lengths, Sequences):
        return Comparison(_measure(names, _reusable(lengths), capacity, given))
    plain = _measure(names, lengths.lengths, capacity, given)
    return Comparison(plain + _measure(SHARING, lengths, capacity, given, ", shared"))


def _reusable(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _measure(
    names: Sequence[str], lengths: Any, capacity: int, options: dict[str, Any], suffix: str = ""
) -> list[PackerResult]:
    only_for_the_search = ("effort", "progress", "padded")
    for_greedy = {name: each for name, each in options.items() if name not in only_for_the_search}
    found = {}
    for name in names:
        own = options if name == "fewest_bins" else for_greedy
        check_options(name, own)
        found[name] = timed(functools.partial(ALGORITHMS[name], lengths, capacity, **own))
    bound = max(packing.lower_bound for packing, _ in found.values())
    return [
        PackerResult(
            algorithm=name + suffix,
            num_bins=len(packing),
            utilization=packing.utilization,
            spread=_spread(packing),
            seconds=seconds,
            gap=len(packing) - bound,
            packing=packing,
        )
        for name, (packing, seconds) in found.items()
    ]


def _spread(packing: Packing) -> float:
    fills = packing.loads / np.maximum(packing.loads, packing.capacity)
    return float(fills.std()) if len(fills) else 0.0


def timed(call: Callable[[], Result]) -> tuple[Result, float]:
    """The result, and the least time over a few more calls: the first may compile."""
    stop_interpreting()
    result = call()
    times: list[float] = []
    while len(times) < _MOST_CALLS and sum(times) < _MOST_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return result, min(times)


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
