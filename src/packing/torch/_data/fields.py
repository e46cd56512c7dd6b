"""Reads samples and their fields, and takes packed rows apart."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from packing import PackingError
from packing._core.inputs import read_lengths
from packing._core.types import Int64s
from packing.torch._batch.images import has_axes
from packing.torch._batch.names import TOKEN_KINDS
from packing.torch._batch.samples import restarts

# Per-token masks of what to train on, as TRL, tokenizers and RL trainers name them.
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "response_mask")
Sample = Mapping[str, Any]
Fields = Mapping[str, Any]  # of a collated batch
Collate = Callable[[list[Any]], Any]
_MAPPINGS = (dict, Mapping)  # the first is far quicker to test
_OPTIONAL = ("seq_lengths", "position_ids", TOKEN_KINDS)


def length_of(values: Any) -> int:
    """`len`, which is slow on a tensor."""
    return values.shape[0] if type(values) is torch.Tensor else len(values)


def is_number(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim == 0 and value.dtype.kind in "biuf"
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    return isinstance(value, float) or (isinstance(value, torch.Tensor) and value.ndim == 0)


def is_numeric_sequence(value: object) -> bool:
    if type(value) is list and value and type(value[0]) is int:
        return -(2**63) <= value[0] < 2**63
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.ndim > 0 and (isinstance(value, torch.Tensor) or value.dtype.kind in "biuf")
    return isinstance(value, list | tuple | range) and (
        not value or is_number(value[0]) or is_numeric_sequence(value[0])
    )


def unpack_rows(
    given: Sequence[object], sample_fields: Sequence[str], media_fields: Sequence[str]
) -> list[Sample]:
    """Mappings with the same fields. Bare tokens become `input_ids`, and packed rows come apart."""
    samples: list[Sample] = []
    for index, row in enumerate(given):
        sample = row if isinstance(row, _MAPPINGS) else {"input_ids": row}
        count_tokens(sample, index)
        differs = samples and sample.keys() != samples[0].keys()
        if differs and (odd := (sample.keys() ^ samples[0].keys()) - {*_OPTIONAL, *media_fields}):
            raise PackingError(
                f"samples 0 and {index} differ in the field {min(odd)!r}; give all the same fields"
            )
        lengths = sample["seq_lengths"] if "seq_lengths" in sample else _between_restarts(sample)
        if lengths is None:
            samples.append(sample)
        else:
            samples += _unpack(sample, lengths, index, (*sample_fields, *media_fields))
    return samples


def tokens_of(sample: object) -> Any:
    return sample.get("input_ids") if isinstance(sample, _MAPPINGS) else sample


def count_tokens(sample: object, index: int) -> int:
    tokens = tokens_of(sample)
    if type(tokens) is list and tokens and type(tokens[0]) is int and tokens[0] < 2**63:
        return len(tokens)
    if type(tokens) is torch.Tensor and tokens.ndim == 1:
        return tokens.numel()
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


def _between_restarts(row: Sample) -> Int64s | None:
    """The lengths of a packed row that has lost its `seq_lengths`, as `Trainer` makes it do."""
    if row.get("position_ids") is None or has_axes(row["position_ids"]):
        return None
    positions = torch.as_tensor(row["position_ids"]).long()
    if positions.shape != (len(row["input_ids"]),):
        return None
    starts = restarts(positions.cpu().numpy()).nonzero()[0]
    return np.diff([0, *starts, len(positions)]) if len(starts) else None


def _unpack(
    row: Sample, lengths: Any, index: int, sample_fields: Sequence[str]
) -> Iterator[Sample]:
    """The samples of a packed row."""
    ends = [0, *read_lengths(lengths, f"sample {index}'s seq_lengths").cumsum().tolist()]
    if ends[-1] != len(row["input_ids"]):
        raise PackingError(
            f"sample {index} has {len(row['input_ids'])} input_ids, but its seq_lengths sum to "
            f"{ends[-1]}"
        )

    def part(name: str, at: int) -> object:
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
                f"{ends[-1]} tokens and {len(ends) - 1} sequences; give one per token or sequence"
            )
        return value

    for at in range(len(ends) - 1):
        yield {name: part(name, at) for name in row if name != "seq_lengths"}
