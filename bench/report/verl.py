"""The section on verl."""

from bench.report.results import Results, section, table
from bench.test_verl import CASES, LIBRARIES, MINI_BATCHES


@section
def main_ppo(results: Results) -> str:
    rows = []
    for count in MINI_BATCHES:
        ways = results.one("main_ppo", mini_batches=count).ways
        for library in LIBRARIES:
            way = ways[library or "verl"]
            speeds = (f"{ways['verl'][kind] / way[kind]:.1f}x" for kind in ("update", "scoring"))
            rows.append(
                [count, f"`{library}`" if library else "None", f"{way['excess']:.2f}", *speeds]
            )
    header = ["Tokens over distinct", "Speed of the update", "Of log-probabilities"]
    return table(["Mini-batches", "`external_lib`", *header], rows, 2)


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
