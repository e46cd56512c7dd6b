"""The flags that all commands share, and the input that they name."""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packing import MAX_ITEMS, OversizeError, PackingError
from packing._cli.reading import LengthsFile, read_file
from packing._core.errors import stated
from packing._core.options import POLICIES
from packing._core.types import Int64s

GENERATED_CAPACITY = 20_480


def add_arguments(
    parser: argparse.ArgumentParser, optional: bool = False, policies: Sequence[str] = POLICIES
) -> None:
    parser.add_argument(
        "file",
        nargs="?" if optional else None,
        help="lengths as text, CSV, TSV, JSON, JSON Lines, .npy or Parquet; - reads standard input"
        + ("; generated rollouts if left out" if optional else ""),
    )
    parser.add_argument(
        "--capacity", type=int, required=not optional, metavar="N", help="the most tokens in a bin"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    options = parser.add_argument_group("packing options")
    options.add_argument(
        "--oversize",
        choices=policies,
        default="error",
        help="what becomes of an item over the capacity (default: error)",
    )
    options.add_argument(
        "--align", type=int, default=1, metavar="N", help="round each length up to this multiple"
    )
    options.add_argument("--max-items", type=int, metavar="N", help="the most items in a bin")
    options.add_argument(
        "--together", metavar="COLUMN", help="items with one value in this column share a bin"
    )

    reading = parser.add_argument_group("reading the file")
    reading.add_argument(
        "--column", help="the lengths' column or field, by name or number from 1, or all"
    )
    reading.add_argument(
        "--comma", choices=("separator", "thousands", "decimal"), help="what it means in 1,200"
    )


def packing_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("oversize", "align", "max_items")}


def with_flags(error: Exception, align: int) -> str:
    """The library's message, naming the flag where it names an argument."""
    if isinstance(error, OversizeError) and error.field != "counts" and error.capacity >= align:
        advice = "raise the capacity, or set --oversize to 'alone', 'drop' or another policy"
        return str(stated(error, advice=advice))
    return str(error)


def add_effort(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--effort", choices=("fast", "thorough"), help="how hard fewest_bins tries (default: fast)"
    )


def effort_options(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.effort != "thorough":
        return {}
    return {"effort": "thorough", "progress": sys.stderr.isatty()}


@dataclass(frozen=True)
class Source:
    name: str
    file: LengthsFile | None
    capacity: int
    options: dict[str, Any]

    def lengths(self) -> Int64s:
        """One length an item, with a histogram written out."""
        if self.file is None:
            return generated_rollouts()
        if self.file.counts is None:
            return self.file.lengths
        total = sum(self.file.counts.tolist())
        if total > MAX_ITEMS:
            raise PackingError(
                f"{self.name} counts {total:,} items, past the limit of {MAX_ITEMS:,} that can be "
                "listed; packing pack takes it as it is"
            )
        return self.file.lengths.repeat(self.file.counts)

    def histogram(self) -> Counter[int]:
        assert self.file is not None and self.file.counts is not None
        counts: Counter[int] = Counter()
        for length, count in zip(
            self.file.lengths.tolist(), self.file.counts.tolist(), strict=True
        ):
            counts[length] += count
        return counts

    @contextlib.contextmanager
    def located_errors(self) -> Iterator[None]:
        """Adds the file, and the line where there is one, to the library's errors."""
        try:
            yield
        except PackingError as error:
            place = self.name
            if isinstance(error, OversizeError) and self.file is not None:
                row = error.index
                if self.file.counts is not None:
                    listed = (self.file.lengths == error.length) & (self.file.counts > 0)
                    row = int(listed.argmax())
                place = self.file.where(row)
            raise PackingError(f"{place}: {with_flags(error, self.options['align'])}") from error


def load(arguments: argparse.Namespace) -> Source:
    options = packing_options(arguments)
    capacity = arguments.capacity
    if arguments.file is None:
        if arguments.together or arguments.column:
            raise PackingError("--together and --column name columns, so they need a file")
        capacity = GENERATED_CAPACITY if capacity is None else capacity
        return Source("generated rollouts", None, capacity, options)
    if capacity is None:
        raise PackingError("give --capacity N, the most tokens in a bin")
    file = read_file(
        arguments.file, column=arguments.column, together=arguments.together, comma=arguments.comma
    )
    name = "standard input" if arguments.file == "-" else arguments.file
    return Source(name, file, capacity, {**options, "together": file.labels})


def generated_rollouts(prompts: int = 512, responses: int = 8) -> Int64s:
    """Lengths shaped like an RL step's: a long tail, alike within a prompt, cut off at 16,384."""
    rng = np.random.default_rng(0)
    prompt = rng.integers(100, 800, (prompts, 1))
    typical = rng.lognormal(np.log(3000), 0.8, (prompts, 1))
    response = typical * rng.lognormal(0, 0.5, (prompts, responses))
    return np.minimum(prompt + response, 16_384).astype(np.int64).ravel()
