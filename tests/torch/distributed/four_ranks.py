"""Context parallelism, and two faults at once. `test_distributed.py` starts four gloo ranks."""

import pytest
import torch
import torch.distributed as dist

from packing import Cost, PackingError, context_schedule, schedule
from packing.torch import check_agreement, gather

LENGTHS = [61, 30, 19, 13, 11, 7, 7, 5, 3, 2, 1]


def attend(queries, keys_and_values, allowed):
    keys, values = keys_and_values.chunk(2, dim=-1)
    return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, allowed)


@torch.no_grad()
def main():
    rank = dist.get_rank()
    torch.manual_seed(0)
    to_query, to_key_and_value = torch.nn.Linear(8, 8), torch.nn.Linear(8, 16)
    samples = [torch.randn(length, 8) for length in LENGTHS]
    whole = [
        attend(to_query(x), to_key_and_value(x), torch.ones(len(x), len(x)).tril() > 0)
        for x in samples
    ]
    spans = [range(first, first + size) for size in (1, 2, 4) for first in range(0, 4, size)]
    groups = {span: dist.new_group(list(span)) for span in spans}

    plan = context_schedule(LENGTHS, 18, ranks=4, cost=Cost(20, 1), communication=20)
    check_agreement(plan)
    assert set(plan.cp_sizes.ravel()) == {1, 2, 4}
    compared = torch.tensor(0)
    for slot, items in enumerate(plan[rank]):
        row, span = plan.layout(rank, slot), plan.group(rank, slot)
        inputs, expected = torch.zeros(2, len(row.seq_idx), 8)
        inputs[row.token_indices] = torch.cat([samples[item] for item in items])
        expected[row.token_indices] = torch.cat([whole[item] for item in items])
        shards = [torch.from_numpy(row.cp_indices(place)) for place in range(len(span))]
        own, theirs = shards[plan.cp_ranks[rank, slot]], torch.cat(shards)

        gathered = [torch.empty(len(own), 16) for _ in span]
        dist.all_gather(gathered, to_key_and_value(inputs[own]), groups[span])
        sequences = torch.from_numpy(row.seq_idx)
        allowed = (sequences[own, None] == sequences[theirs]) & (own[:, None] >= theirs)
        output = attend(to_query(inputs[own]), torch.cat(gathered), allowed)

        real = torch.isin(own, torch.from_numpy(row.token_indices))
        torch.testing.assert_close(output[real], expected[own][real])
        compared += real.sum()
    dist.all_reduce(compared)
    assert compared == plan.total_tokens == sum(LENGTHS)
    print("passed", flush=True)


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


def two_faults_leave_no_rank_waiting():
    """Rank 2 cannot pickle its result, in the exchange that brings rank 0 an unreadable one."""
    result = [0, Unreadable(), lambda: 0, 0][dist.get_rank()]
    with pytest.raises(PackingError, match="rank 2 failed"):
        gather([result], schedule([1] * 4, 1, ranks=4))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    two_faults_leave_no_rank_waiting()
    main()
    dist.destroy_process_group()
