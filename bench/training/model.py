"""The model, its samples, and batches of them, packed or padded."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from bench.workloads import load
from packing.torch import PackedCollator, enable_packing

WORKLOAD, SHRINK, VOCABULARY = "rl_dapo_qwen25_32b", 4, 256
collate = PackedCollator()


def make_model(device="cpu", packed=True):
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, num_attention_heads=2, **shape)
    model = AutoModelForCausalLM.from_config(config).to(device)
    return enable_packing(model) if packed else model


def scaled_lengths():
    lengths, capacity = load(WORKLOAD)
    return (lengths // SHRINK).clip(2).tolist(), capacity // SHRINK


def make_samples(lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(VOCABULARY, (length,), generator=generator) for length in lengths]


def pad(samples):
    """With no mask, as causal attention never looks at padding on the right."""
    return {
        "input_ids": pad_sequence(samples, batch_first=True),
        "labels": pad_sequence(samples, batch_first=True, padding_value=-100),
        "use_cache": False,
    }


def backward(model, batch, loss_tokens):
    moved = {
        k: v.to(model.device) if torch.is_tensor(v) and "cu_seq" not in k else v
        for k, v in batch.items()
    }
    loss = model(**{**moved, "num_items_in_batch": loss_tokens}).loss
    loss.backward()
    return loss.item()
