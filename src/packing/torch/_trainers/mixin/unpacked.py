"""Gives packed rows the noise, router loss and counts of tokens of a run without packing."""

from typing import Any

import torch
from torch import nn

from packing import PackingError
from packing.torch._data.fields import Fields
from packing.torch._data.row import with_mask
from packing.torch._model.core.families import neftune_as_padded
from packing.torch._model.core.inspection import outermost
from packing.torch._model.core.state import find_packing
from packing.torch._trainers.mixin.weighting import LossWeighting


class AsUnpacked(LossWeighting):
    def compute_loss(
        self, model: nn.Module, inputs: Fields, *args: object, **kwargs: object
    ) -> Any:
        table = None
        stretch = 1.0
        if model.training and _is_collated(inputs):
            inputs = self._for_router(inputs)
            if hasattr(self, "_total_train_tokens"):  # TRL counts a mask, or else the whole row
                counted = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
                padding = self._sum_over_ranks(counted.sum() - inputs["seq_lengths"].sum())
                self._total_train_tokens -= int(padding) // self.get_tp_size()
            if self.neftune_noise_alpha and find_packing(model) is None:  # a packed one does this
                table = outermost(model).get_input_embeddings()
                stretch = inputs["input_ids"].numel() / max([1, *inputs["seq_lengths"].tolist()])
        with neftune_as_padded(table, stretch):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def _for_router(self, inputs: Fields) -> Fields:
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

    def _track_num_input_tokens(self, inputs: Fields) -> None:
        if _is_collated(inputs) and self.args.include_num_input_tokens_seen != "no":
            real = torch.ones(1, int(inputs["seq_lengths"].sum()), dtype=torch.bool)
            inputs = {"input_ids": real, "attention_mask": real}
        super()._track_num_input_tokens(inputs)


def _is_collated(batch: Fields) -> bool:
    return "seq_idx" in batch and "seq_lengths" in batch
