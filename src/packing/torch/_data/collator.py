"""`PackedCollator`: joins a batch's samples end to end, into one row with no padding.

The samples come apart from any packed rows (`fields.py`), get their places in the row (`row.py`),
and have each field joined (`joining.py`). Positions start again at each sample, and that is how a
model tells them apart.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from packing import PackingError, layout
from packing._core.inputs import read_lengths
from packing.torch._batch.names import IGNORED, LABELS, MEDIA_FIELDS
from packing.torch._data.batch import PackedBatch, announce
from packing.torch._data.fields import length_of, unpack_rows
from packing.torch._data.joining import Joiner
from packing.torch._data.row import RowSettings, describe, lay_out


class PackedCollator:
    """Joins samples into one row that `model(**batch)` takes, with no sample seeing another.

    A sample is a mapping with `input_ids`, or just its tokens. A field as long as `input_ids` is
    joined and padded to `[1, T, ...]`; a sample's number becomes `[samples]`; anything else stays a
    list. `labels` default to `input_ids`, less media placeholders and what a mask such as
    `completion_mask` leaves out, and each sample's first is ignored. No samples give a dummy row
    whose loss is zero. The batch is a dict with `to(device)`.

    A transformers model gets a short trial at its first such row. If it would let samples see each
    other, it gets `enable_packing`, or else the call raises `PackingError`.

    Args:
        align, pad_to_multiple: as in `layout`. Give the sampler or packer the same `align`.
        pad_values: padding by field. It is `pad_token_id`, -100 for labels, and otherwise 0.
        response_fields: fields that cover only a sample's last tokens. They are padded on the left.
        sample_fields: fields that are one value per sample even though they are sequences.
        token_fields: per-token fields that a dummy row should have too, as it has the two above.
        media_fields: fields to join along their first dimension, beside `pixel_values`,
            `image_grid_thw` and their like. A sample may lack them.
        image_token_ids: placeholders, which the default labels ignore. By default they are what
            `mm_token_type_ids` marks, or else the token that a sample with media repeats.
        vision_positions: whether `position_ids` are `[4, 1, T]`, as Qwen-VL's. By default they
            are if a sample has its own of shape `[3, L]`, from `vision_position_ids`.
        fixed_shape: `(capacity, max_items)` gives every batch the same shapes, as in `layout`.
            Fields with a number per sample are padded to `max_items`, and `num_samples` are real.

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
        media_fields: Collection[str] = (),
        image_token_ids: int | Collection[int] | None = None,
        vision_positions: bool | None = None,
        fixed_shape: tuple[int, int] | None = None,
    ) -> None:
        if not isinstance(pad_token_id, int | np.integer) or pad_token_id < 0:
            raise PackingError(f"pad_token_id is {pad_token_id!r}; give any token's id")
        layout([], align=align, pad_to_multiple=pad_to_multiple, fixed_shape=fixed_shape)  # checks
        fills: dict[str, float] = {"input_ids": int(pad_token_id), **dict.fromkeys(LABELS, IGNORED)}
        fills.update(pad_values or {})
        response, sample, token, media = (
            (names,) if isinstance(names, str) else tuple(names)
            for names in (response_fields, sample_fields, token_fields, media_fields)
        )
        named = (*response, *sample, *token)
        ids: Any = image_token_ids
        if ids is not None:
            ids = list(ids) if isinstance(ids, Collection) else [ids]
            ids = tuple(read_lengths(ids, "image_token_ids").tolist())
        announce()
        self._settings = RowSettings(
            pad_token_id=int(fills["input_ids"]),
            align=int(align),
            pad_to_multiple=int(pad_to_multiple),
            pad_values=fills,
            response_fields=response,
            sample_fields=sample,
            token_fields=token,
            media_fields=(*media, *(name for name in MEDIA_FIELDS if name not in named)),
            image_token_ids=ids,
            vision_positions=vision_positions,
            fixed_shape=fixed_shape and (int(fixed_shape[0]), int(fixed_shape[1])),
        )

    def __call__(self, samples: Sequence[Any]) -> PackedBatch:
        settings = self._settings
        device = None
        samples = unpack_rows(samples, settings.sample_fields, settings.media_fields)
        lengths = [length_of(sample["input_ids"]) for sample in samples]
        row = lay_out(lengths, settings)
        batch = Joiner(lengths, row, settings).fields(samples)
        for name, value in batch.items():
            if type(value) is np.ndarray:
                batch[name] = torch.from_numpy(value)
            elif device is None and torch.is_tensor(value) and not value.is_cpu:
                device = value.device
        has_media = not batch.keys().isdisjoint(settings.media_fields)
        whole = PackedBatch()
        whole.update(batch, **describe(samples, lengths, row, settings, has_media))
        return whole if device is None else whole.to(device)

    def split(self, values: torch.Tensor, batch: Mapping[str, Any]) -> list[torch.Tensor]:
        """Per-token `values` of shape `[1, T, ...]` or `[T, ...]` by sample, without padding."""
        width = batch["position_ids"].shape[-1]
        if values.shape[:2] == (1, width):
            values = values[0]
        if values.shape[:1] != (width,):
            raise PackingError(
                f"split got shape {tuple(values.shape)} for a row of {width} tokens; give one "
                "value per token, and pad shifted values with one in front"
            )
        parts = []
        start = 0
        count = batch.get("num_samples") if self._settings.fixed_shape else None
        for length in batch["seq_lengths"][:count].tolist():
            parts.append(values[start : start + length])
            start += length + -length % self._settings.align
        return parts


def settings_of(collator: PackedCollator) -> RowSettings:
    return collator._settings


def with_settings(collator: PackedCollator, **changes: Any) -> PackedCollator:
    """A copy of `collator`, of the same class, with some settings changed."""
    other = copy.copy(collator)
    other._settings = replace(collator._settings, **changes)
    return other
