"""Evaluation under `Trainer`, which counts rows as samples: one padded row for each."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset

from packing.torch._batch.images import TOKEN_KINDS
from packing.torch._data.collator import PackedCollator, settings_of, with_settings
from packing.torch._data.fields import LABELS, LOSS_MASKS, Sample, read_samples
from packing.torch._data.row import ROW_FIELDS
from packing.torch._trainers.hooks import TrainerPart

_FOR_LABELS = (*LABELS, *LOSS_MASKS, TOKEN_KINDS)  # columns that Trainer would drop


class PaddedEvaluation(TrainerPart):
    data_collator: Any
    eval_dataset: Any
    _signature_columns: list[str]

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(eval_dataset, str):
            dataset = self.eval_dataset[eval_dataset]
        return self._unpacked(super().get_eval_dataloader, dataset, eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._unpacked(super().get_test_dataloader, test_dataset, test_dataset)

    def _unpacked(self, make_loader: Callable[[Any], Any], dataset: Any, argument: Any) -> Any:
        collator, own = self.data_collator, self.eval_dataset
        if not isinstance(collator, PackedCollator):
            return make_loader(argument)
        samples = by_sample(dataset, collator)
        self._set_signature_columns_if_needed()
        self._signature_columns = [*dict.fromkeys([*self._signature_columns, *_FOR_LABELS])]
        self.data_collator = functools.partial(
            padded_rows, with_settings(collator, fixed_shape=None)
        )
        try:
            if not isinstance(argument, str):
                return make_loader(samples)
            self.eval_dataset = {argument: samples}  # Trainer keeps loaders under their names
            return make_loader(argument)
        finally:
            self.data_collator, self.eval_dataset = collator, own


def padded_rows(collator: PackedCollator, samples: Sequence[Any]) -> dict[str, Any]:
    """A batch of shape `[samples, longest]`, with the fields that `collator` gives."""
    batch = collator(samples)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    fills = settings_of(collator).pad_values
    rows = {name: values for name, values in batch.items() if name not in ROW_FIELDS}
    for name, values in rows.items():
        if torch.is_tensor(values) and values.shape[:2] == batch["input_ids"].shape:
            parts = collator.split(values, batch)
            rows[name] = pad_sequence(parts, batch_first=True, padding_value=fills.get(name, 0))
    return {**rows, "use_cache": False}


def by_sample(dataset: Any, collator: PackedCollator) -> Any:
    """`dataset`, with packed rows taken apart."""
    if isinstance(dataset, IterableDataset):
        return _StreamedSamples(dataset, collator)
    first = dataset[0] if dataset is not None and len(dataset) else None
    if isinstance(first, Mapping) and {"seq_lengths", "position_ids"} & first.keys():
        return _Samples(dataset, collator)
    return dataset


def _unpack(row: Any, collator: PackedCollator) -> list[Sample]:
    settings = settings_of(collator)
    return read_samples([row], settings.sample_fields, settings.media_fields)


class _Samples(Dataset[Sample]):
    def __init__(self, rows: Any, collator: PackedCollator) -> None:
        self._rows, self._collator = rows, collator
        counts = (len(_unpack(rows[at], collator)) for at in range(len(rows)))
        self._firsts = [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Sample:
        at = bisect.bisect_right(self._firsts, index) - 1
        return _unpack(self._rows[at], self._collator)[index - self._firsts[at]]


class _StreamedSamples(IterableDataset[Sample]):
    def __init__(self, rows: Any, collator: PackedCollator) -> None:
        self._rows, self._collator = rows, collator

    def __iter__(self) -> Iterator[Sample]:
        for row in self._rows:
            yield from _unpack(row, self._collator)
