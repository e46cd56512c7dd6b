"""What a sampler plans from, one epoch's plan, and the record of what it has served."""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from packing import PackingError, PrefixTree, Schedule, schedule
from packing._core.lazy import cached
from packing._core.types import Bools, Int64s


class Epoch:
    """A schedule of the samples that were not `skipped`, having been served under another plan."""

    def __init__(self, plan: Schedule, samples: int, skipped: Bools | None) -> None:
        self.plan = plan
        self.skipped = None if skipped is None else encode(np.packbits(skipped))
        self._served = np.packbits(np.zeros(samples, bool) if skipped is None else skipped)
        self._marked = 0  # the position that `_served` stands for

    def batch(self, rank: int, position: int) -> list[int]:
        at = rank * self.plan.num_microbatches + position
        start, stop = self.plan.offsets[at : at + 2]
        return cast(list[int], self.plan.indices[start:stop].tolist())

    def items(self, start: int, stop: int) -> Int64s:
        """What all ranks serve from batch `start` up to `stop`."""
        firsts = np.arange(self.plan.ranks) * self.plan.num_microbatches
        begins = self.plan.offsets[firsts + start]
        ends = self.plan.offsets[firsts + stop]
        return np.concatenate(
            [self.plan.indices[begin:end] for begin, end in zip(begins, ends, strict=True)]
        )

    def served(self, position: int) -> str:
        """One bit a sample, set if it comes before `position`. Only new batches cost time."""
        changed = self.items(*sorted((self._marked, position)))
        np.bitwise_xor.at(self._served, changed >> 3, (128 >> (changed & 7)).astype(np.uint8))
        self._marked = position
        return encode(self._served)


@dataclass(frozen=True, eq=False)
class SamplerConfig:
    """What every epoch is planned from. `options` go to `schedule`; no `seed` means no shuffle."""

    lengths: Int64s
    tree: PrefixTree | None
    seed: int | None
    options: Mapping[str, Any]

    @cached
    def digest(self) -> str:
        return hashlib.sha256(self.lengths.astype("<i8").tobytes()).hexdigest()[:16]

    def with_options(self, **changes: object) -> "SamplerConfig":
        return replace(self, options={**self.options, **changes})

    def plan(self, epoch: int, skipped: Bools | None = None) -> Epoch:
        options = dict(self.options)
        if self.seed is not None:
            digest = hashlib.sha256(f"{self.seed} {epoch}".encode()).digest()
            options["seed"] = int.from_bytes(digest[:7], "little")
        if skipped is not None:
            options.update(subset=np.flatnonzero(~skipped), shortfall="empty")
        items = self.lengths if self.tree is None else self.tree
        return Epoch(schedule(items, **options), len(self.lengths), skipped)


def encode(bits: NDArray[np.uint8]) -> str:
    """Packed bits as text, so that JSON and `torch.load(weights_only=True)` take it."""
    return base64.b64encode(bits.tobytes()).decode()


def decode(text: Any, samples: int) -> Bools:
    try:
        bits = np.frombuffer(base64.b64decode(text, validate=True), np.uint8)
    except (TypeError, ValueError):
        bits = None
    if bits is None or len(bits) != -(-samples // 8):
        raise PackingError("the sampler state is damaged: it does not hold one bit a sample")
    return np.unpackbits(bits, count=samples).astype(bool)
