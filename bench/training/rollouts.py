"""Padded batches as an RL trainer holds them, and the models that they are timed on."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from bench.workloads import load_tree, make_sequences
from packing.torch import enable_packing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A GPU gets whole lengths, and the layers of Qwen2.5-0.5B in bfloat16.
SHRINK = 4 if DEVICE == "cpu" else 1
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


def padded(prompts, responses):
    """Prompts on the left and responses on the right."""

    def joined(values):
        sides = ((prompts, "left"), (responses, "right"))
        blocks = [
            pad_sequence([values(row) for row in rows], True, padding_side=side)
            for rows, side in sides
        ]
        return torch.cat(blocks, dim=1).to(DEVICE)

    mask = joined(lambda row: torch.ones(len(row), dtype=torch.long))
    responding = mask[:, max(map(len, prompts)) :]
    return {
        "input_ids": joined(torch.as_tensor),
        "attention_mask": mask,
        "response_mask": responding,
    }


def rollouts(name, groups, shrink=SHRINK):
    """The first groups of step 0. What a group's rows all share is their prompt."""
    tree = load_tree(name)
    tree = {column: values[tree["group"] < groups] for column, values in tree.items()}
    prompts, responses = [], []
    for tokens, group in zip(make_sequences(tree, VOCABULARY, shrink), tree["group"], strict=True):
        shared = tree["shared"][(tree["group"] == group) & (tree["parent"] >= 0)]
        cut = max(int(shared.min()) // shrink, 1)
        prompts.append(tokens[:cut])
        responses.append(tokens[cut:])
    return padded(prompts, responses)


def backward(model, batch):
    """The mean log-probability of the responses, with logits for those alone."""
    tokens, mask = batch["input_ids"], batch["response_mask"]
    width = mask.shape[1]
    logits = model(
        tokens, batch["attention_mask"], logits_to_keep=width + 1, use_cache=False
    ).logits
    chosen = logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[:, -width:, None])[..., 0]
    loss = -(chosen * mask).sum() / mask.sum()
    loss.backward()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return loss.item()
