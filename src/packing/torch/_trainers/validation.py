"""Refuses batches over the cap, and models that would not train rightly on packed rows."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packing import PackingError, PrefixTree
from packing._core.options import aligned
from packing.torch._data.collator import PackedCollator, settings_of
from packing.torch._data.fields import IGNORED, tokens_of
from packing.torch._data.sampler import PackedBatchSampler, request_of
from packing.torch._model.attention.mask import is_flash
from packing.torch._model.isolation import isolation_fault
from packing.torch._model.state import find_packing
from packing.torch._trainers.weighting import token_labels

_LONG_ROW = 1024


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
    return {**batch, "labels": torch.full_like(labels, IGNORED)}


def capped(collator: Any, sampler: PackedBatchSampler, dataset: Any) -> Capped:
    plan, request = sampler.plan, request_of(sampler)
    packs = isinstance(collator, PackedCollator)
    over = plan.loads.ravel() > plan.capacity
    pads = request.options["padded"] and not packs
    multiple = settings_of(collator).pad_to_multiple if packs else 1
    return Capped(
        collate=collator,
        capacity=plan.capacity,
        oversize_tokens=aligned(int(plan.loads.max(initial=0)), multiple),
        oversize_samples=np.diff(plan.offsets)[over].max(initial=0),
        by_tree=request.tree is not None,
        stand_in=dataset[int(request.lengths.argmin())] if pads and len(dataset) else None,
    )


def check_sharing(model: Any, collator: Any) -> None:
    """Refuse a model that would not compute a shared prefix once, as a tree's plan assumes."""
    packed = find_packing(model)
    if packed is None or not packed.share_prefixes or not isinstance(collator, PackedCollator):
        raise PackingError(
            "batch_sampler counts a shared prefix once; use a PackedCollator and "
            "enable_packing(model, share_prefixes=True), or plan by tree.lengths"
        )


def check_model(model: Any, collator: PackedCollator, capacity: int) -> None:
    """Refuse a model that does not keep packed samples apart."""
    if not hasattr(model, "get_input_embeddings"):
        return
    if (
        capacity > _LONG_ROW
        and not is_flash(model.config._attn_implementation)
        and find_packing(model) is None
    ):
        warnings.warn(
            f"attention will span each whole row of {capacity:,} tokens, which is slower than "
            "padding; call packing.torch.enable_packing(model) first",
            stacklevel=2,
        )
    chunk = getattr(model.config.get_text_config(), "attention_chunk_size", None)
    row_length = min(capacity, chunk + 64) if chunk and chunk < capacity else None
    try:
        fault = isolation_fault(model, collator, row_length)
    except PackingError:
        raise
    except Exception as error:  # the weights are sharded, say
        warnings.warn(
            f"could not try whether the model keeps packed samples apart ({error!r}); run "
            "check_isolation on it before it is sharded, and pass check=False",
            stacklevel=2,
        )
        return
    if fault:
        raise PackingError(fault)
