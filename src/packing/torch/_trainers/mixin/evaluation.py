"""Evaluation under `Trainer`, which counts rows as samples: one padded row for each."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

from packing.torch._batch.names import LABELS, TOKEN_KINDS
from packing.torch._data.collator import PackedCollator, settings_of, with_settings
from packing.torch._data.fields import LOSS_MASKS, Collate, Sample, unpack_rows
from packing.torch._data.row import ROW_FIELDS, RowSettings
from packing.torch._trainers.base import TrainerPart

_FOR_LABELS = (*LABELS, *LOSS_MASKS, TOKEN_KINDS)  # columns that Trainer would drop
Loader = DataLoader[Sample]


class PaddedEvaluation(TrainerPart):
    data_collator: Collate
    eval_dataset: Any
    _signature_columns: list[str]

    def get_eval_dataloader(self, eval_dataset: object = None) -> Loader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(eval_dataset, str):
            dataset = self.eval_dataset[eval_dataset]
        return self._padded(super().get_eval_dataloader, dataset, eval_dataset)

    def get_test_dataloader(self, test_dataset: object) -> Loader:
        return self._padded(super().get_test_dataloader, test_dataset, test_dataset)

    def _padded(
        self, make_loader: Callable[[object], Loader], dataset: object, argument: object
    ) -> Loader:
        collator = self.data_collator
        own = self.eval_dataset
        if not isinstance(collator, PackedCollator):
            return make_loader(argument)
        samples = _by_sample(dataset, collator)
        self._set_signature_columns_if_needed()
        self._signature_columns = [*dict.fromkeys([*self._signature_columns, *_FOR_LABELS])]
        flexible = with_settings(collator, fixed_shape=None)
        self.data_collator = functools.partial(_padded_rows, flexible)
        try:
            if not isinstance(argument, str):
                return make_loader(samples)
            self.eval_dataset = {argument: samples}  # Trainer keeps loaders under their names
            return make_loader(argument)
        finally:
            self.data_collator = collator
            self.eval_dataset = own


def _padded_rows(collator: PackedCollator, samples: Sequence[object]) -> dict[str, object]:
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


def _by_sample(dataset: Any, collator: PackedCollator) -> object:
    """`dataset`, with packed rows taken apart."""
    settings = settings_of(collator)
    if isinstance(dataset, IterableDataset):
        return _StreamedSamples(dataset, settings)
    first = dataset[0] if dataset is not None and len(dataset) else None
    is_packed = isinstance(first, Mapping) and {"seq_lengths", "position_ids"} & first.keys()
    return _IndexedSamples(dataset, settings) if is_packed else dataset


def _unpack(row: Sample, settings: RowSettings) -> list[Sample]:
    return unpack_rows([row], settings.sample_fields, settings.media_fields)


class _IndexedSamples(Dataset[Sample]):
    def __init__(self, rows: Sequence[Sample], settings: RowSettings) -> None:
        self._rows = rows
        self._settings = settings
        counts = (len(_unpack(rows[row], settings)) for row in range(len(rows)))
        self._places = [(row, at) for row, count in enumerate(counts) for at in range(count)]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Sample:
        row, at = self._places[index]
        return _unpack(self._rows[row], self._settings)[at]


class _StreamedSamples(IterableDataset[Sample]):
    def __init__(self, rows: Iterable[Sample], settings: RowSettings) -> None:
        self._rows = rows
        self._settings = settings

    def __iter__(self) -> Iterator[Sample]:
        return (sample for row in self._rows for sample in _unpack(row, self._settings))
