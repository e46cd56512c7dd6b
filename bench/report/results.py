"""One run's results, and the registry of what is made from them."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[2]
SECTIONS: dict[str, Callable[["Results"], str]] = {}


class NotMeasuredError(LookupError):
    """The run lacks a case that a section needs."""


def _seconds(case: dict[str, Any]) -> float:
    medians = case["extra_info"].get("median")
    return min(medians.values()) if medians else case["stats"]["min"]


class Results:
    def __init__(self, path: Path) -> None:
        run = json.loads(path.read_text())
        self.machine = run["machine_info"]
        self.cases = [
            SimpleNamespace(**case["extra_info"], seconds=_seconds(case))
            for case in run["benchmarks"]
        ]

    def all(self, kind: str, **wanted: Any) -> list[Any]:
        """The cases of one kind with the wanted values; a tuple stands for any of its values."""
        choices = {k: v if isinstance(v, tuple) else (v,) for k, v in wanted.items()}
        found = [
            case
            for case in self.cases
            if case.kind == kind and all(getattr(case, k) in v for k, v in choices.items())
        ]
        if not found:
            raise NotMeasuredError(f"no {kind} case with {wanted}")
        return found

    def one(self, kind: str, **wanted: Any) -> Any:
        """The fastest of those cases."""
        return min(self.all(kind, **wanted), key=lambda case: case.seconds)


def section(make: Callable[[Results], str]) -> Callable[[Results], str]:
    """Registers the text that goes between `<!-- name -->` and `<!-- end -->` in the docs."""
    SECTIONS[make.__name__] = make
    return make


def table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def duration(seconds: float) -> str:
    """To two digits, which is more than a shared machine can tell."""
    rounded = float(f"{seconds:.2g}")
    unit, size = next(
        x for x in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)) if rounded >= x[1]
    )
    return f"{rounded / size:g} {unit}"


def times(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):,.0f}x" if ratio >= 10 else f"{ratio:.1f}x"


def new_figure(columns: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(11, 4), dpi=100, layout="constrained")
    return figure, figure.subplots(1, columns)


def save(figure: Figure, name: str, caption: str) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    (ROOT / "docs" / "images").mkdir(exist_ok=True)
    figure.savefig(ROOT / "docs" / "images" / f"{name}.png")
    return f"![{caption}](images/{name}.png)"
