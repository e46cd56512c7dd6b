"""Reads a batch: where its samples lie, which outputs predict a label, which tokens are alike.

A sample is a row without its padding, or a part of a row that a collator has packed. `Samples`
lists each one's tokens as indices into the flattened batch, and can merge the tokens with which
several samples begin.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packing import PackingError, PrefixTree
from packing._core.types import Bools, Int64s
from packing.torch._batch.hashing import hash_by_token, mixed
from packing.torch._batch.moving import on_host
from packing.torch._batch.names import IGNORED


def predicting(batch: Mapping[str, object]) -> Tensor | None:
    """`[B, T]`: the outputs from which a causal model predicts a label. None without labels."""
    shifted = batch.get("shift_labels")
    labels = batch.get("labels") if shifted is None else shifted
    if not isinstance(labels, Tensor | np.ndarray) or labels.ndim != 2:
        return None
    counted = torch.as_tensor(labels != IGNORED)
    return torch.nn.functional.pad(counted[:, 1:], (0, 1)) if shifted is None else counted


def token_keys(inputs: Mapping[str, Tensor], origins: Sequence[Tensor] = ()) -> list[Tensor]:
    """All that makes a token what it is, each `[B, T, ...]`. Nothing, if none may be merged.

    Two tokens are the same if they and all before them agree in every key. Equal values may come
    from different parameters, so `inputs` that carry a gradient need `origins`, such as the ids
    that they were made from.
    """
    tracked = [
        tensor for tensor in inputs.values() if tensor.requires_grad and torch.is_grad_enabled()
    ]
    if tracked and (not origins or any(tensor.retains_grad for tensor in tracked)):
        return []
    return [*inputs.values(), *origins]


class Merged(NamedTuple):
    """The samples' distinct tokens, depth first. A run is the tokens that one sample adds."""

    distinct: Int64s  # by distinct token: its index among the samples' tokens
    inverse: Int64s  # by token of the samples: its distinct token
    cu_seqlens: Int64s  # where each run starts, and the end


@dataclass(frozen=True, kw_only=True, eq=False)
class Samples:
    """Sample `s` is the tokens at `indices[offsets[s]:offsets[s + 1]]` of the flattened batch."""

    indices: Int64s
    offsets: Int64s
    shape: tuple[int, ...]  # of the batch

    @classmethod
    def of(cls, real: Bools, marks: Bools | None = None) -> "Samples":
        """Each row is a sample, unless `marks` show where others begin in it."""
        indices = np.flatnonzero(real)
        firsts = np.diff(indices // real.shape[1], prepend=-1) > 0
        if marks is not None:
            firsts |= marks.ravel()[indices]
        offsets = np.append(np.flatnonzero(firsts), len(indices))
        return cls(indices=indices, offsets=offsets, shape=real.shape)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def real(self) -> Bools:
        """`[B, T]`: true at the samples' tokens."""
        real = np.zeros(self.shape, bool)
        real.flat[self.indices] = True
        return real

    @property
    def lengths(self) -> Int64s:
        return np.diff(self.offsets)

    @property
    def starts(self) -> Int64s:
        """The index at which each sample begins. A row's first has its left padding too."""
        firsts = self.indices[self.offsets[:-1]]
        rows = firsts // self.shape[1]
        return np.where(np.diff(rows, prepend=-1) > 0, rows * self.shape[1], firsts)

    def as_key(self, values: Int64s) -> Tensor:
        """`[B, T]`, from one value for each of the samples' tokens."""
        key = np.zeros(self.size, np.int64)
        key[self.indices] = values
        return torch.from_numpy(key).view(self.shape)

    def ahead(self, keys: Sequence[Tensor], lasts: Int64s) -> Tensor:
        """A key for what follows each token up to `lasts`, which it sees too."""
        if (lasts[lasts] != lasts).any():  # those see further still
            return self.as_key(np.arange(len(lasts)))
        sums = self._hashes(keys).cumsum()
        return self.as_key(sums[lasts] - sums)

    def tree(self, keys: Sequence[Tensor]) -> PrefixTree:
        """The tree in which tokens are alike if their `keys` hash alike, and their columns too."""
        hashes = self._hashes(keys)
        return PrefixTree(
            [hashes[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]
        )

    def _hashes(self, keys: Sequence[Tensor]) -> Int64s:
        hashes = self.indices  # with no keys, no two are alike
        if keys:
            hashes = hashes - hashes[self.offsets[:-1].repeat(self.lengths)]
        return mixed(hashes, (key[self.indices] for key in hash_by_token(keys)))

    def merged(self, keys: Sequence[Tensor]) -> Merged:
        """The distinct tokens. Hashes collide, so those that are merged are also compared."""
        tree = self.tree(keys) if keys and len(self.lengths) > 1 else None
        if tree is not None and tree.tokens() < len(self.indices):
            layout = tree.layout(np.arange(len(self.lengths)))
            distinct = self.offsets[layout.sample_ids] + layout.position_ids
            inverse = np.concatenate(layout.paths)
            if self._are_equal(keys, distinct[inverse]):
                return Merged(distinct, inverse, layout.cu_seqlens_q.astype(np.int64))
        tokens = np.arange(len(self.indices))
        return Merged(tokens, tokens, self.offsets)

    def _are_equal(self, keys: Sequence[Tensor], replacements: Int64s) -> bool:
        """Whether each token agrees in all keys with the one that would replace it."""
        pairs = np.stack([self.indices, self.indices[replacements]])
        replaced = torch.from_numpy(pairs[:, pairs[0] != pairs[1]])
        verdicts = []
        for key in keys:
            own, other = key.detach().flatten(0, 1)[replaced.to(key.device, non_blocking=True)]
            verdicts.append((own == other).all())
        return all(on_host(verdicts))


def tokens_of(given: Mapping[str, Any]) -> Any:
    """The ids, or else the embeddings, or else None."""
    ids = given.get("input_ids")
    return given.get("inputs_embeds") if ids is None else ids


def has_equal_rows(given: Mapping[str, Any]) -> bool:
    """Whether two rows of a call have the same tokens."""
    tokens = tokens_of(given).detach().flatten(1)
    return len(tokens.unique(dim=0)) < len(tokens)


def one_token_for_no_rows(given: Mapping[str, Any]) -> dict[str, Any] | None:
    """A call in place of an empty one, whose rank must still run every layer with the others."""
    mask = given.get("attention_mask")
    if not torch.is_tensor(mask) or mask.ndim != 2 or len(mask):
        return None
    stand_in = {name: value for name, value in given.items() if name != "position_ids"}
    for name, value in stand_in.items():
        if torch.is_tensor(value) and value.shape[:2] == mask.shape:
            stand_in[name] = torch.cat([value, value.new_zeros(1, *value.shape[1:])])
    stand_in["attention_mask"][0, :1] = 1
    return stand_in


def read_samples(given: Mapping[str, Any], is_causal: bool) -> Samples:
    """Rows less their padding, split where a collator or restarting positions say."""
    mask = given.get("attention_mask")
    positions = given.get("position_ids")
    real = np.ones(tokens_of(given).shape[:2], bool) if mask is None else (mask != 0).cpu().numpy()
    marks = None
    if given.get("seq_idx") is not None and given["seq_idx"].numel() < real.size:
        raise PackingError(
            "tokens were added to this collated row, as under prompt tuning, so its samples would "
            "not be kept apart; pad the samples"
        )
    if given.get("cu_seq_lens_q") is not None and (mask is None or "seq_lengths" in given):
        edges = given["cu_seq_lens_q"].cpu().numpy()
        marks = np.zeros(real.size + 1, bool)
        marks[edges] = True
        if not is_causal and (lengths := given.get("seq_lengths")) is not None:
            # A sample would see the padding that aligns it.
            real[:] = False
            for start, length in zip(edges, lengths[lengths > 0].tolist(), strict=False):
                real.flat[start : start + length] = True
    elif given.get("seq_idx") is not None and "seq_lengths" in given:  # a collated row with media
        marks = np.diff(given["seq_idx"].cpu().numpy(), prepend=0) != 0
    elif mask is None and positions is not None and is_causal:
        marks = _position_marks(positions, real.shape)
    return Samples.of(real, marks)


def _position_marks(positions: Tensor, shape: tuple[int, ...]) -> Bools | None:
    """Of four axes, the first counts the text. Three are an image's, and tell nothing."""
    if positions.ndim == 3 and len(positions) != 4:
        return None
    counted = positions[0] if positions.ndim == 3 else positions
    return np.broadcast_to(restarts(counted.cpu().numpy()), shape)


def restarts(positions: Int64s) -> Bools:
    """Marks each position of `[..., T]` that is not one past the last, as transformers does.

    >>> restarts(np.array([0, 1, 2, 0, 1])).nonzero()[0].tolist()
    [3]
    """
    marks: Bools = np.diff(positions, prepend=positions[..., :1] - 1) != 1
    return marks
