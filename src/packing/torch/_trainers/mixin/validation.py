"""Refuses batches over the cap, and makes sure that a model trains rightly on packed rows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packing import PackingError, PrefixTree
from packing._core.errors import with_context
from packing._core.options import aligned
from packing.torch._batch.names import IGNORED
from packing.torch._data.collator import PackedCollator, settings_of
from packing.torch._data.fields import LABELS, tokens_of
from packing.torch._data.sampler import PackedBatchSampler, request_of
from packing.torch._model.enabling import enable_packing
from packing.torch._model.inspection import adds_tokens, outermost
from packing.torch._model.isolation import ADDS_TOKENS, isolation_fault
from packing.torch._model.sharding import CannotRun
from packing.torch._model.state import find_packing
from packing.torch._trainers.mixin.weighting import is_classifier, token_labels


@dataclass(frozen=True, kw_only=True)
class Capped:
    """Collates, and raises for a real batch over the cap."""

    collate: Callable[[Sequence[Any]], Any]
    capacity: int
    oversize_tokens: int  # the most tokens of an oversize sample or label, which may pass it
    oversize_samples: int  # the most samples in such a label
    by_tree: bool
    stand_in: Any  # for an empty batch, which a padding collator cannot make

    def __call__(self, samples: Sequence[Any]) -> Any:
        if not samples and self.stand_in is not None:
            return _without_labels(self.collate([self.stand_in]))
        batch = self.collate(samples)
        tokens = batch.get("input_ids") if isinstance(batch, Mapping) and samples else None
        count = tokens.numel() if isinstance(tokens, torch.Tensor) else 0
        if self.by_tree and count > self.capacity:
            count = PrefixTree(tokens_of(sample) for sample in samples).tokens()
        if count > max(
            self.capacity, self.oversize_tokens * (len(samples) <= self.oversize_samples)
        ):
            raise PackingError(
                f"a collated batch of {len(samples)} samples holds {count:,} tokens, over the "
                f"capacity of {self.capacity:,}; give the sampler the samples as the collator "
                "sees them, and if that pads each one, padded=True and its multiple as align"
            )
        return batch


def _without_labels(batch: Any) -> Any:
    if (labels := token_labels(batch)) is None:
        raise PackingError(
            "too few samples are left to give every rank a batch, and only a loss by token can "
            "leave a stand-in out; train on fewer ranks, or with less accumulation"
        )
    return {**batch, **{name: torch.full_like(labels, IGNORED) for name in LABELS if name in batch}}


def capped(collator: Any, sampler: PackedBatchSampler, dataset: Any) -> Capped:
    plan, request = sampler.plan, request_of(sampler)
    packs = isinstance(collator, PackedCollator)
    over = plan.loads.ravel() > plan.capacity
    # Neither a padding collator nor a classifier's head makes do with no samples.
    pads = "labels" in settings_of(collator).sample_fields if packs else request.options["padded"]
    multiple = settings_of(collator).pad_to_multiple if packs else 1
    return Capped(
        collate=collator,
        capacity=plan.capacity,
        oversize_tokens=aligned(int(plan.loads.max(initial=0)), multiple),
        oversize_samples=np.diff(plan.offsets)[over].max(initial=0),
        by_tree=request.tree is not None,
        stand_in=dataset[int(request.lengths.argmin())] if pads and len(dataset) else None,
    )


def pack_model(model: Any, collator: Any, shares: bool) -> None:
    """Enables packing where the model allows it. A plan by tree needs it, with shared prefixes."""
    way = "plan by tree.lengths"
    if not isinstance(collator, PackedCollator):
        if shares:
            raise PackingError(
                f"batch_sampler counts a shared prefix once; use a PackedCollator, or {way}"
            )
        return
    packing = find_packing(model)
    try:
        if packing is None or (shares and not packing.share_prefixes):
            enable_packing(model, share_prefixes=shares)
    except PackingError as error:
        if shares:
            place = "batch_sampler counts a shared prefix once, but "
            raise with_context(error, place=place, advice=way) from error


def check_model(model: Any, collator: PackedCollator, capacity: int, *, can_wait: bool) -> bool:
    """Refuses a model that does not keep packed samples apart. False if it cannot run yet."""
    try:
        inner, packing = outermost(model), find_packing(model)
    except PackingError as error:
        raise _unchecked(error) from error
    if adds_tokens(model):
        raise PackingError(ADDS_TOKENS)
    chunk = getattr(inner.config.get_text_config(), "attention_chunk_size", None)
    row_length = min(capacity, chunk + 64) if chunk and chunk < capacity else None
    if is_classifier(inner):
        if packing is None:
            raise PackingError(
                f"{type(inner).__name__} gives a whole row one score, and enable_packing refuses "
                "it; batch it with PackedBatchSampler(padded=True) and a padding collator"
            )
        model = inner.base_model
    counts = packing.counts.copy() if packing else Counter()
    try:
        fault = isolation_fault(model, collator, row_length)
    except CannotRun as error:  # the weights are sharded, or not loaded
        if can_wait:
            return False
        if packing is None:
            raise _unchecked(error) from error
        packing.needs_trial, fault = True, None  # that one runs within the real call
    if packing:
        packing.counts = counts  # `packing_stats` is of the user's calls
    if fault:
        raise PackingError(fault)
    return True


def _unchecked(cause: Exception) -> PackingError:
    return PackingError(
        f"cannot try whether the model keeps packed samples apart ({cause}); make sure of that "
        "yourself, as with check_isolation on an unsharded copy, and pass check=False"
    )
