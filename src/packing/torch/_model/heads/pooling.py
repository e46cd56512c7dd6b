"""Runs a packed classifier so that no hidden states take the padded shape."""

import contextlib
import inspect

import torch
from torch import Tensor
from torch.nn import Module

from packing.torch._model.checks.trial import Trial, distance, isolated
from packing.torch._model.core.foreign import home
from packing.torch._model.core.inspection import builds_masks, nested_models, outermost, pools
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.sharding import is_sharded
from packing.torch._model.core.state import ModelPacking, find_packing, open_call
from packing.torch._model.core.types import Arguments, Model

_TEXT = {"input_ids", "attention_mask", "position_ids"}


def pooled_logits(model: Module, batch: Arguments) -> Tensor:
    """A classifier's scores for a padded batch. Its head gets only the states that it pools."""
    inner = outermost(model)
    packing = find_packing(model)
    is_stock = home(inspect.unwrap(type(inner).forward)).startswith("transformers.")
    with contextlib.ExitStack() as stack:
        if packing and packing.is_causal and is_stock and pools(inner) and not builds_masks(inner):
            base = inner.base_model
            decoder = nested_models(inner)[-1]
            # A multimodal model would embed the whole padded batch before it calls its decoder.
            if base is not decoder and batch.keys() <= _TEXT and _passes_text(inner, packing):
                stack.enter_context(
                    overriding(base, forward=lambda *_, **__: decoder(**batch, use_cache=False))
                )
            stack.enter_context(open_call(packing)).pools = True
        logits: Tensor = model(**batch, use_cache=False).logits
    return logits


def _passes_text(model: Model, packing: ModelPacking) -> bool:
    """Whether the decoder alone gives text the states that the whole base model does."""
    if packing.passes_text is None and not is_sharded(model):
        trial = Trial(model)
        ids = trial.samples[0].repeat(2, 1).to(trial.device)
        mask = torch.ones_like(ids).triu(diagonal=2)
        with isolated(model):
            whole, alone = (
                part(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state
                for part in (model.base_model, nested_models(model)[-1])
            )
        packing.passes_text = distance([alone], [whole]) <= 1e-6
    return bool(packing.passes_text)
