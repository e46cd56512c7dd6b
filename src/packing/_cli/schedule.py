"""`packing schedule`."""

import argparse
import json
from typing import Any

import numpy as np

import packing
from packing._cli import plots, source
from packing._cli.compare import timed
from packing._cli.display import duration, print_table, say
from packing._cli.pack import report_losses
from packing._core.options import WHOLE_POLICIES
from packing._core.types import Floats, Int64s

SUMMARY = "Plan balanced micro-batches for data-parallel ranks."
BASELINE = "first-fit, dealt in turn"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_arguments(parser, policies=WHOLE_POLICIES)
    parser.add_argument("--plot", metavar="IMAGE", help="also draw the ranks against time")
    group = parser.add_argument_group("schedule options")
    for flag, meaning in (
        ("--ranks", "data-parallel ranks"),
        ("--multiple-of", "each rank's count of micro-batches is a multiple of this"),
        ("--min-microbatches", "the fewest micro-batches a rank"),
    ):
        group.add_argument(flag, type=int, default=1, metavar="N", help=f"{meaning} (default: 1)")
    group.add_argument(
        "--cost",
        type=_cost,
        default=packing.Cost(),
        metavar="A,B",
        help="an item of length L costs A*L + B*L**2 (default: 1,0)",
    )
    group.add_argument(
        "--objective",
        choices=("lockstep", "total"),
        default="lockstep",
        help="whether ranks meet after each micro-batch (the default) or once a step",
    )
    group.add_argument(
        "--shortfall",
        choices=("error", "empty"),
        default="error",
        help="with too few items, fail (the default) or leave slots empty",
    )


def _cost(text: str) -> packing.Cost:
    try:
        linear, quadratic = map(float, text.split(","))
        return packing.Cost(linear, quadratic)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not two numbers from 0 up, such as 24576,1"
        ) from None


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        plots.check(arguments.plot)
    given = source.load(arguments)
    lengths = given.lengths()
    names = ("ranks", "multiple_of", "min_microbatches", "cost", "objective", "shortfall")
    settings = {name: getattr(arguments, name) for name in names}
    with given.located_errors():
        plan, seconds = timed(
            lambda: packing.schedule(lengths, given.capacity, **settings, **given.options)
        )
    plans = {"schedule": plan.costs, BASELINE: _dealt_in_turn(lengths, given, arguments)}

    title = (
        f"{given.name}: {len(lengths):,} items, capacity {given.capacity:,}, {plan.ranks:,} ranks"
    )
    if arguments.json:
        print(json.dumps(_as_json(plan)))
    else:
        say(title)
        print_table(
            ["plan", "micro-batches a rank", "lockstep", "imbalance"],
            ([name, *_figures(costs)] for name, costs in plans.items()),
        )
        say(f"Lower bound: {plan.lower_bound:,} a rank. Planned in {duration(seconds)}.")
        say("lockstep and imbalance are modelled step times; 1 is perfect.")
        report_losses(len(plan.dropped), plan.lost_tokens)
    if arguments.plot:
        plots.draw_timelines(arguments.plot, title, plans, arguments.objective == "lockstep")


def _dealt_in_turn(lengths: Int64s, given: source.Source, arguments: argparse.Namespace) -> Floats:
    """The costs by [rank, slot] of the usual hand-made plan, with empty slots at the end."""
    bins = packing.first_fit(lengths, given.capacity, **given.options)
    costs = arguments.cost(-(-bins.sizes // arguments.align) * arguments.align)
    slots = max(-(-len(bins) // arguments.ranks), arguments.min_microbatches)
    slots += -slots % arguments.multiple_of
    totals = np.bincount(bins.bin_of[bins.indices], costs, slots * arguments.ranks)
    return totals.astype(np.float64).reshape(slots, arguments.ranks).T


def _figures(costs: Floats) -> list[str]:
    totals = costs.sum(axis=1)
    times = (costs.max(axis=0).sum(), totals.max())
    return [f"{costs.shape[1]:,}", *(f"{t / totals.mean() if t else 1:.4f}" for t in times)]


def _as_json(plan: packing.Schedule) -> dict[str, Any]:
    names = ("num_microbatches", "lower_bound", "lockstep", "imbalance", "fingerprint")
    return {
        **{name: getattr(plan, name) for name in (*names, "total_tokens", "lost_tokens")},
        "dropped": plan.dropped.tolist(),
        "loads": plan.loads.tolist(),
        "ranks": plan.tolist(),
    }
