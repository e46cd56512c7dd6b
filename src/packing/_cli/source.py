"""The flags that all commands share, and the input that they name."""

import argparse
import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packing import MAX_ITEMS, OversizeError, PackingError, PrefixTree
from packing._cli.display import on_a_terminal, say
from packing._cli.reading import LengthsFile, name_of, read_file
from packing._core.errors import with_context
from packing._core.inputs import whole_number
from packing._core.options import POLICIES, with_amounts
from packing._core.types import Int64s

GENERATED_CAPACITY = 20_480
# An option of the library in one of its messages, with its value. Quoted text is the user's own.
_OPTION = re.compile(
    r"(?<!\w)'[^']*'|(?<![-\w])(max_items|multiple_of|min_microbatches|m(?:ax|in)_cp|align|"
    r"(?:oversize|shortfall|effort)(?==)|^(?:capacity|ranks|together|padded|communication)|"
    r"(?:capacity|ranks)(?=, (?:ranks|multiple_of)))\b(?:='?(\w+)'?)?"
)


def add_arguments(
    parser: argparse.ArgumentParser,
    optional: bool = False,
    policies: Sequence[str] = POLICIES,
    capacity: Callable[[str], Any] = int,
) -> None:
    parser.add_argument(
        "files",
        nargs="*" if optional else "+",
        metavar="FILE",
        help="lengths or tokens as text, CSV, JSON, .npy, Parquet or Arrow; - is standard input"
        + ("; generated rollouts if left out" if optional else ""),
    )
    parser.add_argument(
        "--capacity",
        type=capacity,
        required=not optional,
        metavar="N",
        help="the most tokens in a bin",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--plot", metavar="IMAGE", help="also draw the result (PNG, SVG, PDF)")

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
    options.add_argument(
        "--classes", metavar="COLUMN", help="items with different values in it share no bin"
    )
    options.add_argument(
        "--limit",
        type=_limit,
        action="append",
        default=[],
        metavar="COLUMN=N",
        help="a bin holds at most N of this column; may be repeated",
    )
    options.add_argument(
        "--padded", action="store_true", help="a bin holds its rows times its longest item"
    )
    options.add_argument(
        "--share-prefixes", action="store_true", help="count a prefix of token ids once per bin"
    )
    add_reading(parser)


def add_reading(parser: argparse.ArgumentParser) -> None:
    reading = parser.add_argument_group("reading the file")
    reading.add_argument(
        "--column",
        action="append",
        default=[],
        help="the lengths' column, by name or number from 1, or all; repeat it to add columns up",
    )
    reading.add_argument(
        "--count-column",
        metavar="COLUMN",
        help="how often each length occurs, or none (default: a column named like count)",
    )
    reading.add_argument(
        "--lists",
        choices=("count", "lengths"),
        help="a list is one item's tokens, or several items' lengths",
    )
    reading.add_argument(
        "--step-column",
        metavar="COLUMN",
        help="each row's training step, or none (default: a column named like step)",
    )
    reading.add_argument(
        "--group-column",
        metavar="COLUMN",
        help="where prefixes are shared, rows with one value in it share the first --column",
    )
    reading.add_argument("--skip", type=int, metavar="N", help="leave out the first N items")
    reading.add_argument(
        "--comma", choices=("separator", "thousands", "decimal"), help="what it means in 1,200"
    )


def _limit(text: str) -> tuple[str, int]:
    name, _, cap = text.rpartition("=")
    if not name or not cap.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a column and a cap, such as tiles=14")
    return name, int(cap)


def refuse_flags(arguments: argparse.Namespace, beside: str, *names: str) -> None:
    for name in names:
        if getattr(arguments, name):
            raise PackingError(f"--{name.replace('_', '-')} cannot be combined with {beside}")


def limit_caps(arguments: argparse.Namespace) -> dict[str, int]:
    caps = dict(arguments.limit)
    if len(caps) < len(arguments.limit):
        raise PackingError("--limit names one column twice; give each one cap")
    return caps


def packing_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("oversize", "align", "max_items")}


def with_flags(error: Exception, align: int) -> str:
    """The library's message, naming the flag where it names an argument."""
    if isinstance(error, OversizeError) and error.field != "counts" and error.capacity >= align:
        alone = "'alone' or " * ("'alone'" in error._advice)  # groups of ranks do not offer it
        error = with_context(error, advice=f"raise that cap, or set --oversize to {alone}'drop'")

    def flag(found: re.Match[str]) -> str:
        return f"--{found[1].replace('_', '-')} {found[2] or ''}".strip() if found[1] else found[0]

    return _OPTION.sub(flag, str(error)).replace("as a sample column", "with --sample-column")


def add_effort(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--effort", choices=("fast", "thorough"), help="how hard fewest_bins tries (default: fast)"
    )


def effort_options(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.effort != "thorough":
        return {}
    return {"effort": "thorough", "progress": on_a_terminal()}


@dataclass(frozen=True)
class Source:
    name: str
    file: LengthsFile
    capacity: int
    options: dict[str, Any]

    def planned(self) -> Int64s | PrefixTree:
        return self.file.item_lengths() if self.file.tree is None else self.file.tree

    def part(self, rows: Int64s) -> tuple[Int64s | PrefixTree, dict[str, Any]]:
        """What `planned` and `options` are for these rows alone."""
        options = dict(self.options)
        for name in options.keys() & {"together", "classes"}:
            options[name] = [options[name][row] for row in rows.tolist()]
        if "limits" in options:
            options["limits"] = with_amounts(options["limits"], lambda amounts, _: amounts[rows])
        tree = self.file.tree
        return self.file.lengths[rows] if tree is None else tree._take(rows), options

    def introduce(self, title: str) -> None:
        for line in (title, *self.file.notes):
            say(line)

    def histogram(self) -> Counter[int]:
        assert self.file.counts is not None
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
            if error.index is not None:
                row = error.index
                if self.file.counts is not None and isinstance(error, OversizeError):
                    listed = (self.file.lengths == error.length) & (self.file.counts > 0)
                    row = int(listed.argmax())
                place = self.file.where(row)
            raise PackingError(f"{place}: {with_flags(error, self.options['align'])}") from error


def read_source(
    arguments: argparse.Namespace, capacity: int | None, by_step: bool = False
) -> Source:
    options = {**packing_options(arguments), **({"padded": True} if arguments.padded else {})}
    if arguments.share_prefixes:
        refuse_flags(arguments, "--share-prefixes", "padded", "together")
    elif arguments.group_column:
        raise PackingError("--group-column needs --share-prefixes; --together keeps a group whole")
    elif arguments.step_column and not by_step:
        raise PackingError("--step-column needs --share-prefixes, or the command size")
    if not arguments.files:
        by_column = ("together", "column", "classes", "limit", "share_prefixes")
        reading = ("skip", "lists", "comma", "count_column")
        refuse_flags(arguments, "generated rollouts; name a file", *by_column, *reading)
        capacity = GENERATED_CAPACITY if capacity is None else capacity
        name = "generated rollouts"
        file = LengthsFile(lengths=generated_rollouts(), where=lambda _: name, notes=[])
        return Source(name, file, capacity, options)
    if capacity is None:
        raise PackingError("give --capacity N, the most tokens in a bin")
    caps = limit_caps(arguments)
    file = read_lengths(
        arguments,
        by_step,
        together=arguments.together,
        classes=arguments.classes,
        limits=list(caps),
        share_prefixes=arguments.share_prefixes,
    )
    name = name_of(*arguments.files)
    if file.counts is not None:
        beside = f"{name}, which is a histogram; to take one item a row, pass --count-column none"
        refuse_flags(arguments, beside, "together", "classes", "limit", "share_prefixes")
    by_item = {
        "together": file.labels,
        "classes": file.classes,
        "limits": {column: (file.amounts[column], cap) for column, cap in caps.items()} or None,
    }
    options.update({option: each for option, each in by_item.items() if each is not None})
    return Source(name, file, capacity, options)


def read_lengths(arguments: argparse.Namespace, by_step: bool, **options: Any) -> LengthsFile:
    """The files, under the flags of `add_reading`."""
    has_steps = arguments.step_column != "none"
    file = read_file(
        *arguments.files,
        column=next(iter(arguments.column), None),
        added=arguments.column[1:],
        count=arguments.count_column,
        comma=arguments.comma,
        lists=arguments.lists,
        step=arguments.step_column if has_steps else None,
        finds_step=by_step and has_steps,
        group=arguments.group_column,
        skip=arguments.skip and whole_number(arguments.skip, "--skip", 0, MAX_ITEMS),
        **options,
    )
    if not (len(file.lengths) if file.counts is None else file.counts.any()):
        raise PackingError(f"{name_of(*arguments.files)} has no items")
    return file if has_steps else replace(file, steps=None)


def steps_of(file: LengthsFile) -> list[Int64s]:
    """The rows of each step. A file that marks none is one step."""
    by_step: dict[str, list[int]] = {}
    for row, step in enumerate(file.steps or ()):
        by_step.setdefault(step, []).append(row)
    return [np.array(rows) for rows in by_step.values()] or [np.arange(len(file.lengths))]


def generated_rollouts(prompts: int = 512, responses: int = 8) -> Int64s:
    """Lengths shaped like an RL step's: a long tail, alike within a prompt, cut off at 16,384."""
    rng = np.random.default_rng(0)
    prompt = rng.integers(100, 800, (prompts, 1))
    typical = rng.lognormal(np.log(3000), 0.8, (prompts, 1))
    response = typical * rng.lognormal(0, 0.5, (prompts, responses))
    return np.minimum(prompt + response, 16_384).astype(np.int64).ravel()
