"""The sections on `forward_backward` and on `packing estimate`."""

from bench.report.results import Results, section, table


@section
def loop(results: Results) -> str:
    cases = results.all("loop")
    rows = [[x.workload, f"{x.least['padded'] / x.least['ours']:.2f}x"] for x in cases]
    plans = " and ".join(f"{x.excess:.2f} times on {x.ranks}" for x in results.all("loop_plan"))
    return (
        f"{table(['Groups', 'Speed of the step'], rows)}\n\n"
        "With each of `rl_video`'s groups dealt between two ranks, the busier one computes "
        f"{results.one('loop_ranks').excess:.2f} times its share of the distinct tokens. From the "
        f"plan alone, all ranks together compute {plans} ranks what one rank would."
    )


@section
def estimate(results: Results) -> str:
    rows = []
    for case in results.all("estimate"):
        ratios = (f"{ratio:.2f}" for ratio in (case.padded, case.sorted, case.shared))
        rows.append([case.workload, case.trainer, *ratios])
    return table(["Groups", "Trainer", "Padded", "Sorted", "Shared"], rows, 2)
