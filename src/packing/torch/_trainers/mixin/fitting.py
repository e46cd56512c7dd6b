"""Makes a `Trainer`'s collator fit its model, and its sampler fit the dataset and the collator."""

import math
from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn
from torch.utils.data import IterableDataset

from packing import OversizeError, PackingError
from packing._core.errors import with_context
from packing._core.options import aligned
from packing._core.types import Int64s
from packing.torch._batch.images import find_rope_index, placeholder_ids
from packing.torch._data.collator import PackedCollator, settings_of, with_settings
from packing.torch._data.fields import Collate, count_tokens
from packing.torch._data.sampler import PackedBatchSampler, config_of, with_config
from packing.torch._model.core.inspection import SEQUENCE_HEADS, TOKEN_HEADS, has_head

if TYPE_CHECKING:
    from transformers import Trainer


def for_model(collator: PackedCollator, model: nn.Module) -> PackedCollator:
    """`collator`, with what the model tells of its placeholders, positions and labels."""
    row = settings_of(collator)
    changes = dict[str, object]()
    if ids := placeholder_ids(model):
        changes["image_token_ids"] = (*(row.image_token_ids or ()), *ids)
        changes["vision_positions"] = bool(row.vision_positions)
    if find_rope_index(model):
        changes["vision_positions"] = True
    if has_head(model, SEQUENCE_HEADS):
        changes["sample_fields"] = (*row.sample_fields, "labels", "label")
    if has_head(model, TOKEN_HEADS):
        changes["shifts_labels"] = False
    return with_settings(collator, **changes) if changes else collator


def new_sampler(trainer: "Trainer", capacity: int) -> PackedBatchSampler:
    """A sampler for the trainer's dataset, collator, ranks, seed and accumulation."""
    args = trainer.args
    lengths = measure(trainer.train_dataset, must_load=True)
    if lengths is None:
        raise PackingError(
            "train_dataset has no input_ids to measure; tokenize it. For a trainer that makes "
            "its own batches, such as DPOTrainer, use enable_packing in place of the mixin"
        )
    try:
        return PackedBatchSampler(
            lengths,
            num_replicas=trainer.accelerator.num_processes,
            rank=trainer.accelerator.process_index,
            seed=args.seed if args.data_seed is None else args.data_seed,
            multiple_of=args.gradient_accumulation_steps,
            shortfall="empty",
            **_padding_options(trainer.data_collator, capacity),
        )
    except OversizeError as error:
        advice = "raise it, or give a batch_sampler with oversize='alone' or 'drop'"
        raise with_context(error, advice=advice) from None


def measure(dataset: Any, must_load: bool) -> Int64s | None:
    """The samples' lengths. None if only making every sample would tell, or there are no tokens."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise PackingError(
            "train_dataset is a stream, and the sampler needs every length beforehand; use a "
            "Dataset, or a plain Trainer with a PackedCollator on packing.datasets.pack_dataset's "
            "rows"
        )
    in_arrow = hasattr(dataset, "select_columns") and dataset.format["type"] != "custom"
    if not (in_arrow or must_load or isinstance(dataset, list | tuple)) or not len(dataset):
        return None
    first = dataset[0]
    if isinstance(first, Mapping) and "input_ids" not in first:
        return None
    count_tokens(first, 0)
    if not in_arrow:
        return np.array(
            [count_tokens(dataset[index], index) for index in range(len(dataset))], np.int64
        )
    tables = dataset.select_columns("input_ids").with_format("arrow").iter(10_000)
    parts = [chunk.value_lengths() for table in tables for chunk in table[0].chunks]
    return np.concatenate(parts).astype(np.int64)


def fitted(sampler: PackedBatchSampler, dataset: Sized, collator: Collate) -> PackedBatchSampler:
    """`sampler`, or one like it that charges for the real lengths and the collator's padding."""
    config = config_of(sampler)
    lengths = config.lengths
    options = config.options
    real = measure(dataset, must_load=False)
    if len(dataset) != len(lengths):
        raise PackingError(
            f"train_dataset has {len(dataset):,} rows, but batch_sampler has {len(lengths):,} "
            "lengths; give the trainer just a capacity, or make the sampler from the same rows"
        )
    changes = _padding_options(collator, **options)
    if real is not None and (real > lengths).any():
        shaping = {**options, "PrefixTree": config.tree, "loss_tokens": None}.items()
        by_item = [
            name
            for name, value in shaping
            if isinstance(value, Sized) and not isinstance(value, str)
        ]
        if by_item:
            raise PackingError(
                f"the trainer has reordered or changed the samples, so batch_sampler's lengths "
                f"and {by_item[0]} no longer fit them; make it from trainer.train_dataset, and "
                "assign it to trainer.batch_sampler"
            )
        lengths = real
    if lengths is config.lengths and all(options[name] == changes[name] for name in changes):
        return sampler
    return with_config(sampler, replace(config.with_options(**changes), lengths=lengths))


def lowered(sampler: PackedBatchSampler, share: float, collator: Collate) -> PackedBatchSampler:
    """`sampler` with a share of its cap, or else the least cap that its samples fit."""
    config = config_of(sampler)
    lengths = config.lengths
    options = config.options
    capacity = options["capacity"]
    least = aligned(int(lengths[lengths <= capacity].max(initial=1)), options["align"])
    if isinstance(collator, PackedCollator):
        if settings_of(collator).fixed_shape:
            raise PackingError(
                "auto_find_batch_size cannot shrink a row of fixed_shape; lower that yourself"
            )
        least = aligned(least, settings_of(collator).pad_to_multiple)
    capacity = min(max(int(capacity * share), least), capacity)
    changes = _padding_options(collator, **{**options, "capacity": capacity})
    return with_config(sampler, config.with_options(**changes))


def _padding_options(
    collator: Collate, capacity: int, align: int = 1, max_items: int | None = None, **_: object
) -> dict[str, Any]:
    """The sampler's options under which a row stays within `capacity` once it is padded."""
    if not isinstance(collator, PackedCollator):
        return {"capacity": capacity}
    row = settings_of(collator)
    if row.pad_to_multiple > capacity:
        raise PackingError(
            f"the collator pads rows to {row.pad_to_multiple} tokens, over the capacity of "
            f"{capacity}; lower pad_to_multiple"
        )
    room = capacity - capacity % row.pad_to_multiple
    options = {"capacity": room, "align": math.lcm(align, row.align)}
    if row.fixed_shape is not None:
        width, most = row.fixed_shape
        if width > capacity:
            raise PackingError(
                f"the collator pads rows to {width} tokens, over the capacity of {capacity}; "
                "give both the same number"
            )
        options.update(capacity=width, max_items=min(most, max_items or most))
    return options
