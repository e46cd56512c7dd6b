"""The drop-ins inside the chains of calls that the frameworks make, retold in our own code."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from packing.compat import areal, nemo_rl, openrlhf, slime, verl

LONGEST = 4096
NO_CAP = 10**12
seeds = pytest.mark.parametrize("seed", range(3))
caps = pytest.mark.parametrize("cap", [LONGEST, 8 * LONGEST])


def rollouts(seed, count):
    return np.random.default_rng(seed).lognormal(7, 0.8, count).astype(int).clip(1, LONGEST)


def flat(lists):
    return list(itertools.chain.from_iterable(lists))


def check_step(ranks, samples, lengths, cap):
    """The ranks run equally many micro-batches, under the cap, with each sample once."""
    assert len({len(own) for own in ranks}) == 1
    assert sorted(flat(flat(ranks))) == sorted(samples)
    assert all(0 < sum(lengths[i] for i in batch) <= cap for batch in flat(ranks))


def areal_cut(allocate, rows, lengths, cap, least, divisor=1):
    """AReaL drops the order of the groups and within them, and goes by the order of the rows."""
    groups = allocate(lengths[rows], cap, least, divisor)
    return [[rows[at] for at in group] for group in sorted(map(sorted, groups))]


def areal_updates(shares, lengths, algorithm, cap, updates, stages):
    """Micro-batches by update and rank. Ranks ask again for the largest count until they agree."""
    allocate = areal.get_allocate_fn(algorithm)
    by_rank = [areal_cut(areal.ffd_allocate, own, lengths, NO_CAP, updates) for own in shares]
    plans = []
    for update in zip(*by_rank, strict=True):
        least = 2 * stages
        for _ in lengths:
            plan = [areal_cut(allocate, rows, lengths, cap, least, stages) for rows in update]
            least = max(map(len, plan))
            if least == min(map(len, plan)):
                break
        plans.append(plan)
    return plans


def areal_shares(entry, lengths, ranks):
    if entry == "controller":
        return areal.balanced_greedy_partition(lengths.tolist(), ranks)
    return areal.get_allocate_fn(entry)(lengths.tolist(), NO_CAP, ranks)


@seeds
@caps
@pytest.mark.parametrize("each", [4, 8])
@pytest.mark.parametrize(
    ("entry", "algorithm"), [("ffd", "ffd"), ("kk", "kk"), ("controller", "ffd")]
)
def test_areal_from_ranks_to_a_pipeline(seed, cap, each, entry, algorithm):
    """With four samples an update, a rank that gets one too few cannot fill two stages twice."""
    lengths = rollouts(seed, 4 * 2 * each)
    plans = areal_updates(areal_shares(entry, lengths, 4), lengths, algorithm, cap, 2, 2)
    assert sorted(flat(flat(flat(plans)))) == list(range(len(lengths)))
    for plan in plans:
        check_step(plan, flat(flat(plan)), lengths, cap)
        assert len(plan[0]) in (4, 6, 8)


@seeds
@pytest.mark.parametrize("entry", ["ffd", "kk", "controller"])
def test_areal_ranks_run_their_long_samples_together(seed, entry):
    lengths = rollouts(seed, 48)
    (plan,) = areal_updates(areal_shares(entry, lengths, 4), lengths, "ffd", LONGEST, 1, 2)
    for own in plan:
        longest = [lengths[batch].max() for batch in own]
        assert longest == sorted(longest, reverse=True)


def test_areal_differencing_gives_up_equal_counts_only_for_a_large_gain():
    assert sorted(map(len, areal.kk_allocate([8000] + [500] * 15, NO_CAP, 2))) == [1, 15]
    # Two against four would be exact, but three against three is within 1%.
    assert list(map(len, areal.kk_allocate([600, 500, 545, 544, 5, 6], NO_CAP, 2))) == [3, 3]


def test_areal_keeps_the_cap_where_counts_cannot_be_equal():
    lengths = [10, 10, *[1] * 10]
    groups = areal.ffd_allocate(lengths, 10, 2)
    check_step([groups], range(12), lengths, 10)
    assert sorted(map(len, groups)) == [1, 1, 10]


@seeds
@caps
@pytest.mark.parametrize("algorithm", ["first_fit", "fewest_bins"])
def test_openrlhf_experience_maker(seed, cap, algorithm):
    """The count is rounded down to the actors, and each actor takes an equal run of the parts."""
    lengths, actors = rollouts(seed, 64).tolist(), 4
    count = openrlhf.get_minimum_num_micro_batch_size(lengths, cap // 2, 2, 1, algorithm=algorithm)
    count = max(count - count % actors, actors)
    parts = openrlhf.get_capped_partitions(lengths, count, cap, multiple_of=actors)
    run = openrlhf.ceildiv(len(parts), actors)
    check_step([parts[at * run :][:run] for at in range(actors)], range(64), lengths, cap)


@seeds
@caps
@pytest.mark.parametrize("algorithm", ["first_fit", "fewest_bins"])
def test_openrlhf_replay_buffer(seed, cap, algorithm):
    """Every rank splits by the largest count, and shifts just that many parts in place."""
    lengths = rollouts(seed, 64).tolist()
    shares = {first: lengths[first : first + 16] for first in range(0, 64, 16)}
    count = max(
        openrlhf.get_minimum_num_micro_batch_size(own, cap, 1, 1, algorithm=algorithm)
        for own in shares.values()
    )
    ranks = []
    for first, own in shares.items():
        ranks.append(openrlhf.get_capped_partitions(own, count, cap))
        for part in ranks[-1][:count]:
            part[:] = [first + at for at in part]
    check_step(ranks, range(64), lengths, cap)


@pytest.mark.filterwarnings("error")
def test_a_count_that_keeps_the_cap_stays():
    assert len(openrlhf.get_capped_partitions([6] * 5, 5, 10, multiple_of=2)) == 5


@pytest.fixture
def verl_ranks(monkeypatch):
    """Runs `rearrange_micro_batches` with a thread for each rank. Gives one future a rank."""

    def run(shares, cap, **options):
        barrier, offers = threading.Barrier(len(shares), timeout=600), {}

        def gather(rank, offer):
            offers[rank] = offer
            barrier.wait()
            return list(offers.values())

        def ranks_of(rank):
            return SimpleNamespace(gather=lambda offer: gather(rank, offer))

        def work(rank):
            rows = [torch.full((length,), at) for at, length in enumerate(shares[rank])]
            ids = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
            batch = TensorDict({"input_ids": ids}, batch_size=len(rows))
            batches, parts = verl.rearrange_micro_batches(batch, cap, rank, **options)
            outputs = flat(micro["input_ids"].unbind() for micro in batches)
            joined = torch.nested.as_nested_tensor(outputs, layout=torch.jagged)
            assert verl.restore_dynamic_batch(joined, parts).values().equal(ids.values())
            return parts

        monkeypatch.setattr(verl, "Ranks", SimpleNamespace(of=ranks_of))
        monkeypatch.setattr(verl, "dist", SimpleNamespace(is_initialized=lambda: True))
        with ThreadPoolExecutor(len(shares)) as pool:
            return [pool.submit(work, rank) for rank in range(len(shares))]

    return run


@seeds
@caps
@pytest.mark.parametrize("by_prompt", [False, True])
def test_verl_from_the_trainer_to_the_engine(verl_ranks, seed, cap, by_prompt):
    """The trainer joins the partitions, and the batch is then cut into equal runs."""
    lengths = rollouts(seed, 32)
    if by_prompt:
        shares = verl.get_group_balanced_partitions(lengths.tolist(), np.arange(32) // 4, 2)
    else:
        workloads = verl.calculate_workload(torch.tensor(lengths))
        shares = verl.get_seqlen_balanced_partitions(workloads, 2, equal_size=True)
    runs = np.reshape(flat(shares), (2, -1))
    assert runs.tolist() == shares
    done = verl_ranks(lengths[runs].tolist(), cap, num_batches_divided_by=4)
    ranks = [[run[part] for part in own.result()] for run, own in zip(runs, done, strict=True)]
    check_step(ranks, range(32), lengths, cap)
    assert len(ranks[0]) % 4 == 0


@pytest.mark.parametrize("shares", [[[6] * 5, [2] * 5], [[6] * 4, [2]]])
def test_verl_ranks_refuse_together(verl_ranks, shares):
    for future in verl_ranks(shares, 10, num_batches_divided_by=2):
        with pytest.raises(ValueError, match="cannot fill"):
            future.result()


def test_verl_ranks_refuse_a_group_over_the_cap_together(verl_ranks):
    for future in verl_ranks([[6, 6], [2, 2]], 10, force_group_size=2):
        with pytest.raises(ValueError, match="group has 12 tokens"):
            future.result()


def slime_steps(lengths, rollout_ids, batch, cap, ranks, group, by_flops):
    """Micro-batches by step and rank, as each rank's iterator reads them from its own share."""
    args = SimpleNamespace(
        use_dynamic_batch_size=True,
        max_tokens_per_gpu=cap,
        balance_data=by_flops,
        balance_by_flops=by_flops,
        hidden_size=64,
        num_layers=2,
        num_attention_heads=2,
        ffn_hidden_size=256,
    )
    config = {"dp_size": ranks, "cp_size": 1, "vpp_size": 2}
    shares, positions, counts, _ = slime.build_dp_schedule(
        args,
        {**config, "microbatch_group_size_per_vp_stage": group},
        lengths,
        global_batch_size=batch,
        rollout_indices=rollout_ids,
    )
    unread = list(zip(shares, map(iter, positions), strict=True))
    steps = [
        [[[own[at] for at in next(rest)] for _ in range(count)] for own, rest in unread]
        for count in counts
    ]
    assert not any(list(rest) for _, rest in unread)
    return steps


@seeds
@caps
@pytest.mark.parametrize("by_flops", [False, True])
def test_slime_from_the_rollout_to_the_iterators(seed, cap, by_flops):
    ids = np.repeat(np.arange(35), np.random.default_rng(seed).integers(1, 3, 35))
    lengths = rollouts(seed, len(ids)).tolist()
    steps = slime_steps(lengths, ids.tolist(), 16, cap, 2, 2, by_flops)
    assert len(steps) == 2
    for step, ranks in enumerate(steps):
        check_step(ranks, np.flatnonzero(ids // 16 == step), lengths, cap)
        assert len(ranks[0]) % 2 == 0


def test_slime_refuses_a_step_that_cannot_keep_the_cap():
    for lengths, by_flops in (([6] * 5, False), ([6] * 5, True), ([1], True)):
        with pytest.raises(AssertionError, match="cannot give"):
            slime_steps(lengths, range(len(lengths)), len(lengths), 10, 2, 1, by_flops)


@seeds
@caps
@pytest.mark.parametrize("algorithm", nemo_rl.PackingAlgorithm)
def test_nemo_shards(seed, cap, algorithm):
    """One packer serves every step, on padded lengths, and its bins are dealt to ranks in turn."""
    random.seed(seed)
    packer = nemo_rl.get_packer(algorithm.value, cap, min_bin_count=4, bin_count_multiple=4)
    for lengths in (-(-rollouts(seed, 48) // 64) * 64).reshape(2, -1).tolist():
        bins = packer.pack(sequence_lengths=lengths)
        check_step([bins[rank::4] for rank in range(4)], range(24), lengths, cap)
