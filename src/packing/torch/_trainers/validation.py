"""Holds a `Trainer`'s sampler to the real dataset, collator and model, whatever was promised."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from packing import PackingError, PrefixTree
from packing._core.options import aligned
from packing._core.types import Int64s
from packing.torch._data.collator import PackedCollator
from packing.torch._data.fields import IGNORED, count_tokens, tokens_of
from packing.torch._data.sampler import PackedBatchSampler
from packing.torch._model.decoder import uses_flash
from packing.torch._model.enabling import find_packed
from packing.torch._model.isolation import isolation_fault

_LONG_ROW = 1024


def measure(dataset: Any, at_any_cost: bool) -> Int64s | None:
    """The samples' lengths. None if only making every sample would tell, or there are no tokens."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise PackingError(
            "train_dataset is a stream, and the sampler needs every length beforehand; use a "
            "Dataset, or a plain Trainer with a PackedCollator on packing.datasets.pack_dataset's "
            "rows"
        )
    in_arrow = hasattr(dataset, "select_columns") and dataset.format["type"] != "custom"
    if not (in_arrow or at_any_cost or isinstance(dataset, list | tuple)) or not len(dataset):
        return None
    first = dataset[0]
    if isinstance(first, Mapping) and "input_ids" not in first:
        return None
    count_tokens(first, 0)
    if not in_arrow:
        return np.array([count_tokens(dataset[at], at) for at in range(len(dataset))], np.int64)
    tables = dataset.select_columns("input_ids").with_format("arrow").iter(10_000)
    parts = [chunk.value_lengths() for table in tables for chunk in table[0].chunks]
    return np.concatenate(parts).astype(np.int64)


def fitted(sampler: PackedBatchSampler, dataset: Any, collator: Any) -> PackedBatchSampler:
    """`sampler`, or one like it that charges for the real lengths and the collator's padding."""
    lengths, settings, changes = sampler._lengths, sampler._settings, {}
    real = measure(dataset, at_any_cost=False)
    if len(dataset) != len(lengths):
        raise PackingError(
            f"train_dataset has {len(dataset):,} rows, but batch_sampler has {len(lengths):,} "
            "lengths; give the trainer just a capacity, or make the sampler from the same rows"
        )
    if isinstance(collator, PackedCollator):
        changes = padding_settings(
            collator, settings["capacity"], settings["align"], settings["max_items"]
        )
    if real is not None and (real > lengths).any():
        if by_item := sampler._options_by_item():
            raise PackingError(
                f"the trainer has reordered or changed the samples, so batch_sampler's lengths "
                f"and {by_item[0]} no longer fit them; make it from trainer.train_dataset, and "
                "assign it to trainer.batch_sampler"
            )
        lengths = real
    if lengths is sampler._lengths and all(settings[name] == changes[name] for name in changes):
        return sampler
    return sampler._changed(lengths, **changes)


def padding_settings(
    collator: PackedCollator, capacity: int, align: int = 1, max_items: int | None = None
) -> dict[str, Any]:
    if collator._pad_to_multiple > capacity:
        raise PackingError(
            f"the collator pads rows to {collator._pad_to_multiple} tokens, over the capacity of "
            f"{capacity}; lower pad_to_multiple"
        )
    room = capacity - capacity % collator._pad_to_multiple
    settings = {"capacity": room, "align": math.lcm(align, collator._align)}
    if collator._fixed_shape is not None:
        width, most = collator._fixed_shape
        if width > capacity:
            raise PackingError(
                f"the collator pads rows to {width} tokens, over the capacity of {capacity}; "
                "give both the same number"
            )
        settings.update(capacity=width, max_items=min(most, max_items or most))
    return settings


@dataclass(frozen=True, kw_only=True)
class Capped:
    """Collates, and raises for a real batch over the cap."""

    collate: Callable[[Sequence[Any]], Any]
    capacity: int
    alone: int  # the most tokens of an oversize sample or label, which may pass it
    sharing: int  # the most samples in such a label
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
        if count > max(self.capacity, self.alone * (len(samples) <= self.sharing)):
            raise PackingError(
                f"a collated batch of {len(samples)} samples holds {count:,} tokens, over the "
                f"capacity of {self.capacity:,}; give the sampler the samples as the collator "
                "sees them, and if that pads each one, padded=True and its multiple as align"
            )
        return batch


def _without_labels(batch: Any) -> Any:
    labels = batch.get("labels")
    if not torch.is_tensor(labels) or labels.ndim != 2 or labels.is_floating_point():
        raise PackingError(
            "too few samples are left to give every rank a batch, and only a loss by token can "
            "leave a stand-in out; train on fewer ranks, or with less accumulation"
        )
    return {**batch, "labels": torch.full_like(labels, IGNORED)}


def capped(collator: Any, sampler: PackedBatchSampler, dataset: Any) -> Capped:
    plan = sampler.plan
    over = plan.loads.ravel() > plan.capacity
    pads = sampler._settings.get("padded") and not isinstance(collator, PackedCollator)
    return Capped(
        collate=collator,
        capacity=plan.capacity,
        alone=aligned(int(plan.loads.max(initial=0)), getattr(collator, "_pad_to_multiple", 1)),
        sharing=np.diff(plan.offsets)[over].max(initial=0),
        by_tree=sampler._tree is not None,
        stand_in=dataset[int(sampler._lengths.argmin())] if pads and len(dataset) else None,
    )


def vet_sharing(model: Any, collator: Any) -> None:
    """A plan by a tree keeps the cap only if the model does compute a prefix once."""
    packed = find_packed(model)
    if packed is None or not packed.share_prefixes or not isinstance(collator, PackedCollator):
        raise PackingError(
            "batch_sampler counts a shared prefix once; use a PackedCollator and "
            "enable_packing(model, share_prefixes=True), or plan by tree.lengths"
        )


def vet_model(model: Any, collator: PackedCollator, capacity: int) -> None:
    """Refuse a model that does not keep packed samples apart."""
    if not hasattr(model, "get_input_embeddings"):
        return
    if capacity > _LONG_ROW and not uses_flash(model.config) and find_packed(model) is None:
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
