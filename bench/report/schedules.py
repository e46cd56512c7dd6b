"""The sections on schedules."""

import numpy as np

from bench.planners import first_fit_round_robin
from bench.report.results import ROOT, Results, section, table
from bench.test_schedule import COST, GROWTH, JOBS, OBJECTIVES, PLANNERS
from bench.workloads import load
from packing import schedule
from packing._cli.display import duration
from packing._plots import RankTimes, draw_timelines, write


@section
def schedules(results: Results) -> str:
    rows = []
    for name, (items, batches, capacity, ranks) in JOBS.items():
        label = f"{name}<br>{items:,} x {batches}, cap {capacity:,}, {ranks} ranks"
        for method in PLANNERS:
            case = results.one("schedule", workload=name, method=method)
            quality = (f"{case.microbatches:.2f}", f"{case.lockstep:.3f}", f"{case.imbalance:.3f}")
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
    rows = []
    for method in list(PLANNERS)[:3]:
        cases = results.all("schedule", method=method)
        steps = [case.lockstep for case in cases]
        over = max(case.over_cap for case in cases)
        rows.append(
            [
                method,
                f"{min(steps):.3f} to {max(steps):.3f}",
                f"up to {over:.0%}" if over else "none",
            ]
        )
    return table(
        ["Planner", "Modelled step time (1 is perfect)", "Micro-batches over the cap"], rows
    )


@section
def schedule_growth(results: Results) -> str:
    rows = []
    for items, ranks in GROWTH:
        cases = [results.one("schedule growth", items=items, objective=o) for o in OBJECTIVES]
        cells = [f"{case.score:.3f} in {duration(case.seconds)}" for case in cases]
        rows.append([f"{items:,}", f"{ranks:,}", *cells, f"{max(c.bytes for c in cases):.0f}"])
    header = ["Items", "Ranks", "Lockstep", 'Imbalance, with `"total"`', "Peak bytes an item"]
    return (
        f"{table(header, rows, 0)}\n\nFor scale, first-fit in Python takes "
        f"{duration(results.one('yardstick').seconds)} on 2,048 uniform lengths."
    )


@section
def objectives(results: Results) -> str:
    lengths, capacity = load("long tail", 96)
    costs = COST(lengths)
    dealt = first_fit_round_robin(lengths.tolist(), [], capacity, 8)
    baseline = np.array([[costs[each].sum() for each in rank] for rank in dealt])
    images = []
    for objective, when in zip(OBJECTIVES, ("after every micro-batch", "once a step"), strict=True):
        plan = schedule(lengths, capacity, ranks=8, cost=COST, objective=objective)
        title = f'objective="{objective}": ranks meet {when}'
        ideal = costs.sum() / 8
        plans = {"schedule": plan.costs, "first-fit, round-robin": baseline}
        timelines = {name: RankTimes(times / ideal) for name, times in plans.items()}
        path = f"images/{objective}.png"
        write(draw_timelines(title, timelines, objective == "lockstep"), ROOT / "docs" / path)
        images.append(f"![Ranks against time when they meet {when}]({path})")
    return "\n\n".join(images)
