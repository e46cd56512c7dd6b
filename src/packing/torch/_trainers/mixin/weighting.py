"""Makes a step's loss the mean over its labels, however they fall into batches."""

from typing import Any

import torch

from packing.torch._batch.names import IGNORED
from packing.torch._trainers.hooks import TrainerPart


def token_labels(batch: Any) -> Any:
    """The batch's labels if they are integers of shape `[B, T]`, and otherwise None."""
    labels = batch.get("shift_labels", batch.get("labels"))
    by_token = torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point()
    return labels if by_token else None


def is_classifier(model: Any) -> bool:
    """Whether it gives each sample one score."""
    return _has_head(model, "ForSequenceClassification")


def labels_tokens(model: Any) -> bool:
    """Whether each token has a label of its own, and not the next one's."""
    return _has_head(model, "ForTokenClassification", "ForMaskedLM")


def _has_head(model: Any, *kinds: str) -> bool:
    return any(type(module).__name__.endswith(kinds) for module in model.modules())


class LossWeighting(TrainerPart):
    _label_weight: Any = None  # set for a step whose batches each give their own mean

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scores_samples = is_classifier(self.model)
        if self._scores_samples or labels_tokens(self.model):
            # These take the step's count of labels, and give a batch's mean all the same.
            self.model_accepts_loss_kwargs = False

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, labels = super().get_batch_samples(*args, **kwargs)
        self._label_weight = None
        if labels is not None:  # a step with no labels would divide by zero
            return batches, labels.clamp(min=1) if torch.is_tensor(labels) else max(labels, 1)
        counts = [self._count_labels(batch) for batch in batches]
        if counts and counts[0] is not None and not self.loss_is_scaled_for_ga:
            # The model gives each batch's mean, and Trainer would take the mean of those.
            own = torch.stack(counts).sum()
            per_rank = self.accelerator.gather(own.to(self.args.device)).float().mean()
            self._label_weight = len(batches) / per_rank.clamp(min=1e-9)
        return batches, labels

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        labels = self._count_labels(inputs) if model.training else None
        result = super().compute_loss(model, inputs, *args, **kwargs)
        if labels is None:
            return result
        loss = result[0] if isinstance(result, tuple) else result
        # With no labels it is NaN, or a router's loss on a dummy row.
        loss = loss.where(labels.to(loss.device) > 0, 0)
        if self._label_weight is not None:
            loss = loss * labels * self._label_weight
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def _count_labels(self, batch: Any) -> Any:
        """How many labels count, given one per token or a score per sample. Otherwise None."""
        if self._scores_samples and torch.is_tensor(labels := batch.get("labels")):
            return torch.as_tensor(batch.get("num_samples", len(labels)), device=labels.device)
        labels = token_labels(batch)
        shift = int(getattr(self, "_loss_shifts_labels", True) and "shift_labels" not in batch)
        return None if labels is None else (labels[:, shift:] != IGNORED).sum()
