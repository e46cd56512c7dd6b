"""Which columns of a padded batch a model needs, and so which a part may leave out.

`microbatches(padded=True)` serves a model that does not pack. It trims each micro-batch to the
columns that its rows need, and pads the results back to the batch's width afterwards.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from packing._core.types import Bools, Int64s
from packing.torch._batch.names import IGNORED
from packing.torch._batch.samples import predicting


def predicting_columns(batch: Mapping[str, Any], shape: tuple[int, ...]) -> Bools | None:
    """`predicting` as an array, if the labels have this shape."""
    read = predicting(batch)
    return None if read is None or read.shape != shape else read.cpu().numpy()


def may_be_unshifted(batch: Mapping[str, Any]) -> bool:
    """Whether the `labels` are not the tokens, and their count depends on the kind of model."""
    if batch.get("shift_labels") is not None or batch.get("input_ids") is None:
        return False
    labels, ids = (torch.as_tensor(batch[name]).cpu() for name in ("labels", "input_ids"))
    counted = labels != IGNORED
    if ids.shape != labels.shape:
        return False
    return bool(counted[:, :1].any() and (labels != ids)[counted].any())


def needed_spans(batch: Mapping[str, Any], real: Bools) -> Int64s:
    """`[2, B]`: the first column that each row needs, and one past its last."""
    needed = real.copy()
    width = real.shape[1]
    if (read := predicting_columns(batch, real.shape)) is not None:
        needed |= read | np.pad(read[:, :-1], ((0, 0), (1, 0)))
    starts = needed.argmax(axis=1)
    ends = width - needed[:, ::-1].argmax(axis=1)
    is_empty = ~needed.any(axis=1)  # such a row must not widen its part
    starts[is_empty] = width - 1
    ends[is_empty] = 1
    if batch.get("position_ids") is None:  # most models would count them from the new first column
        starts[:] = 0
    # Fields of another width, such as responses, may line up with the row's end.
    shapes: Iterable[Any] = (getattr(value, "shape", ()) for value in batch.values())
    if widths := [shape[1] for shape in shapes if len(shape) == 2 and 1 < shape[1] < width]:
        starts = np.minimum(starts, width - max(widths) - 1)
        ends[:] = width
    return np.stack([starts, ends])


def rectangle_lengths(spans: Int64s) -> Int64s:
    """A length for each row, such that no part is wider than its longest."""
    starts, ends = spans
    from_left = ends - starts.min(initial=2**62)
    from_right = ends.max(initial=0) - starts
    lengths: Int64s = min(from_left, from_right, key=np.sum).clip(min=1)
    return lengths


def trimmed(batch: Any, columns: slice, width: int, skipped: set[str]) -> dict[str, Any]:
    """The fields that have one value for each of `width` columns, cut down to `columns`."""
    fields = {}
    for name, value in batch.items():
        shape = () if name in skipped else tuple(getattr(value, "shape", ()))
        if hasattr(value, "keys") and not hasattr(value, "iloc"):
            fields[name] = {**value, **trimmed(value, columns, width, skipped)}
        elif name == "position_ids" and shape[-1:] == (width,):
            fields[name] = _dense(value[..., columns])
        elif shape[1:2] == (width,):
            fields[name] = _dense(value[:, columns])
    return fields


def _dense(values: Any) -> Any:
    return values.contiguous() if torch.is_tensor(values) else values


def padded_back(results: list[Any], columns: list[slice], width: int, fill: int) -> list[Any]:
    """Results with a value per column, or per column but one, at the batch's width again."""
    if not all(getattr(result, "ndim", 0) > 1 for result in results):
        return results
    pairs = list(zip(results, columns, strict=True))
    missing_columns = {kept.stop - kept.start - result.shape[1] for result, kept in pairs}
    if missing_columns not in ({0}, {1}):
        return results
    padded: list[Any] = []
    for result, kept in pairs:
        sides = [(0, 0), (kept.start, width - kept.stop), *[(0, 0)] * (result.ndim - 2)]
        if torch.is_tensor(result):
            padded.append(torch.nn.functional.pad(result, sum(sides[::-1], ()), value=fill))
        else:
            padded.append(np.pad(result, sides, constant_values=fill))
    return padded
