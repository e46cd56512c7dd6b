"""The pictures behind `--plot`. matplotlib is imported only when one is asked for."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from packing import PackingError
from packing._cli.display import duration
from packing._cli.reading.model import printable
from packing._core.types import Floats
from packing._extras import needs_extra

FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")
BLUE, ORANGE = "#3b6ea8", "#d9822b"


def check(path: str) -> None:
    """Fail before the work is done, not after."""
    with needs_extra("plot", "--plot"):
        import matplotlib  # noqa: F401
    if Path(path).suffix.lower() not in FORMATS:
        raise PackingError(f"--plot {path}: end the name in one of {', '.join(FORMATS)}")
    if not Path(path).parent.is_dir():
        raise PackingError(f"--plot {path}: the folder {Path(path).parent} does not exist")


def _figure(title: str, height: float) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, height), dpi=120, layout="constrained")
    figure.suptitle(textwrap.fill(printable(title), 110), parse_math=False, fontsize=11)
    return figure


def draw_comparison(path: str, title: str, rows: list[dict[str, Any]]) -> None:
    figure = _figure(title, 1.4 + 0.36 * len(rows))
    left, right = figure.subplots(1, 2, sharey=True)
    names = [row["algorithm"] for row in rows]
    gaps = [row["gap"] for row in rows]
    left.bar_label(left.barh(names, gaps, color=BLUE), [f"{gap:+,}" for gap in gaps], padding=3)
    left.set(xlabel="bins over the lower bound", xlim=(0, max(*gaps, 1) * 1.15))
    left.locator_params(axis="x", integer=True)
    left.invert_yaxis()
    bars = right.barh(names, [row["seconds"] * 1e3 for row in rows], color=ORANGE)
    right.bar_label(bars, [duration(row["seconds"]) for row in rows], padding=3)
    right.set(xlabel="runtime (ms)")
    right.margins(x=0.2)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def draw_timelines(path: str, title: str, plans: dict[str, Floats], lockstep: bool) -> None:
    """One panel a plan. Each has costs by [rank, slot], and all share one axis of time."""
    from matplotlib.collections import PolyCollection
    from matplotlib.patches import Patch

    figure = _figure(title, 4.2)
    for axes, (name, costs) in zip(
        figure.subplots(1, len(plans), sharex=True, sharey=True), plans.items(), strict=True
    ):
        widths = costs / (costs.sum(axis=1).mean() or 1)
        steps = np.broadcast_to(widths.max(axis=0), widths.shape) if lockstep else widths
        starts = steps.cumsum(axis=1) - steps
        end = steps.sum(axis=1).max()
        rows = np.arange(len(costs))[:, None] + np.zeros_like(widths)
        across = np.stack([starts, starts + widths, starts + widths, starts], axis=-1)
        down = rows[..., None] + np.array([-0.4, -0.4, 0.4, 0.4])
        axes.barh(range(len(costs)), end, color=ORANGE, linewidth=0)
        boxes = np.stack([across, down], axis=-1).reshape(-1, 4, 2)
        edge = 0.5 * (costs.size < 4000)
        axes.add_collection(PolyCollection(list(boxes), fc=BLUE, ec="white", lw=edge))
        axes.set_title(f"{name}: {costs.shape[1]} micro-batches, time {end:.3f}", fontsize=10)
        axes.set(xlabel="modelled time (1 is perfect)", ylim=(len(costs) - 0.5, -0.5))
        axes.locator_params(axis="y", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(ylabel="rank")
    keys = [Patch(color=BLUE, label="working"), Patch(color=ORANGE, label="idle")]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)
