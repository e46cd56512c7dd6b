"""Reads samples' fields, and joins them into tensors."""

import array
import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from packing import PackingError

Sample = Mapping[str, Any]


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number | np.bool_) or getattr(value, "ndim", None) == 0


def is_numeric_sequence(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0 and (isinstance(value, torch.Tensor) or value.dtype.kind in "biuf")
    return isinstance(value, list | tuple | range) and (
        not value or is_number(value[0]) or is_numeric_sequence(value[0])
    )


def read_samples(given: Sequence[Any]) -> list[Sample]:
    """Mappings with the same fields. Bare tokens become `input_ids`, and packed rows come apart."""
    samples: list[Sample] = []
    for index, each in enumerate(given):
        sample = each if isinstance(each, Mapping) else {"input_ids": each}
        if not is_numeric_sequence(sample.get("input_ids")):
            raise PackingError(f"sample {index} needs input_ids, a sequence of token ids")
        if samples and (odd := (sample.keys() ^ samples[0].keys()) - {"seq_lengths"}):
            raise PackingError(
                f"samples 0 and {index} differ in the field {min(odd)!r}; give all the same fields"
            )
        samples += _unpack(sample, index) if "seq_lengths" in sample else [sample]
    return samples


def _unpack(row: Sample, index: int) -> Iterator[Sample]:
    ends = list(itertools.accumulate(map(int, row["seq_lengths"]), initial=0))
    if ends[-1] != len(row["input_ids"]):
        raise PackingError(
            f"sample {index} has {len(row['input_ids'])} input_ids, but its seq_lengths sum to "
            f"{ends[-1]}"
        )

    def part(value: Any, at: int) -> Any:
        if is_numeric_sequence(value) and len(value) == ends[-1]:
            return value[ends[at] : ends[at + 1]]
        listed = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        return value[at] if listed and len(value) == len(ends) - 1 else value

    for at in range(len(ends) - 1):
        yield {name: part(value, at) for name, value in row.items() if name != "seq_lengths"}


def join(values: Sequence[Any], name: str) -> torch.Tensor:
    """The sequences end to end, in a new tensor. Python floats become float32."""
    try:
        return _join([value for value in values if len(value)] or values[:1])
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        culprit = next((i for i, value in enumerate(values) if not _joins(values[0], value)), 0)
        raise PackingError(
            f"field {name!r} of sample {culprit} is not numbers of the same shape as in the other "
            f"samples ({error})"
        ) from error


def _joins(first: Any, other: Any) -> bool:
    try:
        _join([first, other])
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return False
    return True


def _join(values: Sequence[Any]) -> torch.Tensor:
    if any(isinstance(value, torch.Tensor) for value in values):
        return torch.cat([torch.as_tensor(value) for value in values])
    if any(isinstance(value, np.ndarray) for value in values):
        return torch.from_numpy(np.concatenate(values))
    flat: list[Any] = []
    for value in values:
        flat += value
    if flat and type(flat[0]) in (int, float):
        # Several times as fast as torch.tensor.
        for code, dtype in (("q", torch.int64), ("f", torch.float32)):
            try:
                return torch.frombuffer(array.array(code, flat), dtype=dtype)
            except TypeError:
                continue
    return torch.tensor(flat)
