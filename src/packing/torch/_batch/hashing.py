"""Hashes of tokens and of media, which are the same on every rank.

Shared prefixes are found by comparing hashes, since a token may be an id, an embedding or a part of
an image. Python's own hash of a string differs between processes, so it is never used here.
"""

import functools
import hashlib
from collections.abc import Iterable

import numpy as np
import torch

from packing._core.types import Int64s
from packing.torch._batch.moving import on_host

_PIECE = 2**16  # words hashed at a time
_HASHED_FEATURES = 64
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def mixed(hashes: Int64s, keys: Iterable[Int64s]) -> Int64s:
    """`hashes` with each of `keys` mixed in, value by value."""
    for key in keys:
        hashes = hashes * 0x2545F4914F6CDD1D + key
        hashes ^= hashes >> 29
    return hashes


def hash_by_token(keys: Iterable[torch.Tensor]) -> list[Int64s]:
    """For each key, `[B * T]` from `[B, T, ...]`. It covers only part of a long vector."""
    return [hashes.numpy() for hashes in on_host(list(map(_hashed, keys)))]


def _hashed(key: torch.Tensor) -> torch.Tensor:
    flat = key.detach().reshape(key.shape[0] * key.shape[1], -1)
    flat = flat[:, :: max(flat.shape[1] // _HASHED_FEATURES, 1)]
    bits = flat.contiguous().view(_INTEGERS[flat.element_size()]).long()
    if bits.shape[1] > 1:
        bits = (bits * _factors(bits.device)[: bits.shape[1]]).sum(dim=1)
    return bits.reshape(-1)


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    """Random odd numbers, one for each place in a piece."""
    factors = np.random.default_rng(0).integers(2**62, size=_PIECE) * 2 + 1
    return torch.from_numpy(factors).to(device)


def fingerprint(value: object) -> int:
    """A hash of all the contents of an image, in any form, or of a nest of images."""
    if isinstance(value, torch.Tensor) and not value.numel():
        return hash(value.shape)
    if isinstance(value, torch.Tensor):  # on its own device, since a video is slow to copy
        flat = value.detach().flatten().contiguous()
        size = value.element_size()
        if len(flat) * size % 8 or flat.storage_offset() * size % 8:  # it is read in whole words
            flat = torch.cat([flat, flat.new_zeros(-len(flat) % (8 // size))])
        pieces = flat.view(torch.int64).split(_PIECE)  # type: ignore[no-untyped-call]
        sums = []
        for piece in pieces:
            stirred = (piece >> 29).bitwise_xor_(piece)
            sums.append(stirred.mul_(_factors(piece.device)[: len(piece)]).sum())
        return hash((*value.shape, *torch.stack(sums).tolist()))
    if hasattr(value, "items"):
        return fingerprint(list(value.items()))
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return hash(tuple(map(fingerprint, value)))  # type: ignore[call-overload]
    if value is None or isinstance(value, str | bytes | int | float):
        value = memoryview(repr(value).encode())
    if hasattr(value, "tobytes"):
        return hash(tuple(hashlib.sha256(value.tobytes()).digest()))
    return id(value)
