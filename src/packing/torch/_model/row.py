"""Which of a batch's tokens make up the packed row, and what each attends to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from packing import PrefixTree
from packing._core.types import Bools, Int64s
from packing._trees.tokens import from_flat

_HASHED_FEATURES = 64
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, kw_only=True, eq=False)
class Row:
    """The row is a series of runs. A run's queries are the last tokens of its keys."""

    sources: torch.Tensor  # by token of the row: its place in the flattened batch
    targets: torch.Tensor  # by place in the flattened batch: its token, or one past the last
    queries: list[int]  # by run
    keys: list[int]
    key_tokens: torch.Tensor | None  # the runs' keys end to end, if those are not just the row
    columns: Int64s | None  # beside the keys: their columns, if a sample has padding inside it
    made: dict[Any, Any] = field(default_factory=dict)  # masks and offsets, for all layers to use

    def __len__(self) -> int:
        return len(self.sources)

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """`[B, T, ...]` to `[1, tokens, ...]`."""
        return values.flatten(0, 1).index_select(0, self.sources.to(values.device))[None]

    def scatter(self, values: torch.Tensor) -> torch.Tensor:
        """`[tokens, ...]` to `[B * T, ...]`, with zeros for padding."""
        return select(torch.cat([values, values.new_zeros(1, *values.shape[1:])]), self.targets)


def select(values: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    tokens = tokens.to(values.device)
    if values.is_cuda and values.is_floating_point():
        # This adds up a repeated token's gradients in float32, where index_select would round each.
        flat = torch.nn.functional.embedding(tokens, values.flatten(1))
        return flat.view(len(tokens), *values.shape[1:])
    return values.index_select(0, tokens)


@dataclass(frozen=True, kw_only=True, eq=False)
class Samples:
    """Sample `s` is the tokens at `places[offsets[s]:offsets[s + 1]]` of the flattened batch."""

    places: Int64s
    offsets: Int64s
    size: int  # of the batch

    @classmethod
    def of(cls, real: Bools, restarts: Bools | None = None) -> "Samples":
        """Each row is a sample, unless `restarts` marks where others begin in it."""
        places = np.flatnonzero(real)
        firsts = np.diff(places // real.shape[1], prepend=-1) > 0
        if restarts is not None:
            firsts |= restarts.ravel()[places]
        return cls(
            places=places, offsets=np.append(np.flatnonzero(firsts), len(places)), size=real.size
        )

    def columns(self) -> Int64s:
        """By token: how far it stands from its sample's first."""
        return self.places - self.places[self.offsets[:-1].repeat(np.diff(self.offsets))]

    def tree(self, traits: Sequence[torch.Tensor]) -> PrefixTree:
        """Tokens are alike if all their `traits`, each `[B, T, ...]`, hash alike."""
        keys = self.columns()
        for trait in traits:
            keys = keys * 0x2545F4914F6CDD1D + _hashed(trait)[self.places]
            keys ^= keys >> 29
        return PrefixTree._of(from_flat(keys, self.offsets))


def _hashed(trait: torch.Tensor) -> Int64s:
    flat = trait.detach().reshape(trait.shape[0] * trait.shape[1], -1)
    flat = flat[:, :: max(flat.shape[1] // _HASHED_FEATURES, 1)]
    bits = flat.contiguous().view(_INTEGERS[flat.element_size()]).long()
    if bits.shape[1] > 1:
        factors = np.random.default_rng(0).integers(2**40, size=bits.shape[1]) * 2 + 1
        bits = (bits * torch.from_numpy(factors).to(bits.device)).sum(dim=1)
    hashes: Int64s = bits.reshape(-1).cpu().numpy()
    return hashes


def plan_row(
    samples: Samples, traits: Sequence[torch.Tensor], device: Any, kept: int | None
) -> Row:
    """Without `traits` nothing is shared. `kept` is a place of padding to run as a sample too."""
    lengths, count = np.diff(samples.offsets), len(samples.places)
    firsts = tokens = keys = np.arange(count)
    queries, key_counts = lengths, lengths
    if traits and len(lengths) > 1 and (tree := samples.tree(traits)).tokens() < count:
        layout = tree.layout(np.arange(len(lengths)))
        owners = samples.offsets[layout.sample_ids] + layout.position_ids
        paths = np.concatenate(layout.paths)
        if _truly_alike(traits, samples.places, samples.places[owners[paths]]):
            firsts, tokens, keys = owners, paths, layout.key_indices
            queries, key_counts = np.diff(layout.cu_seqlens_q), np.diff(layout.cu_seqlens_k)

    sources, columns = samples.places[firsts], samples.columns()
    has_holes = columns.sum() > (lengths * (lengths - 1) // 2).sum()
    columns = columns[firsts[keys]]
    if kept is not None:
        keys, sources = np.append(keys, len(sources)), np.append(sources, kept)
        queries, key_counts, columns = (
            np.append(each, 1) for each in (queries, key_counts, columns)
        )
    targets = np.full(samples.size, len(sources))
    targets[samples.places] = tokens
    return Row(
        sources=torch.from_numpy(sources).to(device),
        targets=torch.from_numpy(targets).to(device),
        queries=queries.tolist(),
        keys=key_counts.tolist(),
        key_tokens=torch.from_numpy(keys).to(device) if len(firsts) < count else None,
        columns=columns if has_holes else None,
    )


def _truly_alike(traits: Sequence[torch.Tensor], places: Int64s, stand_ins: Int64s) -> bool:
    """Hashes can collide, and they cover only some of an embedding."""
    replaced = places != stand_ins
    pairs = torch.from_numpy(np.stack([places[replaced], stand_ins[replaced]]))
    flat = (trait.detach().flatten(0, 1) for trait in traits)
    return all(torch.equal(*each[pairs.to(each.device)]) for each in flat)
