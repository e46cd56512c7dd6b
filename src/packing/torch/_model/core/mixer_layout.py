"""Index arrays that lay a packed row out for a mixer. All layers of a call share them.

A mixer, such as a convolution or a scan, carries state along its row. On a packed row, one sample
would leak into the next. So the tokens are gathered into a safe layout first, and the outputs are
put back afterwards. There are three layouts:

- `paths` gives each sample a row of its own, as in the padded batch. It suits any mixer.
- `stretches` cuts the prefix tree at its branches. A scan starts each from its parent's state.
- `with_history` puts each run's last few ancestors before it, for a short convolution.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packing._core.types import Int64s
from packing.torch._model.core.packed_row import PackedRow, select, stretch_edges

# A batch's rows times width, over its tokens. On a GPU, another call costs more than padding does.
_MOST_CPU_PADDING = 1.25
_MOST_GPU_PADDING = 4
_CHUNK = 64  # scans work on no fewer tokens at a time


class Batch(NamedTuple):
    """`tokens` is `[rows, width]`: tokens of the packed row, and its length for padding."""

    tokens: Tensor
    real: Tensor | None = None  # `[rows, width]`, for paths
    parents: Tensor | None = None  # for stretches: their parents' places among those that fork
    forks: bool = False
    cu_seqlens: Tensor | None = None  # if the stretches lie end to end, in one row


class Batches(NamedTuple):
    batches: list[Batch]
    places: Tensor  # by token of the row: where its output is in the batches, laid end to end


class MixerLayout:
    """Reaches each mixer as a keyword, also when a checkpoint is recomputed.

    It is no dataclass, because FSDP copies those in every layer.
    """

    def __init__(self, row: PackedRow, implementation: str) -> None:
        self.implementation = implementation  # the model's own attention
        self.row = row
        self._made = dict[Any, Any]()
        samples = row.samples
        firsts = samples.indices[samples.offsets[:-1]]
        lasts = samples.indices[samples.offsets[1:] - 1]
        self.has_holes = bool((lasts - firsts >= samples.lengths).any())
        self.has_left_padding = bool((firsts > samples.starts).any())

    def get(self, name: str, device: torch.device, *options: int) -> Any:
        """What the method `name` makes, on `device`."""
        key = name, device, *options
        if key not in self._made:
            with torch.inference_mode(False):
                self._made[key] = getattr(self, f"_{name}")(device, *options)
        return self._made[key]

    def _paths(self, device: torch.device, most: int, same_width: bool, doubles: bool) -> Batches:
        """Each sample with its own padding and holes, in batches of about `most` tokens.

        With `doubles`, a batch of one row that needs its mask has that row twice.
        """
        row = self.row
        paths = sorted(_whole_paths(row), key=len, reverse=True)
        least_width = len(paths[0]) if same_width else 0
        grids = []
        while paths:
            count = max(most // max(len(paths[0]), least_width), 1)
            grid = _padded(paths[:count], len(row), least_width)
            has_padding = grid.max() >= len(row.distinct)
            grids.append(
                grid.repeat(2, axis=0) if doubles and len(grid) == 1 and has_padding else grid
            )
            del paths[:count]
        batches = [Batch(*_on(device, grid, grid < len(row.distinct))) for grid in grids]
        return Batches(batches, *_on(device, _places(grids, len(row))))

    def _stretches(self, device: torch.device, is_varlen: bool) -> Batches:
        """The stretches with no branch in them. A batch comes after those of its rows' parents.

        With `is_varlen`, each level of the tree is one batch with no padding.
        """
        edges = stretch_edges(self.row.ends)
        parents = edges.searchsorted(self.row.parents[edges[:-1]], "right") - 1
        levels = np.zeros_like(parents)
        for stretch in np.flatnonzero(parents >= 0):
            levels[stretch] = levels[parents[stretch]] + 1
        grids = []
        batches = []
        states = dict[int, int]()  # by stretch that forks: the place of its final state
        lengths = np.diff(edges)
        forks = np.isin(np.arange(len(parents)), parents)
        for level in range(levels.max() + 1):
            found = np.flatnonzero(levels == level)
            most = _MOST_CPU_PADDING if device.type == "cpu" else _MOST_GPU_PADDING
            for chosen in [found] if is_varlen else _alike(found, lengths, most):
                rows = [np.arange(*edges[stretch : stretch + 2]) for stretch in chosen]
                grids.append(_padded([np.concatenate(rows)] if is_varlen else rows, len(self.row)))
                above = (
                    np.array([states[stretch] for stretch in parents[chosen]]) if level else None
                )
                offsets = np.append(0, lengths[chosen].cumsum()) if is_varlen else None
                tokens, above, offsets = _on(device, grids[-1], above, offsets)
                batch = Batch(tokens, None, above, bool(forks[chosen].any()), offsets)
                states.update(zip(chosen if batch.forks else (), itertools.count(len(states))))
                batches.append(batch)
        return Batches(batches, *_on(device, _places(grids, len(self.row))))

    def _with_history(self, device: torch.device, reach: int) -> tuple[Tensor, ...]:
        """The row with `reach` ancestors before each run, and its tokens' places there."""
        count = len(self.row)
        before = np.append(self.row.parents, -1) % (count + 1)  # a parent, or else the padding
        starts = np.flatnonzero(before[:-1] != np.arange(-1, count - 1))
        history = np.empty((len(starts), reach), np.int64)
        for back in range(reach):
            history[:, -1 - back] = before[history[:, -back] if back else starts]
        tokens = np.insert(np.arange(count), starts.repeat(reach), history.ravel())
        places = np.arange(count) + reach * starts.searchsorted(np.arange(count), "right")
        return tuple(_on(device, tokens, places))


def _whole_paths(row: PackedRow) -> Iterator[Int64s]:
    """The tokens of each sample that adds any, by column. Padding is `len(row)`."""
    samples = row.samples
    starts = samples.starts
    for sample in np.unique(samples.offsets.searchsorted(row.distinct, "right")) - 1:
        places = samples.indices[samples.offsets[sample] : samples.offsets[sample + 1]]
        path = np.full(places[-1] + 1 - starts[sample], len(row))
        path[places - starts[sample]] = row.host_inverse[places]
        yield path
    # Padding that is computed too stands alone, in its own column.
    real_tokens = len(row.distinct)
    for token, index in enumerate(row.indices[real_tokens:].tolist(), real_tokens):
        yield np.append(np.full(index % samples.shape[1], len(row)), token)


def _alike(items: Int64s, lengths: Int64s, most: float) -> Iterator[Int64s]:
    """Groups of the items that make batches with little padding."""
    items = items[np.argsort(-lengths[items], kind="stable")]
    while len(items):
        sizes = -(-lengths[items] // _CHUNK)
        count = int((sizes[0] * np.arange(1, len(items) + 1) <= most * sizes.cumsum()).sum())
        yield items[:count]
        items = items[count:]


def _padded(rows: list[Int64s], fill: int, least_width: int = 0) -> Int64s:
    grid = np.full((len(rows), max(least_width, *map(len, rows))), fill)
    for line, row in zip(grid, rows, strict=True):
        line[: len(row)] = row
    return grid


def _places(grids: list[Int64s], count: int) -> Int64s:
    """Where each of `count` tokens first stands in the grids."""
    tokens = np.concatenate([grid.ravel() for grid in grids])
    return np.unique(tokens, return_index=True)[1][:count]


def _on(device: torch.device, *arrays: Any) -> list[Any]:
    return [
        None if array is None else torch.from_numpy(array).to(device, non_blocking=True)
        for array in arrays
    ]


def gather(values: Tensor, tokens: Tensor) -> Tensor:
    """`[1, row, ...]` to `[*tokens.shape, ...]`, with zeros for the padding."""
    flat = tokens.flatten()
    found = select(values[0], flat.clamp(max=values.shape[1] - 1))
    is_padding = (flat == values.shape[1]).view(-1, *[1] * (found.ndim - 1))
    return found.masked_fill(is_padding, 0).view(*tokens.shape, *values.shape[2:])


def scatter(outputs: list[Tensor], places: Tensor) -> Tensor:
    """Batches' `[rows, width, ...]` to `[1, row, ...]`."""
    flat = [output.flatten(0, 1) for output in outputs]
    return (torch.cat(flat) if len(flat) > 1 else flat[0]).index_select(0, places)[None]
