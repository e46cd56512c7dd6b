"""The sections on prefix trees, several capacities, padded batches and long contexts."""

from bench.report.results import Results, duration, section, table, times
from bench.test_context import CONTEXTS, PRICES
from bench.test_rules import LIMITED, PADDED
from bench.test_trees import SCALES, TREES
from bench.workloads import STEPS


@section
def trees(results: Results) -> str:
    rows = []
    for name, capacity in TREES:
        case = results.one("tree", workload=name, capacity=capacity)
        tokens = (f"{n / case.distinct:.2f}" for n in (case.real, case.tokens))
        counts = case.blind, case.bins, case.bound
        rows.append(
            [name, f"{capacity:,}", *tokens, *counts, f"{case.step:.2f}", duration(case.seconds)]
        )
    header = ["Tokens by lengths", "Tokens by tree", "Bins by lengths", "Bins by tree", "Bound"]
    return table(["Data", "Cap", *header, "8 ranks", "Time"], rows)


@section
def tree_growth(results: Results) -> str:
    rows = []
    for case in results.all("tree growth"):
        growth = (times(case.least[scale] / case.least["base"]) for scale in list(SCALES)[1:])
        rows.append(
            [f"`{case.method}`", duration(case.least["base"]), *growth, f"{case.bytes:.0f}"]
        )
    header = ["2,048 samples", "Ten times the samples", "Ten times the tokens"]
    return table(["Tree and plan", *header, "Peak bytes per sample"], rows)


@section
def limits(results: Results) -> str:
    rows = []
    for name, capacity, cap in LIMITED:
        case = results.one("limits", workload=name, capacity=capacity, cap=cap)
        counts = (f"{count:,}" for count in (case.bound, case.first_fit, case.bins))
        rows.append(
            [
                name,
                f"{capacity:,}",
                f"{cap:,}",
                *counts,
                duration(case.seconds),
                f"{case.broken:.0%}",
            ]
        )
    growth = max(c.least["large"] / c.least["small"] for c in results.all("limits growth"))
    header = ["Bound", "`first_fit`", "`fewest_bins`", "Its time", "Broken without `limits`"]
    return (
        f"{table(['Data', 'Cap', 'Limit', *header], rows)}\n\n"
        f"With ten times the items, no packer takes more than {times(growth)} as long."
    )


@section
def padded(results: Results) -> str:
    rows = []
    for name, (items, capacity) in PADDED.items():
        case = results.one("padded", workload=name)
        figures = f"{case.microbatches:.1f}", f"{case.padding:.2f}", f"{case.lockstep:.2f}"
        rows.append([name, items, f"{capacity:,}", *figures, duration(case.seconds / STEPS)])
    header = ["Micro-batches per rank", "Padded over real tokens", "Lockstep", "Time"]
    return table(["Lengths", "Items", "Cap", *header], rows)


@section
def context(results: Results) -> str:
    rows = []
    for name, items, ranks, capacity in CONTEXTS:
        cases = [results.one("context", workload=name, items=items, price=p) for p in PRICES]
        figures = (f"{each:.2f}" for c in cases for each in (c.static, c.lockstep))
        sizes = f"{items:,}", ranks, f"{capacity:,}"
        rows.append([name, *sizes, *figures, duration(cases[1].seconds / cases[1].steps)])
    prices = (f"{way}, {price:,}" for price in PRICES for way in ("Fixed", "Ours"))
    return table(["Lengths", "Items", "Ranks", "Cap", *prices, "Time"], rows)


@section
def pipeline(results: Results) -> str:
    cases = results.all("pipeline")
    rows = [[c.ranks, c.stages, f"{c.costliest:.2f}", f"{c.pipeline:.2f}"] for c in cases]
    return table(["Ranks", "Stages", '`order="costliest"`', '`order="pipeline"`'], rows, 0)
