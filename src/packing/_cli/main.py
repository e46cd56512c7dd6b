"""The entry point: picks the command, and turns every fault into one line and an exit status."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

import packing
from packing import _plots
from packing._cli import compare, estimate, pack, run, schedule, size, warmup
from packing._cli.display import tell

COMMANDS = {
    "estimate": estimate,
    "pack": pack,
    "compare": compare,
    "schedule": schedule,
    "size": size,
    "run": run,
    "warmup": warmup,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="packing", description="Pack sequences into bins under a token cap."
    )
    parser.add_argument("--version", action="version", version=f"packing {packing.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if arguments.run is run.run:  # a script's output, warnings and errors stay its own
        run.run(arguments)
        return 0
    if sys.stdout is None:
        return _fail("standard output is closed; send it to a file, or to /dev/null")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if getattr(arguments, "plot", None):
            _plots.check_path(arguments.plot)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: tell("warning", str(message))
            arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        _drop_output()  # the reader has left, as `head` does
        return 141
    except KeyboardInterrupt:
        return 130
    except (packing.PackingError, OSError, ImportError) as error:
        try:
            sys.stdout.flush()
        except OSError:
            _drop_output()
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory; pack the input in parts")
    return 0


def _drop_output() -> None:
    """Or Python would complain as it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str) -> int:
    tell("error", message)
    return 1
