"""The entry point: picks the command, and turns every fault into one line and an exit status."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import packing
from packing._cli import compare, pack, schedule
from packing._cli.reading.model import printable

COMMANDS = {"pack": pack, "compare": compare, "schedule": schedule}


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (packing.PackingError, OSError, ImportError) as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory; pack the input in parts")
    return 0


def _fail(message: str) -> int:
    print(f"packing: error: {printable(message)}", file=sys.stderr)
    return 1
