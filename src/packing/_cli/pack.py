"""`packing pack`."""

import argparse
import heapq
from typing import Any

import packing
from packing._cli import source
from packing._cli.display import print_json, print_table, say, shortened
from packing._comparison import SHARING

SUMMARY = "Pack a file of lengths and print the bins."
SHOWN_BINS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_arguments(parser)
    parser.add_argument(
        "--algorithm",
        choices=list(packing.ALGORITHMS),
        metavar="NAME",
        help="one of %(choices)s (default: best_fit_decreasing; with --effort, fewest_bins)",
    )
    source.add_effort(parser)
    group = parser.add_argument_group("packing a corpus in JSON, Parquet or Arrow")
    group.add_argument("--output", metavar="PARQUET", help="write the packed rows to this file")
    group.add_argument(
        "--sample-column",
        action="append",
        default=[],
        metavar="NAME",
        help="a list of numbers that is not per-token; may be repeated",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.effort and arguments.algorithm not in (None, "fewest_bins"):
        raise packing.PackingError(f"--effort is for fewest_bins, not {arguments.algorithm}")
    if arguments.padded and arguments.algorithm not in (None, "fewest_bins"):
        raise packing.PackingError(f"--padded is for fewest_bins, not {arguments.algorithm}")
    if arguments.share_prefixes and arguments.algorithm not in (None, *SHARING):
        raise packing.PackingError(f"--share-prefixes needs --algorithm {' or '.join(SHARING)}")
    default = "fewest_bins" if arguments.effort or arguments.padded else "best_fit_decreasing"
    options = {"algorithm": arguments.algorithm or default, **source.effort_options(arguments)}
    if arguments.output is not None:
        _report_corpus(arguments, options)
        return
    if arguments.sample_column:
        raise packing.PackingError(
            "--sample-column needs --output; without it, no column is joined"
        )
    given = source.read_source(arguments, arguments.capacity)
    # A histogram under any other option is written out, and packed item by item.
    is_plain = arguments.oversize == "error" and not arguments.padded
    if given.file.counts is not None and is_plain and arguments.algorithm in (None, "fewest_bins"):
        pack_histogram(given, arguments)
        return
    with given.located_errors():
        result = packing.pack(given.planned(), given.capacity, **options, **given.options)
    title = f"{given.name}: {len(result.bin_of):,} items, capacity {result.capacity:,}"
    if arguments.plot:
        result.plot(arguments.plot, title=title)
    if arguments.json:
        print_json(_as_json(result, options["algorithm"], arguments.oversize), given.file.notes)
        return
    given.introduce(title)
    print_table(
        ["bin", "tokens", "items"],
        (
            [str(b), f"{result.loads[b]:,}", shortened([index for index, _, _ in result.pieces(b)])]
            for b in range(min(len(result), SHOWN_BINS))
        ),
    )
    if len(result) > SHOWN_BINS:
        say(f"The first {SHOWN_BINS} bins are shown; --json prints all.")
    _summarise(result, len(result), options["algorithm"])
    report_sharing(result, arguments)
    report_losses(len(result.dropped), result.lost_tokens)


def _report_corpus(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    from packing._cli.corpus import pack_corpus  # needs pyarrow

    result, losses, note = pack_corpus(arguments, options)
    if arguments.plot:
        result.plot(arguments.plot, title=arguments.output)
    if arguments.json:
        figures = _figures(result, len(result), options["algorithm"])
        print_json({**figures, **losses._asdict(), "output": arguments.output}, [note])
        return
    say(note)
    _summarise(result, len(result), options["algorithm"])
    report_losses(losses.dropped_rows, losses.lost_tokens)
    if losses.empty_rows:
        say(f"{losses.empty_rows:,} rows with no tokens were left out.")
    say(f"Wrote {arguments.output}.")


def pack_histogram(given: source.Source, arguments: argparse.Namespace) -> None:
    with given.located_errors():
        result = packing.pack_histogram(
            given.histogram(),
            given.capacity,
            align=arguments.align,
            max_items=arguments.max_items,
            **source.effort_options(arguments),
        )
    title = f"{given.name}: a histogram, capacity {result.capacity:,}"
    if arguments.plot:
        result.plot(arguments.plot, title=title)
    if arguments.json:
        bins = [{"lengths": lengths, "repeats": repeats} for lengths, repeats in result]
        figures = _figures(result, result.num_bins, "fewest_bins")
        print_json({**figures, "bins": bins}, given.file.notes)
        return
    given.introduce(title)
    commonest = heapq.nlargest(SHOWN_BINS, result, key=lambda pattern: pattern[1])
    print_table(["lengths", "bins"], ([shortened(p), f"{repeats:,}"] for p, repeats in commonest))
    if len(result) > SHOWN_BINS:
        say(f"The {SHOWN_BINS} commonest of {len(result):,} patterns are shown; --json prints all.")
    _summarise(result, result.num_bins, "fewest_bins")


def _summarise(result: packing.Packing | packing.Patterns, bins: int, algorithm: str) -> None:
    say(
        f"{bins:,} bins by {algorithm}; lower bound {result.lower_bound:,}"
        f"{' (optimal)' if result.is_optimal else ''}"
        + f"; utilization {result.utilization:.2%}"
        * (bins > 0)
    )


def report_sharing(plan: packing.Packing | packing.Schedule, arguments: argparse.Namespace) -> None:
    if arguments.share_prefixes:
        tokens = int(plan.sizes.sum())
        share = plan.saved_tokens / max(tokens, 1)
        say(f"Sharing prefixes saves {plan.saved_tokens:,} of {tokens:,} tokens ({share:.1%}).")


def limit_loads(plan: Any) -> dict[str, Any]:
    return {name: loads.tolist() for name, loads in plan.limit_loads.items()}


def report_losses(dropped: int, lost_tokens: int) -> None:
    if dropped or lost_tokens:
        say(f"Lost to --oversize: {lost_tokens:,} tokens; {dropped:,} items dropped whole.")


def _figures(
    result: packing.Packing | packing.Patterns, bins: int, algorithm: str
) -> dict[str, Any]:
    return {
        "algorithm": algorithm,
        "capacity": result.capacity,
        "num_bins": bins,
        "lower_bound": result.lower_bound,
        "is_optimal": result.is_optimal,
        "utilization": result.utilization,
    }


def _as_json(result: packing.Packing, algorithm: str, oversize: str) -> dict[str, Any]:
    report = _figures(result, len(result), algorithm)
    report.update(dropped=result.dropped.tolist(), lost_tokens=result.lost_tokens)
    report.update(saved_tokens=result.saved_tokens, limit_loads=limit_loads(result))
    if oversize not in ("truncate", "split"):
        return {**report, "bins": result.tolist()}
    pieces = [result.pieces(b) for b in range(len(result))]
    return {**report, "bins": [[piece[0] for piece in each] for each in pieces], "pieces": pieces}
