"""The sections on data loading."""

from bench.report.results import Results, duration, section, table, times
from bench.test_torch import FORMS, ROWS


@section
def loading(results: Results) -> str:
    def speedup(row: str, form: str) -> str:
        ours, theirs = (
            results.one("collator", workload=row, form=form, method=method).seconds
            for method in ("ours", "theirs")
        )
        return times(theirs / ours)

    plan, state = (duration(results.one("sampler", method=m).seconds) for m in ("plan", "state"))
    rows = [[row, *(speedup(row, form) for form in FORMS)] for row in ROWS]
    return (
        f"{table(['Row', *(f'From {form}' for form in FORMS)], rows)}\n\nFor a million long-tailed "
        f"samples on 8 ranks, the sampler plans an epoch in {plan}, and `state_dict` takes {state}."
    )


@section
def mix(results: Results) -> str:
    rows = [
        [c.workload, f"{c.items:,}", f"{c.spread:.2f}", f"{c.dealt:.2f}", f"{c.lockstep:.3f}"]
        for c in results.all("mix")
    ]
    return table(["Lengths", "Samples", "Spread", "Dealt at random", "Lockstep"], rows)
