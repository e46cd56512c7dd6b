"""The collator's short cut for bare tokens. On a small row the general steps cost far more."""

import array
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from packing._core.types import Int64s
from packing._rows import MAX_ROW
from packing.torch._data.fields import IGNORED

_KEYS = ({"input_ids"}, {"input_ids", "labels"})


def plain_batch(samples: Sequence[Any]) -> dict[str, Any] | None:
    """What a default `PackedCollator` gives, or None unless all is plainly well."""
    if type(samples) is not list or not samples or type(samples[0]) is not dict:
        return None
    keys = samples[0].keys()
    if keys not in _KEYS or any(type(each) is not dict or each.keys() != keys for each in samples):
        return None
    tokens, lengths = _join([each["input_ids"] for each in samples])
    if not 0 < len(tokens) <= MAX_ROW or 0 in lengths:
        return None
    if len(keys) == 1:
        labels = tokens.copy()
    else:
        labels, label_lengths = _join([each["labels"] for each in samples])
        if label_lengths != lengths:
            return None
    counts = np.array(lengths, np.int64)
    edges = np.array([0, *itertools.accumulate(lengths)], np.int32)
    starts = edges[:-1].astype(np.int64)
    labels[starts] = IGNORED
    if labels[-1] == IGNORED and (labels == IGNORED).all():
        return None
    positions = np.arange(len(tokens), dtype=np.int64) - starts.repeat(counts)
    cu_seq_lens, longest = torch.from_numpy(edges), max(lengths)
    return {
        "input_ids": torch.from_numpy(tokens[None]),
        "labels": torch.from_numpy(labels[None]),
        "position_ids": torch.from_numpy(positions[None]),
        "seq_idx": torch.from_numpy(np.arange(len(counts), dtype=np.int32).repeat(counts)[None]),
        "cu_seq_lens_q": cu_seq_lens,
        "cu_seq_lens_k": cu_seq_lens,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_lengths": torch.from_numpy(counts),
        "use_cache": False,
    }


def _join(rows: list[Any]) -> tuple[Int64s, list[int]]:
    """The rows end to end, and their lengths. Both are empty for anything but flat integers."""
    if all(type(row) is list for row in rows):
        flat = array.array("q")
        try:
            for row in rows:
                flat.fromlist(row)
        except (TypeError, OverflowError):
            pass
        else:
            return np.frombuffer(flat, np.int64), list(map(len, rows))
    elif all(
        type(row) is torch.Tensor and row.dtype is torch.int64 and row.is_cpu and row.ndim == 1
        for row in rows
    ):
        return torch.cat(rows).numpy(), [row.numel() for row in rows]
    return np.empty(0, np.int64), []
