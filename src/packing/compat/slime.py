"""For slime and miles: `slime.utils.dp_schedule`, `.seqlen_balancing` and `.data`."""

import itertools
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from packing import Cost, InfeasibleError, PackingError, PrefixTree, first_fit, pack, schedule
from packing._core.types import Numbers
from packing.compat._shared import (
    IndexLists,
    as_capacity,
    balance,
    get_capped_partitions,
    get_reverse_idx,
    get_seqlen_balanced_partitions,
    insist,
)
from packing.compat._sharing import INIT_PATH, has_our_init, plans_by_tree

__all__ = [
    "build_dp_schedule",
    "expand_bins_by_splitting",
    "first_fit_pack",
    "get_capped_partitions",
    "get_minimum_num_micro_batch_size",
    "get_reverse_idx",
    "get_seqlen_balanced_partitions",
]

# A transformers config's names for Megatron's arguments.
_DIMENSIONS = {
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_query_groups",
    "head_dim": "kv_channels",
    "intermediate_size": "ffn_hidden_size",
    "vocab_size": "vocab_size",
    "num_experts": "num_experts",
    "num_experts_per_tok": "moe_router_topk",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
}
_LATENT_DIMENSIONS = {
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "v_head_dim": "v_head_dim",
}


def get_minimum_num_micro_batch_size(
    total_lengths: Numbers, max_tokens_per_gpu: int, *, algorithm: str = "first_fit"
) -> int:
    """First-fit's count, as in the original.

    Another `algorithm` can give a lower one. Split by that only with `get_capped_partitions`: a
    split that knows no cap overflows more often when it has fewer parts.
    """
    capacity = as_capacity(max_tokens_per_gpu)
    return len(pack(total_lengths, capacity, algorithm=algorithm, oversize="alone"))


def first_fit_pack(total_lengths: Numbers, max_tokens_per_bin: int) -> IndexLists:
    """First-fit, with an oversize sample alone."""
    return first_fit(total_lengths, as_capacity(max_tokens_per_bin), oversize="alone").tolist()


def expand_bins_by_splitting(bins: IndexLists, target_count: int, lengths: Sequence[int]) -> None:
    """Halve the fullest bins, in place, until there are `target_count` or each has one sample."""
    while len(bins) < target_count and (shared := [each for each in bins if len(each) > 1]):
        fullest = max(shared, key=lambda each: sum(lengths[index] for index in each))
        halves = balance([lengths[index] for index in fullest], 2, equal_size=False)
        fullest[:], other = ([fullest[at] for at in half] for half in halves)
        bins.append(other)


def build_dp_schedule(
    args: Any,
    train_parallel_config: Mapping[str, Any],
    total_lengths: Sequence[int],
    *,
    global_batch_size: int,
    rollout_indices: Sequence[Hashable],
    tokens: Sequence[Numbers] | None = None,
) -> tuple[IndexLists, list[IndexLists], list[int], list[int]]:
    """Each rank's samples and micro-batches, and each step's count of those and of rollouts.

    With the samples' `tokens`, and `packing.slime.init` in the workers, a dynamic micro-batch
    counts each shared prefix once.
    """
    config = train_parallel_config
    if tokens is not None and not _follows_the_tree(args, config, total_lengths, tokens):
        tokens = None
    ranks = config["dp_size"]
    multiple = config["microbatch_group_size_per_vp_stage"] if (config["vpp_size"] or 1) > 1 else 1
    rollouts: dict[Hashable, list[int]] = {}
    for index, rollout in enumerate(rollout_indices):
        rollouts.setdefault(rollout, []).append(index)
    groups = list(rollouts.values())
    steps = len(groups) // global_batch_size
    insist(steps, f"num_rollouts ({len(groups)}) < global_batch_size ({global_batch_size})")
    sizes = [global_batch_size] * steps
    # miles can train the trailing rollouts as a smaller step, if every rank gets a sample.
    rest = groups[sum(sizes) :]
    is_wanted = getattr(args, "allow_partial_train_step", False) and args.use_dynamic_batch_size
    if is_wanted and sum(map(len, rest)) >= ranks:
        sizes.append(len(rest))

    partitions: IndexLists = [[] for _ in range(ranks)]
    micro_batches: list[IndexLists] = [[] for _ in range(ranks)]
    counts = []
    for step in range(len(sizes)):
        first = step * global_batch_size
        samples = list(itertools.chain.from_iterable(groups[first : first + global_batch_size]))
        lengths = [total_lengths[index] for index in samples]
        if args.use_dynamic_batch_size:
            tree = None if tokens is None else PrefixTree([tokens[index] for index in samples])
            plan = _dynamic_plan(args, lengths, tree, config["cp_size"], ranks, multiple)
        else:
            plan = _static_plan(args, lengths, ranks, multiple)
        counts.append(len(plan[0]))
        for own, positions, batches in zip(partitions, micro_batches, plan, strict=True):
            for batch in batches:
                positions.append(list(range(len(own), len(own) + len(batch))))
                own.extend(samples[at] for at in batch)
    return partitions, micro_batches, counts, sizes


def _follows_the_tree(
    args: Any, config: Mapping[str, Any], lengths: Sequence[int], tokens: Sequence[Any]
) -> bool:
    if list(map(len, tokens)) != list(lengths):
        raise PackingError('tokens do not have the total_lengths; pass data["tokens"]')
    if not has_our_init(args):
        warnings.warn(
            "the workers will not share prefixes, so the micro-batches count every token. To get "
            f"the gain, add --custom-megatron-init-path {INIT_PATH}",
            stacklevel=3,
        )
    return config["cp_size"] == 1 and plans_by_tree(args)


def _dynamic_plan(
    args: Any, lengths: list[int], tree: PrefixTree | None, cp: int, ranks: int, multiple: int
) -> list[IndexLists]:
    insist(args.max_tokens_per_gpu is not None, "dynamic batches need max_tokens_per_gpu")
    weighed = args.balance_data or getattr(args, "balance_by_flops", False)
    try:
        return schedule(
            lengths if tree is None else tree,
            as_capacity(args.max_tokens_per_gpu * cp),
            ranks=ranks,
            multiple_of=multiple,
            cost=_flops(args) if weighed else None,
            oversize="alone",
        ).tolist()
    except InfeasibleError as error:
        raise AssertionError(
            f"a step's {len(lengths)} samples cannot give {ranks} ranks the same number of "
            f"micro-batches, in a multiple of {multiple}; raise global_batch_size"
        ) from error


def _static_plan(args: Any, lengths: list[int], ranks: int, multiple: int) -> list[IndexLists]:
    size = getattr(args, "micro_batch_size", None) or 0
    insist(size, "static batches need micro_batch_size")
    runs = [list(range(at, min(at + size, len(lengths)))) for at in range(0, len(lengths), size)]
    insist(
        len(runs) % (ranks * multiple) == 0,
        f"a step's {len(runs)} micro-batches of {size} are not a multiple of {ranks * multiple}",
    )
    if not args.balance_data:
        return [runs[rank::ranks] for rank in range(ranks)]
    costs = np.add.reduceat(_flops(args)(lengths), np.arange(0, len(lengths), size))
    # Costliest first on every rank, so that like meets like.
    shares = (sorted(share, key=lambda run: -costs[run]) for share in balance(costs, ranks, True))
    return [[runs[run] for run in share] for share in shares]


def _flops(args: Any) -> Cost:
    latent = _LATENT_DIMENSIONS if getattr(args, "multi_latent_attention", False) else {}
    config = {ours: getattr(args, name, None) for ours, name in {**_DIMENSIONS, **latent}.items()}
    pattern = getattr(args, "moe_layer_freq", None) or 1
    config["mlp_only_layers"] = [
        layer
        for layer in range(config["num_hidden_layers"] or 0)
        if (not pattern[layer] if isinstance(pattern, list) else layer % pattern)
    ]
    return Cost.from_config(config)
