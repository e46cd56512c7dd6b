"""verl's own command, under Ray, with and without us. Each run takes about a minute."""

from collections import Counter
from importlib.util import find_spec

import pytest

from tests.support.models import VOCABULARY, tiny_model

pytestmark = [
    pytest.mark.verl,
    pytest.mark.skipif(not find_spec("verl"), reason="needs verl: run make test-verl"),
]
ROLE = "actor_rollout_ref"
SAVED, EXCESS = "actor/packing/saved_share", "actor/packing/computed_over_distinct"
REMEDY = "external_lib=packing.verl.whole_groups"
DYNAMIC = {f"{ROLE}.actor.use_dynamic_bsz": True, f"{ROLE}.actor.ppo_max_token_len_per_gpu": 1200}
LORA = {f"{ROLE}.model.lora_rank": 4, f"{ROLE}.rollout.load_format": "safetensors"}
FUSED = {f"{ROLE}.model.use_fused_kernels": True}


@pytest.fixture
def run(tmp_path):
    from tests.verl.main_ppo.command import generated, main_ppo

    def run(library, turns=False, **options):
        groups = generated(32, VOCABULARY, turns)
        return main_ppo(tmp_path / str(library), tiny_model(), groups, library, **options)

    return run


def check_same(ours, theirs):
    assert ours.updates == theirs.updates
    assert ours.weights[0].equal(theirs.weights[0])
    moved = (theirs.weights[-1] - theirs.weights[0]).norm()
    assert (ours.weights[-1] - theirs.weights[-1]).norm() < 1e-3 * moved
    for mine, expected in zip(ours.logs, theirs.logs, strict=True):
        names = [name for name in expected if not name.startswith(("timing", "perf", "actor/perf"))]
        close = pytest.approx({name: expected[name] for name in names}, rel=1e-3, abs=1e-5)
        assert {name: mine[name] for name in names} == close


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param({}, id="defaults"),
        pytest.param(DYNAMIC | LORA, id="dynamic batches and LoRA", marks=pytest.mark.long),
        pytest.param(FUSED, id="fused head", marks=pytest.mark.long),
    ],
)
def test_the_same_weights_and_logs(run, overrides):
    ours = run("packing.verl", overrides=overrides)
    check_same(ours, run(None, overrides=overrides))
    for step, log in enumerate(ours.logs):
        assert log[SAVED] > 0.4
        assert log[EXCESS] == pytest.approx(ours.excess(step), rel=0.01) and log[EXCESS] > 1.5
    assert ours.console.count(REMEDY + ". That") == 1


@pytest.mark.parametrize(
    ("turns", "overrides"),
    [
        pytest.param(False, {f"{ROLE}.actor.shuffle": True}, id="shuffled"),
        pytest.param(True, {}, id="unequal groups", marks=pytest.mark.long),
        pytest.param(False, {"trainer.use_v1": False}, id="older trainer", marks=pytest.mark.long),
    ],
)
def test_whole_groups(run, turns, overrides):
    from tests.verl.main_ppo.command import END, generated

    ours = run("packing.verl.whole_groups", turns, overrides=overrides)
    groups = generated(32, VOCABULARY, turns)
    expected = Counter((tuple(x), tuple(ids)) for x, y in groups for each in y for ids in each)
    updates = [[row for row in rows if set(row[0]) != {END}] for rows in ours.updates]  # no padding
    assert Counter(row for rows in updates for row in rows) == expected
    assert set(map(len, ours.updates)) == {32}
    places = Counter(prompt for rows in updates for prompt in {x for x, _ in rows})
    assert sum(places.values()) <= len(groups) + 2 * turns
    assert all(log[EXCESS] < (1.3 if turns else 1.1) for log in ours.logs)
    assert REMEDY + ". That" not in ours.console
