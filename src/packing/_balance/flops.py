"""Counts a transformer's forward FLOPs from its config."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from packing._core.errors import PackingError
from packing._core.inputs import show, whole_number

# These have two feed-forward matrices. Nearly all later models have a third, the gate.
_UNGATED = {
    *("bert", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj"),
    *("mpt", "nemotron", "opt", "persimmon", "phi", "roberta", "starcoder2"),
}
# The counts for these are within a tenth of the weights that a token uses.
_KNOWN = """
    bert bitnet bloom codegen cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 exaone4 falcon
    gemma gemma2 gemma3_text gemma4_text glm glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss
    gptj granite granitemoe llama llama4_text minimax_m2 ministral3 mistral mixtral mpt olmo
    olmo2 olmo3 olmoe opt persimmon phi phi3 phimoe qwen2 qwen2_5_omni_text qwen2_5_vl
    qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text
    qwen3_moe qwen3_next qwen3_vl_moe_text qwen3_vl_text roberta seed_oss smollm3 stablelm
    starcoder2
"""
_WINDOWED = ("sliding_attention", "chunked_attention")
_FULL_EVERY = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}
_NOT_ATTENDING = ("linear_attention", "mamba", "conv")
_MOST_LAYERS = 100_000


class _Config:
    """A config object or dict, where one setting goes by several names."""

    def __init__(self, config: Any) -> None:
        self._config = config
        for part in ("thinker_config", "text_config"):
            self._config = self.get(part) or self._config

    def get(self, *names: str) -> Any:
        for name in names:
            value = self._own(name)
            if value is not None:
                return value
        return None

    def _own(self, name: str) -> Any:
        if isinstance(self._config, Mapping):
            return self._config.get(name)
        # The stored value first: one that some layers override raises as an attribute.
        stored = getattr(self._config, "__dict__", {})
        return stored[name] if name in stored else getattr(self._config, name, None)

    def of_type(self, name: str, kind: Any, what: str) -> Any:
        value = self.get(name)
        if not (value is None or isinstance(value, kind)):
            raise PackingError(f"the config's {name} is {show(value)}; give {what}")
        return value

    def number(self, *names: str, default: int | None = None) -> int:
        value = self.get(*names)
        if value is None and default is None:
            raise PackingError(
                f"the config has no {names[0]}; pass a transformers config, or give "
                "Cost(linear, quadratic) directly"
            )
        return whole_number(default if value is None else value, f"the config's {names[0]}", 0)


def forward_flops(given: Any) -> dict[str, Any]:
    """`Cost`'s terms."""
    config = _Config(given)
    hidden = config.number("hidden_size", "n_embd", "d_model")
    layers = config.number("num_hidden_layers", "n_layer", "n_layers")
    whole_number(layers, "the config's num_hidden_layers", 0, _MOST_LAYERS)
    if (name := config.of_type("model_type", str, "a name")) and name not in _KNOWN.split():
        warnings.warn(
            f"the architecture {show(name)} is unknown, so it is counted as a plain transformer; "
            "Cost.fit takes measured times",
            stacklevel=3,
        )
    kinds = _layer_kinds(config, layers)[:layers]
    attending = layers - sum(kind in _NOT_ATTENDING for kind in kinds)
    projections, scores = _attention(config, hidden)
    weights = attending * projections + (layers - attending) * (
        _gated_delta(config, hidden) or projections
    )
    weights += _feed_forward(config, hidden, layers) + hidden * config.number(
        "vocab_size", default=0
    )
    weights += 3 * layers * hidden * config.number("hidden_size_per_layer_input", default=0)
    # A multiply-add is two FLOPs, and a causal mask leaves half of the pairs of tokens.
    terms: dict[str, Any] = {"linear": 2 * weights, "quadratic": attending * scores}
    # On average a token sees half of its chunk.
    window = config.number(
        "sliding_window", default=config.number("attention_chunk_size", default=0) // 2
    )
    if window and (windowed := sum(kind in _WINDOWED for kind in kinds)):
        terms.update(window=window, window_share=windowed / attending)
    return terms


def _layer_kinds(config: _Config, layers: int) -> list[str]:
    if kinds := config.of_type("layer_types", Iterable, "a list"):
        return list(kinds)
    if config.get("linear_num_value_heads"):
        every = max(config.number("full_attention_interval", default=4), 1)
        return ["linear_attention" if (i + 1) % every else "full_attention" for i in range(layers)]
    # Published configs often leave `layer_types` to be worked out.
    pattern = config.get("sliding_window_pattern")
    period = pattern if isinstance(pattern, int) else _FULL_EVERY.get(config.get("model_type"))
    first = (
        layers
        if config.get("use_sliding_window") is False
        else config.number("max_window_layers", default=0)
    )
    sliding = (i >= first and (not period or (i + 1) % period) for i in range(layers))
    return ["sliding_attention" if each else "full_attention" for each in sliding]


def _gated_delta(config: _Config, hidden: int) -> int:
    """The weights of one of Qwen's linear attention layers."""
    keys, values = (
        config.number(f"linear_num_{part}_heads", default=0)
        * config.number(f"linear_{part}_head_dim", default=0)
        for part in ("key", "value")
    )
    return hidden * (2 * keys + 3 * values)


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
    gates = heads if config.get("linear_num_value_heads") else 0
    return hidden * width * (2 * heads + 2 * shared + gates), 2 * heads * width


def _feed_forward(config: _Config, hidden: int, layers: int) -> int:
    """The weights that one token passes through, over all layers."""
    matrices = 2 if config.get("model_type") in _UNGATED else 3
    inner = config.number("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    dense = matrices * hidden * config.number("intermediate_size_mlp", default=inner)
    if config.get("enable_moe_block"):  # Gemma 4 runs its experts beside the dense layer
        routed = config.number("top_k_experts") * config.number("moe_intermediate_size")
        return layers * (dense + matrices * hidden * routed)
    experts = config.number("num_local_experts", "num_experts", "n_routed_experts", default=0)
    if not experts:
        return layers * dense
    width = config.number("moe_intermediate_size", default=inner)
    always = int(config.get("model_type") == "llama4_text")
    active = config.number("num_experts_per_tok") + config.number(
        "n_shared_experts", default=always
    )
    width = active * width + config.number("shared_expert_intermediate_size", default=0)
    step = max(config.number("decoder_sparse_step", "interleave_moe_layer_step", default=1), 1)
    first = config.number("first_k_dense_replace", default=0)
    only_dense = config.of_type("mlp_only_layers", list | tuple | set | range, "a list") or ()
    sparse = sum((i + 1) % step == 0 and i not in only_dense for i in range(first, layers))
    return sparse * hidden * (matrices * width + experts) + (layers - sparse) * dense
