"""What every kind of plan can tell of itself: figures, a table, a picture and a file."""

import os
from typing import Any

from packing._core.lazy import imported

METRICS = (
    *("samples", "tokens", "saved_tokens", "lost_tokens", "ranks", "num_microbatches"),
    *("lower_bound", "max_load", "utilization", "lockstep", "imbalance"),
)
_UNLESS_STATED = {"saved_tokens": 0, "lost_tokens": 0, "ranks": 1, "lockstep": 1, "imbalance": 1}


class Reported:
    def _figures(self) -> dict[str, Any]:
        raise NotImplementedError

    def _draw(self, plots: Any, title: str) -> Any:
        raise NotImplementedError

    def metrics(self) -> dict[str, float]:
        """Plain numbers for a tracker, under the same names for every kind of plan.

        `num_microbatches` and `lower_bound` count one rank's. A packing is taken as one rank, and a
        partition as a rank for each bin. Each of the `limits` adds `utilization/<name>`.
        """
        figures = {**dict.fromkeys(METRICS), **_UNLESS_STATED, **self._figures()}
        return {name: float(value) for name, value in figures.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that `packing.load` reads. The file appears whole or not at all."""
        imported("packing._plans.saving").save(self, path)

    def plot(self, path: str | os.PathLike[str] | None = None, *, title: str | None = None) -> Any:
        """A matplotlib figure, which is also written to any `path`. Needs the extra `plot`."""
        plots = imported("packing._plots")
        figure = self._draw(plots, repr(self) if title is None else str(title))
        if path is not None:
            plots.write(figure, path)
        return figure

    def _repr_html_(self) -> str:
        escape = imported("html").escape
        rows = "".join(
            # A notebook leaves dollar signs alone only inside <code>.
            f"<tr><th><code>{escape(name)}</code></th>"
            f"<td>{value:,.{0 if value.is_integer() else 4}f}</td></tr>"
            for name, value in self.metrics().items()
        )
        return f"<table><caption>{type(self).__name__}</caption>{rows}</table>"
