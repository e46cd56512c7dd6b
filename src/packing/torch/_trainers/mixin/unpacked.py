"""Gives packed rows the noise, router loss and logged figures of a run without packing."""

from typing import Any

import torch

from packing import PackingError
from packing.torch._data.row import with_mask
from packing.torch._model.families import neftune_as_padded
from packing.torch._model.inspection import outermost
from packing.torch._model.state import find_packing
from packing.torch._trainers.mixin.weighting import LossWeighting

_MEANS = ("entropy", "mean_token_accuracy")  # TRL logs the mean of each batch's mean


class AsUnpacked(LossWeighting):
    _shares: list[float]  # of the step's labels, for each batch to come, against an equal share

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, labels = super().get_batch_samples(*args, **kwargs)
        self._shares = []
        counts = list(map(self._count_labels, batches)) if hasattr(self, "_metrics") else []
        if counts and counts[0] is not None:
            totals = self._on_all_ranks(torch.stack(counts))
            self._shares = (totals * len(batches) / totals.sum().clamp(min=1)).tolist()
        return batches, labels

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not model.training:
            return super().compute_loss(model, inputs, *args, **kwargs)
        table, stretch = None, 1.0
        if _is_collated(inputs):
            inputs = self._for_router(inputs)
            if hasattr(self, "_total_train_tokens"):  # TRL counts a mask, or else the whole row
                counted = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
                padding = self._on_all_ranks(counted.sum() - inputs["seq_lengths"].sum())
                self._total_train_tokens -= int(padding) // self.get_tp_size()
            if self.neftune_noise_alpha and find_packing(model) is None:  # a packed one does this
                table = outermost(model).get_input_embeddings()
                stretch = inputs["input_ids"].numel() / max([1, *inputs["seq_lengths"].tolist()])
        with neftune_as_padded(table, stretch):
            result = super().compute_loss(model, inputs, *args, **kwargs)
        if getattr(self, "_shares", None):
            share, logged = self._shares.pop(0), self._metrics["train"]
            for name in filter(logged.get, _MEANS):
                logged[name][-1] *= share
        return result

    def _for_router(self, inputs: Any) -> Any:
        """With a mask, if a router's loss would count the row's padding."""
        config: Any = getattr(self.model, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        routes = getattr(self, "aux_loss_enabled", getattr(config, "output_router_logits", False))
        if not routes or not 0 < int(inputs["seq_lengths"].sum()) < inputs["input_ids"].numel():
            return inputs
        if find_packing(self.model) is None:
            raise PackingError(
                "the router's loss would count the padding of a row, and enable_packing refuses "
                "this model; use a PackedCollator without align, pad_to_multiple or fixed_shape"
            )
        return with_mask(inputs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if _is_collated(inputs) and self.args.include_num_input_tokens_seen != "no":
            real = torch.ones(1, int(inputs["seq_lengths"].sum()), dtype=torch.bool)
            inputs = {"input_ids": real, "attention_mask": real}
        super()._track_num_input_tokens(inputs)

    def _on_all_ranks(self, counts: torch.Tensor) -> torch.Tensor:
        totals: torch.Tensor = self.accelerator.gather(counts[None].to(self.args.device)).sum(dim=0)
        return totals


def _is_collated(batch: Any) -> bool:
    return "seq_idx" in batch and "seq_lengths" in batch
