"""What slime's and miles' arguments say about shared prefixes.

The schedule is made in the rollout manager, and the model runs in the training workers. Both read
the same arguments here, and so agree on whether micro-batches may count a shared prefix once.
"""

from typing import Any

INIT_PATH = "packing.slime.init"
# Each gives the model something for every token of every sample, or reads such values.
_BY_SAMPLE = (
    "allgather_cp",
    "dumper_enable",
    "enable_mtp_training",
    "enable_witness",
    "multi_lora",
    "true_on_policy_mode",
    "use_indexer_replay",
    "use_rollout_indexer_replay",
    "use_rollout_routing_replay",
    "use_routing_replay",
)
_PARTS_OF_THE_LOSS = ("custom_tis_function_path", "custom_pg_loss_reducer_function_path")


def why_not_shared(args: Any) -> str | None:
    if getattr(args, "context_parallel_size", 1) > 1:
        return "context parallelism gives each rank a part of every sample"
    if getattr(args, "qkv_format", "thd") != "thd":
        return "its batches are padded"
    flag = next((name for name in _BY_SAMPLE if getattr(args, name, None)), None)
    return flag and f"--{flag.replace('_', '-')} needs every token of every sample"


def has_own_loss(args: Any) -> bool:
    """A user's loss may read the prompts' logits, so it gets them all."""
    is_custom = getattr(args, "loss_type", None) == "custom_loss"
    return is_custom or any(getattr(args, name, None) for name in _PARTS_OF_THE_LOSS)


def has_our_init(args: Any) -> bool:
    return getattr(args, "custom_megatron_init_path", None) == INIT_PATH


def plans_by_tree(args: Any) -> bool:
    is_possible = not why_not_shared(args) and not has_own_loss(args)
    return bool(has_our_init(args) and args.use_dynamic_batch_size and is_possible)
