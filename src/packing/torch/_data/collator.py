"""`PackedCollator`."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packing import Layout, PackingError, layout
from packing._core.inputs import read_lengths
from packing._core.types import Int64s
from packing.torch._data.fields import (
    IGNORED,
    Sample,
    is_number,
    is_numeric_sequence,
    join,
    read_samples,
)
from packing.torch._data.images import MEDIA_FIELDS, TOKEN_KINDS, join_media, own_axes
from packing.torch._data.plain import plain_batch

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
        media_fields: fields to join along their first dimension, beside `pixel_values`,
            `image_grid_thw` and their like. A sample may lack them.
        image_token_ids: placeholders, which the default labels ignore.
        vision_positions: whether `position_ids` are `[4, 1, T]`, as Qwen-VL needs. By default they
            are if a sample has its own of shape `[3, L]`, from `vision_position_ids`.
        fixed_shape: `(capacity, max_items)` gives every batch the same shapes, as in `layout`.
            Fields with a number a sample are padded to `max_items`, and `num_samples` are real.

    >>> batch = PackedCollator()([{"input_ids": [11, 12, 13]}, {"input_ids": [21, 22]}])
    >>> batch["labels"].tolist(), batch["position_ids"].tolist()
    ([[-100, 12, 13, -100, 22]], [[0, 1, 2, 0, 1]])
    """

    # Defaults for collators that an earlier release pickled.
    _media_fields: tuple[str, ...] = ()
    _image_token_ids: tuple[int, ...] = ()
    _vision_positions: bool | None = None
    _fixed_shape: tuple[int, int] | None = None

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
        media_fields: Collection[str] = (),
        image_token_ids: int | Collection[int] = (),
        vision_positions: bool | None = None,
        fixed_shape: tuple[int, int] | None = None,
    ) -> None:
        if not isinstance(pad_token_id, int | np.integer) or pad_token_id < 0:
            raise PackingError(f"pad_token_id is {pad_token_id!r}; give any token's id")
        layout([], align=align, pad_to_multiple=pad_to_multiple, fixed_shape=fixed_shape)  # checks
        self._align, self._pad_to_multiple = int(align), int(pad_to_multiple)
        self._pad_values = {"input_ids": int(pad_token_id), "labels": IGNORED, **(pad_values or {})}
        self._response_fields, self._sample_fields, self._token_fields, media = (
            (names,) if isinstance(names, str) else tuple(names)
            for names in (response_fields, sample_fields, token_fields, media_fields)
        )
        named = (*self._response_fields, *self._sample_fields, *self._token_fields)
        self._media_fields = (*media, *(name for name in MEDIA_FIELDS if name not in named))
        ids = (
            list(image_token_ids) if isinstance(image_token_ids, Collection) else [image_token_ids]
        )
        self._image_token_ids = tuple(read_lengths(ids, "image_token_ids").tolist())
        self._vision_positions = vision_positions
        self._fixed_shape = fixed_shape and (int(fixed_shape[0]), int(fixed_shape[1]))

    def _has_defaults(self) -> bool:
        return (
            self._align == self._pad_to_multiple == 1
            and self._media_fields == MEDIA_FIELDS
            and not (self._response_fields or self._sample_fields or self._token_fields)
            and not (self._image_token_ids or self._vision_positions or self._fixed_shape)
        )

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        if self._has_defaults() and (batch := plain_batch(samples)) is not None:
            return batch
        samples = self._read(samples)
        lengths = [len(sample["input_ids"]) for sample in samples]
        row = layout(
            lengths,
            align=self._align,
            pad_to_multiple=self._pad_to_multiple,
            fixed_shape=self._fixed_shape,
        )
        if not row.max_seqlen:
            # Models crash on an empty row, and a rank that skipped its turn would hang the others.
            width = math.lcm(self._align, self._pad_to_multiple, 2)
            row = Layout(np.zeros(2, np.int32), np.array([0, width], np.int32), width, 1)

        batch = self._fields(samples, lengths, row)
        batch.update(self._description(samples, lengths, row))
        if "labels" not in self._sample_fields:
            labels = batch["labels"].numpy() if batch["labels"].is_cpu else batch["labels"]
            starts = row.cu_seqlens_padded[:-1]
            labels[0, starts[starts < labels.shape[1]]] = IGNORED
            count = (labels != IGNORED).sum()
            # The mean over no labels would be NaN.
            if self._fixed_shape:
                batch["num_items_in_batch"] = torch.as_tensor(count).clamp(min=1)
            elif not count:
                batch["num_items_in_batch"] = 1
        device = next(
            (v.device for v in batch.values() if torch.is_tensor(v) and not v.is_cpu), None
        )
        if device is None:
            return batch
        return {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()}

    def _read(self, samples: Sequence[Any]) -> list[Sample]:
        return read_samples(samples, self._sample_fields, self._media_fields)

    def _fields(self, samples: list[Sample], lengths: list[int], row: Layout) -> dict[str, Any]:
        declared = ("input_ids", *self._token_fields, *self._response_fields, *self._sample_fields)
        batch = {}
        for name in dict.fromkeys(itertools.chain.from_iterable(samples or [declared])):
            values = [sample.get(name) for sample in samples]
            if name == "attention_mask":
                _refuse_padding(values)
            elif name == TOKEN_KINDS:  # a text-only sample may lack them
                values = [[0] * n if v is None else v for v, n in zip(values, lengths, strict=True)]
            if name in self._media_fields:
                if (media := join_media(samples, name)) is not None:
                    batch[name] = media
            elif name not in _REPLACED:
                batch[name] = self._collate(name, values, lengths, row)
        if "labels" not in batch:
            tokens = batch["input_ids"][0]
            real = tokens[row.token_indices] if row.cu_seqlens[-1] < len(tokens) else tokens.clone()
            for placeholder in self._image_token_ids:
                real[real == placeholder] = IGNORED
            batch["labels"] = self._pad(real, "labels", row)
        return batch

    def _description(
        self, samples: list[Sample], lengths: list[int], row: Layout
    ) -> dict[str, Any]:
        # An empty sample has no sequence in the row: some attention kernels fail on one.
        edges = row.cu_seqlens_padded if all(lengths) else np.unique(row.cu_seqlens_padded)
        counts, fixed = np.array(lengths, np.int64), {}
        if self._fixed_shape:
            most = self._fixed_shape[1]
            edges = np.pad(edges, (0, most + 2 - len(edges)), "edge")
            counts = np.pad(counts, (0, most - len(counts)))
            fixed = {"num_samples": torch.tensor(len(lengths))}
        positions = torch.from_numpy(_positions(row, lengths)[None])
        if (axes := own_axes(samples, self._media_fields, self._vision_positions)) is not None:
            positions = positions.repeat(4, 1, 1)
            for start, own in zip(row.cu_seqlens_padded.tolist(), axes, strict=False):
                if own is not None:
                    positions[1:, 0, start : start + own.shape[1]] = own
        cu_seq_lens = torch.from_numpy(edges)
        return {
            "position_ids": positions,
            "seq_idx": torch.from_numpy(row.seq_idx[None]),
            "cu_seq_lens_q": cu_seq_lens,
            "cu_seq_lens_k": cu_seq_lens,
            "max_length_q": row.max_seqlen,
            "max_length_k": row.max_seqlen,
            "seq_lengths": torch.from_numpy(counts),
            # With a cache, transformers does not look for the samples' boundaries.
            "use_cache": False,
            **fixed,
        }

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
        for length in batch["seq_lengths"][
            : batch.get("num_samples") if self._fixed_shape else None
        ].tolist():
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
            if self._fixed_shape:
                values += [self._pad_values.get(name, 0)] * (self._fixed_shape[1] - len(values))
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


@dataclass(frozen=True, kw_only=True)
class RowSettings:
    """A collator's checked arguments."""

    pad_token_id: int
    align: int
    pad_to_multiple: int
    vision_positions: bool | None
    fixed_shape: tuple[int, int] | None


def settings_of(collator: PackedCollator) -> RowSettings:
    return RowSettings(
        pad_token_id=int(collator._pad_values["input_ids"]),
        align=collator._align,
        pad_to_multiple=collator._pad_to_multiple,
        vision_positions=collator._vision_positions,
        fixed_shape=collator._fixed_shape,
    )


def _positions(row: Layout, lengths: list[int]) -> Int64s:
    """Tail padding starts again and again, so that it stays within a model's table of positions."""
    positions = row.position_ids
    if len(row.cu_seqlens) > len(lengths) + 1:
        positions[row.cu_seqlens_padded[len(lengths)] :] %= max(*lengths, _SHORTEST_TABLE, 0)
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
