"""Refuses batches over the cap, and makes sure that a model trains rightly on packed rows."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import nn

from packing import PackingError, PrefixTree
from packing._core.errors import with_context
from packing._core.options import aligned
from packing.torch._batch.names import IGNORED, LABELS
from packing.torch._data.collator import PackedCollator, settings_of
from packing.torch._data.fields import Collate, Fields, tokens_of
from packing.torch._data.sampler import PackedBatchSampler, config_of
from packing.torch._model.checks.isolation import ADDS_TOKENS, isolation_fault
from packing.torch._model.core.inspection import SEQUENCE_HEADS, adds_tokens, has_head, outermost
from packing.torch._model.core.sharding import CannotRun
from packing.torch._model.core.state import find_packing
from packing.torch._model.enabling import enable_packing
from packing.torch._trainers.mixin.weighting import token_labels


class CappedCollator:
    """Collates, and raises for a real batch over the sampler's cap."""

    def __init__(
        self, collate: Collate, sampler: PackedBatchSampler, dataset: Sequence[object]
    ) -> None:
        plan = sampler.plan
        config = config_of(sampler)
        row = settings_of(collate) if isinstance(collate, PackedCollator) else None
        self.collate = collate
        self.capacity = plan.capacity
        self.by_tree = config.tree is not None
        # The most tokens and samples of an oversize sample or label, which may pass the cap.
        largest = int(plan.loads.max(initial=0))
        over = plan.loads.ravel() > plan.capacity
        self.oversize_tokens = aligned(largest, row.pad_to_multiple if row else 1)
        self.oversize_samples = np.diff(plan.offsets)[over].max(initial=0)
        # A sample for an empty batch, which a padding collator or a classifier's head cannot take.
        pads = "labels" in row.sample_fields if row else config.options["padded"]
        self.stand_in = dataset[int(config.lengths.argmin())] if pads and len(dataset) else None

    def __call__(self, samples: list[object]) -> object:
        if not samples and self.stand_in is not None:
            return _without_labels(self.collate([self.stand_in]))
        batch = self.collate(samples)
        tokens = batch.get("input_ids") if isinstance(batch, Mapping) and samples else None
        count = tokens.numel() if isinstance(tokens, torch.Tensor) else 0
        if self.by_tree and count > self.capacity:
            count = PrefixTree(tokens_of(sample) for sample in samples).tokens()
        may_pass = len(samples) <= self.oversize_samples and count <= self.oversize_tokens
        if count > self.capacity and not may_pass:
            raise PackingError(
                f"a collated batch of {len(samples)} samples holds {count:,} tokens, over the "
                f"capacity of {self.capacity:,}; give the sampler the samples as the collator "
                "sees them, and if that pads each one, padded=True and its multiple as align"
            )
        return batch


def _without_labels(batch: Fields) -> Fields:
    if (labels := token_labels(batch)) is None:
        raise PackingError(
            "too few samples are left to give every rank a batch, and only a loss by token can "
            "leave a stand-in out; train on fewer ranks, or with less accumulation"
        )
    return {**batch, **{name: torch.full_like(labels, IGNORED) for name in LABELS if name in batch}}


def pack_model(model: nn.Module, collator: Collate, shares: bool) -> None:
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


def check_model(
    model: nn.Module, collator: PackedCollator, capacity: int, *, can_wait: bool
) -> bool:
    """Refuses a model that does not keep packed samples apart. False if it cannot run yet."""
    try:
        inner = outermost(model)
        packing = find_packing(model)
    except PackingError as error:
        raise _unchecked(error) from error
    if adds_tokens(model):
        raise PackingError("; ".join(ADDS_TOKENS))
    chunk = getattr(inner.config.get_text_config(), "attention_chunk_size", None)
    row_length = min(capacity, chunk + 64) if chunk and chunk < capacity else None
    if has_head(inner, SEQUENCE_HEADS):
        if packing is None:
            raise PackingError(
                f"{type(inner).__name__} gives a whole row one score, and enable_packing refuses "
                "it; batch it with PackedBatchSampler(padded=True) and a padding collator"
            )
        model = inner.base_model
    try:
        fault = isolation_fault(model, collator, row_length)
    except CannotRun as error:  # the weights are sharded, or not loaded
        if can_wait:
            return False
        if packing is None:
            raise _unchecked(error) from error
        packing.needs_trial = True  # that one runs within the real call
        return True
    if fault:
        raise PackingError("; ".join(fault))
    return True


def _unchecked(cause: Exception) -> PackingError:
    return PackingError(
        f"cannot try whether the model keeps packed samples apart ({cause}); make sure of that "
        "yourself, as with check_isolation on an unsharded copy, and pass check=False"
    )
