"""What we know of particular model families. Any other takes the generic path and its trial.

Most decoders number a batch's columns as Llama does, and leave attention to transformers. A family
that differs gets a line in `FAMILIES`, under its config's `model_type`.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from packing.torch._model.core.patching import overriding
from packing.torch._model.core.types import Config, Layer, Model

# Qwen3-VL's decoder takes a list of `[image tokens, hidden]`, and a mask of where those stand.
BY_IMAGE_TOKEN = "deepstack_visual_embeds"
IMAGE_TOKENS = "visual_pos_masks"


def _columns(decoder: Model, tokens: Tensor, mask: Tensor | None) -> Tensor:
    return torch.arange(tokens.shape[1], device=tokens.device)[None]


def _real_tokens(decoder: Model, tokens: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return _columns(decoder, tokens, mask)
    return (mask != 0).cumsum(dim=1) * (mask != 0) - 1


def _past_padding_id(decoder: Model) -> int:
    return int(decoder.embeddings.padding_idx) + 1


def _all_but_padding_ids(decoder: Model, tokens: Tensor, mask: Tensor | None) -> Tensor:
    if tokens.is_floating_point():
        return _columns(decoder, tokens, mask) + _past_padding_id(decoder)
    table = decoder.embeddings
    positions: Tensor = table.create_position_ids_from_input_ids(tokens, table.padding_idx)
    return positions


def _temperatures(attention: Layer, columns: Tensor) -> Tensor:
    """Llama 4's layers without rotary embeddings sharpen their attention far along a row."""
    is_tuned = attention.attn_temperature_tuning and not attention.use_rope
    steps = ((columns.float() + 1) / attention.floor_scale).floor()
    scales: Tensor = 1 + steps.log1p() * attention.attn_scale * is_tuned
    return scales


@dataclass(frozen=True, kw_only=True)
class Family:
    """How a family's decoder departs from Llama's."""

    # The positions that it gives a padded batch, from the ids or embeddings and the mask.
    positions: Callable[[Model, Tensor, Tensor | None], Tensor] = _columns
    first_position: Callable[[Model], int] | None = None  # of a sample's first token
    # What an attention layer multiplies the queries in these columns by.
    query_scales: Callable[[Layer, Tensor], Tensor] | None = None
    forks: bool = False  # its mixers mix only through the functions that `mixers.forking` knows
    masks_itself: bool = False  # its attention layers make a mask of their own from the model's
    refusal: str | None = None  # why it cannot be packed, where a short trial would not show it


_FORKING = (
    *("bailing_hybrid", "bamba", "falcon_h1", "granitemoehybrid", "kimi_linear", "lara_mini"),
    *("lfm2", "lfm2_moe", "lfm3", "mamba2", "nemotron_h", "olmo_hybrid", "qwen3_5_moe_text"),
    *("qwen3_5_text", "qwen3_next", "zamba2"),
)
FAMILIES = {
    **dict.fromkeys(_FORKING, Family(forks=True)),
    **dict.fromkeys(("doge", "inkling_text"), Family(masks_itself=True)),
    "deepseek_v4": Family(refusal="it counts positions itself, and ignores position_ids"),
    "llama4_text": Family(query_scales=_temperatures),
    "opt": Family(positions=_real_tokens),
    "roberta": Family(positions=_all_but_padding_ids, first_position=_past_padding_id),
}
_GENERIC = Family()


def family_of(decoder: Model) -> Family:
    if hasattr(getattr(decoder, "embeddings", None), "create_position_ids_from_input_ids"):
        return FAMILIES["roberta"]  # or one of its many copies
    return family_named(decoder.config.model_type)


def family_named(model_type: str) -> Family:
    return FAMILIES.get(model_type, _GENERIC)


def scales_by_width(config: Config) -> bool:
    """Whether rotary embeddings depend on the highest position in the batch, padding included."""
    rope = str(getattr(config, "rope_parameters", ""))
    return "dynamic" in rope or "longrope" in rope


def neftune_as_padded(table: Any, stretch: float) -> contextlib.AbstractContextManager[None]:
    """NEFTune divides its noise by the root of a row's length, which packing stretches."""
    if alpha := getattr(table, "neftune_noise_alpha", None):
        return overriding(table, neftune_noise_alpha=alpha * math.sqrt(stretch))
    return contextlib.nullcontext()
