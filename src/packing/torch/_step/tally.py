"""Counts what a run's steps saved, over all ranks. Two metrics come from that.

The saved share is the part of the framework's own tokens, padding included, that we did not
compute. The excess is the tokens computed over the step's distinct tokens. It is 1 when no prefix
was computed twice.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from packing._core.types import Int64s
from packing.torch._batch.hashing import hash_by_token
from packing.torch._batch.samples import read_samples, tokens_of
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.attention.deferred import padding_of
from packing.torch._model.core.inspection import nested_models, outermost
from packing.torch._model.core.state import by_name, find_packing
from packing.torch._step.blocks import block_size, hash_blocks, tree_of
from packing.torch._step.rows import Row

SAVED_SHARE = "packing/saved_share"
EXCESS = "packing/computed_over_distinct"


class Tally:
    """One run's counts.

    Attributes:
        is_listening: the step's samples are those that the decoder gets, not those from `add`.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.is_listening = True
        self._samples: list[Int64s] = []
        self._step = Counter[str]()
        self._unlogged = Counter[str]()
        self._run = Counter[str]()

    @property
    def distinct_tokens(self) -> int:
        """The sum over the steps that have ended."""
        return self._run["distinct"]

    def add_step_of(self, other: "Tally") -> None:
        """Makes the step that `other` is about to end a part of this one's."""
        self._samples += other._samples
        self._step.update(other._step)

    def add(self, calls: Sequence[Sequence[Row]]) -> None:
        for row in itertools.chain.from_iterable(calls):
            ids = row.columns["input_ids"]
            real = row.columns["attention_mask"] != 0
            self._samples.append((ids if row.origins is None else ids + row.origins)[real])

    @contextlib.contextmanager
    def counting(self, model: nn.Module, padded: int | None = None) -> Iterator[None]:
        """Stands around a micro-batch. `padded` is its tokens, if it is not a padded batch."""
        packing = find_packing(model)
        self.is_listening = True
        if packing is None:
            yield
            return

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def listen(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            given = by_name(decoder, args, kwargs)
            is_check = packing.counts is not counts  # a check swaps in counts of its own
            if is_check or not torch.is_grad_enabled():
                return
            if not packing.is_on:  # a packed call counts itself
                size = tokens_of(given).shape[:2].numel()
                self._step.update(padded=size, computed=size, trained=size)
            if self.is_listening:
                self._samples += _samples_in(given)

        counts = packing.counts
        before = packing.counts.copy()
        decoder = nested_models(outermost(model))[-1]
        with decoder.register_forward_pre_hook(listen, with_kwargs=True):
            yield
        if padded is not None:
            counts["padded"] = before["padded"] + padded
        self._step.update({name: counts[name] - before[name] for name in counts})

    def end_step(self) -> None:
        """Rank 0 finds the distinct tokens."""
        own_tokens = sum(map(len, self._samples))
        block = block_size(sum(self._ranks.gather(own_tokens)))
        own = [(hash_blocks(sample, block), len(sample)) for sample in self._samples]
        messages = [own if rank == 0 else [] for rank in range(self._ranks.count)]
        if samples := [sample for part in self._ranks.exchange(messages) for sample in part]:
            hashes, lengths = zip(*samples, strict=True)
            self._step["distinct"] = tree_of(hashes, lengths, block).tokens()
        for counts in self._ranks.gather(self._step):
            self._unlogged.update(counts)
            self._run.update(counts)
        self._samples = []
        self._step = Counter()

    def metrics(self, of_the_run: bool = False, *, trains: bool = True) -> dict[str, float]:
        """Of the steps since the last call, or of all. `trains` counts only training passes."""
        counts = self._run if of_the_run else self._unlogged
        self._unlogged = Counter()
        if counts["padded"] <= 0 or not counts["distinct"]:
            return {}
        return {
            SAVED_SHARE: 1 - counts["computed"] / counts["padded"],
            EXCESS: counts["trained" if trains else "computed"] / counts["distinct"],
        }


def _samples_in(given: dict[str, Any]) -> list[Int64s]:
    """A decoder's samples, as hashes of their ids or embeddings."""
    tokens = tokens_of(given)
    mask = padding_of(given.get("attention_mask"), None)
    mask = mask if torch.is_tensor(mask) and mask.shape == tokens.shape[:2] else None
    fields = {
        "input_ids": tokens,
        "attention_mask": mask,
        "position_ids": given.get("position_ids"),
    }
    samples = read_samples(fields, is_causal=True)
    return np.split(hash_by_token([tokens])[0][samples.indices], samples.offsets[1:-1])
