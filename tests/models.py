"""Small real transformers models, and samples for them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 50
_SETTINGS = {
    "llama": {"intermediate_size": 32, "num_key_value_heads": 2},
    "qwen3": {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "mixtral": {"intermediate_size": 32, "num_key_value_heads": 2},
    "bloom": {},
}


def tiny_model(name="llama", attention="sdpa", initializer_range=0.2):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    settings = {"initializer_range": initializer_range, **_SETTINGS[name]}
    config = AutoConfig.for_model(name, **shape, **tokens, **settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def rollouts(count, longest=24, seed=0):
    """Samples whose labels leave out a prompt. `loss_tokens` counts the labels that are left."""
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for index, length in enumerate(torch.randint(3, longest + 1, (count,), generator=generator)):
        tokens = torch.randint(VOCABULARY, (int(length),), generator=generator).tolist()
        prompt = 1 + index % (len(tokens) - 1)
        labels = [-100] * prompt + tokens[prompt:]
        samples.append(
            {
                "input_ids": tokens,
                "labels": labels,
                "index": index,
                "loss_tokens": len(tokens) - prompt,
            }
        )
    return samples


def lengths_of(samples):
    return [len(sample["input_ids"]) for sample in samples]
