"""`metrics`, `save`, `load`, `plot` and the notebook's table, for every kind of plan."""

import copy
import json
import random

import pytest

import packing
from packing import Cost, PackingError, PrefixTree
from packing._plans import saving
from tests.conftest import EXAMPLES

pytestmark = pytest.mark.planners

LENGTHS = [7, 3, 6, 4, 5, 5, 2, 8]
RULES = {"limits": {"<b>$x^^$": ([1, 0, 2, 1, 1, 0, 0, 2], 3)}, "classes": list("aabbaabb")}
TREE = PrefixTree([[1] * length for length in LENGTHS])
PLANS = {
    "packing": lambda: packing.first_fit(LENGTHS, 12),
    "empty": lambda: packing.first_fit([], 12),
    "split": lambda: packing.fewest_bins(LENGTHS, 5, oversize="split", max_items=2),
    "limits": lambda: packing.best_fit(LENGTHS, 12, together=[0, 0, 1, 1, 2, 3, 4, 5], **RULES),
    "partition": lambda: packing.partition(LENGTHS, 3, cost=Cost(0.1, 0.7)),
    "schedule": lambda: packing.schedule(LENGTHS, 7, ranks=2, oversize="drop", loss_tokens=LENGTHS),
    "padded": lambda: packing.schedule(LENGTHS, 16, ranks=2, padded=True, align=2, **RULES),
    "tree": lambda: packing.schedule(TREE, 9, ranks=2, subset=range(6)),
    "context": lambda: packing.context_schedule([16, *LENGTHS], 8, ranks=4),
    "patterns": lambda: packing.pack_histogram({4: 20, 3: 41}, 10),
}
for_every_kind = pytest.mark.parametrize("name", PLANS)


@for_every_kind
def test_metrics_have_the_same_plain_names(name):
    metrics, usual = PLANS[name]().metrics(), PLANS["packing"]().metrics()
    assert [key for key in metrics if "/" not in key] == list(usual)
    assert {type(value) for value in json.loads(json.dumps(metrics, allow_nan=False)).values()} == {
        float
    }
    assert 0 < metrics["utilization"] <= 1 <= metrics["imbalance"] <= metrics["lockstep"]


def test_what_the_metrics_say():
    assert packing.schedule([6, 4, 5, 11], 10, ranks=2, oversize="drop").metrics() == {
        "samples": 3,
        "tokens": 15,
        "saved_tokens": 0,
        "lost_tokens": 11,
        "ranks": 2,
        "num_microbatches": 1,
        "lower_bound": 1,
        "max_load": 9,
        "utilization": 0.75,
        "lockstep": 1.2,
        "imbalance": 1.2,
    }
    assert packing.context_schedule([16, 8, 4], 8, ranks=4).metrics()["utilization"] == 28 / 32
    assert PLANS["patterns"]().metrics()["samples"] == 61
    bins = packing.first_fit([1, 1], 9, limits={"tiles": ([1, 2], 4)})
    assert bins.metrics()["utilization/tiles"] == 0.75


@for_every_kind
def test_a_saved_plan_comes_back_whole(name, tmp_path):
    plan, path = PLANS[name](), tmp_path / "plan.json"
    plan.save(path)
    assert [each.name for each in tmp_path.iterdir()] == ["plan.json"]
    # Another tool may lay it out anew, and write 1.0 as 1.
    whole = json.loads(
        path.read_text(),
        parse_float=lambda text: int(text[:-2]) if text.endswith(".0") else float(text),
    )
    for text in (path.read_bytes(), json.dumps(whole, indent=2, sort_keys=True).encode("utf-16")):
        path.write_bytes(text)
        loaded = packing.load(str(path))
        assert (loaded, list(loaded.metrics().items())) == (plan, list(plan.metrics().items()))


def test_another_language_needs_only_indices_and_offsets(tmp_path):
    plan = PLANS["schedule"]()
    plan.save(tmp_path / "plan.json")
    saved = json.loads((tmp_path / "plan.json").read_text())
    at = 1 * plan.num_microbatches + 2
    assert saved["indices"][saved["offsets"][at] : saved["offsets"][at + 1]] == plan[1][2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-30], "cut short or not JSON"),
        (lambda text: "", "cut short or not JSON"),
        (lambda text: "[" * 100_000, "cut short or not JSON"),
        (lambda text: "[1]", "no format version"),
        (lambda text: text.replace('"format":1', '"format":99'), "format 99, .* upgrade"),
        (lambda text: text.replace("Packing", "os.system"), "the kind of plan is 'os.system'"),
        (lambda text: text.replace('"capacity":12', '"capacity":13'), "was changed"),
        (lambda text: text.replace('"capacity":12', '"capacity":"12"'), "its capacity is '12'"),
        (lambda text: text.replace("offsets", "other"), "it has no offsets"),
    ],
)
def test_a_damaged_file_is_named(change, message, tmp_path):
    path = tmp_path / "plan.json"
    PLANS["packing"]().save(path)
    path.write_text(change(path.read_text()))
    with pytest.raises(PackingError, match=f"plan.json: .*{message}"):
        packing.load(path)


ODD = [
    None,
    -1,
    0,
    1,
    2,
    3,
    9,
    2**62,
    2**63 - 1,
    2**64,
    1.5,
    float("nan"),
    True,
    "drop",
    "split",
    [],
    {},
    [[]],
]


def damaged(value, rng):
    if not (isinstance(value, list | dict) and value) or rng.random() < 0.1:
        return copy.deepcopy(rng.choice(ODD))
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = damaged(value[key], rng)
    return value


def forged_files_load_sound_or_not_at_all(rng, saved):
    """With the checksum out of the way, only validation stands between a file and the user."""
    fields = damaged(json.loads(rng.choice(saved)), rng)
    try:
        plan = saving._read(json.dumps(fields).encode())
    except PackingError:
        return
    assert plan.metrics()["num_microbatches"] >= 0
    assert repr(plan)


def test_forged_files(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_checksum", lambda *_: "")
    for name, make in PLANS.items():
        make().save(tmp_path / name)
    saved = [(tmp_path / name).read_text() for name in PLANS]
    for seed in range(EXAMPLES * 20):
        forged_files_load_sound_or_not_at_all(random.Random(seed), saved)


@for_every_kind
def test_plots_and_tables_keep_labels_as_text(name, tmp_path):
    plan = PLANS[name]()
    figure = plan.plot(tmp_path / "plan.svg", title="$x^^$")
    assert (tmp_path / "plan.svg").stat().st_size > 1000
    assert figure._repr_png_().startswith(b"\x89PNG")
    table = plan._repr_html_()
    assert "<b>" not in table
    assert ("&lt;b&gt;" in table) == (name in ("limits", "padded"))


def test_a_plot_draws_no_more_than_it_can_show():
    (axes,) = packing.schedule([5, 3], 8, ranks=10_000, shortfall="empty").plot().axes
    assert (len(axes.patches), len(axes.collections[0].get_paths())) == (1, 2)
    limits = {name: ([1], 1) for name in "abcde"}
    assert len(packing.first_fit([1], 1, limits=limits).plot().axes) == 6


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("the disk is full")

    monkeypatch.setattr("os.fsync", fail)
    for write in (PLANS["packing"]().save, PLANS["packing"]().plot):
        (tmp_path / "old.png").write_text("old")
        with pytest.raises(OSError, match="full"):
            write(tmp_path / "old.png")
        assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
