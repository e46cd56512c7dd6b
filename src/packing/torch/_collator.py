"""`PackedCollator`."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from packing import Layout, PackingError, layout
from packing._core.types import Int64s
from packing.torch._fields import is_number, is_numeric_sequence, join, read_samples

IGNORED = -100
_SHORTEST_TABLE = 32
# A sample's own would describe it alone, and the row gets new ones.
_REPLACED = ("attention_mask", "position_ids")
# What the collator adds to describe the row.
ROW_FIELDS = (
    *("position_ids", "seq_idx", "seq_lengths", "num_items_in_batch", "use_cache"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)


class PackedCollator:
    """Joins samples into one row that `model(**batch)` takes, with no sample seeing another.

    A sample is a mapping with `input_ids`, or just its tokens. A field as long as `input_ids` is
    joined and padded to `[1, T, ...]`; a number a sample becomes `[samples]`; anything else stays a
    list. `labels` default to `input_ids`, and each sample's first is ignored. No samples give a
    dummy row whose loss is zero.

    Args:
        align, pad_to_multiple: as in `layout`. Give the sampler or packer the same `align`.
        pad_values: padding by field. It is `pad_token_id`, -100 for `labels`, and otherwise 0.
        response_fields: fields that cover only a sample's last tokens. They are padded on the left.
        sample_fields: fields that are one value a sample even though they are sequences.
        token_fields: per-token fields that a dummy row should have too, as it has the two above.

    >>> batch = PackedCollator()([{"input_ids": [11, 12, 13]}, {"input_ids": [21, 22]}])
    >>> batch["labels"].tolist(), batch["position_ids"].tolist()
    ([[-100, 12, 13, -100, 22]], [[0, 1, 2, 0, 1]])
    """

    def __init__(
        self,
        *,
        pad_token_id: int = 0,
        align: int = 1,
        pad_to_multiple: int = 1,
        pad_values: Mapping[str, float] | None = None,
        response_fields: Collection[str] = (),
        sample_fields: Collection[str] = (),
        token_fields: Collection[str] = (),
    ) -> None:
        if not isinstance(pad_token_id, int | np.integer) or pad_token_id < 0:
            raise PackingError(f"pad_token_id is {pad_token_id!r}; give any token's id")
        layout([], align=align, pad_to_multiple=pad_to_multiple)  # checks them
        self._align, self._pad_to_multiple = int(align), int(pad_to_multiple)
        self._pad_values = {"input_ids": int(pad_token_id), "labels": IGNORED, **(pad_values or {})}
        self._response_fields, self._sample_fields, self._token_fields = (
            (names,) if isinstance(names, str) else tuple(names)
            for names in (response_fields, sample_fields, token_fields)
        )

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        samples = read_samples(samples, self._sample_fields)
        lengths = [len(sample["input_ids"]) for sample in samples]
        row = layout(lengths, align=self._align, pad_to_multiple=self._pad_to_multiple)
        if not row.max_seqlen:
            # Models crash on an empty row, and a rank that skipped its turn would hang the others.
            width = math.lcm(self._align, self._pad_to_multiple, 2)
            row = Layout(np.zeros(2, np.int32), np.array([0, width], np.int32), width, 1)

        names = (
            samples[0]
            if samples
            else ("input_ids", *self._token_fields, *self._response_fields, *self._sample_fields)
        )
        batch = {}
        for name in names:
            if name == "attention_mask":
                _refuse_padding([sample[name] for sample in samples])
            if name not in _REPLACED:
                values = [sample[name] for sample in samples]
                batch[name] = self._collate(name, values, lengths, row)
        if "labels" not in batch:
            tokens = batch["input_ids"][0]
            real = tokens[row.token_indices] if row.cu_seqlens[-1] < len(tokens) else tokens.clone()
            batch["labels"] = self._pad(real, "labels", row)

        # An empty sample has no sequence in the row: some attention kernels fail on one.
        edges = row.cu_seqlens_padded if all(lengths) else np.unique(row.cu_seqlens_padded)
        if "labels" not in self._sample_fields:
            labels = batch["labels"].numpy() if batch["labels"].is_cpu else batch["labels"]
            labels[0, edges[:-1]] = IGNORED
            if not (labels != IGNORED).any():
                batch["num_items_in_batch"] = 1  # the mean over no labels would be NaN
        cu_seq_lens = torch.from_numpy(edges)
        batch = {
            **batch,
            "position_ids": torch.from_numpy(_positions(row, lengths)[None]),
            "seq_idx": torch.from_numpy(row.seq_idx[None]),
            "cu_seq_lens_q": cu_seq_lens,
            "cu_seq_lens_k": cu_seq_lens,
            "max_length_q": row.max_seqlen,
            "max_length_k": row.max_seqlen,
            "seq_lengths": torch.from_numpy(np.array(lengths, np.int64)),
            # With a cache, transformers does not look for the samples' boundaries.
            "use_cache": False,
        }
        device = next(
            (v.device for v in batch.values() if torch.is_tensor(v) and not v.is_cpu), None
        )
        if device is None:
            return batch
        return {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()}

    def split(self, values: torch.Tensor, batch: Mapping[str, Any]) -> list[torch.Tensor]:
        """Per-token `values` of shape `[1, T, ...]` or `[T, ...]` by sample, without padding."""
        width = batch["position_ids"].shape[-1]
        if values.shape[:2] == (1, width):
            values = values[0]
        if values.shape[:1] != (width,):
            raise PackingError(
                f"split got shape {tuple(values.shape)} for a row of {width} tokens; give one "
                "value a token, and pad shifted values with one in front"
            )
        parts, start = [], 0
        for length in batch["seq_lengths"].tolist():
            parts.append(values[start : start + length])
            start += length + -length % self._align
        return parts

    def _collate(self, name: str, values: list[Any], lengths: list[int], row: Layout) -> Any:
        numeric = [is_numeric_sequence(value) for value in values]
        if name in self._sample_fields or not all(numeric):
            # An empty list may as well be one of text.
            per_token = any(len(value) for value in itertools.compress(values, numeric))
            if name not in self._sample_fields and (per_token or name == "labels"):
                index = numeric.index(False) if False in numeric else 0
                raise PackingError(
                    f"field {name!r} of sample {index} is not a sequence of numbers; "
                    "give one a token, or name it in sample_fields"
                )
            if not all(map(is_number, values)):
                return values
            return join([v[None] if hasattr(v, "ndim") else [v] for v in values] or [[]], name)

        partial = name in self._response_fields
        for index, (value, length) in enumerate(zip(values, lengths, strict=True)):
            if len(value) > length or (len(value) < length and not partial):
                raise PackingError(
                    f"field {name!r} of sample {index} has {len(value)} values for {length} "
                    "tokens; give one a token, or name it in response_fields or sample_fields"
                )
        joined = join(values or [[]], name)
        if name in ("input_ids", "labels"):
            if joined.ndim > 1 or (joined.is_floating_point() and len(joined)):
                raise PackingError(f"field {name!r} must be a flat sequence of integers a sample")
            joined = joined.long()
        if not partial:
            return self._pad(joined, name, row)
        sizes = np.array([len(value) for value in values], np.int64)
        ends = row.cu_seqlens_padded[: len(sizes)] + np.array(lengths, np.int64)
        return self._pad(
            joined, name, row, np.arange(len(joined)) + (ends - sizes.cumsum()).repeat(sizes)
        )

    def _pad(
        self, joined: torch.Tensor, name: str, row: Layout, places: Any = None
    ) -> torch.Tensor:
        width = int(row.cu_seqlens_padded[-1])
        if len(joined) == width:
            return joined[None]
        fill = self._pad_values.get(name, 0)
        if joined.dtype in (torch.uint16, torch.uint32, torch.uint64) or not _can_hold(
            joined, fill
        ):
            joined = joined.float() if isinstance(fill, float) else joined.long()
        padded = joined.new_full((1, width, *joined.shape[1:]), fill)
        padded[0, torch.from_numpy(row.token_indices if places is None else places)] = joined
        return padded


def _positions(row: Layout, lengths: list[int]) -> Int64s:
    """Tail padding starts again and again, so that it stays within a model's table of positions."""
    positions = row.position_ids
    if len(row.cu_seqlens) > len(lengths) + 1:
        positions[row.cu_seqlens_padded[-2] :] %= max(*lengths, _SHORTEST_TABLE, 0)
    return positions


def _can_hold(values: torch.Tensor, fill: float) -> bool:
    return (
        not fill or values.is_floating_point() or torch.tensor(fill).to(values.dtype).item() == fill
    )


def _refuse_padding(masks: list[Any]) -> None:
    for index, mask in enumerate(masks):
        if mask is not None and not (mask.all() if hasattr(mask, "all") else all(mask)):
            raise PackingError(
                f"field 'attention_mask' of sample {index} has zeros, so the sample is padded; "
                "tokenize without padding"
            )
