"""Makes a step's loss the mean over its labels, however they fall into batches."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from packing.torch._batch.names import IGNORED
from packing.torch._data.fields import Fields
from packing.torch._model.core.inspection import SEQUENCE_HEADS, TOKEN_HEADS, has_head
from packing.torch._trainers.base import TrainerPart

_MEANS = ("entropy", "mean_token_accuracy")  # TRL logs the mean of each batch's mean


def token_labels(batch: Fields) -> Tensor | None:
    """The batch's labels, if they are integers of shape `[B, T]`."""
    labels = batch.get("shift_labels", batch.get("labels"))
    by_token = torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point()
    return labels if by_token else None


def _computes_its_own_mean(model: nn.Module) -> bool:
    """Some models of older releases, such as Mamba, call torch's loss and ignore the count."""
    forwards = (inspect.unwrap(type(module).forward) for module in model.modules())
    codes = [forward.__code__ for forward in forwards if inspect.isfunction(forward)]
    return any(
        "CrossEntropyLoss" in code.co_names and "loss_function" not in code.co_names
        for code in codes
        if "num_items_in_batch" not in (*code.co_varnames, *code.co_consts)
    )


class LossWeighting(TrainerPart):
    _label_weight: Tensor | None = None  # set for a step whose batches each give their own mean
    _shares: Sequence[float] = ()  # each coming batch's labels, over the mean of the step's batches

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._scores_samples = has_head(self.model, SEQUENCE_HEADS)
        self._labels_tokens = has_head(self.model, TOKEN_HEADS)
        if self._scores_samples or self._labels_tokens or _computes_its_own_mean(self.model):
            # These take the step's count of labels, and give a batch's mean all the same.
            self.model_accepts_loss_kwargs = False

    def _get_num_items_in_batch(self, batches: list[Fields], *args: object) -> object:
        """transformers 5.9 also counts each row's first label, which nothing predicts."""
        if not hasattr(self, "_loss_shifts_labels"):
            counted = map(self._counted_labels, batches)
            batches = [
                batch if labels is None else {**batch, "labels": labels}
                for batch, labels in zip(batches, counted, strict=True)
            ]
        return super()._get_num_items_in_batch(batches, *args)

    def get_batch_samples(self, *args: object, **kwargs: object) -> tuple[list[Fields], object]:
        batches, labels = super().get_batch_samples(*args, **kwargs)
        self._label_weight = None
        self._shares = ()
        # Without a count, the model gives each batch's mean, and Trainer the mean of those.
        averages = labels is None and not getattr(self, "loss_is_scaled_for_ga", False)
        counted = batches if averages or hasattr(self, "_metrics") else []
        if counts := [count for count in map(self._count_labels, counted) if count is not None]:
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
            share, *self._shares = self._shares
            logged = self._metrics["train"]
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
        labels = self._counted_labels(batch)
        return None if labels is None else (labels != IGNORED).sum()

    def _counted_labels(self, batch: Fields) -> Tensor | None:
        """The tokens' labels, without the first column if the loss shifts them."""
        labels = token_labels(batch)
        shifts = getattr(self, "_loss_shifts_labels", not self._labels_tokens)
        if labels is None or not shifts or "shift_labels" in batch:
            return labels
        return labels[:, 1:]

    def _sum_over_ranks(self, counts: Tensor) -> Tensor:
        return torch.sum(self.accelerator.gather(counts[None].to(self.args.device)), dim=0)
