"""The sections on the packers' speed, quality and resources."""

from bench.baselines import ARRAY_PEERS, BASELINES, PEERS
from bench.report.results import (
    NotMeasuredError,
    Results,
    duration,
    new_figure,
    save,
    section,
    table,
    times,
)
from bench.test_packers import ARRAYS, LARGEST, LISTS, SIZES
from bench.test_resources import GREEDY, SHAPES
from bench.workloads import GENERATED, REAL
from packing import ALGORITHMS


def _theirs(results: Results, workload: str, items: int, form: str) -> float:
    """The time of the fastest peer that takes and gives this form."""
    median = results.one("rivals", workload=workload, items=items).median
    if not median.keys() >= {*PEERS, *ARRAY_PEERS}:
        raise NotMeasuredError("it needs lightbinpack and seqpacker")
    return min(median[name] for name in (PEERS if form == LISTS else ARRAY_PEERS))


def _speed(results: Results, workload: str, items: int, form: str) -> str:
    ours = results.one("rivals", workload=workload, items=items).median[form]
    return times(_theirs(results, workload, items, form) / ours)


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
    lists, arrays = (_speed(results, "uniform", 4096, form)[:-1] for form in (LISTS, ARRAYS))
    return (
        f"On 4,096 new lengths, `best_fit_decreasing` is {lists} times as fast as the faster of "
        f"lightbinpack (C++) and seqpacker (Rust) on lists, and {arrays} times seqpacker on arrays."
    )


@section
def peers(results: Results) -> str:
    columns = [(name, form) for form in (LISTS, ARRAYS) for name in GENERATED]
    rows = [
        [f"{items:,}", *(_speed(results, name, items, form) for name, form in columns)]
        for items in SIZES[:-1]
    ]
    header = [f"{'Lists' if form == LISTS else 'Arrays'}, {name}" for name, form in columns]
    return table(["Items", *header], rows, 0)


@section
def baselines(results: Results) -> str:
    rows = []
    for method in (*BASELINES, *ALGORITHMS):
        case = results.one("pack", method=method, workload="uniform", items=40_000)
        name = f"Python `{method}`" if method in BASELINES else f"`{method}`"
        rows.append([name, duration(case.seconds), f"{case.bins:,}"])
    return table(["Packer", "Time", "Bins"], rows)


@section
def real_quality(results: Results) -> str:
    rows = []
    for workload, capacity in REAL.items():
        case = results.one("compare", workload=workload)
        gaps = (f"+{gap:,}" for gap in case.gaps)
        rows.append([workload, f"{capacity:,}", f"{case.bound:,}", *gaps])
    initials = ["".join(word[0] for word in name.split("_")).upper() for name in ALGORITHMS]
    return table(["Lengths", "Capacity", "Bound", *initials], rows)


@section
def scaling(results: Results) -> str:
    figure, panels = new_figure(len(GENERATED))
    for axes, workload in zip(panels, GENERATED, strict=True):
        for method in (*ALGORITHMS, "sortedlist_bfd"):
            sizes = [n for n in SIZES if n <= LARGEST[method]]
            cases = [results.one("pack", method=method, workload=workload, items=n) for n in sizes]
            style, label = (".-", method) if method in ALGORITHMS else (".--", "Python SortedList")
            axes.loglog(sizes, [c.seconds / c.items * 1e9 for c in cases], style, label=label)
        theirs = [_theirs(results, workload, n, ARRAYS) / n * 1e9 for n in SIZES[:-1]]
        axes.loglog(SIZES[:-1], theirs, ".--", label="seqpacker, on arrays")
        axes.set(title=workload, xlabel="items", ylim=(2, 2e4))
    panels[0].set(ylabel="nanoseconds per item")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right", frameon=False)
    return save(figure, "scaling", "Time per item against the number of items")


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
    return table(["Packer", "1M to 10M", "Awkward input, 40k to 400k", "Peak bytes per item"], rows)


@section
def against(results: Results) -> str:
    jobs = {
        "classes, best_fit_decreasing": "`best_fit_decreasing`, 2,000 classes against one",
        "classes, schedule": "`schedule` on 8 ranks, 2,000 classes against one",
        "context_schedule": "`context_schedule` on 64 ranks, 40,960 items against 4,096",
    }
    cases = {job: results.one("against", name=name).median for name, job in jobs.items()}
    rows = [[job, duration(x["job"]), times(x["job"] / x["base"])] for job, x in cases.items()]
    return table(["Job", "Time", "Ratio"], rows)


@section
def start_up(results: Results) -> str:
    rows = []
    for ours, theirs in (
        ("import packing", "import numpy"),
        ("first call, cold", "import numpy"),
        ("first large call, warm", "one-liner, warm"),
        ("first large call, cold", "one-liner, cold"),
        ("first schedule, warm", "one-liner, warm"),
        ("first schedule, cold", "one-liner, cold"),
    ):
        own, other = (results.one("start").least[name] for name in (ours, theirs))
        rows.append([ours, theirs, duration(own), f"{own / other:.1f}x"])
    return table(["Process", "Against", "Time", "Ratio"], rows, 2)


@section
def first_call(results: Results) -> str:
    cases = results.all("first call")
    rows = [[case.place, f"{case.ratio:.2f}", f"{case.megabytes:.0f} MB"] for case in cases]
    return table(["In", "Time added, over that of `import numpy`", "Memory added"], rows)


@section
def new_process(results: Results) -> str:
    case = results.one("new process")
    return (
        f"In a new process, a call on 40,000 items takes {case.ratio:.1f} times as long as after a "
        f"large block was freed, with {case.faults:.1f} page faults per call."
    )


@section
def threads(results: Results) -> str:
    least = results.one("threads").least
    return (
        f"Two threads that each pack 250,000 items twenty times finish "
        f"{least['in turn'] / least['at once']:.1f} times as fast at once as one after the other."
    )


@section
def readme_packers(results: Results) -> str:
    rows = [
        [f"`{name}`", f"{bins:,}", f"{utilization:.2%}", duration(seconds)]
        for name, bins, utilization, seconds in results.one("readme packers").rows
    ]
    return table(["Packer", "Bins", "Utilization", "Runtime"], rows)
