"""Reads one call of a decoder: which tokens are real, and what stands at each.

Any tensor with the batch's shape has a value for each token. Two tokens are merged only if they
agree in all such tensors, and the packed call gets each of them in the row's order.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from packing.torch._batch.names import BOUNDARY_FIELDS
from packing.torch._batch.samples import Samples, read_samples, token_keys, tokens_of
from packing.torch._model.core.families import BY_IMAGE_TOKEN, IMAGE_TOKENS, family_of
from packing.torch._model.core.packed_row import PackedRow
from packing.torch._model.core.state import CACHES, PackedCall
from packing.torch._model.core.types import Model


@dataclass(frozen=True, kw_only=True, eq=False)
class Inputs:
    samples: Samples
    by_token: dict[str, torch.Tensor]  # each `[B, T, ...]`
    positions: torch.Tensor  # `[B, T]`, or `[B, T, axes]` for images
    by_image_token: list[torch.Tensor]
    others: dict[str, Any]

    def from_position_zero(self) -> "Inputs":
        """Each sample's positions, less its first. Padding keeps its own."""
        samples = self.samples
        flat = self.positions.flatten(0, 1)
        firsts = samples.as_key(samples.indices[samples.offsets[:-1]].repeat(samples.lengths) + 1)
        shifts = torch.cat([flat.new_zeros(1, *flat.shape[1:]), flat])
        shifts = shifts[firsts.to(flat.device, non_blocking=True)]
        return replace(self, positions=self.positions - shifts)

    def keys(self, call: PackedCall) -> list[torch.Tensor]:
        spread = {str(at): self._spread(layer) for at, layer in enumerate(self.by_image_token)}
        given = {**self.by_token, **spread, "position_ids": self.positions}
        return token_keys(given, self._origins(call))

    def _origins(self, call: PackedCall) -> list[torch.Tensor]:
        """The ids and media from which embeddings with a gradient were made, if that is known."""
        embeddings = self.by_token.get("inputs_embeds")
        ids = call.given.get("input_ids")
        if ids is None and embeddings is not None:
            is_lookup = type(embeddings.grad_fn).__name__ == "EmbeddingBackward0"
            ids = embeddings.grad_fn._saved_indices if is_lookup else None  # type: ignore[union-attr]
        if embeddings is None or not embeddings.requires_grad or ids is None:
            return []
        if ids.shape != self.samples.shape or (call.given and call.media is None):
            return []
        return [ids, *(kind.origins() for kind in call.media or ())]

    def _spread(self, values: torch.Tensor) -> torch.Tensor:
        spread = values.new_zeros(*self.samples.shape, values.shape[-1])
        spread[self.by_token[IMAGE_TOKENS].to(values.device)] = values.detach()
        return spread

    def arguments(self, row: PackedRow) -> dict[str, Any]:
        """The same call on the packed row."""
        packed: dict[str, Any] = {name: row.unpad(tensor) for name, tensor in self.by_token.items()}
        positions = row.unpad(self.positions)
        packed["position_ids"] = positions.movedim(2, 0) if positions.ndim == 3 else positions
        if self.by_image_token:
            numbers = self.by_token[IMAGE_TOKENS].flatten().cumsum(0).view(self.samples.shape) - 1
            kept = row.unpad(numbers)[packed[IMAGE_TOKENS]]
            packed[BY_IMAGE_TOKEN] = [layer[kept.to(layer.device)] for layer in self.by_image_token]
        # A mask of ones keeps transformers from looking for samples in the positions.
        packed["attention_mask"] = positions.new_ones(1, len(row), dtype=torch.long)
        return {**self.others, **packed}


def odd_argument(decoder: Model, given: Mapping[str, Any]) -> str | None:
    """The argument, if any, that has no packed form."""
    if given.get("output_attentions", decoder.config.output_attentions):
        return "output_attentions=True"
    if given.get("use_cache"):
        return "use_cache=True"
    shape = tokens_of(given).shape[:2]
    mask = given.get("attention_mask")
    if mask is not None and (not torch.is_tensor(mask) or mask.shape != shape):
        return "an attention_mask that is not [batch, tokens]"
    for name in decoder._argument_names:
        value = None if name in ("position_ids", "logits_to_keep", *CACHES) else given.get(name)
        is_foreign = name.startswith(("encoder", "cross"))
        if torch.is_tensor(value) and (value.shape[:2] != shape or is_foreign):
            return str(name)
    return None


def read_inputs(decoder: Model, given: Mapping[str, Any], is_causal: bool) -> Inputs:
    samples = read_samples(given, is_causal)
    family = family_of(decoder)
    others = {
        name: value for name, value in given.items() if name not in (*BOUNDARY_FIELDS, *CACHES)
    }
    mask = others.pop("attention_mask", None)
    positions = others.pop("position_ids", None)
    if "logits_to_keep" in decoder._argument_names:  # Gemma 4 would drop the row's first tokens
        others["logits_to_keep"] = None
    if positions is None:
        positions = family.positions(decoder, tokens_of(given), mask)
    elif family.first_position and "cu_seq_lens_q" in given and not positions.min():
        positions = positions + family.first_position(decoder)  # a collated row counts from 0
    positions = positions.expand(*positions.shape[:-2], *samples.shape)
    declared = (name for name in decoder._argument_names if torch.is_tensor(others.get(name)))
    return Inputs(
        samples=samples,
        by_token={name: others[name] for name in declared},
        positions=positions.movedim(0, 2) if positions.ndim == 3 else positions,
        by_image_token=list(others.pop(BY_IMAGE_TOKEN, None) or []),
        others=others,
    )
