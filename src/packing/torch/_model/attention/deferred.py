"""Masks that a model makes before it calls its decoder, as Gemma does for images.

They are deferred until the decoder knows whether it runs a packed row.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from packing.torch._model.attention.mask import is_flash
from packing.torch._model.core.patching import implementation
from packing.torch._model.core.types import Config

NAME = "packing_deferred"


class MaskRequest:
    """The arguments from which a mask would have been made."""

    def __init__(self, **arguments: Any) -> None:
        self.arguments = arguments

    def fulfilled(self, name: str) -> Any:
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

        return ALL_MASK_ATTENTION_FUNCTIONS[name](**self.arguments)


def deferring_masks(config: Config) -> AbstractContextManager[None]:
    """Makes each mask a request. FlashAttention's masks are the padding alone, and stay."""
    from transformers import AttentionMaskInterface

    AttentionMaskInterface.register(NAME, _request)
    own = config._attn_implementation
    return implementation(config, own if is_flash(own) else NAME)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _request(**arguments: Any) -> MaskRequest:
    return MaskRequest(**arguments)


def requests_in(masks: Any) -> list[MaskRequest]:
    found = masks.values() if isinstance(masks, Mapping) else [masks]
    return [mask for mask in found if isinstance(mask, MaskRequest)]


def replaced(masks: Any, make: Callable[[MaskRequest], Any], other: Callable[[Any], Any]) -> Any:
    """One mask, or a mapping by kind of layer, with `make` applied to each request."""
    if isinstance(masks, Mapping):
        return {kind: replaced(mask, make, other) for kind, mask in masks.items()}
    return make(masks) if isinstance(masks, MaskRequest) else other(masks)


def padding_of(masks: Any, name: str | None) -> Any:
    """The `[B, T]` mask or None from which `masks` come. If that is unknown, `masks`."""
    if requests := requests_in(masks):
        return requests[0].arguments.get("attention_mask")
    if isinstance(masks, Mapping) and masks and is_flash(name):
        return next(iter(masks.values()))
    return masks
