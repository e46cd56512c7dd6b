"""`microbatches`: splits the rows of a padded batch under a cap on tokens.

It is for a loop that already has one large padded batch. The parts are padded batches too, with the
same keys, and a packed model then skips their padding:

    parts = microbatches(batch, capacity=8192)
    for part, weight in zip(parts, parts.loss_weights()):
        (model(**part).loss * weight).backward()
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from packing import PackingError, Schedule, schedule
from packing._core.errors import bad_argument
from packing._core.inputs import check_one_each, read_lengths, whole_number
from packing._core.options import with_amounts
from packing._core.types import Bools, Int64s, Numbers
from packing._plans.plan import NO_FILL
from packing.torch._batch.caps import note_cap, note_sharing
from packing.torch._batch.columns import (
    may_be_unshifted,
    needed_spans,
    padded_back,
    predicting_columns,
    rectangle_lengths,
    trimmed,
)
from packing.torch._batch.loss import By, loss_scale
from packing.torch._batch.media import Media, find_media
from packing.torch._batch.names import IGNORED, LABELS
from packing.torch._batch.padded import (
    check_rows,
    is_tensordict,
    read_field,
    read_mask,
    read_tree,
    take_rows,
)
from packing.torch._batch.rank_sync import PlanRequest, agreed
from packing.torch._batch.samples import predicting
from packing.torch._distributed.exchange import Ranks


@dataclass(frozen=True, kw_only=True, eq=False)
class _Source:
    """A padded batch, and what was read from it."""

    batch: Any
    real: Bools
    computed: Bools  # the real tokens, and the padding from which a first label is predicted
    media: list[Media]
    spans: Int64s | None  # the columns that each row needs, if parts are trimmed
    loss_tokens: Int64s | None
    shares_prefixes: bool = False


class _Totals(NamedTuple):
    """What one rank's micro-batches hold."""

    samples: int
    tokens: int
    loss_tokens: int | None
    loss_samples: int  # those with any loss tokens


class _NoWeight(float):
    """The weight 0. It refuses the NaN of a mean over no tokens, which would spoil the step."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, float, (args, kwargs or {}))
        if any(torch.is_tensor(value) and value.isnan().any() for value in args):
            raise PackingError(
                "this micro-batch has no loss tokens, so its mean is NaN, which a weight of 0 does "
                "not remove; divide its sum by mask.sum().clamp(min=1)"
            )
        return function(*args, **kwargs)


class Microbatches(Sequence[Any]):
    """The rows of a padded batch, as batches with the same keys.

    Attributes:
        plan: the `Schedule` of this rank's rows.
        ranks, total_samples, total_tokens, total_loss_tokens: over the whole group.
    """

    def __init__(self, source: _Source, plan: Schedule, totals: list[_Totals]) -> None:
        self._source = source
        self._rows = plan[0]
        self._last: Any = None  # keeps the latest part's cap known once it has moved to a GPU
        self.plan = plan
        self.ranks = len(totals)
        samples, tokens, loss_tokens, loss_samples = zip(*totals, strict=True)
        self.total_samples: int = sum(samples)
        self.total_tokens: int = sum(tokens)
        self.total_loss_tokens: int | None = None if None in loss_tokens else sum(loss_tokens)
        self.total_loss_samples: int = sum(loss_samples)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, at: int) -> Any: ...
    @overload
    def __getitem__(self, at: slice) -> list[Any]: ...
    def __getitem__(self, at: int | slice) -> Any:
        if isinstance(at, slice):
            return [self[index] for index in range(len(self))[at]]
        source = self._source
        rows = self._rows[at]
        joined = {name for kind in source.media for name in kind.fields}
        part = take_rows(source.batch, rows, len(source.real), joined)
        for kind in source.media:
            part.update(kind.take(rows))
        if source.spans is not None:
            part.update(trimmed(part, self._columns(rows), source.real.shape[1], joined))
        if not is_tensordict(part) and any(name in part for name in LABELS):
            part.update(self._divisor(rows))
        self._last = part.get("input_ids", part["attention_mask"])
        if torch.is_tensor(self._last) and len(rows) > 1:
            cap = max(self.plan.capacity, int(self.plan.loads[0, at]))
            note_cap(self._last, cap)
            if source.shares_prefixes:
                note_sharing(self._last, cap)
        return part

    def _columns(self, rows: list[int]) -> slice:
        assert self._source.spans is not None
        starts, ends = self._source.spans[:, rows]
        stop = int(ends.max(initial=1))
        return slice(int(starts.min(initial=stop - 1)), stop)

    def _divisor(self, rows: list[int]) -> dict[str, Any]:
        """A `num_items_in_batch` under which the model's loss suits the part's weight."""
        if self._source.loss_tokens is None or self.total_loss_tokens is None:
            return {}
        if not (count := int(self._source.loss_tokens[rows].sum())):
            return {"num_items_in_batch": 1}  # the mean would be NaN
        given = self._source.batch.get("num_items_in_batch")
        return {} if given is None else {"num_items_in_batch": given * (count * loss_scale(self))}

    def loss_weights(self, by: By = "token") -> list[float]:
        """What to multiply each micro-batch's mean loss by, for the mean over the whole step.

        For a loss that is a sum, `loss_scale(self, by)` is the one factor. Both assume that the
        ranks' gradients are averaged, as DDP and FSDP do.
        """
        scale = loss_scale(self, by)
        if (counts := self._source.loss_tokens) is None:
            return [scale * len(rows) for rows in self._rows]
        counts = counts.clip(max=1) if by == "sample" else counts
        return [scale * int(counts[rows].sum()) or _NoWeight() for rows in self._rows]

    def restore(self, parts: Iterable[Any], *, fill: Any = NO_FILL) -> Any:
        """Join one result per micro-batch, each with one value per row, in the batch's order.

        For several results, give a dict of them for each micro-batch. The results of trimmed
        parts are padded back with zeros.
        """
        return self._restore(list(parts), fill, 0)

    def _restore(self, parts: list[Any], fill: Any, padding: int) -> Any:
        if parts and all(hasattr(part, "keys") for part in parts):
            restored = {}
            for key in list(parts[0].keys()):
                if key != "num_items_in_batch":
                    values = [part[key] for part in parts]
                    restored[key] = self._restore(values, fill, IGNORED if key in LABELS else 0)
            return restored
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
                f"{list(map(len, self._rows))}; give each one's results, with one value per row"
            )
        if parts and self._source.spans is not None:
            columns = list(map(self._columns, self._rows))
            parts = padded_back(parts, columns, self._source.real.shape[1], padding)
        if parts and all(torch.is_tensor(part) for part in parts):
            return self.plan.restore(torch.cat(parts), fill=fill)
        if parts and all(isinstance(part, np.ndarray) for part in parts):
            return self.plan.restore(np.concatenate(parts), fill=fill)
        return self.plan.restore(itertools.chain.from_iterable(parts), fill=fill)


def _holds_several_results(part: Any, rows: list[int]) -> bool:
    """Two results for two rows would pass for one result per row."""
    return isinstance(part, tuple) and all(
        tuple(getattr(result, "shape", ())[:1]) == (len(rows),) for result in part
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
            lists have one entry per row, but images may be joined as a processor gives them. Any
            other value goes to every micro-batch as it is.
        share_prefixes: count a shared prefix once, as `enable_packing` then computes it.
        group: a process group. All its ranks must call, and get the same count or the same error.
        loss_tokens: for `loss_weights`: one count per row, or the key of those or of the loss mask.
            By default the `labels` that a causal model predicts. Labels that differ from the tokens
            and begin in the first column may be a token classifier's, so give their counts.
        options: those of `packing.schedule`, but for `ranks` and `owners`. A key of the batch may
            stand for `together`, `classes` and the amounts in `limits`. With `padded=True`, the cap
            is on rows times width, and each part is trimmed.

    >>> mask = torch.tensor([[1, 1, 1], [0, 0, 1], [0, 1, 1]])
    >>> parts = microbatches({"attention_mask": mask, "name": ["a", "b", "c"]}, 3)
    >>> sorted(part["name"] for part in parts)
    [['a'], ['b', 'c']]
    """

    def read() -> tuple[_Source, PlanRequest]:
        taken = (schedule.__kwdefaults__ or {}).keys() - {"ranks", "owners"}
        for name in options.keys() - taken:
            raise PackingError(f"microbatches has no option {name}; for several ranks, pass group")
        source = _read(batch, capacity, loss_tokens, bool(options.get("padded")))
        by_key = functools.partial(read_field, batch)
        settings = {
            **options,
            **{name: by_key(options.get(name), name) for name in ("together", "classes")},
            "limits": with_amounts(options.get("limits"), by_key),
            "loss_tokens": source.loss_tokens,
        }
        planned: Any = source.computed.sum(axis=1)
        if share_prefixes:
            planned = read_tree(batch, source.computed, source.media)
            source = dataclasses.replace(source, shares_prefixes=True)
        elif source.spans is not None:
            planned = rectangle_lengths(source.spans)
        return source, PlanRequest(planned, capacity, settings)

    def split(ranks: Ranks | None) -> Microbatches:
        source, request = read()
        made = agreed(request, ranks) if ranks else request.plan()
        counts = np.ones(len(source.real)) if source.loss_tokens is None else source.loss_tokens
        tokens = int(source.real[made.indices].sum())
        scored = int((counts[made.indices] > 0).sum())
        totals = _Totals(made.total_samples, tokens, made.total_loss_tokens, scored)
        return Microbatches(source, made, ranks.gather(totals) if ranks else [totals])

    if group is None:
        return split(None)
    with (ranks := Ranks.of(group)).together():
        return split(ranks)


def _read(batch: Any, capacity: int, loss_tokens: str | Numbers | None, trims: bool) -> _Source:
    real = computed = read_mask(batch)
    media = [] if is_tensordict(batch) else find_media(batch, real)
    joined = {name for kind in media for name in kind.fields}
    check_rows(batch, len(real), joined)
    fields = {name: value for name, value in batch.items() if name not in joined}
    if (read := predicting_columns(fields, real.shape)) is not None:
        has_room = real.sum(axis=1, keepdims=True) < whole_number(capacity, "capacity")
        computed = real | (read & (real.cumsum(axis=1) == 0) & has_room)
        if loss_tokens is None or (isinstance(loss_tokens, str) and loss_tokens in LABELS):
            loss_tokens = None if may_be_unshifted(fields) else read.sum(axis=1)
    if isinstance(loss_tokens, str):
        values = torch.as_tensor(read_field(batch, loss_tokens, "loss_tokens"))
        loss_tokens = _count_field(values, loss_tokens)
    counts = None if loss_tokens is None else read_lengths(loss_tokens, "loss_tokens")
    if counts is not None:
        check_one_each(counts, len(real), "loss_tokens")
    spans = needed_spans(fields, real) if trims else None
    return _Source(
        batch=batch, real=real, computed=computed, media=media, spans=spans, loss_tokens=counts
    )


def _count_field(values: torch.Tensor, key: str) -> torch.Tensor:
    if values.ndim < 2:
        return values.long() if values.dtype is torch.bool else values
    if key == "labels" and (read := predicting({key: values})) is not None:
        return read.sum(dim=1)
    if ((values < 0) | (values > 1)).any():
        raise bad_argument(
            "loss_tokens",
            f"is {key!r}, which is no mask of zeros and ones",
            "give one count per row",
        )
    return (values != 0).flatten(1).sum(dim=1)
