"""`microbatches`, for padded batches."""

import functools
import itertools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
import torch

from packing import PackingError, Schedule, schedule
from packing._core.errors import bad_argument
from packing._core.inputs import check_one_each, read_lengths
from packing._core.options import with_amounts
from packing._core.types import Int64s, Numbers
from packing._plans.plan import NO_FILL
from packing.torch._data.fields import IGNORED
from packing.torch._data.loss import By, loss_scale
from packing.torch._distributed.collectives import all_gather, on_all_ranks
from packing.torch._microbatches.padded import (
    check_rows,
    read_field,
    read_mask,
    read_tree,
    take_rows,
)
from packing.torch._microbatches.rank_sync import PlanRequest, agreed


class Microbatches(Sequence[Any]):
    """The rows of a padded batch, as batches with the same keys and widths.

    Attributes:
        plan: the `Schedule` of this rank's rows.
        ranks, total_samples, total_tokens, total_loss_tokens: over the whole group.
    """

    def __init__(
        self, batch: Any, plan: Schedule, loss_tokens: Int64s | None, plans: list[Any]
    ) -> None:
        self._batch, self._loss_tokens = batch, loss_tokens
        self.plan = plan
        self.ranks = len(plans)
        self.total_samples: int = sum(each["samples"] for each in plans)
        self.total_tokens: int = sum(each["tokens"] for each in plans)
        counts = [each["loss_tokens"] for each in plans]
        self.total_loss_tokens: int | None = None if None in counts else sum(counts)
        self._rows = plan[0]

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, at: int) -> Any: ...
    @overload
    def __getitem__(self, at: slice) -> list[Any]: ...
    def __getitem__(self, at: int | slice) -> Any:
        if isinstance(at, slice):
            return [self[each] for each in range(len(self))[at]]
        return take_rows(self._batch, self._rows[at], len(self.plan.rank_of))

    def loss_weights(self, by: By = "token") -> list[float]:
        """What to multiply each micro-batch's mean loss by, for the mean over the whole step.

        For a loss that is a sum, `loss_scale(self, by)` is the one factor. Both assume that the
        ranks' gradients are averaged, as DDP and FSDP do.
        """
        scale = loss_scale(self, by)
        if by == "sample" or self._loss_tokens is None:
            return [scale * len(rows) for rows in self._rows]
        weights = [scale * int(self._loss_tokens[rows].sum()) for rows in self._rows]
        if not all(weights):
            warnings.warn(
                "a micro-batch has no loss tokens, so its mean is NaN, which a weight of 0 does "
                "not remove; divide its sum by mask.sum().clamp(min=1)",
                stacklevel=2,
            )
        return weights

    def restore(self, parts: Iterable[Any], *, fill: Any = NO_FILL) -> Any:
        """Join one result a micro-batch, each with one value a row, in the batch's order.

        For several results, give a dict of them for each micro-batch.
        """
        parts = list(parts)
        if parts and all(hasattr(part, "keys") for part in parts):
            return {
                key: self.restore((part[key] for part in parts), fill=fill)
                for key in list(parts[0].keys())
            }
        if parts and all(map(_holds_several_results, parts, self._rows)):
            raise PackingError(
                "restore got a tuple of results for each micro-batch; give them as a dict, or give "
                "one result's rows as a list"
            )
        sizes = [
            len(part) if getattr(part, "ndim", hasattr(part, "__len__")) else None for part in parts
        ]
        if sizes != list(map(len, self._rows)):
            raise PackingError(
                f"restore got parts of {sizes} rows for micro-batches of "
                f"{list(map(len, self._rows))}; give each one's results, with one value a row"
            )
        if parts and all(torch.is_tensor(part) for part in parts):
            return self.plan.restore(torch.cat(parts), fill=fill)
        if parts and all(isinstance(part, np.ndarray) for part in parts):
            return self.plan.restore(np.concatenate(parts), fill=fill)
        return self.plan.restore(itertools.chain.from_iterable(parts), fill=fill)


def _holds_several_results(part: Any, rows: list[int]) -> bool:
    """Two results for two rows would pass for one result a row."""
    return isinstance(part, tuple) and all(
        tuple(getattr(each, "shape", ())[:1]) == (len(rows),) for each in part
    )


def microbatches(
    batch: Any,
    capacity: int,
    *,
    share_prefixes: bool = False,
    group: Any = None,
    loss_tokens: str | Numbers | None = None,
    **options: Any,
) -> Microbatches:
    """Split the rows of a padded batch under a cap on real tokens, for a model that packs.

    Args:
        batch: a dict, `BatchEncoding` or TensorDict with `attention_mask`. Tensors, arrays and
            lists have one entry a row. Any other value goes to every micro-batch as it is.
        share_prefixes: count a shared prefix once, as `enable_packing` then computes it.
        group: a process group. All its ranks must call, and get the same count or the same error.
        loss_tokens: for `loss_weights`: one count a row, or the key of those or of the loss mask.
            By default the `labels` that a causal model predicts, if there is one a token.
        options: those of `packing.schedule`, but for `ranks` and `owners`. A key of the batch may
            stand for `together`, `classes` and the amounts in `limits`.

    >>> mask = torch.tensor([[1, 1, 1], [0, 0, 1], [0, 1, 1]])
    >>> parts = microbatches({"attention_mask": mask, "name": ["a", "b", "c"]}, 3)
    >>> sorted(part["name"] for part in parts)
    [['a'], ['b', 'c']]
    """

    def read() -> PlanRequest:
        for name in options.keys() - (schedule.__kwdefaults__ or {}).keys() | options.keys() & {
            "ranks",
            "owners",
        }:
            raise PackingError(f"microbatches has no option {name}; for several ranks, pass group")
        mask = read_mask(batch)
        check_rows(batch, len(mask))
        by_key = functools.partial(read_field, batch)
        settings = {
            **options,
            **{name: by_key(options.get(name), name) for name in ("together", "classes")},
            "limits": with_amounts(options.get("limits"), by_key),
            "loss_tokens": _count_loss_tokens(batch, loss_tokens, mask.shape),
        }
        planned = read_tree(batch, mask) if share_prefixes else mask.sum(axis=1)
        return PlanRequest(planned, capacity, settings)

    request = read() if group is None else on_all_ranks(read, group)
    made = request.plan() if group is None else agreed(request, group)
    totals = {
        "samples": made.total_samples,
        "tokens": made.total_tokens,
        "loss_tokens": made.total_loss_tokens,
    }
    plans = [totals] if group is None else all_gather(totals, group)
    return Microbatches(batch, made, request.settings["loss_tokens"], plans)


def _count_loss_tokens(
    batch: Any, given: str | Numbers | None, shape: tuple[int, ...]
) -> Int64s | None:
    keys = list(batch.keys())
    if given is None and "labels" in keys and getattr(batch["labels"], "shape", None) == shape:
        given = "labels"
    if isinstance(given, str):
        given = _count_field(torch.as_tensor(read_field(batch, given, "loss_tokens")), given)
    if given is None:
        return None
    counts = read_lengths(given, "loss_tokens")
    check_one_each(counts, shape[0], "loss_tokens")
    return counts


def _count_field(values: torch.Tensor, key: str) -> torch.Tensor:
    if values.ndim < 2:
        return values.long() if values.dtype is torch.bool else values
    if key == "labels":
        return (values[:, 1:] != IGNORED).flatten(1).sum(dim=1)
    if ((values < 0) | (values > 1)).any():
        raise bad_argument(
            "loss_tokens", f"is {key!r}, which is no mask of zeros and ones", "give one count a row"
        )
    return (values != 0).flatten(1).sum(dim=1)
