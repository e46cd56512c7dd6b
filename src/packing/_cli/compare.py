"""`packing compare`."""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

import packing
from packing import _plots
from packing._cli import source
from packing._cli.display import duration, print_json, print_table, say
from packing._cli.pack import SHARING, report_losses, report_sharing

SUMMARY = "Run every algorithm on the same lengths, and compare bins and runtime."
Result = TypeVar("Result")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_arguments(parser, optional=True)
    source.add_effort(parser)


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
    given = source.read_source(arguments, arguments.capacity)
    lengths = given.lengths()
    names = ["fewest_bins"] if arguments.padded else list(packing.ALGORITHMS)
    rows, result = _measure(names, lengths, given, arguments)
    bound = rows[0]["num_bins"] - rows[0]["gap"]
    report: dict[str, Any] = {
        "items": len(lengths),
        "capacity": given.capacity,
        "lower_bound": bound,
    }
    report.update(dropped=result.dropped.tolist(), lost_tokens=result.lost_tokens, results=rows)
    if arguments.share_prefixes:
        shared, result = _measure(SHARING, given.planned(), given, arguments)
        report.update(shared=shared, saved_tokens=result.saved_tokens)
        rows = [*rows, *({**row, "algorithm": f"{row['algorithm']}, shared"} for row in shared)]

    title = (
        f"{given.name}: {len(lengths):,} items, capacity {given.capacity:,}, "
        f"lower bound {bound:,} bins"
    )
    if arguments.plot:
        times = [duration(row["seconds"]) for row in rows]
        _plots.write(_plots.draw_comparison(title, rows, times), arguments.plot)
    if arguments.json:
        print_json(report, given.file.notes)
        return
    given.introduce(title)
    print_table(["algorithm", "bins", "gap", "utilization", "spread", "runtime"], map(_cells, rows))
    say("gap: bins over the lower bound. spread: standard deviation of the bins' fill.")
    if arguments.share_prefixes:
        say(f"With shared prefixes the lower bound is {result.lower_bound:,} bins.")
    report_sharing(result, arguments)
    report_losses(len(result.dropped), result.lost_tokens)


def _measure(
    names: Sequence[str], planned: Any, given: source.Source, arguments: argparse.Namespace
) -> tuple[list[dict[str, Any]], packing.Packing]:
    """A row for each algorithm, and the last one's result."""
    rows: list[dict[str, Any]] = []
    bound = 0
    for name in names:
        effort = source.effort_options(arguments) if name == "fewest_bins" else {}
        packer = packing.ALGORITHMS[name]
        with given.located_errors():
            result, seconds = timed(
                functools.partial(packer, planned, given.capacity, **given.options, **effort)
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
    return [{**row, "gap": row["num_bins"] - bound} for row in rows], result


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        row["algorithm"],
        f"{row['num_bins']:,}",
        f"{row['gap']:+,}",
        f"{row['utilization']:.2%}",
        f"{row['spread']:.2%}",
        duration(row["seconds"]),
    ]
