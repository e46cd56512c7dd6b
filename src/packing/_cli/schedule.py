"""`packing schedule`."""

import argparse
from typing import Any

import numpy as np

import packing
from packing import _plots
from packing._cli import source, stepping
from packing._cli.display import print_json, print_table, say
from packing._cli.pack import limit_loads, report_losses, report_sharing
from packing._comparison import duration, timed
from packing._core.options import WHOLE_POLICIES, aligned
from packing._core.types import FloatRows

SUMMARY = "Plan the file as one step: balanced micro-batches for data-parallel ranks."
_ONE_STEP = "The whole file was planned as one step; for steps of your size, run packing size."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_arguments(parser, policies=WHOLE_POLICIES)
    group = parser.add_argument_group("schedule options")
    group.add_argument(
        "--ranks", type=int, default=1, metavar="N", help="data-parallel ranks (default: 1)"
    )
    stepping.add_arguments(group)


def run(arguments: argparse.Namespace) -> None:
    settings = stepping.read_settings(arguments)
    given = source.read_source(arguments, arguments.capacity)
    planned = given.planned()
    with given.located_errors():
        plan, seconds = timed(
            lambda: stepping.plan_step(
                planned, given.capacity, arguments.ranks, **settings, **given.options
            )
        )
    plans = {"schedule": plan._timeline(_plots), **_baseline(plan, given, settings)}

    title = (
        f"{given.name}: {len(planned):,} items, capacity {given.capacity:,}, {plan.ranks:,} ranks"
    )
    if arguments.plot:
        figure = _plots.draw_timelines(title, plans, arguments.objective == "lockstep")
        _plots.write(figure, arguments.plot)
    if arguments.json:
        print_json(_as_json(plan), [*given.file.notes, _ONE_STEP])
        return
    given.introduce(title)
    print_table(
        ["plan", "micro-batches per rank", "lockstep", "imbalance"],
        ([name, *_figures(timeline.times)] for name, timeline in plans.items()),
    )
    say(f"Lower bound: {plan.lower_bound:,} a rank. Planned in {duration(seconds)}.")
    say("lockstep and imbalance are modelled step times; 1 is perfect.")
    say(_ONE_STEP)
    report_sharing(plan, arguments)
    report_losses(len(plan.dropped), plan.lost_tokens)


def _baseline(
    plan: Any, given: source.Source, settings: dict[str, Any]
) -> dict[str, _plots.RankTimes]:
    """The usual hand-made plan, where there is one."""
    if "max_cp" in settings:
        longest = int(plan.sizes.max(initial=0))
        divisors = (size for size in plan.cp_sizes.ravel().tolist() if plan.ranks % size == 0)
        size = min(
            (each for each in divisors if each * plan.capacity >= longest), default=plan.ranks
        )
        fixed = {**settings, **given.options, "min_cp": size, "max_cp": size}
        try:
            static = stepping.plan_step(
                given.file.item_lengths(), plan.capacity, plan.ranks, **fixed
            )
        except packing.PackingError:  # too few items for groups of one size
            return {}
        return {f"all groups of {size}": static._timeline(_plots)}
    if "padded" in given.options:
        return {}
    cost, tree = settings["cost"], given.file.tree
    if tree is None:
        name, bins = (
            "first-fit",
            packing.first_fit(given.file.item_lengths(), given.capacity, **given.options),
        )
        by_item = cost(aligned(bins.sizes, given.options["align"]))
        costs = np.bincount(bins.bin_of[bins.indices], by_item)
    else:  # it shares too, so that the gain which is shown is that of balancing
        bins = packing.best_fit_decreasing(tree, given.capacity, **given.options)
        name, costs = "shared bins", np.array([_cost_of(tree.layout(each), cost) for each in bins])
    slots = aligned(
        max(-(-len(bins) // plan.ranks), settings["min_microbatches"]), settings["multiple_of"]
    )
    totals = np.pad(costs, (0, slots * plan.ranks - len(costs)))
    times = totals.reshape(slots, plan.ranks).T / (plan._ideal() or 1)
    return {f"{name}, dealt in turn": _plots.RankTimes(times)}


def _cost_of(row: packing.TreeLayout, cost: packing.Cost) -> float:
    """Each sample costs what it adds to the tokens that it shares."""
    shared = row.position_ids[row.cu_seqlens_q[:-1]]
    return float(cost(shared + np.diff(row.cu_seqlens_q)).sum() - cost(shared).sum())


def _figures(times: FloatRows) -> list[str]:
    steps = (times.max(axis=0).sum(), times.sum(axis=1).max())
    return [f"{times.shape[1]:,}", *(f"{step or 1:.4f}" for step in steps)]


def _as_json(plan: Any) -> dict[str, Any]:
    figures = ("num_microbatches", "lower_bound", "lockstep", "imbalance", "utilization")
    totals = ("fingerprint", "total_tokens", "lost_tokens", "saved_tokens")
    arrays = ("dropped", "loads", *["cp_sizes"] * hasattr(plan, "cp_sizes"))
    return {
        **{name: getattr(plan, name) for name in (*figures, *totals)},
        **{name: getattr(plan, name).tolist() for name in arrays},
        "limit_loads": limit_loads(plan),
        "ranks": plan.tolist(),
    }
