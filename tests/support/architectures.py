"""Tiny models of many architectures, and padded batches for them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models import IMAGE, IMAGE_END, IMAGE_START, VOCABULARY

CAUSAL = """llama mistral qwen2 qwen3 gemma gemma3_text gemma4_text phi phi3 gpt2 gpt_neox opt olmo2
    cohere2 granite starcoder2 smollm3 glm4 mixtral qwen2_moe qwen3_moe olmoe deepseek_v3""".split()  # noqa: SIM905
ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert", "electra", "modernbert"]
SMALL = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "ffn_dim": 32,
    "hidden_dim": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "word_embed_proj_dim": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "sliding_window": 5,
    "local_attention": 6,
    "initializer_range": 0.2,
}


def small(name, kind=AutoModelForCausalLM, attention="sdpa", **changes):
    known = AutoConfig.for_model(name)
    settings = {k: v for k, v in SMALL.items() if k in known.to_dict() or k in known.attribute_map}
    if name == "deepseek_v3":
        settings["num_key_value_heads"] = 4
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **{**settings, **changes})
    return kind.from_config(config, attn_implementation=attention).eval()


def padded_batch(width=24):
    """Right, left and two-sided padding, a hole, shared prefixes, a repeat and a row inside one."""
    tokens = torch.randint(3, 40, (8, width), generator=torch.Generator().manual_seed(1))
    mask, unit = torch.ones_like(tokens), width // 24
    tokens[1, : 15 * unit], tokens[2, : 4 * unit] = tokens[0, : 15 * unit], tokens[0, : 4 * unit]
    tokens[5, : 12 * unit] = tokens[4, : 12 * unit]
    tokens[6] = tokens[7] = tokens[1]
    for row, start, end in [
        (1, 20, 24),
        (2, 9, 12),
        (3, 0, 11),
        (4, 0, 3),
        (4, 19, 24),
        (5, 0, 3),
        (6, 20, 24),
        (7, 17, 24),
    ]:
        mask[row, start * unit : end * unit] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask}


def image_sample(name, image, prompt=(5, 6), response=(7, 8, 9)):
    """One sample, as the model's processor would give it. `image` seeds the pixels, or is None."""
    if image is None:
        tokens = [*prompt, *response]
        return {"input_ids": tokens} | (
            {} if name == "llava" else {"mm_token_type_ids": [0] * len(tokens)}
        )
    generator = torch.Generator().manual_seed(image)
    if name == "llava":
        pixels = torch.randn(1, 3, 4, 4, generator=generator)
        return {"input_ids": [*prompt, *[IMAGE] * 4, *response], "pixel_values": pixels}
    tokens = [*prompt, IMAGE_START, *[IMAGE] * 6, IMAGE_END, *response]
    return {
        "input_ids": tokens,
        "mm_token_type_ids": [int(token == IMAGE) for token in tokens],
        "pixel_values": torch.randn(24, 12, generator=generator),
        "image_grid_thw": torch.tensor([[1, 4, 6]]),
    }


def padded_images(samples, side="right"):
    batch = {}
    for sample in samples:
        for name, value in {**sample, "attention_mask": [1] * len(sample["input_ids"])}.items():
            batch.setdefault(name, []).append(torch.as_tensor(value))
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        name: torch.cat(values) if values[0].ndim > 1 else pad(values, True, padding_side=side)
        for name, values in batch.items()
    }


def leaky(model, share=0.05):
    """Each token takes in some of the one before it, as an undeclared convolution would."""
    layer = model.model.layers[0].mlp
    layer.register_forward_hook(lambda _, __, out: out + share * out.roll(1, 1))
    return model
