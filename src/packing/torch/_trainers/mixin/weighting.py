"""Makes a step's loss the mean over its labels, however they fall into batches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from packing.torch._batch.names import IGNORED
from packing.torch._data.fields import Fields
from packing.torch._model.inspection import SEQUENCE_HEADS, TOKEN_HEADS, has_head
from packing.torch._trainers.hooks import TrainerPart

_MEANS = ("entropy", "mean_token_accuracy")  # TRL logs the mean of each batch's mean


def token_labels(batch: Fields) -> Tensor | None:
    """The batch's labels, if they are integers of shape `[B, T]`."""
    labels = batch.get("shift_labels", batch.get("labels"))
    by_token = torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point()
    return labels if by_token else None


class LossWeighting(TrainerPart):
    _label_weight: Tensor | None = None  # set for a step whose batches each give their own mean
    _shares: Sequence[float] = ()  # each coming batch's labels, over the mean of the step's batches

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._scores_samples = has_head(self.model, SEQUENCE_HEADS)
        if self._scores_samples or has_head(self.model, TOKEN_HEADS):
            # These take the step's count of labels, and give a batch's mean all the same.
            self.model_accepts_loss_kwargs = False

    def get_batch_samples(self, *args: object, **kwargs: object) -> tuple[list[Fields], object]:
        batches, labels = super().get_batch_samples(*args, **kwargs)
        self._label_weight, self._shares = None, ()
        # Without a count, the model gives each batch's mean, and Trainer the mean of those.
        averages = labels is None and not getattr(self, "loss_is_scaled_for_ga", False)
        counted = batches if averages or hasattr(self, "_metrics") else []
        if counts := [each for each in map(self._count_labels, counted) if each is not None]:
            totals = self._sum_over_ranks(torch.stack(counts))
            weight = len(batches) / totals.sum().clamp(min=1)
            self._label_weight = weight * self.accelerator.num_processes if averages else None
            self._shares = (totals * weight).tolist() if hasattr(self, "_metrics") else ()
        if labels is not None:  # a step with no labels would divide by zero
            labels = labels.clamp(min=1) if torch.is_tensor(labels) else max(labels, 1)
        return batches, labels

    def compute_loss(
        self, model: nn.Module, inputs: Fields, *args: object, **kwargs: object
    ) -> Any:
        labels = self._count_labels(inputs) if model.training else None
        result = super().compute_loss(model, inputs, *args, **kwargs)
        if labels is None:
            return result
        if self._shares:
            (share, *self._shares), logged = self._shares, self._metrics["train"]
            for name in filter(logged.get, _MEANS):
                logged[name][-1] *= share
        loss = result[0] if isinstance(result, tuple) else result
        # With no labels it is NaN, or a router's loss on a dummy row.
        loss = loss.where(labels.to(loss.device) > 0, 0)
        if self._label_weight is not None:
            loss = loss * labels * self._label_weight
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def _count_labels(self, batch: Fields) -> Tensor | None:
        """How many labels count, if there is one per token or a score per sample."""
        if self._scores_samples and torch.is_tensor(labels := batch.get("labels")):
            return torch.as_tensor(batch.get("num_samples", len(labels)), device=labels.device)
        labels = token_labels(batch)
        shift = int(getattr(self, "_loss_shifts_labels", True) and "shift_labels" not in batch)
        return None if labels is None else (labels[:, shift:] != IGNORED).sum()

    def _sum_over_ranks(self, counts: Tensor) -> Tensor:
        return torch.sum(self.accelerator.gather(counts[None].to(self.args.device)), dim=0)
