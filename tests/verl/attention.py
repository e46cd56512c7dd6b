"""Stands for FlashAttention in the untouched verl. Under a mask, its row takes quadratic time."""

import numpy as np
import torch
from transformers import AttentionInterface


def attend_by_sample(model):
    """Sets the model to it. verl passes all of a micro-batch's samples as one row."""
    AttentionInterface.register("by_sample", _attend)
    model.config.get_text_config()._attn_implementation = "by_sample"


def _attend(module, query, key, value, mask, position_ids, scaling, **_):
    starts = (position_ids[0] == 0).nonzero()[1:, 0].tolist()
    sizes = np.diff([0, *starts, query.shape[2]]).tolist()
    samples = zip(*(each.split(sizes, dim=2) for each in (query, key, value)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    parts = [attend(*each, is_causal=True, scale=scaling, enable_gqa=True) for each in samples]
    return torch.cat(parts, dim=2).transpose(1, 2), None
