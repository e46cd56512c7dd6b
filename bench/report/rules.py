"""The sections on prefix trees, several capacities, padded batches and long contexts."""

from bench.report.results import Results, section, table, times
from bench.test_context import CONTEXTS, PRICES
from bench.test_rules import LIMITED, PADDED
from bench.test_trees import SCALES, TREES
from bench.workloads import STEPS
from packing._cli.display import duration


@section
def trees(results: Results) -> str:
    rows = []
    for name, capacity in TREES:
        case = results.one("tree", workload=name, capacity=capacity)
        tokens = " / ".join(f"{n / 1e3:,.0f}" for n in (case.real, case.tokens, case.distinct))
        counts = f"{case.blind} / {case.bins} / {case.bound}"
        rows.append(
            [name, f"{capacity:,}", tokens, counts, f"{case.step:.3f}", duration(case.seconds)]
        )
    header = [
        "Thousand tokens: by lengths / by tree / distinct",
        "Micro-batches: by lengths / by tree / bound",
    ]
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
    return table(["Tree and plan", *header, "Peak bytes a sample"], rows)


@section
def limits(results: Results) -> str:
    rows = []
    for name, capacity, cap in LIMITED:
        case = results.one("limits", workload=name, capacity=capacity, cap=cap)
        counts = (f"{count:,}" for count in (case.bound, case.first_fit, case.bins))
        rows.append(
            [
                name,
                f"{capacity:,} and {cap:,}",
                *counts,
                duration(case.seconds),
                f"{case.broken:.0%}",
            ]
        )
    growth = max(c.least["large"] / c.least["small"] for c in results.all("limits growth"))
    header = ["Bound", "`first_fit`", "`fewest_bins`", "Its time", "Broken without `limits`"]
    return (
        f"{table(['Data', 'Caps', *header], rows)}\n\n"
        f"With ten times the items, no packer takes more than {times(growth)} as long."
    )


@section
def padded(results: Results) -> str:
    rows = []
    for name, (items, capacity) in PADDED.items():
        case = results.one("padded", workload=name)
        figures = f"{case.microbatches:.1f}", f"{case.padding:.3f}", f"{case.lockstep:.3f}"
        rows.append([name, items, f"{capacity:,}", *figures, duration(case.seconds / STEPS)])
    header = ["Micro-batches a rank", "Padded over real tokens", "Lockstep", "Time"]
    return table(["Lengths", "Items", "Cap", *header], rows)


@section
def context(results: Results) -> str:
    rows = []
    for name, items, ranks, capacity in CONTEXTS:
        cases = [results.one("context", workload=name, items=items, price=p) for p in PRICES]
        rows.append(
            [
                f"{name}<br>{items:,} items, {ranks} ranks, cap {capacity:,}",
                f"{cases[1].slots:.1f}",
                *(f"{c.static:.3f} / **{c.lockstep:.3f}** / {c.bound:.3f}" for c in cases),
                duration(cases[1].seconds / cases[1].steps),
            ]
        )
    prices = (f"`communication={price}`" for price in PRICES)
    return table(["Lengths", "Slots", *prices, "Time"], rows)


@section
def pipeline(results: Results) -> str:
    cases = results.all("pipeline")
    rows = [[c.ranks, c.stages, f"{c.costliest:.3f}", f"{c.pipeline:.3f}"] for c in cases]
    return table(["Ranks", "Stages", '`order="costliest"`', '`order="pipeline"`'], rows, 0)
