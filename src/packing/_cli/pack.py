"""`packing pack`."""

import argparse
import json
from typing import Any

import packing
from packing._cli import source
from packing._cli.display import print_table, say, shortened

SUMMARY = "Pack a file of lengths and print the bins."
SHOWN_BINS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_arguments(parser)
    parser.add_argument(
        "--algorithm",
        choices=list(packing.ALGORITHMS),
        default="best_fit_decreasing",
        metavar="NAME",
        help="one of %(choices)s (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    given = source.load(arguments)
    with given.located_errors():
        result = packing.pack(
            given.lengths(), given.capacity, algorithm=arguments.algorithm, **given.options
        )
    if arguments.json:
        print(json.dumps(_as_json(result, arguments)))
        return
    say(f"{given.name}: {len(result.bin_of):,} items, capacity {result.capacity:,}")
    print_table(
        ["bin", "tokens", "items"],
        (
            [str(b), f"{result.loads[b]:,}", shortened([index for index, _, _ in result.pieces(b)])]
            for b in range(min(len(result), SHOWN_BINS))
        ),
    )
    if len(result) > SHOWN_BINS:
        say(f"The first {SHOWN_BINS} bins are shown; --json prints all.")
    say(
        f"{len(result):,} bins by {arguments.algorithm}; lower bound {result.lower_bound:,}"
        f"{' (optimal)' if result.is_optimal else ''}; utilization {result.utilization:.2%}"
    )
    report_losses(len(result.dropped), result.lost_tokens)


def report_losses(dropped: int, lost_tokens: int) -> None:
    if dropped or lost_tokens:
        say(f"Lost to --oversize: {lost_tokens:,} tokens; {dropped:,} items dropped whole.")


def _as_json(result: packing.Packing, arguments: argparse.Namespace) -> dict[str, Any]:
    report: dict[str, Any] = {
        "algorithm": arguments.algorithm,
        "capacity": result.capacity,
        "num_bins": len(result),
        "lower_bound": result.lower_bound,
        "is_optimal": result.is_optimal,
        "utilization": result.utilization,
        "dropped": result.dropped.tolist(),
        "lost_tokens": result.lost_tokens,
    }
    if arguments.oversize not in ("truncate", "split"):
        return {**report, "bins": result.tolist()}
    pieces = [result.pieces(b) for b in range(len(result))]
    return {**report, "bins": [[piece[0] for piece in each] for each in pieces], "pieces": pieces}
