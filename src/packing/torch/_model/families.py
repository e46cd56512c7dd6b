"""What we know of particular model families. Any other takes the generic path and its trial."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Qwen3-VL's decoder takes a list of `[image tokens, hidden]`, and a mask of where those stand.
BY_IMAGE_TOKEN, IMAGE_TOKENS = "deepstack_visual_embeds", "visual_pos_masks"


def _columns(decoder: Any, tokens: Tensor, mask: Tensor | None) -> Tensor:
    return torch.arange(tokens.shape[1], device=tokens.device)[None]


def _real_tokens(decoder: Any, tokens: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return _columns(decoder, tokens, mask)
    return (mask != 0).cumsum(dim=1) * (mask != 0) - 1


def _past_padding_id(decoder: Any) -> int:
    return int(decoder.embeddings.padding_idx) + 1


def _all_but_padding_ids(decoder: Any, tokens: Tensor, mask: Tensor | None) -> Tensor:
    if tokens.is_floating_point():
        return _columns(decoder, tokens, mask) + _past_padding_id(decoder)
    table = decoder.embeddings
    positions: Tensor = table.create_position_ids_from_input_ids(tokens, table.padding_idx)
    return positions


@dataclass(frozen=True, kw_only=True)
class Family:
    """How a family's decoder departs from Llama's.

    Attributes:
        positions: those that it gives a padded batch, from the ids or embeddings and the mask.
        first_position: the position of a sample's first token.
        refusal: why it cannot be packed, where a short trial would not show it.
    """

    positions: Callable[[Any, Tensor, Tensor | None], Tensor] = _columns
    first_position: Callable[[Any], int] | None = None
    refusal: str | None = None


FAMILIES = {
    "llama4_text": Family(refusal="its attention depends on a token's column, as chunks do"),
    "opt": Family(positions=_real_tokens),
    "roberta": Family(positions=_all_but_padding_ids, first_position=_past_padding_id),
}
_GENERIC = Family()


def family_of(decoder: Any) -> Family:
    if hasattr(getattr(decoder, "embeddings", None), "create_position_ids_from_input_ids"):
        return FAMILIES["roberta"]  # or one of its many copies
    return FAMILIES.get(decoder.config.model_type, _GENERIC)


def scales_by_width(config: Any) -> bool:
    """Whether rotary embeddings depend on the highest position in the batch, padding included."""
    rope = str(getattr(config, "rope_parameters", ""))
    return "dynamic" in rope or "longrope" in rope


@contextlib.contextmanager
def neftune_as_padded(table: Any, stretch: float) -> Iterator[None]:
    """NEFTune divides its noise by the root of a row's length, which packing stretches."""
    alpha = getattr(table, "neftune_noise_alpha", None)
    if alpha:
        table.neftune_noise_alpha = alpha * math.sqrt(stretch)
    try:
        yield
    finally:
        if alpha:
            table.neftune_noise_alpha = alpha
