"""Reads one call of a decoder: which tokens are real, and what stands at each."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packing._core.types import Bools
from packing.torch._model.row import Row, Samples

_BY_IMAGE_TOKEN, _IMAGE_TOKENS = "deepstack_visual_embeds", "visual_pos_masks"  # Qwen3-VL's
_ROW_EDGES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


@dataclass(frozen=True, kw_only=True, eq=False)
class Call:
    samples: Samples
    shape: tuple[int, int]
    by_token: dict[str, torch.Tensor]  # each `[B, T, ...]`
    positions: torch.Tensor  # `[B, T]`, or `[B, T, axes]` for images
    by_image_token: list[torch.Tensor]
    others: dict[str, Any]

    def traits(self) -> list[torch.Tensor]:
        """All that makes a token what it is. Nothing, if no tokens may be merged."""
        given = self.by_token.values()
        if any(each.retains_grad or (each.is_leaf and each.requires_grad) for each in given):
            return []  # the caller may want each row's own gradient
        return [*given, self.positions, *map(self._spread, self.by_image_token)]

    def _spread(self, values: torch.Tensor) -> torch.Tensor:
        spread = values.new_zeros(*self.shape, values.shape[-1])
        spread[self.by_token[_IMAGE_TOKENS].to(values.device)] = values.detach()
        return spread

    def arguments(self, row: Row) -> dict[str, Any]:
        """The same call on the packed row."""
        packed: dict[str, Any] = {name: row.gather(each) for name, each in self.by_token.items()}
        positions = row.gather(self.positions)
        packed["position_ids"] = positions.movedim(2, 0) if positions.ndim == 3 else positions
        if self.by_image_token:
            numbers = self.by_token[_IMAGE_TOKENS].flatten().cumsum(0).view(self.shape) - 1
            kept = row.gather(numbers)[packed[_IMAGE_TOKENS]]
            packed[_BY_IMAGE_TOKEN] = [each[kept.to(each.device)] for each in self.by_image_token]
        return {**self.others, **packed}


def why_not(decoder: Any, declared: Mapping[str, Any]) -> str | None:
    """The argument, if any, that makes this call one that we cannot pack."""
    if "peft" in sys.modules and _adapts_by_row(decoder):
        return "adapters that differ from row to row"
    shape = _tokens(declared).shape[:2]
    for name, value in declared.items():
        if name in ("position_ids", _BY_IMAGE_TOKEN) or value is None:
            continue
        if name == "attention_mask":
            if not torch.is_tensor(value) or value.shape != shape:
                return "an attention_mask that is not [batch, tokens]"
        elif torch.is_tensor(value) and (
            value.shape[:2] != shape or name.startswith(("encoder", "cross"))
        ):
            return name
    return None


def _adapts_by_row(decoder: Any) -> bool:
    """PEFT passes `adapter_names`, aLoRA's offsets and their like in hooks that last one call."""
    modules = [decoder]
    for module in modules:  # several times as fast as `decoder.modules()`
        for hook in module._forward_pre_hooks.values():
            if str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("peft."):
                return True
        modules += filter(lambda child: child is not None, module._modules.values())
    return False


def _tokens(declared: Mapping[str, Any]) -> torch.Tensor:
    ids: torch.Tensor | None = declared.get("input_ids")
    return declared["inputs_embeds"] if ids is None else ids


def one_token_for_no_rows(given: Mapping[str, Any]) -> dict[str, Any] | None:
    """A call in place of an empty one, whose rank must still run every layer with the others."""
    mask = given.get("attention_mask")
    if not torch.is_tensor(mask) or mask.ndim != 2 or len(mask):
        return None
    stand_in = {
        name: torch.cat([each, each.new_zeros(1, *each.shape[1:])])
        if torch.is_tensor(each) and each.shape[:2] == mask.shape
        else each
        for name, each in given.items()
        if name != "position_ids"
    }
    stand_in["attention_mask"][0, :1] = 1
    return stand_in


def read_call(
    decoder: Any, declared: dict[str, Any], extra: dict[str, Any], is_causal: bool
) -> Call:
    tokens, declared = _tokens(declared), dict(declared)
    rows, width = tokens.shape[:2]
    mask, positions = declared.pop("attention_mask", None), declared.pop("position_ids", None)
    real = np.ones((rows, width), bool) if mask is None else (mask != 0).cpu().numpy()
    edges = extra.get("cu_seq_lens_q") if mask is None else None
    restarts = None
    if edges is not None:
        edges, restarts = edges.cpu().numpy(), np.zeros(real.size + 1, bool)
        restarts[edges] = True
        if not is_causal and (lengths := extra.get("seq_lengths")) is not None:
            # A sample would see the padding that aligns it.
            lengths = lengths[lengths > 0].tolist()
            real[:] = False
            for start, length in zip(edges, lengths, strict=False):
                real.flat[start : start + length] = True
    elif mask is None and positions is not None and is_causal:
        restarts = _restarts(positions, real.shape)

    embeddings = getattr(decoder, "embeddings", None)
    if not hasattr(embeddings, "create_position_ids_from_input_ids"):
        embeddings = None
    if positions is None:
        positions = _default_positions(decoder, embeddings, declared, mask)
    elif embeddings is not None and edges is not None and not positions.min():
        positions = positions + embeddings.padding_idx + 1  # a collated row counts from 0
    positions = positions.expand(*positions.shape[:-2], rows, width)

    by_image_token = declared.pop(_BY_IMAGE_TOKEN, None) or []
    by_token = {name: value for name, value in declared.items() if torch.is_tensor(value)}
    others = {**declared, **{name: each for name, each in extra.items() if name not in _ROW_EDGES}}
    return Call(
        samples=Samples.of(real, restarts),
        shape=(rows, width),
        by_token=by_token,
        positions=positions.movedim(0, 2) if positions.ndim == 3 else positions,
        by_image_token=list(by_image_token),
        others=others,
    )


def _restarts(positions: torch.Tensor, shape: tuple[int, ...]) -> Bools | None:
    """Where transformers takes a new sample to begin. Of four axes, the first counts the text."""
    if positions.ndim == 3 and len(positions) != 4:
        return None
    counted = (positions[0] if positions.ndim == 3 else positions).cpu().numpy()
    return np.broadcast_to(np.diff(counted, prepend=counted[..., :1] - 1) != 1, shape)


def _default_positions(
    decoder: Any, embeddings: Any, declared: Mapping[str, Any], mask: torch.Tensor | None
) -> torch.Tensor:
    """The positions that the decoder would have given the padded batch."""
    tokens = _tokens(declared)
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    if embeddings is not None and declared.get("input_ids") is not None:  # RoBERTa and its kin
        positions = embeddings.create_position_ids_from_input_ids(tokens, embeddings.padding_idx)
    elif embeddings is not None:
        positions = positions + embeddings.padding_idx + 1
    elif mask is not None and decoder.config.model_type == "opt":
        positions = ((mask != 0).cumsum(dim=1) - 1).clamp(min=0)
    return positions
