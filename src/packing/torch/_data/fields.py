"""Reads samples' fields, and joins them into tensors."""

import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from packing import PackingError
from packing._core.inputs import read_lengths
from packing.torch._data.images import TOKEN_KINDS, has_axes

IGNORED = -100  # a label with no loss
Sample = Mapping[str, Any]
_OPTIONAL = ("seq_lengths", "position_ids", TOKEN_KINDS)


def is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim == 0 and value.dtype.kind in "biuf"
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    return isinstance(value, float) or (isinstance(value, torch.Tensor) and value.ndim == 0)


def is_numeric_sequence(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0 and (isinstance(value, torch.Tensor) or value.dtype.kind in "biuf")
    return isinstance(value, list | tuple | range) and (
        not value or is_number(value[0]) or is_numeric_sequence(value[0])
    )


def read_samples(
    given: Sequence[Any], sample_fields: Sequence[str], media_fields: Sequence[str]
) -> list[Sample]:
    """Mappings with the same fields. Bare tokens become `input_ids`, and packed rows come apart."""
    samples: list[Sample] = []
    for index, each in enumerate(given):
        sample = each if isinstance(each, Mapping) else {"input_ids": each}
        count_tokens(sample, index)
        if samples and (
            odd := (sample.keys() ^ samples[0].keys()).difference(_OPTIONAL, media_fields)
        ):
            raise PackingError(
                f"samples 0 and {index} differ in the field {min(odd)!r}; give all the same fields"
            )
        lengths = sample["seq_lengths"] if "seq_lengths" in sample else _between_restarts(sample)
        samples += (
            [sample]
            if lengths is None
            else _unpack(sample, lengths, index, (*sample_fields, *media_fields))
        )
    return samples


def tokens_of(sample: Any) -> Any:
    return sample.get("input_ids") if isinstance(sample, Mapping) else sample


def count_tokens(sample: Any, index: int) -> int:
    tokens = tokens_of(sample)
    if not is_numeric_sequence(tokens):
        raise PackingError(f"sample {index} needs input_ids, a sequence of token ids")
    if getattr(tokens, "ndim", 1) > 1 or (
        len(tokens) and isinstance(tokens, list | tuple) and not is_number(tokens[0])
    ):
        raise PackingError(
            f"field 'input_ids' of sample {index} must be a flat sequence of integers; take [0] "
            "of what the tokenizer gives for a batch of one"
        )
    return len(tokens)


def _between_restarts(row: Sample) -> Any:
    """The lengths of a packed row that has lost its `seq_lengths`, as `Trainer` makes it do."""
    if row.get("position_ids") is None or has_axes(row["position_ids"]):
        return None
    positions = torch.as_tensor(row["position_ids"]).long()
    if positions.shape != (len(row["input_ids"]),):
        return None
    restarts = (positions.diff() <= 0).nonzero()[:, 0] + 1
    return np.diff([0, *restarts.tolist(), len(positions)]) if len(restarts) else None


def _unpack(
    row: Sample, lengths: Any, index: int, sample_fields: Sequence[str]
) -> Iterator[Sample]:
    ends = [0, *read_lengths(lengths, f"sample {index}'s seq_lengths").cumsum().tolist()]
    if ends[-1] != len(row["input_ids"]):
        raise PackingError(
            f"sample {index} has {len(row['input_ids'])} input_ids, but its seq_lengths sum to "
            f"{ends[-1]}"
        )

    def part(name: str, at: int) -> Any:
        value = row[name]
        per_token = is_numeric_sequence(value) and name not in sample_fields
        per_token = per_token and not (name == "position_ids" and has_axes(value))
        if per_token and len(value) == ends[-1]:
            return value[ends[at] : ends[at + 1]]
        listed = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        if listed and len(value) == len(ends) - 1:
            return value[at]
        if per_token:
            raise PackingError(
                f"field {name!r} of sample {index} has {len(value)} values for a packed row of "
                f"{ends[-1]} tokens and {len(ends) - 1} sequences; give one a token or a sequence"
            )
        return value

    for at in range(len(ends) - 1):
        yield {name: part(name, at) for name in row if name != "seq_lengths"}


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
