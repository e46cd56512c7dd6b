"""Evaluation under `Trainer`, which counts rows as samples: one padded row for each."""

import bisect
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset

from packing.torch._data.collator import ROW_FIELDS, PackedCollator
from packing.torch._data.fields import IGNORED, Sample


def padded_rows(collator: PackedCollator, samples: Sequence[Any]) -> dict[str, Any]:
    collator = copy.copy(collator)
    collator._fixed_shape = None
    batch = collator(samples)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    fills = {"labels": IGNORED, "input_ids": collator._pad_values["input_ids"]}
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


class _Samples(Dataset[Sample]):
    def __init__(self, rows: Any, collator: PackedCollator) -> None:
        self._rows, self._collator = rows, collator
        counts = (len(self._row(at)) for at in range(len(rows)))
        self._firsts = [0, *itertools.accumulate(counts)]

    def _row(self, at: int) -> list[Sample]:
        return self._collator._read([self._rows[at]])

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Sample:
        at = bisect.bisect_right(self._firsts, index) - 1
        return self._row(at)[index - self._firsts[at]]


class _StreamedSamples(IterableDataset[Sample]):
    def __init__(self, rows: Any, collator: PackedCollator) -> None:
        self._rows, self._collator = rows, collator

    def __iter__(self) -> Iterator[Sample]:
        for row in self._rows:
            yield from self._collator._read([row])
