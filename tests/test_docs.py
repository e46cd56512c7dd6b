"""The docs say what the code does."""

import re
import subprocess
import sys

import pytest

import packing
from packing.torch import PackedBatchSampler, packing_stats
from tests import reference
from tests.support.architectures import small
from tests.support.comparing import DEVICE
from tests.support.models import tiny_tokenizer

DOCS = reference.PAGE.parent
PAGES = [*sorted(DOCS.parent.glob("*.md")), *sorted(DOCS.glob("*.md"))]
SEQUENCES = [[1] * 3, [1] * 4, [2] * 2, [3] * 5, [2], [4] * 2, [4] * 3, [1]]
LENGTHS = list(map(len, SEQUENCES))
CALLS = {
    "`best_fit_decreasing`": packing.best_fit_decreasing,
    "The other greedy packers": packing.first_fit,
    "`fewest_bins`": packing.fewest_bins,
    "`lower_bound`": packing.lower_bound,
    "`partition`": lambda lengths, cap, **rest: packing.partition(lengths, 4, capacity=cap, **rest),
    "`schedule`": lambda *arguments, **rest: packing.schedule(*arguments, ranks=2, **rest),
    "The sampler": PackedBatchSampler,
    "`context_schedule`": lambda *given, **rest: packing.context_schedule(*given, ranks=2, **rest),
}
OPTIONS = {
    "`PrefixTree`": {"lengths": packing.PrefixTree(SEQUENCES)},
    "`limits`": {"limits": {"tiles": ([1] * 8, 3)}},
    "`classes`": {"classes": "a a a a b b b b".split()},  # noqa: SIM905
    "`padded`": {"padded": True},
    "`align`": {"align": 2},
    "`max_items`": {"max_items": 3},
    "`together`": {"together": [0, 0, 1, 2, 3, 4, 5, 6]},
    '`"alone"`': {"oversize": "alone"},
    '`"drop"`': {"oversize": "drop"},
    '`"split"`': {"oversize": "split"},
    "`cost` as a list": {"cost": [1] * 8},
    "`equal_size`": {"equal_size": True},
}


def combinations():
    """Each call with each option, and the options that shape a problem with all the others."""
    text = (DOCS / "packers.md").read_text(encoding="utf-8").split("## What combines")[1]
    refused = dict(re.findall(r"(?m)^\| (.*) \| (.*) \|$", text))
    with_costs = ("`partition`", "`schedule`", "The sampler")
    for name in (*CALLS, "`PrefixTree`", "`limits`", "`classes`", "`padded`", "`together`"):
        for option in (each for each in OPTIONS if each != name):
            listed = option in refused.get(name, "") or name in refused.get(option, "")
            if option == "`equal_size`" and name in ("`PrefixTree`", "`padded`"):
                continue  # no call takes both
            takers = {"`cost` as a list": with_costs, "`equal_size`": with_costs[:1]}
            is_absent = name in CALLS and name not in takers.get(option, CALLS)
            if option in refused.get(name, "") or not listed:
                yield name, option, "no" if listed or is_absent else "yes"


@pytest.mark.parametrize(("row", "column", "cell"), list(combinations()))
def test_what_combines(row, column, cell):
    options = {"lengths": LENGTHS, **OPTIONS.get(row, {}), **OPTIONS[column]}
    usual = "`schedule`" if "cost" in options else "`fewest_bins`"
    call = CALLS.get(row, CALLS["`partition`" if "equal_size" in options else usual])
    lengths = options.pop("lengths")
    if cell == "yes":
        plan = call(lengths, 16, **options)
        assert isinstance(plan, int) or getattr(plan, "plan", plan).validate() is None
    else:
        assert cell == "no"
        with pytest.raises(
            (packing.PackingError, TypeError), match=column.split("`")[1].strip('"')
        ):
            call(lengths, 16, **options)


def recipes():
    for page in (DOCS.parent / "README.md", DOCS / "trainers.md"):
        yield from re.findall(r"(?s)```python\n(import .*?)```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "recipe", list(recipes()), ids=lambda text: re.search(r"\w+Trainer", text)[0]
)
def test_recipes_run_on_a_tiny_model(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (small("llama"), tiny_tokenizer()):
        part.save_pretrained("tiny")
    names = {}
    exec(recipe.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny"), names)
    assert names["trainer"].state.global_step == 2
    assert packing_stats(names["trainer"].model)["saved_tokens"] > 0


@pytest.mark.long
def test_the_benchmark_command_needs_no_test_tools():
    code = "import sys; sys.modules['pytest'] = None; from bench.trainer import main; main()"
    options = ["--prompt=8", "--response=4", "--prompts=2", "--turns=1"]
    output = subprocess.check_output(
        [sys.executable, "-c", code, *options], cwd=DOCS.parent, text=True
    )
    gaps = [float(line.split()[-2]) for line in output.splitlines()[1:]]
    assert len(gaps) == 3
    assert max(gaps) < (1e-4 if DEVICE == "cpu" else 0.1)


def test_the_reference_is_current():
    stored = reference.PAGE.read_text(encoding="utf-8")
    assert stored == reference.page(), "run python -m tests.reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            names = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in names or names.count(anchor.removesuffix("-1")) > 1
