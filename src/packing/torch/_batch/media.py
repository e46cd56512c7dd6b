"""Finds which tokens of a padded batch stand for each of its images, videos and sounds.

Processors join the media of all rows along one axis, and leave placeholders in `input_ids`. To move
a row, we must know which items are its own. The batch does not say, so we try these in turn:

1. Items take the placeholders one run each, or in proportion to their sizes.
2. Each item takes a count that a known kind of tower would give it.
3. There are as many items as rows, and each row has one.

If the readings that fit disagree about the rows, that is an error and never a guess.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packing import PackingError
from packing._core.lazy import cached
from packing._core.types import Bools, Int64s
from packing.torch._batch.hashing import fingerprint
from packing.torch._batch.names import AUDIO, IMAGE, MEDIA_KINDS, TOKEN_KINDS


@dataclass(frozen=True, eq=False)
class Media:
    """The items of one kind, such as images."""

    fields: dict[str, Any]
    offsets: dict[str, Int64s]  # by field: where each item starts in it, and the end
    items: Int64s  # `[B, T]`: the item that a token stands for, or -1
    rows: Int64s  # by item

    @property
    def name(self) -> str:
        """Of the field with the values."""
        return next(iter(self.fields))

    def take(self, rows: list[int]) -> dict[str, Any]:
        """The fields for these rows. As from a processor, there are none for no items."""
        items = [item for row in rows for item in np.flatnonzero(self.rows == row)]
        if not items:
            return {}
        taken = {}
        for name, value in self.fields.items():
            offsets = self.offsets[name]
            indices = np.concatenate(
                [np.arange(offsets[item], offsets[item + 1]) for item in items]
            )
            if len(indices) and (np.diff(indices) == 1).all():
                taken[name] = value[indices[0] : indices[-1] + 1]  # a view, not a copy
            elif isinstance(value, list):
                taken[name] = [value[index] for index in indices]
            else:
                taken[name] = value[indices]
        return taken

    @cached
    def fingerprints(self) -> list[int]:
        """By item. Equal values with gradients of their own are different items."""
        found = []
        for item in range(len(self.rows)):
            parts = []
            for name, value in self.fields.items():
                start, stop = self.offsets[name][item : item + 2]
                parts.append(value[start:stop])
            is_tracked = getattr(parts[0], "requires_grad", False)
            found.append(item + 1 if is_tracked else fingerprint(parts))
        return found

    def origins(self) -> torch.Tensor:
        """`[B, T]`: the fingerprint of the item that each token stands for, and 0 for text."""
        return torch.from_numpy(np.array([*self.fingerprints, 0], np.int64)[self.items])


def find_media(batch: Mapping[str, Any], real: Bools) -> list[Media]:
    """Each kind of media that the batch holds as one tensor or array."""
    kinds = [kind for kind, names in MEDIA_KINDS.items() if _is_numeric(batch.get(names[0]))]
    return [_read(batch, real, kind, len(kinds) == 1) for kind in kinds]


def _is_numeric(value: Any) -> bool:
    return torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype != object)


def _read(batch: Mapping[str, Any], real: Bools, kind: int, is_only_kind: bool) -> Media:
    name, grid = MEDIA_KINDS[kind][:2]
    fields = {field: batch[field] for field in MEDIA_KINDS[kind] if batch.get(field) is not None}
    sizes = np.ones(len(batch[name]), np.int64)  # by item: its entries in the values
    if grid in fields:  # the values are patches
        sizes = torch.as_tensor(fields[grid]).prod(dim=-1).cpu().numpy()
    offsets = {field: np.arange(len(sizes) + 1) for field in fields}
    offsets[name] = np.append(0, sizes.cumsum())
    fields_agree = all(len(fields[field]) == offsets[field][-1] for field in fields)
    # Idefics and Mllama keep a row's images together, on a second axis.
    is_by_row = kind == IMAGE and batch[name].ndim > 4 and "image_sizes" not in fields

    candidates = []
    readings = []  # each is `[B, T]`: the item that a token stands for, or -1
    if fields_agree and not is_by_row:
        candidates = list(_placeholders(batch, real, kind))
        readings = _by_sizes(candidates, sizes)
        if not readings:
            loose = list(_placeholders(batch, real, kind, may_stand_alone=kind == AUDIO))
            readings = _by_token_counts(loose, fields)
            if not readings and kind == AUDIO and len(sizes) != len(real):
                readings = _by_sizes(loose, sizes)

    if readings and is_only_kind:  # the longest runs are the placeholders, and the others are text
        most = max((items >= 0).sum() for items in readings)
        readings = [items for items in readings if (items >= 0).sum() == most]
    owners = list(map(_rows_of, readings))
    if readings and all(np.array_equal(rows, owners[0]) for rows in owners):
        return Media(fields, offsets, readings[0], owners[0])

    some_row_has_none = any(marks.sum() > 8 and not marks.any(axis=1).all() for marks in candidates)
    if fields_agree and len(sizes) == len(real) and not readings and not some_row_has_none:
        rows = np.arange(len(real))
        return Media(fields, offsets, np.broadcast_to(rows[:, None], real.shape), rows)
    marked = f"the processor's {TOKEN_KINDS} too, or " if batch.get(TOKEN_KINDS) is None else ""
    raise PackingError(
        f"the field {name!r} has {len(batch[name]):,} rows, and nothing tells which of the batch's "
        f"{len(real):,} they belong to; give {marked}a list with each row's own"
    )


def _rows_of(items: Int64s) -> Int64s:
    """The row of each item, from the item that each token stands for."""
    is_placeholder = items >= 0
    rows: Int64s = np.nonzero(is_placeholder)[0]
    return rows[np.diff(items[is_placeholder], prepend=-1) > 0]


def _by_sizes(candidates: list[Bools], sizes: Int64s) -> list[Int64s]:
    matches = (_match(marks, sizes) for marks in candidates)
    return [items for items in matches if items is not None]


def _by_token_counts(candidates: list[Bools], fields: dict[str, Any]) -> list[Int64s]:
    """The readings under the first rule that has any."""
    for towers in _token_counts(fields, candidates):
        readings: list[Int64s] = []
        for marks, counts in itertools.product(candidates, towers):
            readings += _fit(marks, counts)
        if readings:
            return readings
    return []


def _placeholders(
    batch: Mapping[str, Any], real: Bools, kind: int, may_stand_alone: bool = False
) -> Iterator[Bools]:
    """The marked tokens, or else those of each id that stands in runs."""
    if batch.get(TOKEN_KINDS) is not None:
        yield (torch.as_tensor(batch[TOKEN_KINDS]).cpu().numpy() == kind) & real
    elif batch.get("input_ids") is not None:
        ids = np.where(real, torch.as_tensor(batch["input_ids"]).cpu().numpy(), -1)
        repeats = np.pad(ids[:, 1:] == ids[:, :-1], ((0, 0), (1, 1)))
        in_a_run = repeats[:, 1:] | repeats[:, :-1]
        alone = [] if may_stand_alone else ids[~in_a_run]
        for token_id in np.setdiff1d(ids[in_a_run & real], alone):
            yield ids == token_id


def _token_counts(fields: dict[str, Any], marks: list[Bools]) -> Iterator[list[list[set[int]]]]:
    """The tokens that each item may take, for each size of tower. The likelier rules come first."""
    for name in fields.keys() & {"input_features_mask", "feature_attention_mask"}:
        frames = torch.as_tensor(fields[name]).flatten(1).sum(dim=1).long().tolist()
        yield [[{n // step, -(-n // step)} for n in frames] for step in (1, 2, 4, 8, 16, 32)]
    if "image_sizes" in fields and fields["pixel_values"].ndim == 5 and marks:
        tiles = torch.as_tensor(fields["pixel_values"]).flatten(2).any(dim=2).sum(dim=1).tolist()
        images = list(zip(torch.as_tensor(fields["image_sizes"]).tolist(), tiles, strict=True))
        most_tokens = max(int(marked.sum()) for marked in marks)
        sides = range(1, math.isqrt(most_tokens // len(tiles)) + 1)  # of a tile, in tokens
        yield [[_tiled(size, side, [n - 1]) for size, n in images] for side in sides]
        yield [[_tiled(size, side, range(n)) for size, n in images] for side in sides]


def _tiled(size: list[int], side: int, tiles: Iterable[int]) -> set[int]:
    """LLaVA-NeXT's tokens: an overview, and any grid of tiles less its margins, with line ends."""
    height, width = size
    counts = set()
    for down, across in ((d, n // d) for n in tiles for d in range(1, n + 1) if n % d == 0):
        rows = side * down
        columns = side * across
        if width * rows > height * columns:
            rows -= (rows - height * columns // width) // 2 * 2
        else:
            columns -= (columns - width * rows // height) // 2 * 2
        counts.add(side**2 + rows * (columns + 1))
    return counts


def _fit(marks: Bools, options: list[set[int]]) -> Iterator[Int64s]:
    """Each marked token's item, if each takes one of its counts. Several, if in doubt."""
    rows, columns = np.nonzero(marks)
    places = rows * (marks.shape[1] + 1) + columns
    # By the tokens taken so far, and then by the rows of the items: their counts.
    ways: dict[int, dict[tuple[int, ...], tuple[int, ...]]] = {0: {(): ()}}
    for counts in options:
        before = ways
        ways = {}
        for start, n in itertools.product(before, counts):
            if 0 < n <= len(places) - start and places[start + n - 1] - places[start] == n - 1:
                for owners, taken in itertools.islice(before[start].items(), 2):
                    ways.setdefault(start + n, {})[(*owners, rows[start])] = (*taken, n)
    for taken in ways.get(len(places), {}).values():
        found = np.full(marks.shape, -1)
        found[marks] = np.arange(len(taken)).repeat(taken)
        yield found


def _match(marks: Bools, sizes: Int64s) -> Int64s | None:
    """Each marked token's item, if items take tokens by their sizes, or else one run each."""
    rows, columns = np.nonzero(marks)
    items = None
    found = np.full(marks.shape, -1)
    runs = np.cumsum(np.diff(rows * (marks.shape[1] + 1) + columns, prepend=-2) > 1) - 1
    if len(rows) and runs[-1] + 1 == len(sizes):
        items = runs
    elif len(rows) and len(sizes) and not (sizes * len(rows) % sizes.sum()).any():
        counts = sizes * len(rows) // sizes.sum()
        spans = itertools.pairwise(np.append(0, counts.cumsum()))
        if all(rows[start] == rows[stop - 1] for start, stop in spans):
            items = np.arange(len(sizes)).repeat(counts)
    if items is None:
        return None
    found[marks] = items
    return found
