"""Reads a padded batch, and takes rows from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from packing import PackingError
from packing._core.errors import bad_argument
from packing._core.types import Bools


def read_mask(batch: Any) -> Bools:
    if not hasattr(batch, "keys") or "attention_mask" not in list(batch.keys()):
        raise PackingError(
            "the batch has no attention_mask; give a mapping of padded tensors with one"
        )
    try:
        mask = torch.as_tensor(batch["attention_mask"])
    except (TypeError, ValueError):
        mask = None
    if mask is None or mask.is_nested or mask.ndim != 2:
        raise bad_argument("attention_mask", "is not [rows, tokens]", "pad the rows to one width")
    real: Bools = (mask != 0).cpu().numpy()
    return real


def _row_axis(name: Any, value: Any, rows: int) -> int | None:
    """None for a value that all rows have in common."""
    if isinstance(value, list | tuple):
        return 0
    if not isinstance(value, torch.Tensor | np.ndarray) or not value.ndim:
        return None
    # A vision model's positions are [axes, rows, tokens], but for frameworks that keep rows first.
    axes_first = name == "position_ids" and value.ndim == 3 and value.shape[0] in (3, 4)
    return int(axes_first and value.shape[1] == rows)


def _is_tensordict(batch: Any) -> bool:
    return hasattr(batch, "batch_size") and hasattr(batch, "select")


def check_rows(batch: Any, rows: int) -> None:
    if _is_tensordict(batch):
        if tuple(batch.batch_size[:1]) != (rows,):
            raise PackingError(
                f"the TensorDict's batch_size is {list(batch.batch_size)}; set it to [{rows}]"
            )
        return
    for name, value in batch.items():
        if isinstance(value, Mapping):
            check_rows(value, rows)
        elif _row_axis(name, value, rows) == 0 and len(value) != rows:
            raise bad_argument(
                f"the field {name!r}",
                f"has {len(value):,} rows, but attention_mask has {rows:,}",
                "give it one entry a row, such as a list of each row's own images",
            )


def take_rows(batch: Any, chosen: list[int], rows: int) -> Any:
    if _is_tensordict(batch):
        return batch[torch.tensor(chosen, dtype=torch.long)]
    taken = {}
    for name, value in batch.items():
        axis = _row_axis(name, value, rows)
        if isinstance(value, Mapping):
            taken[name] = take_rows(value, chosen, rows)
        elif isinstance(value, list | tuple):
            taken[name] = [value[row] for row in chosen]
        else:
            taken[name] = value if axis is None else value[:, chosen] if axis else value[chosen]
    # A BatchEncoding or BatchFeature keeps its type, for the sake of `.to`.
    return type(batch)(taken) if hasattr(batch, "convert_to_tensors") else taken
