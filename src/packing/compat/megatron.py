"""Megatron-LM's `DefaultDynamicCPScheduler`, which verl and ms-swift use too.

It keeps the cap after each sample's padding, which the original does not count.
"""

from collections.abc import Iterable
from typing import Any

from packing import Cost, context_schedule

__all__ = ["DefaultDynamicCPScheduler"]

_COST = Cost(24576, 1)  # of a model of width 4,096
_COMMUNICATION = 1024


class DefaultDynamicCPScheduler:
    """Gives each micro-batch a group of the `dp_size * cp_size` ranks.

    Args:
        align, cost, communication: ours, as in `context_schedule`.

    >>> scheduler = DefaultDynamicCPScheduler(8, 2, 2, None)
    >>> scheduler.get_groups_and_subsamples([(10, 16), (11, 8), (12, 8)])
    [[[10], [10], [11], [12]]]
    """

    def __init__(
        self,
        max_seqlen_per_dp_cp_rank: int,
        cp_size: int,
        dp_size: int,
        microbatch_group_size_per_vp_stage: int | None,
        max_num_seqs: int | None = None,
        min_cp_size: int = 1,
        *,
        align: int = 1,
        cost: Cost = _COST,
        communication: float = _COMMUNICATION,
    ) -> None:
        self.max_seqlen_per_dp_cp_rank = self.max_seq_len_per_rank = max_seqlen_per_dp_cp_rank
        self.max_seq_len_all_ranks = max_seqlen_per_dp_cp_rank * cp_size
        self.cp_size, self.dp_size, self.total_hdp_gpus = cp_size, dp_size, cp_size * dp_size
        self.microbatch_group_size_per_vp_stage = microbatch_group_size_per_vp_stage
        self.max_num_seqs, self.min_cp_size = max_num_seqs, min_cp_size
        self.is_dynamic_cp = True
        self._ours = {"align": align, "cost": cost, "communication": communication}

    def get_groups_and_subsamples(
        self, sample_id_seqlens: Iterable[tuple[Any, int]]
    ) -> list[list[list[Any]]]:
        """The ids by [slot][rank]. This also works as a method of Megatron's own class."""
        pairs = list(sample_id_seqlens)
        ours: dict[str, Any] = getattr(
            self, "_ours", {"cost": _COST, "communication": _COMMUNICATION}
        )
        plan = context_schedule(
            [int(length) for _, length in pairs],
            self.max_seqlen_per_dp_cp_rank,
            ranks=self.total_hdp_gpus,
            min_cp=self.min_cp_size,
            multiple_of=self.microbatch_group_size_per_vp_stage or 1,
            min_microbatches=0,
            max_items=self.max_num_seqs,
            **ours,
        )
        return [
            [[pairs[item][0] for item in items] for items in slot]
            for slot in zip(*plan.tolist(), strict=True)
        ]
