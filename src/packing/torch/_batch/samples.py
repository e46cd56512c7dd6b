"""A batch's samples, and the one definition of when two of their tokens are the same."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from packing import PrefixTree
from packing._core.types import Bools, Int64s
from packing.torch._batch.names import IGNORED

_HASHED_FEATURES = 64
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def predicting(batch: Mapping[str, object]) -> torch.Tensor | None:
    """`[B, T]`: the outputs from which a causal model predicts a label. None without labels."""
    shifted = batch.get("shift_labels")
    labels = batch.get("labels") if shifted is None else shifted
    if not isinstance(labels, torch.Tensor | np.ndarray) or labels.ndim != 2:
        return None
    counted = torch.as_tensor(labels != IGNORED)
    return torch.nn.functional.pad(counted[:, 1:], (0, 1)) if shifted is None else counted


def token_keys(
    inputs: Mapping[str, torch.Tensor], origins: Sequence[torch.Tensor] = ()
) -> list[torch.Tensor]:
    """All that makes a token what it is, each `[B, T, ...]`. Nothing, if none may be merged.

    Two tokens are the same if they and all before them agree in every key. Equal values may come
    from different parameters, so `inputs` that carry a gradient need `origins`, such as the ids
    that they were made from.
    """
    tracked = [each for each in inputs.values() if each.requires_grad and torch.is_grad_enabled()]
    if tracked and (not origins or any(each.retains_grad for each in tracked)):
        return []
    return [*inputs.values(), *origins]


@dataclass(frozen=True, kw_only=True, eq=False)
class Samples:
    """Sample `s` is the tokens at `indices[offsets[s]:offsets[s + 1]]` of the flattened batch."""

    indices: Int64s
    offsets: Int64s
    shape: tuple[int, ...]  # of the batch

    @classmethod
    def of(cls, real: Bools, restarts: Bools | None = None) -> "Samples":
        """Each row is a sample, unless `restarts` marks where others begin in it."""
        indices = np.flatnonzero(real)
        firsts = np.diff(indices // real.shape[1], prepend=-1) > 0
        if restarts is not None:
            firsts |= restarts.ravel()[indices]
        offsets = np.append(np.flatnonzero(firsts), len(indices))
        return cls(indices=indices, offsets=offsets, shape=real.shape)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def lengths(self) -> Int64s:
        return np.diff(self.offsets)

    @property
    def starts(self) -> Int64s:
        """The index at which each sample begins. A row's first has its left padding too."""
        firsts = self.indices[self.offsets[:-1]]
        rows = firsts // self.shape[1]
        return np.where(np.diff(rows, prepend=-1) > 0, rows * self.shape[1], firsts)

    def as_key(self, values: Int64s) -> torch.Tensor:
        """`[B, T]`, from one value for each of the samples' tokens."""
        key = np.zeros(self.size, np.int64)
        key[self.indices] = values
        return torch.from_numpy(key).view(self.shape)

    def ahead(self, keys: Sequence[torch.Tensor], lasts: Int64s) -> torch.Tensor:
        """A key for what follows each token up to `lasts`, which it sees too."""
        if (lasts[lasts] != lasts).any():  # those see further still
            return self.as_key(np.arange(len(lasts)))
        sums = self._hashes(keys).cumsum()
        return self.as_key(sums[lasts] - sums)

    def tree(self, keys: Sequence[torch.Tensor]) -> PrefixTree:
        """The tree in which tokens are alike if their `keys` hash alike, and their columns too."""
        hashes = self._hashes(keys)
        return PrefixTree([hashes[a:b] for a, b in itertools.pairwise(self.offsets.tolist())])

    def _hashes(self, keys: Sequence[torch.Tensor]) -> Int64s:
        hashes = self.indices  # with no keys, no two are alike
        if keys:
            hashes = hashes - hashes[self.offsets[:-1].repeat(self.lengths)]
        for key in keys:
            hashes = hashes * 0x2545F4914F6CDD1D + _hashed(key)[self.indices]
            hashes ^= hashes >> 29
        return hashes

    def agree(self, keys: Sequence[torch.Tensor], stand_ins: Int64s) -> bool:
        """Whether each token equals its stand-in. Hashes collide, and cover part of a vector."""
        replaced = self.indices != stand_ins
        pairs = torch.from_numpy(np.stack([self.indices[replaced], stand_ins[replaced]]))
        flat = (key.detach().flatten(0, 1) for key in keys)
        return all(torch.equal(*each[pairs.to(each.device)]) for each in flat)


def _hashed(key: torch.Tensor) -> Int64s:
    flat = key.detach().reshape(key.shape[0] * key.shape[1], -1)
    flat = flat[:, :: max(flat.shape[1] // _HASHED_FEATURES, 1)]
    bits = flat.contiguous().view(_INTEGERS[flat.element_size()]).long()
    if bits.shape[1] > 1:
        factors = np.random.default_rng(0).integers(2**40, size=bits.shape[1]) * 2 + 1
        bits = (bits * torch.from_numpy(factors).to(bits.device)).sum(dim=1)
    hashes: Int64s = bits.reshape(-1).cpu().numpy()
    return hashes
