"""Joins samples' fields into a row. Python integers stay in NumPy, which is quicker on few."""

import array
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packing import Layout, PackingError
from packing._core.types import Int64s
from packing.torch._batch.images import is_present, join_media, placeholder_of
from packing.torch._batch.names import FIRST_LABELS, IGNORED, LABELS, TOKEN_KINDS
from packing.torch._data.fields import LOSS_MASKS, Sample, is_number, is_numeric_sequence, length_of
from packing.torch._data.row import RowSettings

_MEDIA_VALUES = frozenset(("pixel_values", "pixel_values_videos", "input_features"))
_JOIN_ERRORS = (TypeError, ValueError, RuntimeError, OverflowError)


@dataclass(slots=True)
class Joiner:
    """Puts the fields of samples with these `lengths` in their places in `row`."""

    lengths: list[int]
    row: Layout
    settings: RowSettings

    def fields(self, samples: list[Sample]) -> dict[str, Any]:
        """Every field but a sample's own mask and positions, which describe it alone."""
        settings = self.settings
        batch = dict[str, Any]()
        declared = (*settings.token_fields, *settings.response_fields, *settings.sample_fields)
        names = itertools.chain(*samples) if samples else ("input_ids", *declared)
        for name in dict.fromkeys(names):
            values = [sample.get(name) for sample in samples]
            if name == "attention_mask":
                _refuse_padding(values)
            elif name == TOKEN_KINDS:  # a text-only sample may lack them
                pairs = zip(values, self.lengths, strict=True)
                values = [[0] * length if kinds is None else kinds for kinds, length in pairs]
            if name in settings.media_fields:
                if (media := join_media(samples, name)) is not None:
                    batch[name] = media
            elif name not in ("attention_mask", "position_ids"):
                per_token = name not in settings.sample_fields and _is_per_token(name, values)
                batch[name] = (self._by_token if per_token else self._by_sample)(name, values)
        if "labels" not in batch and "label" in batch and "labels" in settings.sample_fields:
            batch["labels"] = batch.pop("label")  # as transformers' collators do
        if not (has_labels := "labels" in batch):
            batch["labels"] = self._default_labels(batch, self._placeholders(samples, batch))
        if "labels" not in settings.sample_fields:
            self._ignore_first_labels(batch, has_labels)
        return batch

    def _by_sample(self, name: str, values: list[Any]) -> object:
        """`[samples]` for numbers, and otherwise the list."""
        if name in ("label", "labels") and values and all(map(is_numeric_sequence, values)):
            return _join([torch.as_tensor(labels)[None] for labels in values], name)  # multi-label
        if not all(map(is_number, values)):
            return values
        if shape := self.settings.fixed_shape:
            values += [self.settings.pad_values.get(name, 0)] * (shape[1] - len(values))
        return _join([value[None] if hasattr(value, "ndim") else [value] for value in values], name)

    def _by_token(self, name: str, values: list[Any]) -> Any:
        """`[1, T, ...]`. A response field ends where its sample ends."""
        sizes = list(map(length_of, values))
        partial = name in self.settings.response_fields
        if sizes != self.lengths:
            for index, (size, length) in enumerate(zip(sizes, self.lengths, strict=True)):
                if size > length or (size < length and not partial):
                    raise PackingError(
                        f"field {name!r} of sample {index} has {size} values for {length} "
                        "tokens; give one per token, or name it in response_fields or sample_fields"
                    )
        joined = _join(values, name)
        if name in ("input_ids", *LABELS) and type(joined) is not np.ndarray:
            if joined.ndim > 1 or (joined.is_floating_point() and len(joined)):
                raise PackingError(f"field {name!r} must be a flat sequence of integers per sample")
            joined = joined.long().numpy() if joined.is_cpu else joined.long()
        if sizes == self.lengths:
            return self._pad(name, joined)
        ends = self.row.cu_seqlens_padded[: len(sizes)] + np.array(self.lengths, np.int64)
        shifts = (ends - np.cumsum(sizes)).repeat(sizes)
        return self._pad(name, joined, np.arange(len(joined)) + shifts)

    def _pad(self, name: str, joined: Any, places: Int64s | None = None) -> Any:
        """Spreads `[N, ...]` over `[1, T, ...]`, by default at the places of the real tokens."""
        width = self.row.cu_seqlens_padded.item(-1)
        if len(joined) == width:
            # NumPy's `[None]` has a stride of 0, for which a compiled model would compile again.
            return joined.reshape(1, *joined.shape)
        joined = torch.as_tensor(joined)
        fill = self.settings.pad_values.get(name, 0)
        if not _can_hold(joined, fill):
            joined = joined.float() if isinstance(fill, float) else joined.long()
        padded = joined.new_full((1, width, *joined.shape[1:]), fill)
        padded[0, torch.from_numpy(self.row.token_indices if places is None else places)] = joined
        return padded

    def _placeholders(self, samples: list[Sample], batch: dict[str, Any]) -> Collection[int]:
        """The ids that stand for media: those given, or else the one that each sample repeats."""
        if self.settings.image_token_ids is not None or "shift_labels" in batch:
            return self.settings.image_token_ids or ()
        found = set()
        names = list(filter(batch.__contains__, self.settings.media_fields))
        for index, sample in enumerate(samples if names else ()):
            media = [name for name in names if is_present(sample.get(name))]
            if media and sample.get(TOKEN_KINDS) is None:
                placeholder = placeholder_of(sample["input_ids"])
                if placeholder is None or len(_MEDIA_VALUES.intersection(media)) > 1:
                    raise PackingError(
                        f"sample {index} has {media[0]} and no labels, and nothing tells which "
                        "tokens are its placeholders; give it labels, or pass the collator "
                        "image_token_ids=model.config.image_token_id, or () if there are none"
                    )
                found.add(placeholder)
        return found

    def _default_labels(self, batch: dict[str, Any], placeholders: Collection[int]) -> Any:
        """The tokens as labels `[1, T]`, less padding, placeholders and what a mask leaves out."""
        tokens = batch["input_ids"][0]
        if self.row.cu_seqlens.item(-1) < len(tokens):
            real = tokens[self.row.token_indices]
        else:
            real = tokens.copy() if type(tokens) is np.ndarray else tokens.clone()
        for placeholder in placeholders:
            real[real == placeholder] = IGNORED
        labels = self._pad("labels", real)
        for name in (TOKEN_KINDS, *LOSS_MASKS):
            if getattr(batch.get(name), "shape", None) == labels.shape:
                marks = torch.as_tensor(batch[name])
                labels = torch.as_tensor(labels)
                ignored = marks != 0 if name == TOKEN_KINDS else marks == 0
                labels = labels.masked_fill(ignored.to(labels.device), IGNORED)
        return labels

    def _ignore_first_labels(self, batch: dict[str, Any], are_given: bool) -> None:
        """Ignores each sample's first label, and adds a count where the mean would be NaN."""
        labels = batch["labels"][0]
        starts = self.row.cu_seqlens_padded[:-1]
        if getattr(labels, "is_cpu", False):
            labels = labels.numpy()
        if self.settings.shifts_labels:
            starts = starts if starts.item(-1) < len(labels) else starts[starts < len(labels)]
            if are_given and (labels[starts] != IGNORED).any() and _are_classes(batch):
                firsts = torch.full_like(torch.as_tensor(batch["labels"]), IGNORED)
                firsts[0, starts] = torch.as_tensor(labels[starts])
                batch[FIRST_LABELS] = firsts
            labels[starts] = IGNORED
        if "shift_labels" in batch:  # the model's loss reads these, and no join is crossed
            labels = batch["shift_labels"][0]
        if self.settings.fixed_shape:
            batch["num_items_in_batch"] = torch.as_tensor((labels != IGNORED).sum()).clamp(min=1)
        elif labels[-1] == IGNORED and (labels == IGNORED).all():
            batch["num_items_in_batch"] = 1


def _are_classes(batch: dict[str, Any]) -> bool:
    """Whether the labels differ from the tokens, as a token classifier's do."""
    labels = torch.as_tensor(batch["labels"])
    tokens = torch.as_tensor(batch["input_ids"])
    return bool(((labels != tokens.to(labels.device)) & (labels != IGNORED)).any())


def _is_per_token(name: str, values: list[Any]) -> bool:
    """Whether all are sequences of numbers. Raises if only some are."""
    if name == "input_ids" or all(numeric := list(map(is_numeric_sequence, values))):
        return True
    # An empty list may as well be one of text.
    if name in LABELS or any(map(len, itertools.compress(values, numeric))):
        raise PackingError(
            f"field {name!r} of sample {numeric.index(False)} is not a sequence of numbers; "
            "give one per token, or name it in sample_fields"
        )
    return False


def _join(values: Sequence[Any], name: str) -> Any:
    """The sequences end to end, in a new tensor or array. Python floats become float32."""
    try:
        return _concatenate(values)
    except _JOIN_ERRORS as error:
        first = next(filter(len, values), values[0])
        culprit = next((i for i, value in enumerate(values) if not _joins(first, value)), 0)
        raise PackingError(
            f"field {name!r} of sample {culprit} is not numbers of the same shape as in the other "
            f"samples ({error})"
        ) from error


def _joins(first: object, other: object) -> bool:
    try:
        _concatenate([first, other])
    except _JOIN_ERRORS:
        return False
    return True


def _concatenate(values: Sequence[Any]) -> Any:
    values = list(filter(length_of, values)) or values[:1] or [[]]
    if (kinds := set(map(type, values))) == {torch.Tensor}:
        return torch.cat(list(values))
    if kinds != {list}:
        if any(isinstance(value, torch.Tensor) for value in values):
            return torch.cat(list(map(torch.as_tensor, values)))
        if any(isinstance(value, np.ndarray) for value in values):
            return torch.from_numpy(np.concatenate(values))
        values = list(map(list, values))
    if values[0] and type(values[0][0]) in (int, float):
        for code in "qf":  # several times as fast as torch.tensor
            flat = array.array(code)
            try:
                for value in values:
                    flat.fromlist(value)
            except TypeError:
                continue
            joined = np.frombuffer(flat, code)
            return joined if code == "q" else torch.from_numpy(joined)
    return torch.tensor(list(itertools.chain(*values)))


def _can_hold(values: torch.Tensor, fill: float) -> bool:
    """Whether torch can pad this dtype, and with this value."""
    return values.dtype not in (torch.uint16, torch.uint32, torch.uint64) and (
        not fill or values.is_floating_point() or torch.tensor(fill).to(values.dtype).item() == fill
    )


def _refuse_padding(masks: list[Any]) -> None:
    for index, mask in enumerate(masks):
        if mask is not None and not (mask.all() if hasattr(mask, "all") else all(mask)):
            raise PackingError(
                f"field 'attention_mask' of sample {index} has zeros, so the sample is padded; "
                "tokenize without padding"
            )
