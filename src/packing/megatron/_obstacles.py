"""What keeps a model or a call from sharing, as far as that shows without running it."""

from typing import Any

import numpy as np

from packing.torch._model.core.warning import Obstacle

# The settings that must be off. A made-up short row would not show what most of them do.
_NOT_SHARED = {
    "multi_latent_attention": "latent attention builds its own rotary table",
    "experimental_attention_variant": "it has an experimental kind of attention",
    "window_size": "its attention has a window",
    "attn_logit_softcapping": "its attention has a soft cap",
    "qk_clip": "it clips by its attention's largest logit",
    "log_max_attention_logit": "it logs its attention's largest logit",
    "mtp_num_layers": "multi-token prediction shifts the whole row",
    "hidden_dropout": "dropout draws for each sample",
    "attention_dropout": "dropout draws for each sample",
    "fp8": "FP8 scales depend on the row",
    "fp4": "FP4 scales depend on the row",
    "tp_comm_overlap": "overlapped messages have one fixed size",
    "defer_embedding_wgrad_compute": "its head's gradient is deferred",
    "overlap_moe_expert_parallel_comm": "its schedule goes around the model's forward",
}
_NOT_SHARED_WITH_EXPERTS = {
    "moe_aux_loss_coeff": "its router's loss counts every token of every sample",
    "moe_z_loss_coeff": "its router's loss counts every token of every sample",
    "moe_router_enable_expert_bias": "its experts' bias counts every token of every sample",
    "moe_expert_capacity_factor": "its experts drop tokens",
    "moe_expert_rank_capacity_factor": "its experts drop tokens",
    "moe_enable_routing_replay": "it replays its routes",
}
_BY_TOKEN_ROUTING = {"none", "aux_loss", "seq_aux_loss", "global_aux_loss"}
# Those of `forward` that we know to be safe on a merged row.
_ARGUMENTS = {
    "input_ids",
    "position_ids",
    "labels",
    "loss_mask",
    "packed_seq_params",
    "runtime_gather_output",
}


def model_obstacle(model: Any) -> Obstacle | None:
    from megatron.core.models.gpt import GPTModel

    if not isinstance(model, GPTModel):
        return Obstacle(f"a {type(model).__name__} is no GPTModel")
    if type(model).forward is not GPTModel.forward:
        return Obstacle(f"{type(model).__name__} has a forward of its own")
    if model.position_embedding_type not in ("rope", "yarn", "none"):
        return Obstacle(f"its positions are {model.position_embedding_type}, and not rotary")
    for attention in filter(has_core_attention, model.modules()):
        for part in (attention, attention.core_attention):
            if not type(part).__module__.startswith("megatron.core."):
                return Obstacle(f"its {type(part).__name__} is not Megatron's own attention")
    return _config_obstacle(model.config)


def has_core_attention(module: Any) -> bool:
    return hasattr(module, "core_attention")


def _config_obstacle(config: Any) -> Obstacle | None:
    settings = _NOT_SHARED | (_NOT_SHARED_WITH_EXPERTS if config.num_moe_experts else {})
    for name, cause in settings.items():
        if np.any(getattr(config, name, None)):
            return Obstacle(cause, f"To get the gain, train without {name}")
    routing = set(np.ravel(config.moe_router_load_balancing_type))
    if config.num_moe_experts and not routing <= _BY_TOKEN_ROUTING:
        return Obstacle("its router balances the tokens of a row against each other")
    if config.context_parallel_size > 1:
        return Obstacle("context parallelism gives each rank a part of every sample")
    if config.pipeline_model_parallel_size > 1 and not config.variable_seq_lengths:
        return Obstacle(
            "its stages expect rows of one length", "To get the gain, set variable_seq_lengths"
        )
    if getattr(config, "softmax_type", "vanilla") != "vanilla":
        return Obstacle("its attention has sinks")
    if getattr(config, "cuda_graph_impl", "none") != "none":
        return Obstacle("CUDA graphs have one fixed size")
    return None


def call_obstacle(call: dict[str, Any]) -> Obstacle | None:
    params = call.get("packed_seq_params")
    ids = call.get("input_ids")
    if params is None or params.qkv_format != "thd":
        return Obstacle("they are no THD rows", "To get the gain, pass packed_seq_params")
    if ids is None or ids.shape[0] != 1:
        return Obstacle("their input_ids are not one row", "Give every stage the row's input_ids")
    if unknown := [name for name in call if name not in _ARGUMENTS and call[name] is not None]:
        return Obstacle(f"they have the argument {unknown[0]}")
    if getattr(params, "local_cp_size", None) is not None:
        return Obstacle("context parallelism gives each rank a part of every sample")
    edges = params.cu_seqlens_q
    others = params.cu_seqlens_kv, params.cu_seqlens_q_padded, params.cu_seqlens_kv_padded
    is_dense = all(other is None or other is edges or other.equal(edges) for other in others)
    if not is_dense or edges[-1] != ids.shape[1]:
        return Obstacle("they have padding that cu_seqlens_q does not count as a sample")
    return None
