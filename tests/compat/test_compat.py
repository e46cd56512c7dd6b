"""The frameworks' contracts, in our own words."""

import itertools
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorData, NonTensorStack, TensorDict

from packing import ALGORITHMS, Cost, InfeasibleError
from packing.compat import areal, nemo_rl, openrlhf, slime, verl
from tests.support import naive

CAP = 100
lengths_up_to = lambda longest: st.lists(st.integers(1, longest), min_size=1, max_size=30)  # noqa: E731


def check_bins(bins, lengths, capacity=CAP):
    assert sorted(itertools.chain(*bins)) == list(range(len(lengths)))
    assert all(type(index) is int for each in bins for index in each)
    assert all(len(each) == 1 or 0 < sum(lengths[i] for i in each) <= capacity for each in bins)


def textbook(name, lengths):
    return [
        [index for index, _, _ in each] for each in naive.pack(name, lengths, CAP, oversize="alone")
    ]


def test_no_framework_is_imported_and_only_verl_needs_torch():
    code = (
        "import sys; from packing.compat import areal, nemo_rl, openrlhf, slime; "
        "assert not {'torch', 'slime', 'areal', 'nemo_rl', 'openrlhf'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@given(lengths_up_to(130), st.sampled_from(list(ALGORITHMS)))
def test_counts_and_the_capped_split(lengths, algorithm):
    bins = textbook("first_fit", lengths)
    assert slime.first_fit_pack(lengths, CAP) == bins
    assert slime.get_minimum_num_micro_batch_size(lengths, CAP) == len(bins)
    assert openrlhf.get_minimum_num_micro_batch_size(lengths, 25, 2, 2) == len(bins)
    count = slime.get_minimum_num_micro_batch_size(lengths, CAP, algorithm=algorithm)
    parts = slime.get_capped_partitions(lengths, count, CAP)
    assert len(parts) == count
    check_bins(parts, lengths)
    slime.expand_bins_by_splitting(bins, 12, lengths)
    check_bins(bins, lengths)
    assert len(bins) >= min(12, len(lengths))


@pytest.mark.parametrize("form", [list, torch.tensor, lambda values: [v * 1e17 for v in values]])
def test_balanced_partitions(form):
    values = form([8, 7, 6, 5, 4, 0])
    assert verl.get_seqlen_balanced_partitions(values, 2, True) == [[0, 1, 5], [2, 3, 4]]
    for k, equal_size in ((7, False), (4, True)):
        with pytest.raises(AssertionError):
            verl.get_seqlen_balanced_partitions(values, k, equal_size)


def slime_schedule(lengths, rollouts=None, batch=None, parallel=None, **flags):
    model = {"hidden_size": 16, "num_layers": 2, "num_attention_heads": 2, "ffn_hidden_size": 64}
    defaults = {"use_dynamic_batch_size": True, "max_tokens_per_gpu": 50, "balance_data": True}
    config = {"dp_size": 2, "cp_size": 2, "vpp_size": 1, "microbatch_group_size_per_vp_stage": 3}
    return slime.build_dp_schedule(
        SimpleNamespace(**{**model, **defaults, **flags}),
        {**config, **(parallel or {})},
        lengths,
        global_batch_size=batch or len(lengths),
        rollout_indices=rollouts or range(len(lengths)),
    )


@pytest.mark.parametrize("vpp_size", [1, 2])
@pytest.mark.parametrize("flags", [{}, {"balance_data": False}, {"balance_by_flops": True}])
def test_slime_steps(vpp_size, flags):
    rng = random.Random(0)
    lengths = [150, *(rng.randint(1, 60) for _ in range(69))]
    rollouts = [f"r{index % 35}" for index in range(70)]
    parts, batches, counts, sizes = slime_schedule(
        lengths, rollouts, 16, {"vpp_size": vpp_size}, **flags
    )
    assert sizes == [16, 16]
    assert all(count % (3 if vpp_size > 1 else 1) == 0 for count in counts)
    for own, positions in zip(parts, batches, strict=True):
        assert list(itertools.chain(*positions)) == list(range(len(own)))
        assert len(positions) == sum(counts)
        assert all(
            len(each) == 1 or sum(lengths[own[at]] for at in each) <= CAP for each in positions
        )
    for step, span in enumerate((slice(counts[0]), slice(counts[0], None))):
        served = [
            own[at]
            for own, each in zip(parts, batches, strict=True)
            for batch in each[span]
            for at in batch
        ]
        assert sorted(served) == [index for index in range(70) if index % 35 // 16 == step]


def test_slime_static_batches_and_refusals():
    static = {"use_dynamic_batch_size": False, "micro_batch_size": 2}
    lengths = [9, 9, 1, 1, 9, 9, 1, 1]
    assert slime_schedule(lengths, **static, balance_data=False)[0] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert [sum(lengths[i] for i in own) for own in slime_schedule(lengths, **static)[0]] == [
        20,
        20,
    ]
    for arguments in ({"batch": 9}, {"batch": 1}, {"batch": 6, **static}):
        with pytest.raises(AssertionError):
            slime_schedule(lengths, **arguments)


@pytest.mark.parametrize(
    ("count", "flags", "sizes"),
    [
        (12, {}, [8, 4]),
        (9, {}, [8]),  # too few for two ranks
        (12, {"use_dynamic_batch_size": False, "micro_batch_size": 2}, [8]),
    ],
)
def test_miles_trains_a_part_step(count, flags, sizes):
    found = slime_schedule([5] * count, batch=8, allow_partial_train_step=True, **flags)
    assert sorted(itertools.chain(*found[0])) == list(range(sum(sizes)))
    assert (len(found[2]), found[3]) == (len(sizes), sizes)


def tensor_dict(lengths, nested):
    rows = [torch.arange(length) + 1000 * index for index, length in enumerate(lengths)]
    fields = {
        "row": torch.arange(len(rows)),
        "name": NonTensorStack(*map(str, range(len(rows)))),
        "temperature": NonTensorData(0.7),
    }
    if nested:
        fields["input_ids"] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        offsets = fields["input_ids"].offsets()
        stacked = torch.cat(rows).expand(3, -1)
        fields["positions"] = torch.nested.nested_tensor_from_jagged(stacked, offsets, jagged_dim=2)
    else:
        fields["input_ids"] = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        fields["attention_mask"] = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return TensorDict(fields, batch_size=len(rows))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("group", [1, 2])
def test_verl_micro_batches(nested, group):
    lengths = np.random.default_rng(0).integers(1, 51, 24).tolist()
    batch = tensor_dict(lengths, nested)
    batches, rows = verl.rearrange_micro_batches(
        batch, CAP, num_batches_divided_by=4, force_group_size=group
    )
    check_bins(rows, lengths)
    assert len(rows) == 8
    assert all(index // group * group in each for each in rows for index in each)
    costs = [Cost(24_576, 1)([lengths[i] for i in each]).sum() for each in rows]
    assert costs[:4] == sorted(costs[:4])
    assert costs[4:] == sorted(costs[4:], reverse=True)
    for micro, each in zip(batches, rows, strict=True):
        assert (micro["row"].tolist(), list(micro["name"])) == (each, list(map(str, each)))
        assert micro.get("temperature").tolist() in (0.7, [0.7] * len(each))
        if nested:
            assert [p.shape for p in micro["positions"].unbind()] == [(3, lengths[i]) for i in each]
            assert micro["input_ids"].to_padded_tensor(0).shape[1] == max(lengths[i] for i in each)
    outputs = [row for micro in batches for row in micro["input_ids"].unbind()]
    joined = (
        torch.nested.as_nested_tensor(outputs, layout=torch.jagged)
        if nested
        else torch.stack(outputs)
    )
    torch.testing.assert_close(
        verl.restore_dynamic_batch(joined, rows).unbind(), batch["input_ids"].unbind()
    )


def test_verl_keeps_the_cap_and_its_errors():
    batch = tensor_dict([6] * 5, nested=False)
    assert len(verl.rearrange_micro_batches(batch, 10)[1]) == 5
    assert len(verl.rearrange_micro_batches(batch, 99, min_num_micro_batch=3)[1]) == 3
    for cap, options, error in (
        (5, {}, AssertionError),
        (10, {"force_group_size": 2}, AssertionError),
        (10, {"force_group_size": 5}, ValueError),
        (10, {"min_num_micro_batch": 6}, ValueError),
    ):
        with pytest.raises(error):
            verl.rearrange_micro_batches(batch, cap, **options)


def test_verl_companions():
    assert verl.get_reverse_idx([2, 0, 3, 1]) == [1, 3, 0, 2]
    assert verl.get_reverse_idx(torch.tensor([2, 0, 1])).equal(torch.tensor([1, 2, 0]))
    assert verl.calculate_workload(torch.tensor([50_000], dtype=torch.int32)) == 3_728_800_000
    assert verl.get_group_balanced_partitions([9, 9, 8, 1, 2], "aabcd", 2) == [[0, 1, 3], [2, 4]]
    assert verl.log_seqlen_unbalance([4, 3, 2, 1], [[0, 3], [1, 2]], "n") == {
        "n/min": 3,
        "n/max": 7,
        "n/minmax_diff": 4,
        "n/balanced_min": 5,
        "n/balanced_max": 5,
        "n/mean": 5,
    }


@given(lengths_up_to(CAP), st.none() | st.integers(1, 6), st.integers(1, 3))
def test_areal_allocate(lengths, least, divisor):
    most = naive.round_up(max(len(textbook("first_fit_decreasing", lengths)), least or 0), divisor)
    try:
        groups = areal.get_allocate_fn()(lengths, CAP, least, divisor)
    except RuntimeError:
        assert most > len(lengths)
        return
    check_bins(groups, lengths)
    assert (least or 1) <= len(groups) <= most
    assert len(groups) % divisor == 0


def test_areal_differencing():
    allocate, values = areal.get_allocate_fn("kk"), [8, 7, 6, 5, 4, 2]
    assert allocate(values, 10**12, 2) in ([[0, 2, 5], [1, 3, 4]], [[1, 3, 4], [0, 2, 5]])
    assert allocate([9, 1, 1, 1], 99, 2, equal_size=True)[0] in ([0, 1], [0, 2], [0, 3])
    assert len(allocate([6] * 5, 10, None)) == 5  # the total calls for three
    with pytest.raises(RuntimeError, match="divisible"):
        allocate(values, 99, 4, equal_size=True)
    with pytest.raises(ValueError, match="Unknown packing algorithm"):
        areal.get_allocate_fn("best")


@given(lengths_up_to(1000), st.integers(1, 5))
def test_areal_equal_groups_beat_the_greedy_rule(lengths, k):
    lengths = (lengths * k)[: naive.round_up(len(lengths), k)]
    greedy = [[] for _ in range(k)]
    for length in sorted(lengths, reverse=True):
        min((each for each in greedy if len(each) < len(lengths) // k), key=sum).append(length)
    groups = areal.balanced_greedy_partition(lengths, k)
    assert {len(each) for each in groups} == {len(lengths) // k}
    assert max(sum(lengths[i] for i in each) for each in groups) <= max(map(sum, greedy))


def test_areal_errors():
    assert areal.ffd_allocate([3, 4], float("inf"), None) == [[0, 1]]
    for values in ([11], []):
        with pytest.raises(RuntimeError):
            areal.ffd_allocate(values, 10, 1)
    for k in (2, 4):
        with pytest.raises(ValueError, match="must be"):
            areal.balanced_greedy_partition([1, 2, 3], k)


@given(
    lengths_up_to(CAP),
    st.sampled_from(nemo_rl.PackingAlgorithm),
    st.integers(0, 5),
    st.integers(1, 3),
)
def test_nemo_counts(lengths, algorithm, least, multiple):
    random.seed(0)
    count = naive.round_up(
        max(len(nemo_rl.get_packer(algorithm, CAP).pack(lengths)), least), multiple
    )
    packer = nemo_rl.get_packer(algorithm.name, CAP, False, least, multiple)
    random.seed(0)
    if count > len(lengths):
        with pytest.raises(ValueError, match="Cannot create"):
            packer.pack(lengths)
        return
    bins = packer.pack(lengths)
    check_bins(bins, lengths)
    assert len(bins) == count
    if algorithm.value == "concatenative":
        assert list(itertools.chain(*bins)) == list(range(len(lengths)))


@given(lengths_up_to(CAP))
def test_nemo_names_are_true(lengths):
    for theirs, ours in (("concatenative", "next_fit"), ("first_fit_decreasing",) * 2):
        assert nemo_rl.get_packer(theirs, CAP).pack(lengths) == textbook(ours, lengths)
    order = list(range(len(lengths)))
    random.Random(1).shuffle(order)
    random.seed(1)
    expected = [
        [order[at] for at in each] for each in textbook("first_fit", [lengths[i] for i in order])
    ]
    assert nemo_rl.get_packer("first_fit_shuffle", CAP).pack(lengths) == expected


def test_nemo_modified_first_fit_pairs_small_items():
    lengths = [60, 55, 45, 30, 20, 18, 5]
    bins = nemo_rl.get_packer("modified_first_fit_decreasing", CAP).pack(lengths)
    assert [[lengths[i] for i in each] for each in bins] == [[60, 18, 20], [55, 45], [30, 5]]


def test_nemo_metrics_and_errors():
    packer = nemo_rl.get_packer("concatenative", 10, collect_metrics=True)
    assert packer.compute_metrics([6, 6], packer.pack([6, 6]))["average_utilization"] == 0.6
    packer.pack([9])
    totals = packer.get_aggregated_metrics()
    assert (totals["total_bins"], totals["average_utilization"], totals["max_utilization"]) == (
        3,
        0.7,
        0.9,
    )
    packer.metrics.update([9], [[0]], 10, packing_time=2)
    assert packer.get_aggregated_metrics()["average_packing_time"] == 2
    packer.reset_metrics()
    assert packer.get_aggregated_metrics() == {}
    for algorithm in nemo_rl.PackingAlgorithm:
        with pytest.raises(ValueError, match="item 2 has length 11"):
            nemo_rl.get_packer(algorithm, 10).pack([1, 2, 11])
    with pytest.raises(ValueError, match="Unknown packing algorithm"):
        nemo_rl.get_packer("best", 10)


def test_areal_keeps_counts_equal_under_a_loose_cap():
    assert list(map(len, areal.ffd_allocate([8000] + [500] * 15, 10**12, 2))) == [8, 8]


@pytest.mark.parametrize("seed", range(20))
def test_areal_can_divide_each_group_again(seed):
    """Over ranks, then into four updates, then into two micro-batches for each of two stages."""
    groups = [np.random.default_rng(seed).lognormal(7, 1.2, 64).astype(int).clip(1, 30_000)]
    for capacity, parts in ((10**12, 4), (10**12, 4), (32_768, 4)):
        groups = [own[each] for own in groups for each in areal.ffd_allocate(own, capacity, parts)]
    assert list(map(len, groups)) == [1] * 64


def test_openrlhf_rounds_the_count_down_to_its_actors():
    def split(lengths, actors):
        count = openrlhf.get_minimum_num_micro_batch_size(lengths, 10, 1, 1) // actors * actors
        parts = openrlhf.get_capped_partitions(lengths, max(count, actors), 10, multiple_of=actors)
        assert sorted(i for part in parts for i in part) == list(range(len(lengths)))
        return sorted(sum(lengths[i] for i in part) for part in parts)

    assert split([6] * 5 + [1], 2) == [1] + [6] * 5
    with pytest.raises(InfeasibleError, match=r"5 samples are too few .* raise the cap"):
        split([6] * 5, 2)
    assert len(openrlhf.get_capped_partitions([6] * 5, 4, 12, multiple_of=2)) == 4
