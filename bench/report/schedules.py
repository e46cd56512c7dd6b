"""The sections on schedules."""

import numpy as np

from bench.planners import first_fit_round_robin
from bench.report.results import ROOT, Results, duration, section, table
from bench.test_schedule import COST, GROWTH, JOBS, OBJECTIVES, PLANNERS
from bench.workloads import load
from packing import schedule
from packing._plots import RankTimes, draw_timelines, write


@section
def schedules(results: Results) -> str:
    rows = []
    for name, (items, batches, capacity, ranks) in JOBS.items():
        label = f"{name}<br>{items:,} x {batches}, cap {capacity:,}, {ranks} ranks"
        for method in PLANNERS:
            case = results.one("schedule", workload=name, method=method)
            quality = (f"{case.microbatches:.1f}", f"{case.lockstep:.2f}", f"{case.imbalance:.2f}")
            rows.append(
                [label, method, *quality, f"{case.over_cap:.0%}", duration(case.seconds / batches)]
            )
            label = ""
    header = [
        "Lengths",
        "Planner",
        "Micro-batches",
        "Lockstep",
        "Imbalance",
        "Over the cap",
        "Time",
    ]
    return table(header, rows, 2)


@section
def schedule_headline(results: Results) -> str:
    theirs, _, ours = (
        max(case.lockstep for case in results.all("schedule", method=method)) - 1
        for method in list(PLANNERS)[:3]
    )
    return (
        f"On six sets of real lengths, `schedule`'s modelled step is at most {ours:.0%} longer "
        f"than a perfect one. With first-fit dealt to the ranks in turn, it is up to {theirs:.0%} "
        "longer."
    )


@section
def schedule_growth(results: Results) -> str:
    rows = []
    for items, ranks in GROWTH:
        cases = [results.one("schedule growth", items=items, objective=o) for o in OBJECTIVES]
        cells = [x for case in cases for x in (f"{case.score:.3f}", duration(case.seconds))]
        rows.append([f"{items:,}", f"{ranks:,}", *cells, f"{max(c.bytes for c in cases):.0f}"])
    header = ["Lockstep", "Time", 'Imbalance, with `"total"`', "Time", "Peak bytes per item"]
    return table(["Items", "Ranks", *header], rows, 0)


@section
def tuning(results: Results) -> str:
    rows = [
        [c.workload, sum(x >= 0.98 for x in c.shares), f"{np.mean(c.runs):.0%}"]
        for c in results.all("tune")
    ]
    return table(["Surface", "Within 2% of a full sweep, of 50", "Runs, against the sweep"], rows)


@section
def objectives(results: Results) -> str:
    lengths, capacity = load("long tail", 96)
    costs = COST(lengths)
    dealt = first_fit_round_robin(lengths.tolist(), [], capacity, 8)
    baseline = np.array([[costs[each].sum() for each in rank] for rank in dealt])
    images = []
    for objective, when in zip(
        OBJECTIVES, ("after every micro-batch", "once per step"), strict=True
    ):
        plan = schedule(lengths, capacity, ranks=8, cost=COST, objective=objective)
        title = f'objective="{objective}": ranks meet {when}'
        ideal = costs.sum() / 8
        plans = {"schedule": plan.costs, "first-fit, round-robin": baseline}
        timelines = {name: RankTimes(times / ideal) for name, times in plans.items()}
        path = f"images/{objective}.png"
        write(draw_timelines(title, timelines, objective == "lockstep"), ROOT / "docs" / path)
        images.append(f"![Ranks against time when they meet {when}]({path})")
    return "\n\n".join(images)
