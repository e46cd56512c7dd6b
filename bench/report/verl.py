"""The section on verl."""

from bench.report.results import Results, section, table
from bench.test_verl import CASES


@section
def verl(results: Results) -> str:
    rows = []
    for name, family in CASES:
        case = results.one("verl", workload=name, family=family)
        passes = (case.least[kind] for kind in ("train_batch", "infer_batch"))
        speeds = (f"{each['verl'] / each['ours']:.2f}x" for each in passes)
        rows.append([name, family, *(f"{case.excess[x]:.2f}" for x in ("verl", "ours")), *speeds])
    header = ["Tokens, verl", "Tokens, packed", "Speed of the update", "Of log-probabilities"]
    return table(["Groups", "Model", *header], rows, 2)
