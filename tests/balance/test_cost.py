import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from packing import Cost, PackingError

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 128}
GATED = {**SMALL, "intermediate_size": 96, "num_key_value_heads": 2}
ROUTED = {**GATED, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
CONFIGS = {
    "gpt2": SMALL,
    "llama": GATED,
    "qwen3": {**GATED, "head_dim": 32},
    "mixtral": {**GATED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": {**ROUTED, "num_experts": 8, "shared_expert_intermediate_size": 40},
    "qwen3_moe": {**ROUTED, "num_experts": 8, "mlp_only_layers": [0]},
    "deepseek_v3": {
        **ROUTED,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": 24,
        "num_key_value_heads": 4,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
    },
}


@pytest.mark.parametrize("name", CONFIGS)
def test_from_config_matches_counted_flops(name):
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    cost = Cost.from_config(config)
    for length in (16, 200):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model(torch.arange(length)[None] % 128, use_cache=False)
        # Eager attention also computes the masked half.
        expected = cost.linear * length + 2 * cost.quadratic * length**2
        assert counter.get_total_flops() == pytest.approx(expected, rel=0.01)
    assert Cost.from_config({"text_config": config.to_dict()}) == cost


def test_fit_recovers_the_terms_from_noisy_times():
    rng = np.random.default_rng(0)
    batches = [rng.integers(1, 30_000, rng.integers(1, 9)) for _ in range(200)]
    seconds = [Cost(2e-5, 1e-9)(batch).sum() * rng.normal(1, 0.02) for batch in batches]
    fitted = Cost.fit(batches, seconds)
    assert (fitted.linear, fitted.quadratic) == pytest.approx((2e-5, 1e-9), rel=0.03)


def test_fit_is_never_negative_and_prefers_tokens():
    assert Cost.fit([[1], [4], [9]], [1, 2, 3]).quadratic == 0
    same_lengths = Cost.fit([[5], [5, 5]], [1, 2])
    assert (same_lengths.linear, same_lengths.quadratic) == pytest.approx((0.2, 0))


def test_costs_never_overflow():
    assert Cost(0, 2**60)([2**48]).tolist() == [2.0**156]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Cost(-1), "linear is -1"),
        (lambda: Cost(1, float("nan")), "quadratic is nan"),
        (lambda: Cost("1"), "linear is '1'"),
        (lambda: Cost.from_config({"hidden_size": 8}), "no num_hidden_layers"),
        (lambda: Cost(1, 1, window_share=0.5), "window_share needs a window"),
        (lambda: Cost.from_config({"n_embd": 8, "n_layer": 10**10}), "num_hidden_layers is"),
        (lambda: Cost.from_config({"n_embd": 8, "n_layer": 2, "layer_types": 5}), "types is 5"),
        (lambda: Cost.from_config({"n_embd": 8, "n_layer": 2, "model_type": [1]}), "model_type"),
        (lambda: Cost.fit([[1]], [1.0]), "two or more"),
        (lambda: Cost.fit([[1], [2]], [1.0]), "seconds has 1 values for 2"),
        (lambda: Cost.fit([[1], [2]], [1.0, -1]), "item 1 of seconds is -1"),
    ],
)
def test_bad_costs(call, message):
    with pytest.raises(PackingError, match=message):
        call()


def weights_a_token(model, config):
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", 0)
    return sum(
        weight.numel() * (chosen / len(weight) if weight.ndim == 3 and "expert" in name else 1)
        for name, module in model.named_modules()
        if not isinstance(module, torch.nn.Embedding)
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1
    )


@pytest.mark.parametrize(
    "name", ["gemma4_text", "llama4_text", "qwen3_next", "qwen3_5_moe_text", "gpt_oss"]
)
def test_from_config_matches_the_weights_of_full_size_models(name):
    config = transformers.AutoConfig.for_model(name)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    cost = Cost.from_config(config)
    assert cost.linear / 2 == pytest.approx(weights_a_token(model, config), rel=0.1)
    stored = config.to_dict()
    if name == "qwen3_next":
        del stored["layer_types"]  # as published
    assert Cost.from_config(stored) == cost


def test_from_config_finds_the_thinker_and_warns_of_the_unknown():
    omni = transformers.AutoConfig.for_model("qwen2_5_omni")
    assert Cost.from_config(omni) == Cost.from_config(omni.thinker_config.text_config)
    with pytest.warns(UserWarning, match="'deepseek_v4' is unknown"):
        Cost.from_config(transformers.AutoConfig.for_model("deepseek_v4"))


def test_a_window_bounds_what_a_token_sees():
    cost = Cost(0, 1, window=10, window_share=0.75)
    # Token t costs the pairs that it is in, counted from its middle.
    by_token = [2 * (0.25 * (t + 0.5) + 0.75 * min(t + 0.5, 10)) for t in range(30)]
    assert cost(range(1, 31)).tolist() == pytest.approx(np.cumsum(by_token))


@pytest.mark.parametrize(
    ("name", "changes", "share"),
    [
        ("mistral", {}, 1),
        ("gemma2", {}, 1 / 2),
        ("gemma3_text", {"num_hidden_layers": 12}, 5 / 6),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 24}, 1 / 4),
        ("qwen2", {}, 0),
        ("llama", {}, 0),
    ],
)
def test_windows_from_a_config(name, changes, share):
    config = transformers.AutoConfig.for_model(name, **changes)
    published = {key: value for key, value in config.to_dict().items() if key != "layer_types"}
    for cost in (Cost.from_config(config), Cost.from_config(published)):
        assert cost.window == (config.sliding_window if share else None)
        assert cost.window_share == pytest.approx(share or 1)
