"""Runs a loop's loss on each part of its rows, and checks that the parts add up.

A row's log-probabilities come back to the rank that gave it, and its loss runs there. So whatever a
loss function holds of its own rank, such as a count of tokens, applies to the right rows.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from packing import PackingError
from packing.torch._distributed.exchange import Ranks
from packing.torch._loop.rows import LoopBatch
from packing.torch._model.checks.limits import gap
from packing.torch._step.heads import Values
from packing.torch._step.predicting import gradients_of
from packing.torch._step.regrouping import Regrouping

_MOST_ROUNDING = 1e-3  # between a loss on some rows, and on more rows


@dataclass(frozen=True, kw_only=True, eq=False)
class Outputs:
    """What `forward` and `forward_backward` return, and what a `loss_fn` gets.

    Attributes:
        log_probs: float32, aligned as in `token_logprobs`, and 0 wherever a token is not wanted. A
            result has the batch's own order and shape, and so a list of tensors for ragged rows.
        entropy: the same for the entropy, if that was asked for.
        loss: in the result of `forward_backward`, the sum of the losses of this rank's rows.
        metrics: in a result, the figures that `pack_trainer` logs, over all ranks.
    """

    __module__ = "packing.torch"

    log_probs: Any
    entropy: Any = None
    loss: Tensor | None = None
    metrics: dict[str, float] = field(default_factory=dict)


LossFunction = Callable[[Outputs, Any], Tensor]


class PartLosses:
    """For one call of `forward_backward`.

    Attributes:
        total: the sum of the parts' losses so far.
    """

    def __init__(self, batch: LoopBatch, rows: Regrouping, loss_fn: LossFunction) -> None:
        self._batch = batch
        self._rows = rows
        self._loss_fn = loss_fn
        self._parts: list[list[int]] = []  # those that have run
        self._by_label: dict[int, list[int]] = defaultdict(list)
        for index, label in enumerate(batch.labels):
            self._by_label[label].append(index)
        self.total = torch.zeros((), device=rows.ranks.device)

    def of_slot(self, slot: int, values: Values) -> Tensor | None:
        """The loss of this rank's rows in a slot. None if it has none there."""
        batch = self._batch
        order = [batch.computed[place.row] for place in self._rows.places_in(slot) if batch.rows]
        labels = {batch.labels[index] for index in order}
        if slot == len(self._rows.plan.slots) - 1:  # it also gets the rows that are not computed
            labels |= self._by_label.keys() - {batch.labels[index] for index in batch.computed}
        return self._counted(self._rows_with(labels), order, values) if labels else None

    def of_all(self, values: Values) -> Tensor:
        """The loss of all this rank's rows at once."""
        batch = self._batch
        if not len(batch):
            return values["log_probs"].sum()
        return self._counted(list(range(len(batch))), batch.computed, values)

    def _rows_with(self, labels: set[int]) -> list[int]:
        return sorted(index for label in labels for index in self._by_label[label])

    def _counted(self, indices: list[int], order: list[int], values: Values) -> Tensor:
        loss = self._evaluate(indices, order, values)
        self._parts.append(indices)
        self.total = self.total + loss.detach().to(self.total)
        return loss

    def _evaluate(self, indices: list[int], order: list[int], values: Values) -> Tensor:
        spread = {name: self._batch.spread(value, order, indices) for name, value in values.items()}
        outputs = Outputs(log_probs=spread["log_probs"], entropy=spread.get("entropy"))
        loss = self._loss_fn(outputs, self._batch.part(indices))
        if not torch.is_tensor(loss) or loss.numel() != 1:
            found = f"the shape {list(loss.shape)}" if torch.is_tensor(loss) else repr(loss)
            raise PackingError(f"loss_fn returns {found}; return one number, as a tensor")
        return loss.reshape(()) + values["log_probs"][:0].sum().to(loss)  # it may read no outputs

    def check_sum(self, ranks: Ranks) -> bool:
        """Raises on all ranks unless the loss of all rows has the gradient of its parts' losses.

        Returns whether some rank could tell. None can with one row, or with no gradient.
        """
        differences = [found for found in ranks.gather(self._difference()) if found is not None]
        if any(difference > _MOST_ROUNDING for difference in differences):
            raise PackingError(
                "loss_fn is not a sum over the rows of its part: on all rows at once, its gradient "
                f"differs by {max(differences):.0%} from that of the parts. In place of a mean, "
                "divide by a count that you take beforehand from the whole batch. If rows are "
                "compared with each other, name them in together"
            )
        return bool(differences)

    def _difference(self) -> float | None:
        batch = self._batch
        parts = self._parts
        if len(parts) < 2:
            labels = list(self._by_label)
            parts = [self._rows_with(set(labels[first::2])) for first in (0, 1)]
        if not batch.rows or not all(parts):
            return None
        values = self._rows.of_call(0)

        def by_parts(given: Values) -> Tensor:
            by_row = {name: batch.by_row(value) for name, value in given.items()}
            losses = []
            for indices in parts:
                order = [index for index in indices if index in by_row["log_probs"]]
                own = Values()
                for name, rows in by_row.items():
                    nothing = given[name][:0]  # for a part with no computed row
                    own[name] = torch.cat([nothing, *(rows[index] for index in order)])
                losses.append(self._evaluate(indices, order, own))
            return torch.stack(losses).sum()

        everything = list(range(len(batch)))
        whole = gradients_of(
            lambda given: self._evaluate(everything, batch.computed, given), values
        )
        summed = gradients_of(by_parts, values)
        expected = torch.cat([whole[name] for name in whole])
        found = torch.cat([summed[name] for name in whole])
        if not expected.isfinite().all() or not (expected.any() or found.any()):
            return None
        return gap(found, expected)
