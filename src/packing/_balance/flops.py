"""Counts a transformer's forward FLOPs from its config."""

from collections.abc import Mapping
from typing import Any

from packing._core.errors import PackingError
from packing._core.inputs import whole_number

# These have two feed-forward matrices. Nearly all later models have a third, the gate.
_UNGATED = {
    *("bert", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj"),
    *("mpt", "nemotron", "opt", "persimmon", "phi", "roberta", "starcoder2"),
}


class _Config:
    """A config object or dict, where one setting goes by several names."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._config = self.get("text_config") or config

    def get(self, *names: str) -> Any:
        for name in names:
            mapping = isinstance(self._config, Mapping)
            value = self._config.get(name) if mapping else getattr(self._config, name, None)
            if value is not None:
                return value
        return None

    def number(self, *names: str, default: int | None = None) -> int:
        value = self.get(*names)
        if value is None and default is None:
            raise PackingError(
                f"the config has no {names[0]}; pass a transformers config, or give "
                "Cost(linear, quadratic) directly"
            )
        return whole_number(default if value is None else value, f"the config's {names[0]}", 0)


def forward_flops(given: Any) -> tuple[int, int]:
    """The FLOPs for each token, and for each squared length."""
    config = _Config(given)
    hidden = config.number("hidden_size", "n_embd", "d_model")
    layers = config.number("num_hidden_layers", "n_layer", "n_layers")
    projections, scores = _attention(config, hidden)
    output = hidden * config.number("vocab_size", default=0)
    weights = layers * projections + _feed_forward(config, hidden, layers) + output
    kinds = config.get("layer_types") or ()
    attending = layers - sum(kind in ("linear_attention", "mamba", "conv") for kind in kinds)
    # A multiply-add is two FLOPs, and a causal mask leaves half of the pairs of tokens.
    return 2 * weights, attending * scores


def _attention(config: _Config, hidden: int) -> tuple[int, int]:
    """One layer's weights, and its multiply-adds for a pair of tokens."""
    heads = max(config.number("num_attention_heads", "n_head", "n_heads"), 1)
    if latent := config.number("kv_lora_rank", default=0):
        plain, rotary = config.number("qk_nope_head_dim"), config.number("qk_rope_head_dim")
        queries, values = heads * (plain + rotary), heads * config.number("v_head_dim")
        low_rank = config.number("q_lora_rank", default=0)
        weights = low_rank * (hidden + queries) if low_rank else hidden * queries
        weights += hidden * (latent + rotary) + latent * (heads * plain + values)
        return weights + values * hidden, queries + values
    width = config.number("head_dim", default=hidden // heads)
    shared = config.number("num_key_value_heads", default=1 if config.get("multi_query") else heads)
    return 2 * hidden * width * (heads + shared), 2 * heads * width


def _feed_forward(config: _Config, hidden: int, layers: int) -> int:
    """The weights that one token passes through, over all layers."""
    matrices = 2 if config.get("model_type") in _UNGATED else 3
    inner = config.number("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    dense = matrices * hidden * inner
    experts = config.number("num_local_experts", "num_experts", "n_routed_experts", default=0)
    if not experts:
        return layers * dense
    width = config.number("moe_intermediate_size", default=inner)
    active = config.number("num_experts_per_tok") + config.number("n_shared_experts", default=0)
    width = active * width + config.number("shared_expert_intermediate_size", default=0)
    step = max(config.number("decoder_sparse_step", default=1), 1)
    first = config.number("first_k_dense_replace", default=0)
    only_dense = config.get("mlp_only_layers") or ()
    sparse = sum((i + 1) % step == 0 and i not in only_dense for i in range(first, layers))
    return sparse * hidden * (matrices * width + experts) + (layers - sparse) * dense
