"""Reads a loop's batch, padded or ragged, into rows for the step and parts for the loss.

The model gets each row's tokens and media, wherever that row runs. The loss gets a padded dict with
every column of some rows, and their log-probabilities in the same shape.
"""

import functools
import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from packing import PackingError
from packing._core.errors import bad_argument
from packing._core.types import Int64s
from packing.torch._batch.media import Media, find_media
from packing.torch._batch.names import IGNORED, LABELS, MEDIA_FIELDS, TOKEN_KINDS
from packing.torch._batch.padded import check_rows, take_rows
from packing.torch._step.rows import TARGETS, Row, Unsupported, read_rows

_BY_TOKEN = ("input_ids", "attention_mask", "position_ids", "token_type_ids", TOKEN_KINDS)


class LoopBatch:
    """One rank's rows of one optimizer step.

    Attributes:
        computed: the indices of the rows that have a wanted token.
        rows: those rows, for the step.
        labels: by row, a number that it shares with the rows that must stay with it.
    """

    def __init__(self, batch: Any, mask: str | None, together: Any, device: torch.device) -> None:
        self._device = device
        self._samples = _as_samples(batch)
        self._batch = batch
        self._joined: set[str] = set()  # the fields with all rows' media end to end
        self._media: list[Media] = []
        if self._samples is None:
            self._check_padded(batch)
        inputs = list(map(self._inputs_of, range(len(self))))
        self.widths = [len(row["input_ids"]) for row in inputs]
        self.computed: list[int] = []
        self.rows: list[Row] = []
        self._columns: dict[int, Int64s] = {}  # by computed row: its wanted columns
        masks = [None] * len(self) if mask is None else self._column(mask, "mask")
        for index, (given, wanted) in enumerate(zip(inputs, masks, strict=True)):
            self._read(index, given, wanted)
        self.labels = self._read_labels(together)

    def __len__(self) -> int:
        return len(self._batch["input_ids"] if self._samples is None else self._samples)

    def _check_padded(self, batch: Any) -> None:
        ids = batch["input_ids"]
        if ids.ndim != 2 or ids.is_floating_point():
            raise bad_argument("input_ids", "is not [rows, tokens]", "give a padded tensor of ids")
        names = [name for name in _BY_TOKEN if _has(batch, name)]
        for name in names:
            if getattr(batch[name], "shape", None) != ids.shape:
                raise bad_argument(name, "has another shape than input_ids", "pad both alike")
        self._on_host = {name: torch.as_tensor(batch[name]).cpu() for name in names}
        real = self._on_host.get("attention_mask", torch.ones(ids.shape, device="cpu")) != 0
        fields = {name: batch[name] for name in (*names, *MEDIA_FIELDS) if _has(batch, name)}
        self._media = find_media(fields, real.numpy()) if len(ids) else []
        self._joined = {name for kind in self._media for name in kind.fields}
        check_rows(batch, len(ids), self._joined)

    def _inputs_of(self, index: int) -> dict[str, Tensor]:
        """A row's arguments for the model. Those by token are 1-D, and on the CPU."""
        if self._samples is not None:
            sample = self._samples[index]
            inputs = _by_token(sample, index)
            media = {name: sample.get(name) for name in MEDIA_FIELDS}
        else:
            inputs = {name: column[index] for name, column in self._on_host.items()}
            media = {}
            for name in MEDIA_FIELDS:
                if _has(self._batch, name) and name not in self._joined:  # a list, by row
                    media[name] = self._batch[name][index]
            for kind in self._media:
                media.update(kind.take([index]))
        for name, value in media.items():
            if value is not None:
                inputs[name] = torch.as_tensor(value)
        return inputs

    def _column(self, name: str, argument: str) -> Sequence[Any]:
        samples = self._samples
        if not all(
            _has(holder, name) for holder in ([self._batch] if samples is None else samples)
        ):
            raise bad_argument(
                argument, f"is {name!r}, which is no column of every row", "name one"
            )
        values = self._batch[name] if samples is None else [sample[name] for sample in samples]
        return values.cpu() if torch.is_tensor(values) else values  # type: ignore[return-value]

    def _read(self, index: int, given: dict[str, Any], mask: Any) -> None:
        """A wanted token is predicted from the real token before it, across any hole."""
        ids = given["input_ids"].long()
        given.setdefault("attention_mask", torch.ones_like(ids))
        real = np.flatnonzero(given["attention_mask"].numpy())
        is_wanted = np.ones(len(ids), bool)
        if mask is not None:
            is_wanted = (torch.as_tensor(mask) != 0).cpu().numpy()
        if is_wanted.shape != ids.shape:
            found = f"has the shape {list(is_wanted.shape)} in row {index}"
            raise bad_argument("mask", found, f"give it that of the row's input_ids, [{len(ids)}]")
        chosen = np.flatnonzero(is_wanted[real[1:]])
        if not len(chosen):
            return
        targets = torch.full_like(ids, IGNORED)
        targets[real[chosen]] = ids[real[chosen + 1]]
        call = {name: value[None] if name in _BY_TOKEN else value for name, value in given.items()}
        try:
            (row,) = read_rows(call, {TARGETS: targets[None]})
        except Unsupported as error:
            raise PackingError(f"row {index} cannot be read: {error.obstacle.cause}") from error
        self.computed.append(index)
        self.rows.append(row)
        self._columns[index] = real[chosen + 1]

    def _read_labels(self, together: Any) -> list[int]:
        if together is None:
            return list(range(len(self)))
        given = self._column(together, "together") if isinstance(together, str) else together
        if len(given) != len(self):
            found = f"has {len(given):,} labels for {len(self):,} rows"
            raise bad_argument("together", found, "give one for each row, or a column's name")
        numbers: dict[Hashable, int] = {}
        plain = (label.item() if hasattr(label, "item") else label for label in given)
        return [numbers.setdefault(label, len(numbers)) for label in plain]

    def refuse_fixed_columns(self, *, has_other_ranks: bool) -> None:
        """Raises for a column that cannot go along with its rows."""
        for holder in [self._batch] if self._samples is None else self._samples:
            for name, value in holder.items():
                parts = value if isinstance(value, list | tuple) else [value]
                if any(torch.is_tensor(part) and part.grad_fn is not None for part in parts):
                    raise bad_argument(
                        f"the column {name!r}", "has a gradient's graph", "detach it"
                    )
                if has_other_ranks and not torch.is_tensor(value):
                    _refuse_unpicklable(name, [part for part in parts if not torch.is_tensor(part)])

    def part(self, indices: list[int]) -> Any:
        """These rows with all their columns, padded."""
        if self._samples is not None:
            return _collated([self._samples[index] for index in indices], self._device)
        part = take_rows(self._batch, indices, len(self), self._joined)
        for kind in self._media:
            part.update(kind.take(indices))
        return part

    def spread(self, values: Tensor, order: Sequence[int], indices: list[int]) -> Tensor:
        """`[rows, width]` for the rows `indices`, from the wanted tokens of the rows `order`."""
        width = max((self.widths[index] for index in indices), default=0)
        if self._samples is None:
            width = self._batch["input_ids"].shape[1]
        starts = {index: place * width for place, index in enumerate(indices)}
        places = [np.empty(0, np.int64), *(starts[row] + self._columns[row] for row in order)]
        flat = values.new_zeros(len(indices) * width)
        flat = flat.index_copy(0, torch.from_numpy(np.concatenate(places)).to(flat.device), values)
        device = self._device if self._samples is not None else self._batch["input_ids"].device
        return flat.view(len(indices), width).to(device)

    def by_row(self, values: Tensor) -> dict[int, Tensor]:
        """Splits all wanted tokens' values among the rows that were computed."""
        sizes = [len(row.sources) for row in self.rows]
        return dict(zip(self.computed, torch.split(values, sizes), strict=True))

    def as_given(self, values: Tensor) -> Tensor | list[Tensor]:
        """All wanted tokens' values, in the caller's order and shape."""
        if self._samples is None:
            return self.spread(values, self.computed, list(range(len(self))))
        parts = self.by_row(values)
        return [
            self.spread(parts.get(index, values[:0]), [index] if index in parts else [], [index])[0]
            for index in range(len(self))
        ]


def stand_in(names: Sequence[str]) -> Row:
    """A row with no targets, for a rank that has none of its own but must run the model."""
    columns = {name: np.array([name == "attention_mask"] * 2, np.int64) for name in sorted(names)}
    nothing = np.empty(0, np.int64)
    return Row(columns=columns, sources=nothing, targets={TARGETS: nothing}, media={})


def _by_token(sample: Mapping[str, Any], index: int) -> dict[str, Tensor]:
    """The fields of a ragged row that the model takes, with one value for each token."""
    fields = {}
    for name in _BY_TOKEN:
        if sample.get(name) is None:
            continue
        fields[name] = torch.as_tensor(sample[name]).cpu().long()
        if fields[name].ndim != 1 or fields[name].shape != fields["input_ids"].shape:
            field = f"{name} of row {index}"
            raise bad_argument(field, "is not one value for each token", "give a flat list")
    return fields


def _has(batch: Any, name: str) -> bool:
    return name in batch.keys() and batch[name] is not None  # noqa: SIM118


def _as_samples(batch: Any) -> Sequence[Mapping[str, Any]] | None:
    """Ragged rows as one mapping each. None for padded tensors."""
    if hasattr(batch, "keys"):
        if not _has(batch, "input_ids"):
            raise bad_argument("batch", "has no input_ids", "tokenize it first")
        if torch.is_tensor(ids := batch["input_ids"]) and not ids.is_nested:
            return None
        check_rows(batch, len(ids))
        return [_sample_at(batch, index) for index in range(len(ids))]
    if not isinstance(batch, Sequence) or isinstance(batch, str):
        found = f"is a {type(batch).__name__}"
        raise bad_argument("batch", found, "give a dict of padded tensors, or a list of samples")
    samples = [row if hasattr(row, "keys") else {"input_ids": row} for row in batch]
    for index, sample in enumerate(samples):
        if not _has(sample, "input_ids"):
            raise bad_argument(f"row {index}", "has no input_ids", "tokenize it first")
    return samples


def _sample_at(columns: Any, index: int) -> dict[str, Any]:
    """One row of a dict of ragged columns. A value that is no column belongs to every row."""
    part = take_rows(columns, [index], len(columns["input_ids"]))
    return {name: value if value is columns[name] else value[0] for name, value in part.items()}


def _refuse_unpicklable(name: str, values: list[Any]) -> None:
    try:
        pickle.dumps(values)
    except Exception as error:
        reason = f"cannot move between ranks ({error})"
        raise bad_argument(f"the column {name!r}", reason, "leave it out of the batch") from error


def _collated(samples: Sequence[Mapping[str, Any]], device: torch.device) -> dict[str, Any]:
    """Numbers become tensors, padded on the right. Media and anything else stay lists."""
    part: dict[str, Any] = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        values = part[name] = [sample.get(name) for sample in samples]
        if name in MEDIA_FIELDS:
            continue
        try:
            tensors = [torch.as_tensor(value, device=device) for value in values]
            # One sample's `[0, 0]` must not make integers of another's floats.
            dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
            tensors = [tensor.to(dtype) for tensor in tensors]
            fill = IGNORED if name in LABELS else 0
            is_scalar = tensors[0].ndim == 0
            part[name] = torch.stack(tensors) if is_scalar else pad_sequence(tensors, True, fill)
        except (TypeError, ValueError, RuntimeError):  # text, or shapes that do not fit
            continue
    if "attention_mask" not in part:
        ones = [torch.ones(len(sample["input_ids"]), dtype=torch.long) for sample in samples]
        part["attention_mask"] = pad_sequence(ones, batch_first=True).to(device)
    return part
