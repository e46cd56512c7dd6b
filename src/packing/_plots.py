"""Pictures of plans. matplotlib is imported only when one is asked for."""

import io
import os
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packing._core.errors import PackingError
from packing._core.inputs import printable
from packing._core.types import FloatRows, Floats, Int64s, Rows
from packing._extras import needs_extra
from packing._files import written_whole

FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")
BLUE, ORANGE = "#3b6ea8", "#d9822b"
_GROUP_COLOURS = (
    *(BLUE, "#4fa3a5", "#6f9f4a", "#8264ab", "#b5527d", "#444444"),
    *("#9cc3e6", "#1f5f3f", "#e3a6c4", "#7a5230", "#a8a8a8"),
)
_MOST_STEPS = 2000  # of a curve: a picture has no more pixels
_MOST_BOXES, _MOST_BARS, _PANELS_A_ROW = 50_000, 256, 4


class RankTimes(NamedTuple):
    times: FloatRows  # by [rank, slot], where a perfect step takes 1
    group_sizes: Rows | None = None


def check_path(path: str | os.PathLike[str]) -> None:
    """Fail before the work is done, not after."""
    with needs_extra("plot", "plotting"):
        import matplotlib  # noqa: F401
    if Path(path).suffix.lower() not in FORMATS:
        raise PackingError(f"cannot draw {path}: end the name in one of {', '.join(FORMATS)}")
    if not Path(path).parent.is_dir():
        raise PackingError(f"cannot draw {path}: the folder {Path(path).parent} does not exist")


def write(figure: Any, path: str | os.PathLike[str]) -> None:
    check_path(path)
    with written_whole(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower())


def _figure(title: str, height: float, panels: int = 1, **sharing: bool) -> Any:
    with needs_extra("plot", "plotting"):
        from matplotlib.figure import Figure

    class Shown(Figure):
        def _repr_png_(self) -> bytes:  # a notebook knows a figure only once pyplot is in use
            self.savefig(picture := io.BytesIO(), format="png")
            return picture.getvalue()

    rows, columns = -(-panels // _PANELS_A_ROW), min(panels, _PANELS_A_ROW)
    figure = Shown(figsize=(10, height * (rows + 1) / 2), dpi=120, layout="constrained")
    figure.suptitle(textwrap.fill(printable(title), 110), parse_math=False, fontsize=11)
    for axes in figure.subplots(rows, columns, squeeze=False, **sharing).flat:  # type: ignore[call-overload]
        axes.spines[["top", "right"]].set_visible(False)
    for axes in figure.axes[panels:]:
        axes.remove()
    return figure


def draw_fills(title: str, fills: Mapping[str, Floats], repeats: Int64s | None = None) -> Any:
    """A panel for each cap, with the bins from the fullest down."""
    figure = _figure(title, 3.6, len(fills), sharey=True)
    for axes, (name, shares) in zip(figure.axes, fills.items(), strict=True):
        order = np.argsort(-shares, kind="stable")
        ends = np.arange(1, len(shares) + 1) if repeats is None else repeats[order].cumsum()
        count = int(ends.max(initial=0))
        edges = np.linspace(0, count, min(count, _MOST_STEPS) + 1)
        heights = shares[order][np.searchsorted(ends, (edges[:-1] + edges[1:]) / 2)]
        axes.fill_between([0, count], 100, color=ORANGE, linewidth=0)
        axes.stairs(100 * heights, edges, fill=True, color=BLUE)
        axes.set_title(printable(name), parse_math=False, fontsize=10)
        axes.set(xlabel="bins, from the fullest down", xlim=(0, max(count, 1)))
        axes.locator_params(axis="x", integer=True)
    figure.axes[0].set(ylabel="fill (%)", ylim=(0, None))
    _add_key(figure, {"used": BLUE, "free": ORANGE})
    return figure


def draw_timelines(title: str, plans: Mapping[str, RankTimes], lockstep: bool = True) -> Any:
    """One panel a plan, and all share one axis of time."""
    figure = _figure(title, 4.2, len(plans), sharex=True, sharey=True)
    from matplotlib.collections import PolyCollection
    from matplotlib.colors import to_rgba_array

    grouped = [each.group_sizes.ravel() for each in plans.values() if each.group_sizes is not None]
    sizes = np.unique(np.concatenate(grouped)) if grouped else np.ones(1, np.int64)
    colours = np.resize(_GROUP_COLOURS, len(sizes))
    for axes, (name, (widths, groups)) in zip(figure.axes, plans.items(), strict=True):
        steps = np.broadcast_to(widths.max(axis=0), widths.shape) if lockstep else widths
        starts, end = steps.cumsum(axis=1) - steps, steps.sum(axis=1).max()
        groups = np.ones(widths.shape, np.int64) if groups is None else groups
        ranks = len(widths)
        leads = (np.arange(ranks)[:, None] % groups == 0) & (widths > 0)
        left, right, top = starts[leads], (starts + widths)[leads], np.nonzero(leads)[0] - 0.4
        bottom = top + groups[leads] - 0.2
        boxes = np.stack([left, top, right, top, right, bottom, left, bottom], -1).reshape(-1, 4, 2)
        middles, height = (range(ranks), 0.8) if ranks <= _MOST_BARS else ((ranks - 1) / 2, ranks)
        axes.barh(middles, end, height, color=ORANGE, linewidth=0)
        faces, edge = np.searchsorted(sizes, groups[leads]), 0.5 * (widths.size < 4000)
        drawn = PolyCollection(boxes, fc=to_rgba_array(colours)[faces], ec="white", lw=edge)  # type: ignore[arg-type]
        drawn.set_rasterized(len(boxes) > _MOST_BOXES)
        axes.add_collection(drawn, autolim=False)
        axes.set_title(f"{name}: {widths.shape[1]} micro-batches, time {end:.3f}", fontsize=10)
        axes.set(xlabel="modelled time (1 is perfect)", ylim=(len(widths) - 0.5, -0.5))
        axes.locator_params(axis="y", integer=True)
    figure.axes[0].set(ylabel="rank")
    names = [f"group of {size}" for size in sizes] if grouped else ["working"]
    _add_key(figure, {**dict(zip(names, colours, strict=True)), "idle": ORANGE})
    return figure


def _add_key(figure: Any, colours: Mapping[str, str]) -> None:
    from matplotlib.patches import Patch

    keys = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=min(len(keys), 6), frameon=False)


def draw_comparison(title: str, rows: Sequence[Any], times: Sequence[str]) -> Any:
    """Each panel has one scale from zero, so a longer bar is always a larger figure."""
    figure = _figure(title, 1.4 + 0.36 * len(rows), 3, sharey=True)
    panels = {
        "bins (over the lower bound)": [
            (row.num_bins, f"{row.num_bins:,} ({row.gap:+,})") for row in rows
        ],
        "utilization (%)": [(100 * row.utilization, f"{row.utilization:.1%}") for row in rows],
        "runtime (ms)": [(row.seconds * 1e3, time) for row, time in zip(rows, times, strict=True)],
    }
    names = [row.algorithm for row in rows]
    colours = [ORANGE if name.endswith("shared") else BLUE for name in names]
    for axes, (label, bars) in zip(figure.axes, panels.items(), strict=True):
        values, texts = zip(*bars, strict=True)
        axes.bar_label(axes.barh(names, values, color=colours), texts, padding=3)
        axes.set(xlabel=label, xlim=(0, 1.55 * max(values) or 1))
    figure.axes[0].locator_params(axis="x", integer=True)
    figure.axes[0].invert_yaxis()
    figure.axes[1].set(xticks=[0, 50, 100], xlim=(0, 130))
    return figure


def draw_sizes(title: str, rows: Sequence[Mapping[str, Any]]) -> Any:
    """Speed and lockstep against the ranks, with a line for each capacity that fits."""
    figure = _figure(title, 3.8, 2, sharex=True)
    fitting = [row for row in rows if row["fits"]]
    ranks = sorted({row["ranks"] for row in rows})
    for axes, figure_name in zip(figure.axes, ("speed", "lockstep"), strict=True):
        for at, capacity in enumerate(sorted({row["capacity"] for row in fitting})):
            own = [
                (row["ranks"], row[figure_name]) for row in fitting if row["capacity"] == capacity
            ]
            axes.plot(
                *zip(*own, strict=True),
                marker="osD^v"[at % 5],
                ms=9 - at % 2 * 3,
                mfc="none",
                label=f"capacity {capacity:,}",
            )
        axes.set(xlabel="ranks", xscale="log")
        axes.set_xticks(ranks, map(str, ranks))
        axes.minorticks_off()
    left, right = figure.axes
    if fitting:
        perfect = np.array(ranks)
        left.plot(
            perfect,
            perfect * fitting[0]["speed"] / fitting[0]["ranks"],
            ":",
            color="grey",
            label="in proportion",
        )
        left.legend(frameon=False)
    left.set(ylabel="modelled speed", ylim=(0, None))
    right.set(ylabel="lockstep (1 is perfect)")
    return figure
