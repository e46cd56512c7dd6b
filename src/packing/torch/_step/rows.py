"""Takes a call of a model apart into rows that can move, and joins rows into a new call.

A `Row` is one sample as NumPy arrays on the host: its tokens, its targets and its images. It can go
to any rank, and into a batch with any other rows. A call with anything that we cannot assign to one
row is `Unsupported`, and then runs as the framework made it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from packing import PackingError
from packing._core.types import Bools, Int64s
from packing.torch._batch.hashing import mixed
from packing.torch._batch.media import find_media
from packing.torch._batch.names import (
    BOUNDARY_FIELDS,
    IGNORED,
    MEDIA_FIELDS,
    MEDIA_KINDS,
    TOKEN_KINDS,
)
from packing.torch._batch.samples import read_samples
from packing.torch._distributed.exchange import CommonFault
from packing.torch._model.core.warning import Obstacle

TARGETS = "shift_labels"
_BY_COLUMN = ("input_ids", "attention_mask", "position_ids", "token_type_ids", TOKEN_KINDS)
# The heads read these, or they say nothing about a row.
_FOR_THE_CALL = (
    *("labels", TARGETS, "support_ids", "num_items_in_batch", "fused_lm_head"),
    *("output_router_logits", "return_dict", *BOUNDARY_FIELDS),
)


class Unsupported(CommonFault):
    """Why rows cannot be regrouped exactly. Its arguments are those of an `Obstacle`."""

    @property
    def obstacle(self) -> Obstacle:
        return Obstacle(*self.args)


@dataclass(frozen=True, kw_only=True, eq=False)
class Row:
    """One sample. Its positions may depend on its left padding."""

    columns: dict[str, Int64s]  # each `[width]`
    sources: Int64s  # the columns from which its targets are predicted
    targets: dict[str, Int64s]  # each `[sources, ...]`
    media: dict[str, Any]
    origins: Int64s | None = None  # `[width]`: the fingerprint of the image at each column, or 0

    @property
    def width(self) -> int:
        return len(self.columns["input_ids"])

    @property
    def length(self) -> int:
        """Its real tokens."""
        return int(np.count_nonzero(self.columns["attention_mask"]))

    def with_padding(self, count: int) -> "Row":
        """With that many masked columns after it."""
        columns = {name: np.pad(column, (0, count)) for name, column in self.columns.items()}
        return replace(self, columns=columns)

    def without_media(self) -> "Row":
        return replace(self, media={})

    @property
    def media_size(self) -> int:
        return sum(value.numel() for value in self.media.values() if torch.is_tensor(value))

    @property
    def kinds(self) -> frozenset[str]:
        return frozenset(names[0] for names in MEDIA_KINDS.values() if names[0] in self.media)

    @property
    def media_key(self) -> int:
        """Equal for rows with equal media."""
        origins = np.empty(0, np.int64) if self.origins is None else self.origins[self.origins != 0]
        return int(mixed(np.arange(len(origins)), [origins]).sum()) + self.media_size

    def cut(self, start: int, stop: int | None) -> "Row":
        """Some of its columns, with their targets and all of its media."""
        kept = (self.sources >= start) & (stop is None or self.sources < stop)
        return Row(
            columns={name: column[start:stop] for name, column in self.columns.items()},
            sources=self.sources[kept] - start,
            targets={name: target[kept] for name, target in self.targets.items()},
            media=self.media,
            origins=None if self.origins is None else self.origins[start:stop],
        )

    def unpadded(self) -> "Row":
        """Without its left padding, and with positions that start at 0, unless that is read."""
        if self.unattended():
            return self
        row = self.cut(int(self.columns["attention_mask"].argmax()), None)
        if (positions := row.columns.get("position_ids")) is not None:
            row.columns["position_ids"] = positions - positions[0]
        return row

    def for_media(self) -> "Row":
        """The row up to its last image or sound, with no targets. That makes its towers run."""
        assert self.origins is not None
        row = self.cut(0, int(np.flatnonzero(self.origins)[-1]) + 2)
        targets = {name: target[:0] for name, target in row.targets.items()}
        return replace(row, sources=row.sources[:0], targets=targets)

    def hashes(self) -> Int64s:
        """One for each token to compute. Rows share the tokens with which these begin alike."""
        real = np.flatnonzero(self.columns["attention_mask"])
        origins = np.zeros_like(real) if self.origins is None else self.origins[real]
        return mixed(real, [*(column[real] for column in self.columns.values()), origins])

    def unattended(self) -> int:
        """How many of its sources are padding, which attends to nothing."""
        return int((self.columns["attention_mask"][self.sources] == 0).sum())

    def stand_in(self) -> "Row":
        """One token with the same fields, for a rank that has no rows but must run the model."""
        columns = {name: np.array([name == "attention_mask"], np.int64) for name in self.columns}
        targets = {name: target[:0] for name, target in self.targets.items()}
        return Row(columns=columns, sources=self.sources[:0], targets=targets, media={})


def known_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    known = (*_BY_COLUMN, *_FOR_THE_CALL, *MEDIA_FIELDS)
    return {name: value for name, value in call.items() if name in known}


def read_rows(call: Mapping[str, Any], targets: Mapping[str, torch.Tensor]) -> list[Row]:
    """The call's samples. `targets` are `[B, T or T - 1, ...]`, by predicting column."""
    call = {name: value for name, value in call.items() if value is not None and value is not False}
    ids = call.get("input_ids")
    if not torch.is_tensor(ids) or ids.ndim != 2:
        raise Unsupported("its batches have no input_ids of shape [rows, tokens]")
    columns = {"attention_mask": np.ones(ids.shape, np.int64)}
    for name in filter(call.__contains__, _BY_COLUMN):
        if not torch.is_tensor(call[name]) or call[name].shape not in (ids.shape, ids[:1].shape):
            raise Unsupported(f"its {name} are not of shape [rows, tokens]")
        columns[name] = call[name].expand(ids.shape).long().cpu().numpy()
    real = columns["attention_mask"] != 0
    try:
        media = find_media(call, real)
    except PackingError as error:
        raise Unsupported("nothing tells which rows its images belong to") from error
    known = (*_BY_COLUMN, *_FOR_THE_CALL, *(name for kind in media for name in kind.fields))
    if unknown := [name for name in call if name not in known]:
        raise Unsupported(f"it passes the model {unknown[0]}")

    by_column = {name: target.long().cpu().numpy() for name, target in targets.items()}
    is_read = np.zeros(ids.shape, bool)
    if by_column:
        is_read[:, : by_column[TARGETS].shape[1]] = by_column[TARGETS] != IGNORED
    origins = mixed(np.zeros(ids.shape, np.int64), (kind.origins().numpy() for kind in media))
    rows = []
    for row, start, stop in _spans(call, real, is_read, bool(media)):
        sources = np.flatnonzero(is_read[row, start:stop])
        own_media = {}
        for kind in media:
            own_media.update(kind.take([row]))
        rows.append(
            Row(
                columns={name: columns[name][row, start:stop] for name in sorted(columns)},
                sources=sources,
                targets={name: by_column[name][row, start + sources] for name in by_column},
                media=own_media,
                origins=origins[row, start:stop] if media else None,
            )
        )
    return rows


def _spans(
    call: Mapping[str, Any], real: Bools, is_read: Bools, has_media: bool
) -> list[tuple[int, int, int]]:
    """Each sample's row, and the start and the end of its columns."""
    samples = read_samples(call, is_causal=True)
    rows, starts = np.divmod(samples.indices[samples.offsets[:-1]], real.shape[1])
    stops = samples.indices[samples.offsets[1:] - 1] % real.shape[1] + 1
    if len(np.unique(rows)) < len(real):
        raise Unsupported("one of its rows is all padding")
    if len(rows) == len(real):
        starts[:] = 0
    elif has_media or "position_ids" not in call:
        raise Unsupported("its rows hold several samples, with images or without position_ids")
    if (is_read & ~real & (real.cumsum(axis=1) > 0)).any():
        raise Unsupported("it has labels that are predicted from padding")
    return list(zip(rows, starts, stops, strict=True))


def join(rows: Sequence[Row], pad_id: int, device: torch.device) -> dict[str, Any]:
    """The rows as a batch, padded on the right, without their targets."""
    width = max(row.width for row in rows)
    batch = dict[str, Any]()
    for name in rows[0].columns:
        padded = np.full((len(rows), width), pad_id if name == "input_ids" else 0)
        for line, row in zip(padded, rows, strict=True):
            line[: len(row.columns[name])] = row.columns[name]
        batch[name] = torch.from_numpy(padded).to(device, non_blocking=True)
    for name in dict.fromkeys(name for row in rows for name in row.media):
        parts = [row.media[name] for row in rows if name in row.media]
        if torch.is_tensor(parts[0]):
            batch[name] = torch.cat([part.to(device, non_blocking=True) for part in parts])
        else:
            batch[name] = [item for part in parts for item in part]
    return batch


def origins_of(rows: Sequence[Row]) -> torch.Tensor:
    """`[B, T]`, for the rows as `join` lays them out."""
    found = np.zeros((len(rows), max(row.width for row in rows)), np.int64)
    for line, row in zip(found, rows, strict=True):
        if row.origins is not None:
            line[: len(row.origins)] = row.origins
    return torch.from_numpy(found)


def forms(rows: Sequence[Row]) -> set[tuple[str, object]]:
    """The rows' fields, and the shapes of their media. To be joined, they must agree in these."""
    found: set[tuple[str, object]] = {("fields", (*row.columns, *row.targets)) for row in rows}
    for row in rows:
        found.update((name, tuple(np.shape(value)[1:])) for name, value in row.media.items())
    return found
