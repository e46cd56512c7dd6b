"""A copy of the flash-attn package's kernel in plain torch, for transformers' real code to call."""

import itertools

import torch
from transformers import modeling_flash_attention_utils as flash_utils

CALLS = []  # the shapes of the queries and the keys


def by_sequence(query, key, value, ends_q, ends_k, scale, window, softcap=0.0, sinks=None):
    """`[tokens, heads, size]`, with each sequence's queries at the end of its keys."""
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert ends_q.dtype == ends_k.dtype == torch.int32
    assert (ends_q[-1], ends_k[-1]) == (len(query), len(key))
    CALLS.append((query.shape, key.shape))
    back, ahead = (len(key) if side < 0 else side for side in window)
    outputs = []
    for rows, keys in zip(*(itertools.pairwise(x.tolist()) for x in (ends_q, ends_k)), strict=True):
        q = query[slice(*rows)].double().transpose(0, 1)
        k, v = (
            x[slice(*keys)].double().transpose(0, 1).repeat_interleave(len(q) // x.shape[1], 0)
            for x in (key, value)
        )
        scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        places = torch.arange(k.shape[1], device=k.device)
        gaps = places[k.shape[1] - q.shape[1] :, None] - places
        scores = scores.masked_fill((gaps > back) | (gaps < -ahead), -torch.inf)
        lse = scores.logsumexp(-1)
        lse = lse if sinks is None else torch.logaddexp(lse, sinks.double()[:, None])
        outputs.append((scores - lse[..., None]).exp() @ v)
    output = torch.cat(outputs, 1).transpose(0, 1).contiguous()
    return output.to(query.dtype)


def flash_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q=None,
    max_seqlen_k=None,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    s_aux=None,
):
    assert max_seqlen_q >= cu_seqlens_q.diff().max()
    window = window_size[0], 0 if causal else window_size[1]
    ends = cu_seqlens_q.int(), cu_seqlens_k.int()
    return by_sequence(q, k, v, *ends, softmax_scale, window, softcap, s_aux)


def flash(q, k, v, **options):
    ends = (torch.arange(len(x) + 1) * x.shape[1] for x in (q, k))
    flat = (x.flatten(0, 1) for x in (q, k, v))
    return flash_varlen(*flat, *ends, q.shape[1], **options).view(*q.shape[:3], -1)


def with_flash(model, monkeypatch):
    """Sets the model to FlashAttention 2, and puts our copy where transformers loads that."""
    found = flash, flash_varlen, None, flash_utils._pad_input, flash_utils._unpad_input
    monkeypatch.setattr(flash_utils, "_lazy_imports", lambda *_, **__: found)
    monkeypatch.setattr(flash_utils, "_loaded_implementation", None)
    model.config._attn_implementation = "flash_attention_2"
    return model
