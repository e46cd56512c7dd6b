"""`packing compare`."""

import argparse
import functools
import json
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

import packing
from packing._cli import plots, source
from packing._cli.display import duration, print_table, say
from packing._cli.pack import report_losses

SUMMARY = "Run every algorithm on the same lengths, and compare bins and runtime."
Result = TypeVar("Result")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_arguments(parser, optional=True)
    source.add_effort(parser)
    parser.add_argument("--plot", metavar="IMAGE", help="also draw the comparison (PNG, SVG, PDF)")


def timed(call: Callable[[], Result]) -> tuple[Result, float]:
    """The result, and the least time over a few more calls: the first may compile."""
    result = call()
    times: list[float] = []
    while len(times) < 20 and sum(times) < 0.1:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return result, min(times)


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        plots.check(arguments.plot)
    given = source.load(arguments)
    lengths = given.lengths()
    rows: list[dict[str, Any]] = []
    bound = 0
    for name, packer in packing.ALGORITHMS.items():
        effort = source.effort_options(arguments) if packer is packing.fewest_bins else {}
        with given.located_errors():
            result, seconds = timed(
                functools.partial(packer, lengths, given.capacity, **given.options, **effort)
            )
        bound = max(bound, result.lower_bound)
        fills = result.loads / np.maximum(result.loads, result.capacity)
        rows.append(
            {
                "algorithm": name,
                "num_bins": len(result),
                "utilization": result.utilization,
                "spread": float(fills.std()) if len(fills) else 0.0,
                "seconds": seconds,
            }
        )
    for row in rows:
        row["gap"] = row["num_bins"] - bound

    title = (
        f"{given.name}: {len(lengths):,} items, capacity {given.capacity:,}, "
        f"lower bound {bound:,} bins"
    )
    if arguments.json:
        report = {"items": len(lengths), "capacity": given.capacity, "lower_bound": bound}
        losses = {"dropped": result.dropped.tolist(), "lost_tokens": result.lost_tokens}
        print(json.dumps({**report, **losses, "results": rows}))
    else:
        say(title)
        print_table(
            ["algorithm", "bins", "gap", "utilization", "spread", "runtime"], map(_cells, rows)
        )
        say("gap: bins over the lower bound. spread: standard deviation of the bins' fill.")
        report_losses(len(result.dropped), result.lost_tokens)
    if arguments.plot:
        plots.draw_comparison(arguments.plot, title, rows)


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        row["algorithm"],
        f"{row['num_bins']:,}",
        f"{row['gap']:+,}",
        f"{row['utilization']:.2%}",
        f"{row['spread']:.2%}",
        duration(row["seconds"]),
    ]
