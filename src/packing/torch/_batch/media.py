"""Finds which tokens of a padded batch stand for each of its images, videos and sounds.

Processors join the media of all rows along one axis, and leave placeholders in `input_ids`.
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
from packing.torch._batch.names import MEDIA_KINDS, TOKEN_KINDS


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
        taken = {}
        for name, value in self.fields.items() if items else ():
            at = np.concatenate([np.arange(*self.offsets[name][i : i + 2]) for i in items])
            if (np.diff(at) == 1).all() and len(at):
                taken[name] = value[at[0] : at[-1] + 1]  # a view
            else:
                taken[name] = [value[i] for i in at] if isinstance(value, list) else value[at]
        return taken

    @cached
    def fingerprints(self) -> list[int]:
        """By item. Equal values with gradients of their own are different items."""
        found = []
        for item in range(len(self.rows)):
            parts = [x[slice(*self.offsets[k][item : item + 2])] for k, x in self.fields.items()]
            is_tracked = getattr(parts[0], "requires_grad", False)
            found.append(item + 1 if is_tracked else fingerprint(parts))
        return found

    def origins(self) -> torch.Tensor:
        """`[B, T]`: the fingerprint of the item that each token stands for, and 0 for text."""
        return torch.from_numpy(np.array([*self.fingerprints, 0], np.int64)[self.items])


def find_media(batch: Mapping[str, Any], real: Bools) -> list[Media]:
    """Each kind of media that the batch holds as one tensor or array."""
    kinds = {k: names for k, names in MEDIA_KINDS.items() if _is_numeric(batch.get(names[0]))}
    return [_read(batch, real, kind, len(kinds) == 1) for kind in kinds]


def _is_numeric(value: Any) -> bool:
    return torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype != object)


def _read(batch: Mapping[str, Any], real: Bools, kind: int, is_only_kind: bool) -> Media:
    name, grid = MEDIA_KINDS[kind][:2]
    fields = {each: batch[each] for each in MEDIA_KINDS[kind] if batch.get(each) is not None}
    sizes = np.ones(len(batch[name]), np.int64)
    if grid in fields:  # the values are patches
        sizes = torch.as_tensor(fields[grid]).prod(dim=-1).cpu().numpy()
    offsets = {each: np.arange(len(sizes) + 1) for each in fields}
    offsets[name] = np.append(0, sizes.cumsum())
    fits = all(len(fields[each]) == offsets[each][-1] for each in fields)
    # Idefics and Mllama keep a row's images together, on a second axis.
    by_row = kind == 1 and batch[name].ndim > 4 and "image_sizes" not in fields

    marks = [] if by_row or not fits else list(_placeholders(batch, real, kind))
    found = [each for each in (_match(mark, sizes) for mark in marks) if each is not None]
    if not found and fits and not by_row:
        loose = list(_placeholders(batch, real, kind, may_stand_alone=kind == 3))
        for options in _token_counts(fields, loose):
            if found := [x for mark in loose for each in options for x in _fit(mark, each)]:
                break
        if not found and kind == 3 and len(sizes) != len(real):
            found = [each for each in (_match(mark, sizes) for mark in loose) if each is not None]
    most = max(((each >= 0).sum() for each in found), default=0)
    found = [each for each in found if (each >= 0).sum() == most or not is_only_kind]
    rows = [np.nonzero(each >= 0)[0][np.diff(each[each >= 0], prepend=-1) > 0] for each in found]
    if found and all(np.array_equal(each, rows[0]) for each in rows):
        return Media(fields, offsets, found[0], rows[0])
    is_uneven = found or any(mark.sum() > 8 and not mark.any(axis=1).all() for mark in marks)
    if fits and len(sizes) == len(real) and not is_uneven:
        each_row = np.arange(len(real))
        return Media(fields, offsets, np.broadcast_to(each_row[:, None], real.shape), each_row)
    marked = f"the processor's {TOKEN_KINDS} too, or " * (batch.get(TOKEN_KINDS) is None)
    raise PackingError(
        f"the field {name!r} has {len(batch[name]):,} rows, and nothing tells which of the batch's "
        f"{len(real):,} they belong to; give {marked}a list with each row's own"
    )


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
        for each in np.setdiff1d(ids[in_a_run & real], [] if may_stand_alone else ids[~in_a_run]):
            yield ids == each


def _token_counts(fields: dict[str, Any], marks: list[Bools]) -> Iterator[list[list[set[int]]]]:
    """The tokens that each item may take, for each size of tower. The likelier rules come first."""
    for name in fields.keys() & {"input_features_mask", "feature_attention_mask"}:
        frames = torch.as_tensor(fields[name]).flatten(1).sum(dim=1).long().tolist()
        yield [[{n // step, -(-n // step)} for n in frames] for step in (1, 2, 4, 8, 16, 32)]
    if "image_sizes" in fields and fields["pixel_values"].ndim == 5 and marks:
        tiles = torch.as_tensor(fields["pixel_values"]).flatten(2).any(dim=2).sum(dim=1).tolist()
        images = list(zip(torch.as_tensor(fields["image_sizes"]).tolist(), tiles, strict=True))
        sides = range(1, math.isqrt(max(int(each.sum()) for each in marks) // len(tiles)) + 1)
        yield [[_tiled(size, side, [n - 1]) for size, n in images] for side in sides]
        yield [[_tiled(size, side, range(n)) for size, n in images] for side in sides]


def _tiled(size: list[int], side: int, tiles: Iterable[int]) -> set[int]:
    """LLaVA-NeXT's tokens: an overview, and any grid of tiles less its margins, with line ends."""
    (height, width) = size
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
