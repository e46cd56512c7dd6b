"""The sections on whole training steps."""

import numpy as np

from bench.report.results import Results, new_figure, save, section, table
from bench.test_training import PROJECTED_RANKS, REPEATS
from bench.training.plans import OURS, PADDED, PLANS


def _spread(values, style: str) -> str:
    return f"{np.mean(values):{style}} ± {np.std(values, ddof=1):{style}}"


def _column(case, method: str, name: str):
    return np.array([step[name] for step in case.figures[method]])


@section
def steps(results: Results) -> str:
    rows = []
    for count in REPEATS:
        case = results.one("steps", items=count)
        for method in PLANS:
            rate, planning, waiting, peak = (
                _column(case, method, name) for name in ("rate", "planning", "waiting", "bytes")
            )
            gains = _column(case, OURS, "rate") / rate
            unclear = abs(gains.mean() - 1) < 2 * gains.std(ddof=1) / len(gains) ** 0.5
            gain = (
                "" if method == OURS else _spread(gains, ".2f") + ", within noise" * bool(unclear)
            )
            label = f"{count:,} x {len(rate)}" if method == PADDED else ""
            shares = (_spread(100 * planning, ".2f"), _spread(100 * waiting, ".1f"))
            rows.append(
                [
                    label,
                    method,
                    _spread(rate / 1e3, ".1f"),
                    gain,
                    *shares,
                    _spread(peak / 1e6, ".0f"),
                ]
            )
    header = ["Samples x steps", "Plan", "Thousand tokens a second", "`schedule`'s gain"]
    return table([*header, "Planning, %", "Waiting, %", "Peak MB"], rows, 2)


@section
def projection(results: Results) -> str:
    case = results.one("cost model")
    errors = np.abs(np.divide(case.predicted, case.measured) - 1)
    rows = [
        [method, *(f"{s:.2f}" for s in seconds), *[""] * (len(PROJECTED_RANKS) - len(seconds))]
        for method, seconds in case.projection.items()
    ]
    return (
        f"On {len(errors)} unseen micro-batches, the error is {errors.mean():.1%} on average and "
        f"{errors.max():.1%} at most.\n\n"
        + table(["Projected seconds a step", *(f"{r:,} ranks" for r in PROJECTED_RANKS)], rows)
    )


@section
def training_plot(results: Results) -> str:
    case = results.one("cost model")
    figure, (left, middle, right) = new_figure(3)
    for at, method in enumerate(PLANS):
        rates = [_column(results.one("steps", items=n), method, "rate") / 1e3 for n in REPEATS]
        places = np.arange(len(REPEATS)) + 0.2 * (at - 1.5)
        errors = [rate.std(ddof=1) for rate in rates]
        left.bar(places, [rate.mean() for rate in rates], 0.2, yerr=errors, label=method.strip("`"))
        seconds = case.projection[method]
        right.loglog(PROJECTED_RANKS[: len(seconds)], seconds, ".-")
    left.set(
        title="Measured, two ranks", xlabel="samples a step", ylabel="thousand tokens a second"
    )
    left.set_xticks(range(len(REPEATS)), list(REPEATS))
    middle.plot(case.measured, case.predicted, "k.")
    middle.axline((0, 0), slope=1, color="grey", linewidth=0.5)
    middle.set(
        title="Cost.fit on unseen micro-batches", xlabel="measured, s", ylabel="predicted, s"
    )
    right.set(title="Projection", xlabel="ranks", ylabel="seconds a step", yscale="linear", ylim=0)
    figure.legend(loc="outside lower center", ncols=len(PLANS), frameon=False)
    return save(
        figure, "training", "Throughput, the cost model's accuracy, and projected step time"
    )


@section
def tuning(results: Results) -> str:
    real = results.one("real tuning")
    cases = [(case.workload, case.shares, case.runs) for case in results.all("tune")]
    cases += [(name, [share], [real.runs[name]]) for name, share in real.shares.items()]
    rows = [
        [
            name,
            f"{sum(share >= 0.98 for share in shares)} of {len(shares)}",
            f"{min(shares):.1%}",
            f"{np.mean(runs):.0%}",
        ]
        for name, shares, runs in cases
    ]
    return (
        table(["Surface", "Within 2% of a full sweep", "Worst", "Runs, against the sweep"], rows)
        + f"\n\nOn the real loop, timing one setting again moves it by {real.noise:.0%} (median)."
    )
