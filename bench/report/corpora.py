"""The sections on corpora and streams."""

from bench.report.results import Results, duration, section, table, times
from bench.test_corpora import ON_RAY
from bench.workloads import GENERATED


@section
def datasets(results: Results) -> str:
    rows = []
    for workload in GENERATED:
        ours, trl = (results.one("dataset", workload=workload, method=m) for m in ("ours", "trl"))
        speed = times(trl.seconds / ours.seconds)
        rows.append([workload, duration(ours.seconds), speed, f"{ours.bins:,}", f"{trl.bins:,}"])
    return table(["Workload", "Time", "Against TRL", "Rows out", "TRL's rows out"], rows)


@section
def large_corpus(results: Results) -> str:
    case = results.one("corpus")
    return (
        f"A shuffled {case.corpus / 1e9:.1f} GB corpus on disk packs in {case.elapsed:.0f} s, with "
        f"a peak of {case.bytes / 1e6:.0f} MB of private memory."
    )


@section
def streams(results: Results) -> str:
    cases = results.all("stream")
    worst = max(case.bins / case.offline for case in cases) - 1
    each = sum(case.seconds for case in cases) / sum(case.items for case in cases)
    return (
        f"On {len(cases)} files of real lengths, a buffer of 1,000 uses at most {worst:.2%} "
        f"more bins than offline best-fit-decreasing, at {duration(each)} per item."
    )


@section
def ray(results: Results) -> str:
    rows = []
    for case in (results.one("ray", workload=workload) for workload in ON_RAY):
        rate = case.tokens / case.elapsed
        cells = (
            f"{case.bins / case.alone - 1:+.2%}",
            f"{rate / 1e6:.0f}",
        )
        rows.append([case.workload, *cells])
    return table(["Lengths", "Bins against one machine", "Million tokens per second"], rows)
