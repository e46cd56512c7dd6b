"""Reads a padded batch, and takes rows from it.

A batch may be a dict, a `BatchEncoding` or a TensorDict, and its fields may be tensors, arrays,
lists or columns of a table. A field with one entry for each row is split. Any other value goes to
every part as it is.
"""

from collections.abc import Container, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from packing import PackingError, PrefixTree
from packing._core.errors import bad_argument
from packing._core.types import Bools
from packing.torch._batch.hashing import fingerprint
from packing.torch._batch.media import Media
from packing.torch._batch.names import MEDIA_FIELDS, TOKEN_KINDS
from packing.torch._batch.samples import Samples, token_keys

_BY_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", TOKEN_KINDS)
_MEDIA = (*MEDIA_FIELDS, "multi_modal_inputs", "images", "videos")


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


def read_field(batch: Any, given: Any, option: str) -> Any:
    """An option's values, for which a key of the batch may stand."""
    if not isinstance(given, str):
        return given
    if given not in (keys := list(batch.keys())):
        raise bad_argument(option, f"is {given!r}", f"the batch's keys are {keys}")
    return batch[given]


def read_tree(batch: Any, real: Bools, media: list[Media]) -> PrefixTree:
    """What the decoder will share, or less: rows with other listed images share nothing."""
    keys = list(batch.keys())
    rows, width = real.shape
    if "input_ids" not in keys and "inputs_embeds" not in keys:
        raise PackingError("share_prefixes needs the batch's input_ids; add them, or leave it out")
    fields = {name: batch[name] for name in _BY_TOKEN if name in keys}
    positions = (
        batch["position_ids"] if "position_ids" in keys else torch.arange(width).expand(rows, -1)
    )
    if getattr(positions, "ndim", 0) == 3:
        axes_first = not is_tensordict(batch) and _row_axis("position_ids", positions, rows)
        positions = torch.as_tensor(positions).movedim(0 if axes_first else 1, 2)
    fields["position_ids"] = positions
    for name, field in fields.items():
        if np.shape(field)[:2] != real.shape:
            raise bad_argument(name, "has another shape than attention_mask", "pad both alike")
    joined = {name for kind in media for name in kind.fields}
    listed = {name: batch[name] for name in _MEDIA if name in keys and name not in joined}
    numbers = [fingerprint(take_rows(listed, [row], rows)) for row in range(rows)]
    fields["listed"] = torch.tensor(numbers, dtype=torch.long)[:, None].expand(rows, width)
    fields.update({kind.name: kind.origins() for kind in media})
    offsets = np.append(0, real.sum(axis=1).cumsum())
    samples = Samples(indices=np.flatnonzero(real), offsets=offsets, shape=real.shape)
    tensors = {name: torch.as_tensor(field) for name, field in fields.items()}
    return samples.tree(token_keys(tensors) if real.any() else [])


def _row_axis(name: Any, value: Any, rows: int) -> int | None:
    """None for a value that all rows have in common."""
    if isinstance(value, Sequence):
        return None if isinstance(value, str | bytes) else 0
    is_array = hasattr(value, "__array__") and isinstance(value, Sized)
    if not is_array or getattr(value, "ndim", 1) == 0:
        return None
    # A vision model's positions are [axes, rows, tokens], but for frameworks that keep rows first.
    shape: Any = getattr(value, "shape", ()) if name == "position_ids" else ()
    return int(len(shape) == 3 and shape[0] in (3, 4) and shape[1] == rows)


def is_tensordict(batch: Any) -> bool:
    return hasattr(batch, "batch_size") and hasattr(batch, "select")


def check_rows(batch: Any, rows: int, skipped: Container[str] = ()) -> None:
    if is_tensordict(batch):
        if tuple(batch.batch_size[:1]) != (rows,):
            raise PackingError(
                f"the TensorDict's batch_size is {list(batch.batch_size)}; set it to [{rows}]"
            )
        return
    for name, value in batch.items():
        if isinstance(value, Mapping):
            check_rows(value, rows)
        elif name not in skipped and _row_axis(name, value, rows) == 0 and len(value) != rows:
            raise bad_argument(
                f"the field {name!r}",
                f"has {len(value):,} rows, but attention_mask has {rows:,}",
                "give it one entry per row, such as a list of each row's own images",
            )


def take_rows(batch: Any, chosen: list[int], rows: int, skipped: Container[str] = ()) -> Any:
    if is_tensordict(batch):
        return batch[torch.tensor(chosen, dtype=torch.long)]
    taken = {}
    for name, value in batch.items():
        if name in skipped:
            continue
        axis = _row_axis(name, value, rows)
        if isinstance(value, Mapping):
            taken[name] = take_rows(value, chosen, rows)
        elif axis is None:
            taken[name] = value
        elif isinstance(value, Sequence):
            taken[name] = [value[row] for row in chosen]
        elif hasattr(value, "iloc") or hasattr(value, "to_pylist"):  # pandas and Arrow
            taken[name] = value.take(np.array(chosen, np.int64))
        else:
            taken[name] = value[:, chosen] if axis else value[chosen]
    # A BatchEncoding or BatchFeature keeps its type, for the sake of `.to`.
    return type(batch)(taken) if hasattr(batch, "convert_to_tensors") else taken
