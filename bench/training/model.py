"""The model, its samples, and batches of them, packed or padded."""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from bench.workloads import load
from packing.torch import PackedCollator

WORKLOAD, SHRINK, VOCABULARY = "rl_dapo_qwen25_32b", 4, 256
collate = PackedCollator()


def attend_by_sample(module, query, key, value, mask, cu_seq_lens_q=None, scaling=None, **_):
    """Costs the sum of squared lengths, as a variable-length kernel does.

    A padded batch needs no mask: its padding is on the right, where causal attention never looks.
    """
    edges = [0, query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.tolist()
    sizes = [end - start for start, end in itertools.pairwise(edges)]
    parts = zip(*(each.split(sizes, dim=2) for each in (query, key, value)), strict=True)
    outputs = [scaled_dot_product_attention(*part, is_causal=True, scale=scaling) for part in parts]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


def make_model(device="cpu"):
    AttentionInterface.register("by_sample", attend_by_sample)
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, num_attention_heads=2, **shape)
    return AutoModelForCausalLM.from_config(config, attn_implementation="by_sample").to(device)


def scaled_lengths():
    lengths, capacity = load(WORKLOAD)
    return (lengths // SHRINK).clip(2).tolist(), capacity // SHRINK


def make_samples(lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(VOCABULARY, (length,), generator=generator) for length in lengths]


def pad(samples):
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
