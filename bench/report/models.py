"""The sections on `enable_packing`, from a CPU's run or a GPU's."""

from functools import partial

from bench.report.results import SECTIONS, Results, section, table
from bench.test_models import BATCHES, ROWS, WHOLE_STEPS

_MODES = ("packed", "shared")


def _gains(case) -> list[str]:
    return [f"{case.least['padded'] / case.least[mode]:.2f}x" for mode in _MODES]


def _models(results: Results, device: str) -> str:
    rows = []
    for name in BATCHES:
        case = results.one("model", workload=name, device=device)
        counts = case.padded_tokens, case.real_tokens, case.computed_tokens
        memory = (f"{case.peaks[mode] / case.peaks['padded']:.2f}" for mode in _MODES)
        rows.append([name, " / ".join(f"{n:,}" for n in counts), *_gains(case), " / ".join(memory)])
    header = ["Tokens: padded / real / distinct", "Packed", "Shared", "Peak memory over padded"]
    least = results.one("rows", device=device).least
    short, long = ROWS
    ours, plain = (
        least[f"{mode} {long}"] / least[f"{mode} {short}"] * short / long
        for mode in ("packed", "padded")
    )
    return (
        f"{table(['Batch', *header], rows)}\n\nIn a collated row of {long:,} tokens, a token costs "
        f"{ours:.2f} times as much as in one of {short}, and {plain:.2f} times without "
        "`enable_packing`."
    )


def _whole_steps(results: Results, device: str) -> str:
    rows = []
    for name in WHOLE_STEPS:
        case = results.one("whole step", workload=name, device=device)
        counts = " / ".join(str(count) for count in case.microbatches.values())
        rows.append([name, case.samples, f"{case.capacity:,}", counts, *_gains(case)])
    header = ["Samples", "Cap", "Micro-batches: padded / packed / shared", "Packed", "Shared"]
    return table(["Data", *header], rows)


for _device in ("cpu", "cuda"):
    SECTIONS[f"models_{_device}"] = partial(_models, device=_device)
    SECTIONS[f"whole_steps_{_device}"] = partial(_whole_steps, device=_device)


@section
def model_headline(results: Results) -> str:
    dapo, video = (
        results.one("model", workload=name, device="cpu").least for name in ("rl_dapo", "rl_video")
    )
    return (
        f"On a CPU, `enable_packing` makes a small model's forward and backward pass "
        f"{dapo['padded'] / dapo['packed']:.1f} times as fast on maths rollouts. Sharing prompts "
        f"makes it {video['padded'] / video['shared']:.1f} times as fast on video rollouts "
        "([method](docs/models.md#measured))."
    )
