"""Other releases of TRL give the untouched weights, and say so where they gain less."""

import pytest
import transformers
import trl
from datasets import Dataset

from packing import PackingError
from packing._private_names import release_of
from packing.datasets import pack_dataset
from packing.torch import pack_trainer
from tests.support.trainers import build, compare, dpo, grpo, plain, reward, rloo, sft

pytestmark = [pytest.mark.versions, pytest.mark.old_trl]
IS_OLD = release_of(trl) < (1, 15)


@pytest.mark.parametrize("make", [grpo, rloo, dpo, sft, reward, plain])
def test_a_trl_without_a_fused_head_advises_an_upgrade(make):
    needs_head = make not in (reward, plain)
    _, stats = compare(make, tells="upgrading to TRL 1.15" if IS_OLD and needs_head else None)
    assert stats["saved_tokens"] > 0


@pytest.mark.skipif(IS_OLD, reason="its rows are not regrouped anyway")
def test_a_renamed_method_of_trl_is_named_and_changes_nothing(monkeypatch):
    name = "_generate_and_score_completions"
    generate = getattr(trl.GRPOTrainer, name)
    monkeypatch.delattr(trl.GRPOTrainer, name)

    class Renamed(trl.GRPOTrainer):
        _generate_and_score_completions = generate

    compare(grpo, tells=f"has no {name}", kind=Renamed, steps_per_generation=2)


def test_a_renamed_method_of_transformers_is_refused(monkeypatch):
    trainer = build(plain)
    monkeypatch.delattr(transformers.Trainer, "_prepare_inputs")
    with pytest.raises(PackingError, match="has no _prepare_inputs"):
        pack_trainer(trainer)


def test_a_class_that_only_has_the_name_of_trls_packing_trainer_is_packed():
    class AsyncGRPOTrainer(transformers.Trainer):
        pass

    assert compare(plain, kind=AsyncGRPOTrainer)[1]["saved_tokens"] > 0


@pytest.mark.parametrize("is_streamed", [False, True])
def test_trl_neither_merges_nor_cuts_packed_rows(is_streamed):
    rows = pack_dataset(
        Dataset.from_dict({"input_ids": [[5] * 600, [6] * 600]}), 2048, progress=False
    )
    given = {
        "train_dataset": rows.to_iterable_dataset() if is_streamed else rows,
        "eval_dataset": None,
    }
    for settings in ({"packing": True}, {}):
        with pytest.raises(PackingError, match="set packing=False and max_length=None"):
            build(sft, given=given, max_steps=1, **settings).train()
    assert build(sft, given=given, max_steps=1, packing=False, max_length=None).train_dataset
