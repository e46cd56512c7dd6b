"""`packing compare`."""

import argparse
from typing import Any

import packing
from packing._cli import source
from packing._cli.display import print_json, say
from packing._cli.pack import report_losses, report_sharing

SUMMARY = "Run every algorithm on the same lengths, and compare bins and runtime."
_FIELDS = ("num_bins", "utilization", "spread", "seconds", "gap")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_arguments(parser, optional=True)
    source.add_effort(parser)


def run(arguments: argparse.Namespace) -> None:
    given = source.read_source(arguments, arguments.capacity)
    options = given.options | source.effort_options(arguments)
    with given.located_errors():
        rows = packing.compare(given.planned(), given.capacity, **options)
    last = rows[-1].packing
    title = (
        f"{given.name}: {len(last.bin_of):,} items, capacity {given.capacity:,}, "
        f"lower bound {rows.lower_bound:,} bins"
    )
    if arguments.plot:
        rows.plot(arguments.plot, title=title + " with nothing shared" * arguments.share_prefixes)
    if arguments.json:
        print_json(_as_json(rows), given.file.notes)
        return
    given.introduce(title)
    print(f"\n{rows}\n")
    say("gap: bins over the lower bound. spread: standard deviation of the bins' fill.")
    if arguments.share_prefixes:
        say(f"With shared prefixes the lower bound is {last.lower_bound:,} bins.")
    report_sharing(last, arguments)
    report_losses(len(last.dropped), last.lost_tokens)


def _as_json(rows: packing.Comparison) -> dict[str, Any]:
    first = rows[0].packing
    report: dict[str, Any] = {
        "items": len(first.bin_of),
        "capacity": first.capacity,
        "lower_bound": rows.lower_bound,
        "dropped": first.dropped.tolist(),
        "lost_tokens": first.lost_tokens,
    }
    for row in rows:
        name, _, kind = row.algorithm.partition(", ")
        fields = {"algorithm": name, **{field: getattr(row, field) for field in _FIELDS}}
        report.setdefault(kind or "results", []).append(fields)
    if "shared" in report:
        report["saved_tokens"] = rows[-1].packing.saved_tokens
    return report
