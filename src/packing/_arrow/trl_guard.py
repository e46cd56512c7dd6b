"""Keeps TRL's `SFTTrainer` from spoiling rows that are packed already.

Such a row has `seq_lengths`, which say where its samples lie. TRL's own packing drops that column,
so the samples merge. Its truncation cuts the tokens and not the lengths.
"""

import functools
import inspect
import warnings
from types import ModuleType
from typing import Any

from packing import PackingError
from packing._private_names import missing


def guard_sft_trainer(module: ModuleType) -> None:
    if cause := missing("packed rows"):
        warnings.warn(
            f"{cause}, so make sure that it neither packs nor cuts packed rows", stacklevel=1
        )
        return
    prepare = module.SFTTrainer._prepare_dataset

    @functools.wraps(prepare)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(prepare).bind(*args, **kwargs)
        given = call.arguments
        if "seq_lengths" in (given["dataset"].column_names or ()):
            given["dataset"] = _checked(
                given["dataset"], given["packing"], given["args"].max_length
            )
        return prepare(*call.args, **call.kwargs)

    module.SFTTrainer._prepare_dataset = guarded


def _checked(dataset: Any, packs: bool, max_length: int | None) -> Any:
    advice = "set packing=False and max_length=None"
    if packs:
        raise PackingError(f"these rows are packed, and TRL would merge their samples; {advice}")
    if max_length is None:
        return dataset

    def fits(lengths: list[int]) -> bool:
        if sum(lengths) > max_length:
            raise PackingError(
                f"a packed row has {sum(lengths):,} tokens, and TRL would cut it to its max_length "
                f"of {max_length:,}; {advice}"
            )
        return True

    return dataset.filter(fits, input_columns="seq_lengths")
