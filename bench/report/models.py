"""The sections on trainers and models. They show the device that the run had."""

from bench.report.results import Results, duration, section, table, times
from bench.test_less import IMAGES, TRAINERS, WORKLOADS
from bench.test_memory import ROWS as SHARING_ROWS
from bench.test_memory import SHAPES
from bench.test_models import BATCHES, ROWS
from bench.test_trainers import CASES, NO_GAIN, OWN_LOSS

_FAMILIES = {"qwen2": "Qwen2", "qwen3_moe": "Qwen3-MoE", "qwen3_5_text": "Qwen3.5"}
_FAMILIES[OWN_LOSS] = "Qwen2, with a loss of its own"


def _speed(case, way: str) -> str:
    ratio = case.least["padded"] / case.least[way]
    return f"{ratio:.2f}x" if ratio < 1.1 else times(ratio)


def _memory(case, way: str) -> str:
    return f"{case.peaks[way] / case.peaks['padded']:.1f}"


def _gains(case) -> list[float]:
    """In the update, and in the whole step."""
    return [each["padded"] / each["ours"] for each in (case.least, case.wholes)]


@section
def trainer_headline(results: Results) -> str:
    cases = results.all("trainer", batch=8, family="qwen2")
    speeds = {case.workload: case.least["padded"] / case.least["ours"] for case in cases}
    no_gain = speeds.pop(NO_GAIN)
    return (
        f"On groups from three real RL runs, TRL's GRPO update is **{min(speeds.values()):.1f} to "
        f"{max(speeds.values()):.1f} times** as fast. Long prompts gain most, and long responses "
        f"to short prompts least. With nothing shared or padded it is {no_gain:.2f} times. That "
        "was [measured](docs/benchmarks.md#through-a-trainer) on a CPU with a small model, "
        "and leaves out generation. **No GPU has run yet.**"
    )


@section
def whole_run(results: Results) -> str:
    rows = []
    for case in results.all("whole"):
        share = 1 - case.least["padded"] / case.wholes["padded"]
        rows.append([case.prompt, case.response, f"{share:.0%}", *map(times, _gains(case))])
    header = ["Generation's share, untouched", "Speed of the update", "Of the whole run"]
    return table(["Prompt", "Response", *header], rows, 0)


@section
def command(results: Results) -> str:
    rows = []
    for case in sorted(results.all("command"), key=lambda case: (case.trainer, -case.prompt)):
        figures = times(case.speed), f"{case.memory:.1f}"
        gaps = (f"{each:.0e}" for each in (case.gradient_difference, case.rounding))
        rows.append([case.trainer, case.against, case.prompt, case.response, *figures, *gaps])
    header = ["Prompt", "Response", "Speed", "Peak memory", "Gradient difference", "Rounding"]
    return table(["Trainer", "Against", *header], rows, 2)


@section
def less(results: Results) -> str:
    rows = []
    for name in WORKLOADS:
        case = results.one("less", workload=name)
        ratios = (f"{case.tokens[way]:.2f}" for way in ("padded", "ours"))
        rows.append([name, *ratios, _speed(case, "ours")])
    header = ["Work", "Tokens over distinct, untouched", "With `pack_trainer`", "Speed"]
    images, idle = results.one("less", workload=IMAGES), results.one("idle")
    peaks = ", ".join(f"{x} {results.one('allocated', trainer=x).ratio:.2f}" for x in TRAINERS)
    return (
        f"{table(header, rows)}\n\nThe tower runs {images.runs['ours']:g} time for each distinct "
        f"image, and {images.runs['padded']:g} times when untouched. On `rl_dapo`, equal rewards "
        f"in half of the groups make the packed step {_speed(idle, 'ours')} as fast as it is with "
        f"unequal ones. Peak allocated memory over the untouched trainer's is: {peaks}."
    )


@section
def trainers(results: Results) -> str:
    rows = []
    for name, batch, family in CASES:
        case = results.one("trainer", workload=name, batch=batch, family=family)
        speeds = (_speed(case, way) for way in ("in the model", "ours"))
        rows.append(
            [name, _FAMILIES[family], batch, *speeds, f"{case.excess:.2f}", _memory(case, "ours")]
        )
    header = ["`enable_packing`", "`pack_trainer`", "Computed over distinct tokens", "Peak memory"]
    ranks = results.one("ranks")
    return (
        f"{table(['Groups', 'Model', 'Rows per batch', *header], rows, 2)}\n\nOn two ranks with "
        f"`rl_search_r1`, the busier rank is given {ranks.before:.2f} times the mean of the "
        f"tokens, and computes {ranks.after:.2f} times the mean."
    )


@section
def models(results: Results) -> str:
    rows = []
    for name in BATCHES:
        case = results.one("model", workload=name)
        counts = (f"{n:,}" for n in (case.padded_tokens, case.real_tokens, case.computed_tokens))
        rows.append(
            [name, *counts, _speed(case, "packed"), _speed(case, "shared"), _memory(case, "shared")]
        )
    header = ["Padded tokens", "Real", "Distinct", "Packed", "Shared", "Peak memory, shared"]
    least, (short, long) = results.one("rows").least, ROWS
    ours, plain = (
        least[f"{mode} {long}"] / least[f"{mode} {short}"] * short / long
        for mode in ("packed", "padded")
    )
    return (
        f"{table(['Batch', *header], rows)}\n\nIn a collated row of {long:,} tokens, a token costs "
        f"{ours:.1f} times as much as in one of {short}, and {plain:.1f} times without "
        "`enable_packing`."
    )


@section
def shared_keys(results: Results) -> str:
    saved = zip(SHARING_ROWS, results.one("keys").bytes, strict=True)
    return table(["Rows", "Saved, MB"], [[rows, f"{size / 1e6:.0f}"] for rows, size in saved], 0)


@section
def head(results: Results) -> str:
    rows = [
        [shape, way, duration(seconds), f"{round(case.peaks[way] / 1e6, -1):,.0f}"]
        for shape in SHAPES
        for case in [results.one("head", workload=shape)]
        for way, seconds in case.least.items()
    ]
    return table(["Batch", "Head", "Time", "Peak MB"], rows, 2)
