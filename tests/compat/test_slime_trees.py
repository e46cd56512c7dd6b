"""`build_dp_schedule` with `tokens`. `tests/megatron` runs its plans."""

import random
from types import SimpleNamespace

import pytest

from packing import PackingError, PrefixTree
from packing.compat.slime import build_dp_schedule

RNG = random.Random(0)
PROMPTS = [RNG.choices(range(99), k=60) for _ in range(4)]
TOKENS = [each + RNG.choices(range(99), k=RNG.randint(1, 9)) for each in PROMPTS for _ in range(8)]
CAP = 150


def bins_of(tokens=TOKENS, **flags):
    given = {"use_dynamic_batch_size": True, "max_tokens_per_gpu": CAP, "balance_data": False}
    args = SimpleNamespace(**given | {"custom_megatron_init_path": "packing.slime.init"} | flags)
    config = {"dp_size": 2, "cp_size": 1, "vpp_size": 1}
    options = {"global_batch_size": 16, "rollout_indices": range(32), "tokens": tokens}
    partitions, bins, *_ = build_dp_schedule(args, config, list(map(len, TOKENS)), **options)
    ranks = zip(partitions, bins, strict=True)
    return [[own[at] for at in each] for own, batches in ranks for each in batches]


def test_a_prompt_counts_once():
    bins = bins_of()
    assert sorted(map(sorted, bins)) == [list(range(at, at + 8)) for at in range(0, 32, 8)]
    assert max(map(PrefixTree(TOKENS).tokens, bins)) <= CAP


@pytest.mark.parametrize(
    "flags",
    [{"loss_type": "custom_loss"}, {"use_rollout_routing_replay": True}, {"qkv_format": "bshd"}],
)
def test_workers_that_will_not_share_get_the_plan_by_length(flags):
    assert bins_of(**flags) == bins_of(None)


def test_without_the_flag_it_names_it():
    with pytest.warns(UserWarning, match="--custom-megatron-init-path packing.slime.init"):
        assert bins_of(custom_megatron_init_path=None) == bins_of(None)


def test_other_tokens_are_refused():
    with pytest.raises(PackingError, match="do not have the total_lengths"):
        bins_of(TOKENS[1:])
