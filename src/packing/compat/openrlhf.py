"""For OpenRLHF: `openrlhf.utils.seqlen_balancing`."""

from packing._core.types import Numbers
from packing.compat import slime
from packing.compat._shared import (
    ceildiv,
    get_capped_partitions,
    get_reverse_idx,
    get_seqlen_balanced_partitions,
    log_seqlen_unbalance,
)

__all__ = [
    "ceildiv",
    "get_capped_partitions",
    "get_minimum_num_micro_batch_size",
    "get_reverse_idx",
    "get_seqlen_balanced_partitions",
    "log_seqlen_unbalance",
]


def get_minimum_num_micro_batch_size(
    total_lengths: Numbers,
    max_tokens_per_gpu: int,
    ring_attn_size: int,
    ds_tensor_parallel_size: int,
    *,
    algorithm: str = "first_fit",
) -> int:
    """First-fit's count, as in the original. The cap is the product of the three numbers.

    Split by another `algorithm`'s lower count only with `get_capped_partitions`.
    """
    capacity = max_tokens_per_gpu * ring_attn_size * ds_tensor_parallel_size
    return slime.get_minimum_num_micro_batch_size(total_lengths, capacity, algorithm=algorithm)
