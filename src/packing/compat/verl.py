"""For verl: `verl.utils.seqlen_balancing`. Needs the extra `torch`."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from packing import Cost, fewest_bins, partition
from packing._core.inputs import flag
from packing._extras import needs_extra
from packing._private_names import require
from packing.compat._shared import (
    IndexLists,
    as_capacity,
    ceildiv,
    get_reverse_idx,
    get_seqlen_balanced_partitions,
    insist,
    log_seqlen_unbalance,
    roundup_divisible,
)

with needs_extra("torch", "packing.compat.verl"):
    import torch
    import torch.distributed as dist

    from packing.torch._distributed.exchange import Ranks

__all__ = [
    "calculate_workload",
    "ceildiv",
    "get_group_balanced_partitions",
    "get_reverse_idx",
    "get_seqlen_balanced_partitions",
    "log_seqlen_unbalance",
    "prepare_dynamic_batch",
    "rearrange_micro_batches",
    "restore_dynamic_batch",
    "roundup_divisible",
]

_WORKLOAD = Cost(24_576, 1)


def calculate_workload(seqlen_list: Any) -> Any:
    """verl's cost model. Narrow integer tensors are widened, as their squares would wrap."""
    if torch.is_tensor(seqlen_list) and not seqlen_list.is_floating_point():
        seqlen_list = seqlen_list.long()
    return (_WORKLOAD.linear + seqlen_list) * seqlen_list


def rearrange_micro_batches(
    batch: Any,
    max_token_len: int,
    dp_group: Any = None,
    num_batches_divided_by: int | None = None,
    same_micro_num_in_dp: bool = True,
    min_num_micro_batch: int | None = None,
    use_dynamic_bsz_balance: bool = True,
    force_group_size: int = 1,
) -> tuple[list[Any], IndexLists]:
    """Split a TensorDict into the fewest balanced micro-batches under the cap, with their rows."""
    same_micro_num_in_dp = flag(same_micro_num_in_dp, "same_micro_num_in_dp")
    use_dynamic_bsz_balance = flag(use_dynamic_bsz_balance, "use_dynamic_bsz_balance")
    if batch["input_ids"].is_nested:
        lengths = batch["input_ids"].offsets().diff().tolist()
        width = max(lengths, default=0)
    else:
        lengths = batch["attention_mask"].sum(dim=1, dtype=torch.int64).tolist()
        width = batch["attention_mask"].shape[-1]
    insist(width <= max_token_len, f"max_token_len is {max_token_len}, but rows are {width} long")
    groups, extra = divmod(len(lengths), force_group_size)
    insist(not extra, f"{len(lengths)} rows do not divide by force_group_size {force_group_size}")

    capacity = as_capacity(max_token_len)
    options: dict[str, Any] = {"oversize": "alone"}
    if force_group_size > 1:
        options["together"] = np.arange(len(lengths)) // force_group_size
    count = max(len(fewest_bins(lengths, capacity, **options)), min_num_micro_batch or 0)
    longest = int(np.reshape(lengths, (groups, force_group_size)).sum(axis=1).max(initial=0))
    if same_micro_num_in_dp and dp_group is not None and dist.is_initialized():
        # Ranks must refuse together, or the others would wait for ever.
        shares = Ranks.of(dp_group).gather((count, groups, longest))
        counts, supplies, totals = zip(*shares, strict=True)
        count, groups, longest = max(counts), min(supplies), max(totals)
    count = roundup_divisible(count, num_batches_divided_by or 1)
    if longest > max_token_len:
        raise ValueError(
            f"a forced group has {longest} tokens, but max_token_len is {max_token_len}; raise it"
        )
    if count > groups:
        raise ValueError(
            f"{groups} samples or groups cannot fill {count} micro-batches; raise max_token_len or "
            "the batch size, or lower num_batches_divided_by or min_num_micro_batch"
        )
    if not count:
        return [], []

    parts = partition(lengths, count, capacity=capacity, cost=_WORKLOAD, **options)
    rows = parts.tolist()
    if use_dynamic_bsz_balance:
        # Light ones at both ends shorten a pipeline's warm-up and cool-down.
        heaviest_first = [rows[b] for b in np.argsort(parts.costs, kind="stable")[::-1]]
        rows = [*reversed(heaviest_first[::2]), *heaviest_first[1::2]]
    return _select(batch, rows), rows


def _select(batch: Any, rows: IndexLists) -> list[Any]:
    """One TensorDict for each list of rows."""
    indices = [torch.tensor(each) for each in rows]
    columns = {}
    for key, value in batch.items():
        if torch.is_tensor(value) and value.is_nested:
            columns[key] = _select_nested(value, rows)
        else:
            columns[key] = [value[each] if value.shape else value for each in indices]
    return [
        type(batch)({key: column[b] for key, column in columns.items()}, batch_size=len(each))
        for b, each in enumerate(rows)
    ]


def _select_nested(value: Any, rows: IndexLists) -> list[torch.Tensor]:
    require("nested tensors")
    samples = value.unbind()
    ragged = getattr(value, "_ragged_idx", 1)
    selected = []
    for each in rows:
        chosen = [samples[row] for row in each]
        lengths = [sample.shape[ragged - 1] for sample in chosen]
        selected.append(
            torch.nested.nested_tensor_from_jagged(
                torch.cat(chosen, ragged - 1),
                torch.tensor([0, *itertools.accumulate(lengths)], device=value.device),
                jagged_dim=ragged,
                # Without these, `to_padded_tensor` pads to the sum of the lengths.
                min_seqlen=min(lengths),
                max_seqlen=max(lengths),
            )
        )
    return selected


def prepare_dynamic_batch(
    data: Any,
    max_token_len: int,
    dp_group: Any = None,
    num_batches_divided_by: int | None = None,
    same_micro_num_in_dp: bool = True,
    min_num_micro_batch: int | None = None,
    use_dynamic_bsz_balance: bool = True,
) -> tuple[list[Any], IndexLists]:
    """`rearrange_micro_batches` for a `DataProto`."""
    batches, rows = rearrange_micro_batches(
        data.batch,
        max_token_len,
        dp_group,
        num_batches_divided_by,
        same_micro_num_in_dp,
        min_num_micro_batch,
        use_dynamic_bsz_balance,
    )
    return [
        type(data).from_dict(
            dict(batch),
            {key: column[each] for key, column in data.non_tensor_batch.items()},
            meta_info=copy.deepcopy(data.meta_info),
        )
        for batch, each in zip(batches, rows, strict=True)
    ], rows


def restore_dynamic_batch(data: torch.Tensor, batch_idx_list: IndexLists) -> torch.Tensor:
    """The joined results of the micro-batches, back in the batch's order."""
    order = get_reverse_idx(list(itertools.chain.from_iterable(batch_idx_list)))
    insist(len(order) == data.shape[0], f"{data.shape[0]} results for {len(order)} rows")
    return _select_nested(data, [order])[0] if data.is_nested else data[order]


def get_group_balanced_partitions(
    seqlen_list: Sequence[int], uid_list: Sequence[Any], k_partitions: int
) -> IndexLists:
    """Partitions of equal workload, each with the same number of runs of equal uids."""
    insist(len(seqlen_list) == len(uid_list), "give one uid for each length")
    runs = [list(run) for _, run in itertools.groupby(range(len(uid_list)), uid_list.__getitem__)]
    costs = _WORKLOAD(seqlen_list)
    shares = get_seqlen_balanced_partitions([costs[run].sum() for run in runs], k_partitions, True)
    return [[index for run in share for index in runs[run]] for share in shares]
