"""`packing warmup`."""

import argparse
import time

import packing
from packing._cli.display import say
from packing._comparison import duration

SUMMARY = "Compile the kernels into the disk cache, so that no later process waits for that."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="only what these need, such as schedule, first_fit, limits or PrefixTree",
    )


def run(arguments: argparse.Namespace) -> None:
    start = time.perf_counter()
    packing.warmup(*arguments.names)
    say(f"The kernels were ready in {duration(time.perf_counter() - start)}.")
