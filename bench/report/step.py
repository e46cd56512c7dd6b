"""The section on the step's own cost."""

from bench.report.results import Results, section, table


@section
def step_cost(results: Results) -> str:
    runs = (results.one("loss_runs", trainer=name).runs for name in ("sft", "grpo"))
    host = results.one("host")
    memory = (case.ratio for case in results.all("vision_memory"))
    received = results.one("planning_bytes").bytes
    late = results.one("late_steps").ratio
    rows = [
        ("Runs of the loss for each micro-batch: SFT; GRPO's first iteration", _joined(runs, 1)),
        (
            "Host time of a GRPO step of 4,096 rows, over the trainer's own",
            f"{host.over_the_trainers:.1f}",
        ),
        ("Our host time at ten times the rows, over that at 4,096", f"{host.growth:.1f}"),
        (
            "What each rank receives for planning 8,192 rollouts of `rl_deepcoder`",
            f"{received / 1e6:.0f} MB",
        ),
        ("DPO's step 200 over its step 10, with no log between", f"{late:.2f}"),
        (
            "Qwen3-VL's peak memory over the untouched run's: images; a long tail of text",
            _joined(memory, 2),
        ),
    ]
    return table(["Work", "Measured"], rows)


def _joined(figures, digits: int) -> str:
    return "; ".join(f"{each:.{digits}f}" for each in figures)
