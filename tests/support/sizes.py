"""Shrinks any model's default config, and keeps each of its kinds of layer."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from tests.support.architectures import SMALL

_NAMES = {
    1: "n_group topk_group n_groups mamba_n_groups mamba_ngroups num_nextn_predict_layers",
    2: """n_layer n_layers num_layers decoder_layers encoder_layers depth num_blocks moe_k
        linear_num_key_heads num_kv_heads num_query_groups swa_num_key_value_heads zero_expert_num
        moe_topk num_experts_per_token top_k_experts n_recurrent_layers""",
    4: """n_head n_heads num_heads decoder_attention_heads encoder_attention_heads rotary_dim
        linear_num_value_heads linear_num_heads swa_num_attention_heads moe_num_experts
        index_n_heads index_topk""",
    5: "sliding_window_size attention_window_size attention_chunk_size floor_scale window_size",
    8: """linear_key_head_dim linear_value_head_dim linear_head_dim mamba_n_heads mamba_d_head
        mamba_d_state mamba_num_heads mamba_head_dim mamba_headdim ssm_state_size state_size
        mamba_chunk_size chunk_size swa_head_dim global_head_dim kv_channels mamba_dt_rank
        time_step_rank index_head_dim indexer_head_dim hc_lowrank o_lora_rank indexer_budget
        laurel_rank rel_extent log_scaling_n_floor adapter_rank""",
    32: """n_embd d_model encoder_ffn_dim decoder_ffn_dim ffn_hidden_size intermediate_size_mlp
        shared_intermediate_size shared_experts_intermediate_size dense_intermediate_size dff
        first_dense_intermediate_size mlp_only_intermediate_size expert_ffn_hidden_size lru_width
        moe_shared_expert_intermediate_size embedding_size input_embedding_size out_hidden_size
        output_embedding_size router_hidden_size attention_hidden_size emb_dim d_inner mlp_dim
        nemo_conv_channels ext_pw_out_channel depthwise_separable_out_channel block_multiple_of""",
    50: "unpadded_vocab_size decoder_vocab_size",
    64: "mamba_d_ssm",
}
_SIZES = {**SMALL, **{name: size for size, names in _NAMES.items() for name in names.split()}}
_LAYERS = ("layer_types", "layers_block_type")
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_LFM = {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_hidden_layers": 2}
_CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "kolibri1_1": {"head_dim": 32, "index_head_dim": 32, "index_num_heads": 1},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        "n_input_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 4,
        "layer_types": None,
    },
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "longcat_flash": {"head_dim": 8, "num_layers": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _LFM,
    "lfm2_moe": _LFM,
    "mamba2": {"num_heads": 8},
    "zamba2": {name: ["linear_attention", "hybrid"] for name in _LAYERS}
    | {"num_hidden_layers": 2, "head_dim": 16, "attention_hidden_size": 64, "mamba_headdim": 8},
}


def _settings(config):
    known = config.to_dict()
    known |= {alias: known.get(name) for alias, name in config.attribute_map.items()}
    settings = {k: v for k, v in _SIZES.items() if type(known.get(k)) in (int, float)}
    settings |= {k: _SIZES[k] for k in ("num_key_value_heads", "head_dim") if k in known}
    if known.get("kv_lora_rank"):  # latent attention
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    count = getattr(config, "num_hidden_layers", None)
    by_layer = {k: v for k, v in known.items() if isinstance(v, list) and len(v) == count}
    if by_layer:
        kinds = [repr(each) for each in zip(*by_layer.values(), strict=True)]
        kept = sorted({0, 1, *map(kinds.index, kinds)})[:5]
        settings |= {name: [each[at] for at in kept] for name, each in by_layer.items()}
        settings |= {k: len(kept) for k in ("num_hidden_layers", "num_layers") if k in settings}
    if isinstance(known.get("intermediate_size"), list):
        settings["intermediate_size"] = 32
    if known.get("is_decoder") is False:
        settings["is_decoder"] = True
    for name, each in vars(config).items():
        if isinstance(each, PreTrainedConfig):
            settings[name] = {"model_type": each.model_type, **_settings(each)}
    return settings | _CHANGES.get(config.model_type, {})


def tiny(name, kind=AutoModelForCausalLM, **changes):
    settings = _settings(AutoConfig.for_model(name))
    for key, value in changes.items():
        settings[key] = settings[key] | value if isinstance(settings.get(key), dict) else value
    torch.manual_seed(0)
    return kind.from_config(AutoConfig.for_model(name, **settings))
