"""The sections on the search for the fewest bins."""

from bench.report.results import Results, duration, section, table
from bench.test_fewest import FAMILIES, HISTOGRAMS

EFFORTS = ("fast", "thorough")


@section
def classic(results: Results) -> str:
    def row(label: str, families: tuple[str, ...]) -> list[str]:
        cells = []
        for effort in EFFORTS:
            cases = [results.one("classic", workload=name, effort=effort) for name in families]
            count, optima, proven, seconds = (
                sum(getattr(case, field) for case in cases)
                for field in ("instances", "optima", "proven", "seconds")
            )
            cells += [f"{optima:,}", f"{proven:,}", duration(seconds / count)]
        return [label, f"{count:,}", *cells]

    rows = [*(row(name, (name,)) for name in FAMILIES), row("**All**", FAMILIES)]
    return table(
        [
            "Family",
            "Instances",
            "Fast: optimal",
            "Proven",
            "Time",
            "Thorough: optimal",
            "Proven",
            "Time",
        ],
        rows,
    )


@section
def histograms(results: Results) -> str:
    rows = []
    for name, capacity, max_items in HISTOGRAMS:
        fast, thorough = (
            results.one("histogram", workload=name, max_items=max_items, effort=effort)
            for effort in EFFORTS
        )
        rows.append(
            [
                f"{name}, {capacity:,}" + (f", `max_items={max_items}`" if max_items else ""),
                f"{thorough.bound:,}",
                *(
                    x
                    for c in (fast, thorough)
                    for x in (f"+{c.bins - thorough.bound:,}", duration(c.seconds))
                ),
                f"{max(fast.bytes, thorough.bytes) / 1e6:.0f} MB",
            ]
        )
    return table(
        [
            "Histogram, capacity",
            "Proven bound",
            "Fast",
            "Time",
            "Thorough",
            "Time",
            "Peak allocation",
        ],
        rows,
    )
