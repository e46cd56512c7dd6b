"""CPU copies of CUDA attention kernels, for the libraries' real code to call."""

import itertools

import torch
from transformers import modeling_flash_attention_utils as flash_utils

CALLS = []  # of either kernel: the shapes of the queries and the keys


def by_sequence(query, key, value, ends_q, ends_k, scale, window, softcap=0.0, sinks=None):
    """`[tokens, heads, size]`, with each sequence's queries at the end of its keys."""
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert ends_q.dtype == ends_k.dtype == torch.int32
    assert (ends_q[-1], ends_k[-1]) == (len(query), len(key))
    CALLS.append((query.shape, key.shape))
    back, ahead = (len(key) if side < 0 else side for side in window)
    outputs, sums = [], []
    for rows, keys in zip(*(itertools.pairwise(x.tolist()) for x in (ends_q, ends_k)), strict=True):
        q = query[slice(*rows)].double().transpose(0, 1)
        k, v = (
            x[slice(*keys)].double().transpose(0, 1).repeat_interleave(len(q) // x.shape[1], 0)
            for x in (key, value)
        )
        scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        gaps = torch.arange(k.shape[1])[k.shape[1] - q.shape[1] :, None] - torch.arange(k.shape[1])
        scores = scores.masked_fill((gaps > back) | (gaps < -ahead), -torch.inf)
        lse = scores.logsumexp(-1)
        lse = lse if sinks is None else torch.logaddexp(lse, sinks.double()[:, None])
        outputs.append((scores - lse[..., None]).exp() @ v)
        sums.append(lse)
    output = torch.cat(outputs, 1).transpose(0, 1).contiguous()
    return output.to(query.dtype), torch.cat(sums, 1).float()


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
    return by_sequence(q, k, v, *ends, softmax_scale, window, softcap, s_aux)[0]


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


def register_varlen_on_the_cpu():
    """With only the arguments that torch 2.11 has."""
    from torch.nn.attention import varlen

    @varlen._varlen_attn.register_kernel("cpu")
    def forward(q, k, v, cu_q, cu_k, max_q, max_k, causal=False, scale=None, window=None):
        assert causal == (window == [-1, 0])
        assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        return *by_sequence(q, k, v, cu_q, cu_k, scale, window), torch.zeros(2, dtype=torch.uint64)

    @varlen._varlen_attn_backward.register_kernel("cpu")
    def backward(grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, causal, rng, scale, window):
        """From the given output and log-sum-exp, as FlashAttention's is."""
        back, ahead = (len(k) if side < 0 else side for side in window)
        runs_q, runs_k = (torch.repeat_interleave(x.diff().long()) for x in (cu_q, cu_k))
        gaps = (torch.arange(len(q)) + (cu_k - cu_q)[1:][runs_q])[:, None] - torch.arange(len(k))
        seen = (runs_q[:, None] == runs_k) & (gaps <= back) & (gaps >= -ahead)
        groups = q.shape[1] // k.shape[1]
        g, qs, ks, vs, outs = (x.double().transpose(0, 1) for x in (grad, q, k, v, out))
        ks, vs = ks.repeat_interleave(groups, 0), vs.repeat_interleave(groups, 0)
        weights = (qs @ ks.mT * scale - lse[..., None]).exp().where(seen, 0)
        scores = weights * (g @ vs.mT - (g * outs).sum(-1, True)) * scale
        by_key = (x.unflatten(0, (-1, groups)).sum(1) for x in (scores.mT @ qs, weights.mT @ g))
        return tuple(x.transpose(0, 1).contiguous().to(q.dtype) for x in (scores @ ks, *by_key))
