"""`packing size`."""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import packing
from packing import _plots
from packing._cli import source, stepping
from packing._cli.display import print_json, print_table, progress_bar, say
from packing._core.errors import with_context
from packing._core.inputs import MAX_RANKS, whole_number
from packing._core.options import WHOLE_POLICIES
from packing._core.types import Int64s

SUMMARY = "Cut the file into steps, and try each capacity with each number of ranks."
_MEANS = ("num_microbatches", "utilization", "lockstep", "imbalance", "lost_tokens")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_arguments(parser, policies=WHOLE_POLICIES, capacity=_numbers)
    group = parser.add_argument_group("steps", "--capacity and --ranks take lists, such as 8,16,32")
    group.add_argument(
        "--step-size",
        type=int,
        metavar="N",
        help="items in a step (default: the steps in a column, or a step a file)",
    )
    group.add_argument(
        "--ranks", type=_numbers, default=[1], metavar="N", help="data-parallel ranks (default: 1)"
    )
    group.add_argument("--max-steps", type=int, metavar="N", help="try only the first N steps")
    stepping.add_arguments(group)


def _numbers(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    # A leading zero is most likely a thousands mark, as in 8,000.
    if not all(part.isdecimal() and part[0] != "0" for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 8192,16384")
    return sorted(set(map(int, parts)))


def run(arguments: argparse.Namespace) -> None:
    settings = stepping.read_settings(arguments)
    size = None if arguments.step_size is None else whole_number(arguments.step_size, "--step-size")
    whole_number(arguments.capacity[-1], "--capacity")
    whole_number(arguments.ranks[-1], "--ranks", high=MAX_RANKS)
    given = source.read_source(arguments, arguments.capacity[0], by_step=True)
    if given.file.counts is not None:
        raise packing.PackingError(
            f"{given.name} is a histogram, which has no steps; list the items"
        )
    cut = _steps(given, size)
    if arguments.max_steps is not None:
        cut = cut[: whole_number(arguments.max_steps, "--max-steps")]
    labels = [
        given.file.steps[items[0]] if given.file.steps else at for at, items in enumerate(cut)
    ]
    steps = [(label, items, *given.part(items)) for label, items in zip(labels, cut, strict=True)]
    count = len(steps)

    pairs = list(itertools.product(arguments.capacity, arguments.ranks))
    with progress_bar("Planning", len(pairs) * count) as advance, given.located_errors():
        rows = [
            _try(given.file.where, steps, capacity, ranks, settings, advance)
            for capacity, ranks in pairs
        ]
        base = next((row for row in rows if row["fits"]), rows[0])
        against = "the first setting that fits"
        if given.file.tree is not None and base["fits"]:
            apart = [(label, own, given.file.lengths[own], rest) for label, own, _, rest in steps]
            setting = base["capacity"], base["ranks"], settings
            if (unshared := _try(given.file.where, apart, *setting, lambda _: None))["fits"]:
                base, against = unshared, f"{against}, with nothing shared"
    base_speed = base["speed"]
    for row in rows:
        row["speed"] = row["speed"] and row["speed"] / base_speed

    sizes = " to ".join(f"{n:,}" for n in sorted({min(map(len, cut)), max(map(len, cut))}))
    title = f"{given.name}: {count:,} steps of {sizes} items, of {len(given.file.lengths):,} in all"
    if arguments.plot:
        _plots.write(_plots.draw_sizes(title, rows), arguments.plot)
    if arguments.json:
        print_json({"steps": count, "step_size": size, "results": rows}, given.file.notes)
    else:
        given.introduce(title)
        _print(rows, against)
        if given.file.tree is not None:
            say("Utilization counts a shared prefix once, so it can fall while the speed rises.")


def _steps(given: source.Source, size: int | None) -> list[Int64s]:
    """The rows of each step. `size` cuts up the file's own steps, and never mixes them."""
    logged, is_logged = source.steps_of(given.file), bool(given.file.steps)
    if size is None:
        if not is_logged:
            raise packing.PackingError(
                f"{given.name} marks no steps; pass --step-size or --step-column, or name a file "
                "for each step"
            )
        return _without_part_steps(logged, given)
    steps = [rows[at : at + size] for rows in logged for at in range(0, len(rows) - size + 1, size)]
    longest = max(map(len, logged))
    if not steps and is_logged:
        raise packing.PackingError(
            f"{given.name} has steps of at most {longest:,} items; lower --step-size or leave it "
            "out, or pass --step-column none to mix the steps"
        )
    if not steps:
        raise packing.PackingError(
            f"{given.name} has {longest:,} items, less than one step; lower --step-size"
        )
    if left := len(given.file.lengths) - size * len(steps):
        given.file.notes.append(f"{left:,} items fill no whole step, and are left out.")
    if is_logged:
        given.file.notes.append(
            "Each logged step or file is cut alone; --step-column none mixes them."
        )
    return steps


def _without_part_steps(logged: list[Int64s], given: source.Source) -> list[Int64s]:
    """A log may begin or end within a step.

    That step is smaller than the others if they are of one size, and else under half of any.
    """
    sizes = list(map(len, logged))
    inner = sizes[1:-1] or [max(sizes)]
    is_even = len(set(inner)) == 1 and inner[0] in (sizes[0], sizes[-1], *inner[1:])
    least = inner[0] if is_even else min(inner) / 2
    for rows in logged:
        if len(rows) < least and given.file.steps:
            given.file.notes.append(
                f"Step {given.file.steps[rows[0]]} has only {len(rows):,} items, so it is left out "
                "as a part step."
            )
    return [rows for rows in logged if len(rows) >= least]


def _try(
    where: Callable[[int], str],
    steps: list[tuple[Any, Int64s, Any, dict[str, Any]]],
    capacity: int,
    ranks: int,
    settings: dict[str, Any],
    advance: Callable[[int], None],
) -> dict[str, Any]:
    """The means over the steps. `speed` is the work that is done in a unit of time."""
    row, figures, work, time = {"capacity": capacity, "ranks": ranks}, [], 0.0, 0.0
    for at, (label, items, planned, options) in enumerate(steps):
        try:
            plan = stepping.plan_step(planned, capacity, ranks, **settings, **options)
        except packing.PackingError as error:
            if error.index is not None:
                error = with_context(error, index=int(items[error.index]))
            if not isinstance(error, packing.OversizeError | packing.InfeasibleError):
                raise error from None
            advance(len(steps) - at)
            reason = f"in step {label}, {source.with_flags(error, options['align'])}"
            reason += "" if error.index is None else f" ({where(error.index)})"
            return {**row, "fits": False, "reason": reason, **dict.fromkeys([*_MEANS, "speed"])}
        advance(1)
        figures.append([getattr(plan, name) for name in _MEANS])
        work += settings["cost"](plan.sizes).sum()
        by_rank = settings.get("objective") == "total"
        time += plan.costs.sum(axis=1).max() if by_rank else plan.costs.max(axis=0).sum()
    means = dict(zip(_MEANS, np.mean(figures, axis=0).tolist(), strict=True))
    return {**row, "fits": True, **means, "speed": float(work / time) if work else 1.0}


def _print(rows: list[dict[str, Any]], against: str) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        if not row["fits"]:
            return ["does not fit", "", "", ""]
        formats = {
            "num_microbatches": "{:,.1f}",
            "utilization": "{:.1%}",
            "lockstep": "{:.3f}",
            "speed": "{:.2f}x",
        }
        return [each.format(row[name]) for name, each in formats.items()]

    print_table(
        ["capacity", "ranks", "micro-batches per rank", "utilization", "lockstep", "speed"],
        ([f"{row['capacity']:,}", f"{row['ranks']:,}", *cells(row)] for row in rows),
    )
    say(f"Figures are means over the steps. speed is modelled, against {against}.")
    told = set()
    for row in rows:
        setting = f"Capacity {row['capacity']:,} on {row['ranks']:,} ranks"
        fault = row.get("reason") or (
            row["lost_tokens"] and f"--oversize loses {row['lost_tokens']:,.0f} tokens per step"
        )
        if fault and fault not in told:
            say(f"{setting}: {fault}.")
            told.add(fault)
