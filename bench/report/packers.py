"""The sections on the packers' speed, quality and resources."""

from collections.abc import Callable

from bench.baselines import BASELINES, PEERS
from bench.report.results import NotMeasuredError, Results, new_figure, save, section, table, times
from bench.test_packers import LISTS, PULL_REQUEST_SIZES, SIZES
from bench.test_resources import GREEDY, SHAPES
from bench.workloads import GENERATED, REAL
from packing import ALGORITHMS
from packing._cli.display import duration


def _speedup(results: Results, ours: str, theirs: object, workload: str, items: int) -> float:
    other, own = (
        results.one("pack", method=method, workload=workload, items=items).seconds
        for method in (theirs, ours)
    )
    return other / own


def _rivals(results: Results, workload: str, items: int) -> dict[str, float]:
    least = results.one("rivals", workload=workload, items=items).least
    if not least.keys() & set(PEERS):
        raise NotMeasuredError("no native peer is installed")
    return {**least, "peer": min(least[name] for name in PEERS if name in least)}


@section
def machine(results: Results) -> str:
    info = results.machine
    peers = {case.method.split(".")[0] for case in results.all("pack", method=PEERS)}
    return (
        f"Measured on {info['cpu']['count']} cores of an {info['cpu']['brand_raw']} under "
        f"{info['system']} and Python {info['python_version']}, with {' and '.join(sorted(peers))}."
    )


@section
def headline(results: Results) -> str:
    rows = []
    for items in (512, 4096, 40_000, 250_000):
        least = _rivals(results, "uniform", items)
        rows.append([f"{items:,}", *(times(least["peer"] / least[n]) for n in (LISTS, "arrays"))])
    return table(
        ["Items", "Lists in and out, on both sides", "Our arrays against its lists"], rows, 0
    )


def _by_size(results: Results, cell: Callable[[dict[str, float]], str]) -> str:
    rows = [
        [f"{items:,}", *(cell(_rivals(results, name, items)) for name in GENERATED)]
        for items in SIZES[:-1]
    ]
    return table(["Items", *GENERATED], rows, 0)


@section
def peers(results: Results) -> str:
    return _by_size(
        results,
        lambda least: " / ".join(times(least["peer"] / least[n]) for n in (LISTS, "arrays")),
    )


@section
def looping(results: Results) -> str:
    return _by_size(results, lambda least: f"{least['loop'] / least['tolist']:.2f}")


@section
def baselines(results: Results) -> str:
    rows = []
    for method in (*BASELINES, *ALGORITHMS):
        cases = (
            results.one("pack", method=method, workload="uniform", items=items)
            for items in PULL_REQUEST_SIZES
        )
        name = f"Python `{method}`" if method in BASELINES else f"`{method}`"
        rows.append([name, *(f"{duration(case.seconds)} / {case.bins:,}" for case in cases)])
    ratios = [
        f"`{ours}` is {times(_speedup(results, ours, theirs, 'uniform', n))} `{theirs}` at {n:,}"
        for ours, theirs, n in (
            ("first_fit", "scan_first_fit", 40_000),
            ("worst_fit", "heapq_worst_fit", 40_000),
            ("fewest_bins", "bisect_bfd", 250_000),
        )
    ]
    header = ["Time / bins", *(f"{items:,}" for items in PULL_REQUEST_SIZES)]
    return f"{table(header, rows)}\n\nIn speed, {'; '.join(ratios)}."


@section
def real_quality(results: Results) -> str:
    rows = []
    for workload, capacity in REAL.items():
        cases = [results.one("pack", method=name, workload=workload) for name in ALGORITHMS]
        bound = cases[0].bins - cases[0].gap
        rows.append([workload, f"{capacity:,}", f"{bound:,}", *(f"+{c.gap:,}" for c in cases)])
    initials = ["".join(word[0] for word in name.split("_")).upper() for name in ALGORITHMS]
    return table(["Lengths", "Capacity", "Bound", *initials], rows)


@section
def scaling(results: Results) -> str:
    figure, panels = new_figure(len(GENERATED))
    for axes, workload in zip(panels, GENERATED, strict=True):
        lines = {name: name for name in ALGORITHMS}
        lines.update({"fastest native peer": PEERS, "Python SortedList": "sortedlist_bfd"})
        for label, method in lines.items():
            sizes = SIZES if method in ALGORITHMS else SIZES[:-1]
            cases = [results.one("pack", method=method, workload=workload, items=n) for n in sizes]
            style = ".-" if method in ALGORITHMS else ".--"
            axes.loglog(sizes, [c.seconds / c.items * 1e9 for c in cases], style, label=label)
        axes.set(title=workload, xlabel="items", ylim=(2, 2e4))
    panels[0].set(ylabel="nanoseconds an item")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right", frameon=False)
    return save(figure, "scaling", "Time an item against the number of items")


@section
def growth(results: Results) -> str:
    def worst_growth(kind: str, method: str, workloads: object, small: int) -> str:
        def seconds(workload: str, items: int) -> float:
            return results.one(kind, method=method, workload=workload, items=items).seconds

        return times(max(seconds(w, 10 * small) / seconds(w, small) for w in workloads))

    rows = [
        [
            f"`{method}`",
            worst_growth("pack", method, GENERATED, 1_000_000),
            worst_growth("shape", method, SHAPES, 40_000),
            f"{max(case.bytes for case in results.all('memory', method=method)):.0f}",
        ]
        for method in GREEDY
    ]
    return table(["Packer", "1M to 10M", "Awkward input, 40k to 400k", "Peak bytes an item"], rows)


@section
def start_up(results: Results) -> str:
    rows = []
    for ours, theirs in (
        ("import packing", "import numpy"),
        ("first call, warm", "one-liner, warm"),
        ("first call, cold", "one-liner, cold"),
        ("first schedule, warm", "one-liner, warm"),
        ("first schedule, cold", "one-liner, cold"),
    ):
        own, other = (results.one("start").least[name] for name in (ours, theirs))
        rows.append([ours, theirs, duration(own), f"{own / other:.2f}x"])
    return table(["Process", "Against", "Time", "Ratio"], rows, 2)


@section
def new_process(results: Results) -> str:
    case = results.one("new process")
    return (
        f"In a new process, a call on 40,000 items takes {case.ratio:.2f} times as long as after a "
        f"large block was freed, with {case.faults:.1f} page faults a call."
    )


@section
def threads(results: Results) -> str:
    least = results.one("threads").least
    return (
        f"Two threads that each pack 250,000 items twenty times finish "
        f"{least['in turn'] / least['at once']:.2f} times as fast at once as one after the other."
    )
