"""One epoch's plan, and the record of what it has served."""

import base64
import binascii
from typing import Any

import numpy as np

from packing import PackingError, Schedule
from packing._core.types import Bools, Int64s


class Epoch:
    """A schedule of the samples that were not `skipped`, having been served under another plan."""

    def __init__(self, plan: Schedule, samples: int, skipped: Bools | None) -> None:
        self.plan = plan
        self.skipped = None if skipped is None else encode(np.packbits(skipped))
        self._served = np.packbits(np.zeros(samples, bool) if skipped is None else skipped)
        self._marked = 0

    def batch(self, rank: int, position: int) -> list[int]:
        b = rank * self.plan.num_microbatches + position
        items: list[int] = self.plan.indices[
            self.plan.offsets[b] : self.plan.offsets[b + 1]
        ].tolist()
        return items

    def items(self, start: int, stop: int) -> Int64s:
        """What all ranks serve from batch `start` up to `stop`."""
        firsts = np.arange(self.plan.ranks) * self.plan.num_microbatches
        spans = zip(
            self.plan.offsets[firsts + start], self.plan.offsets[firsts + stop], strict=True
        )
        return np.concatenate([self.plan.indices[begin:end] for begin, end in spans])

    def served(self, position: int) -> str:
        """One bit a sample. Only the batches since the last call cost time."""
        changed = self.items(*sorted((self._marked, position)))
        np.bitwise_xor.at(self._served, changed >> 3, (128 >> (changed & 7)).astype(np.uint8))
        self._marked = position
        return encode(self._served)


def encode(bits: Any) -> str:
    """Text, so that JSON and `torch.load(weights_only=True)` both take the state."""
    return base64.b64encode(bits.tobytes()).decode()


def decode(text: Any, samples: int) -> Bools:
    try:
        bits = np.frombuffer(base64.b64decode(text, validate=True), np.uint8)
    except (TypeError, ValueError, binascii.Error):
        bits = None
    if bits is None or len(bits) != -(-samples // 8):
        raise PackingError("the sampler state is damaged: it does not hold one bit a sample")
    return np.unpackbits(bits, count=samples).astype(bool)
