"""The random models that steps are timed on."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from packing.torch import enable_packing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A GPU gets the layers of Qwen2.5-0.5B in bfloat16.
_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SHAPE = dict(
    zip(_NAMES, (256, 1024, 2, 4) if DEVICE == "cpu" else (896, 4864, 24, 14), strict=True)
)
VOCABULARY = 1024
MODES = ("padded", "packed", "shared")
_FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512},
    "qwen3_5_text": {  # three recurrent layers to one of attention
        **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 64),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 4),
        "num_hidden_layers": 2 * _SHAPE["num_hidden_layers"],
    },
}


def make_model(mode, name="qwen2", **changes):
    torch.manual_seed(0)
    settings = {"vocab_size": VOCABULARY, "num_key_value_heads": 2, **_SHAPE}
    settings.update(_FAMILIES.get(name, {}), **changes)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **settings))
    model.to(DEVICE, torch.float32 if DEVICE == "cpu" else torch.bfloat16)
    return model if mode == "padded" else enable_packing(model, share_prefixes=mode == "shared")
