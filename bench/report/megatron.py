"""The section on Megatron."""

from bench.report.results import Results, section, table


@section
def megatron(results: Results) -> str:
    plans = {case.workload: (case.theirs, case.ours) for case in results.all("megatron_plan")}
    rows = []
    for case in results.all("megatron"):
        tokens = [f"{each:.2f}" for each in plans.get(case.workload, ())] or ["", ""]
        speed = case.least["slime"] / case.least["ours"]
        memory = case.peaks["ours"] / case.peaks["slime"]
        rows.append([case.workload, *tokens, f"{speed:.2f}x", f"{memory:.2f}"])
    header = ["Tokens, slime", "Tokens, shared", "Speed of the update", "Peak memory"]
    return table(["Samples", *header], rows)
