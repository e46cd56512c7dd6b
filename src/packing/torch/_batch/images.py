"""Images and other media in a packed row, and the positions that vision models give them.

The collator joins the samples' pixels along their first dimension, as a processor does. A model
such as Qwen-VL gives each token a position on three axes: time, height and width. It would count
those across the whole row, so each sample brings its own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.nn import Module

from packing import PackingError
from packing.torch._batch.names import IMAGE, TOKEN_KINDS, VIDEO

_GRIDS = ("image_grid_thw", "video_grid_thw")
_AXIS_FIELDS = frozenset(("position_ids", *_GRIDS))


def find_rope_index(model: Any) -> Callable[..., Any] | None:
    for module in model.modules():
        if hasattr(module, "get_rope_index"):
            return cast(Callable[..., Any], module.get_rope_index)
    return None


def placeholder_ids(model: Module) -> list[int]:
    """The ids that stand for media, by the model's configuration."""
    config = getattr(model, "config", None)
    ids = set()
    for kind in ("image", "video", "audio"):
        for suffix in ("id", "index"):
            token_id = getattr(config, f"{kind}_token_{suffix}", None)
            if isinstance(token_id, int) and token_id >= 0:
                ids.add(token_id)
    return sorted(ids)


def placeholder_of(tokens: Any) -> int | None:
    """The id of a sample's longest run of one token, if that is long and twice any other id's."""
    ids, counts = torch.as_tensor(tokens).unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
    if not len(ids) or (longest := int(counts.max())) < 4:
        return None
    found = ids[counts.argmax()]
    return None if (2 * counts[ids != found] > longest).any() else int(found)


def vision_position_ids(model: Module, sample: Mapping[str, Any]) -> torch.Tensor:
    """The `position_ids` of shape `[3, L]` that a model such as Qwen-VL gives one sample.

    Store them in the sample for `PackedCollator`, in text-only samples too. The model's weights are
    not used, so one on the meta device will do.
    """
    rope_index = find_rope_index(model)
    if rope_index is None:
        raise PackingError(
            f"{type(model).__name__} has no get_rope_index, so it counts positions on one axis; "
            "leave position_ids out of its samples"
        )
    tokens = torch.as_tensor(sample["input_ids"], dtype=torch.long).reshape(1, -1)
    given = {
        name: as_media(sample[name], name)
        for name in (*_GRIDS, "second_per_grid_ts")
        if is_present(sample.get(name))
    }
    if not given:
        return torch.arange(tokens.shape[1]).repeat(3, 1)
    if sample.get(TOKEN_KINDS) is None:
        images = tokens == getattr(model.config, "image_token_id", -1)
        videos = tokens == getattr(model.config, "video_token_id", -1)
        given[TOKEN_KINDS] = IMAGE * images + VIDEO * videos
    else:
        given[TOKEN_KINDS] = torch.as_tensor(sample[TOKEN_KINDS]).reshape(1, -1)
    positions: torch.Tensor = rope_index(tokens, **given)[0]
    return positions[-3:, 0]


def is_present(value: Any) -> bool:
    is_listed = getattr(value, "ndim", isinstance(value, list | tuple))
    return len(value) > 0 if is_listed else value is not None


def as_media(value: Any, name: str) -> torch.Tensor:
    if isinstance(value, list | tuple) and hasattr(value[0], "ndim"):
        value = torch.stack([torch.as_tensor(item) for item in value])
    media = torch.as_tensor(value)
    axes_of_one_item = 1 if name in (*_GRIDS, "image_sizes") else 0
    return media[None] if media.ndim == axes_of_one_item else media


def join_media(samples: Sequence[Mapping[str, Any]], name: str) -> torch.Tensor | None:
    """Along the first dimension. None if no sample has any."""
    parts: list[torch.Tensor] = []
    for index, sample in enumerate(samples):
        try:
            if is_present(sample.get(name)):
                parts.append(as_media(sample[name], name))
            if parts and parts[-1].shape[1:] != parts[0].shape[1:]:
                raise ValueError(f"{list(parts[-1].shape)} after {list(parts[0].shape)}")
        except (TypeError, ValueError, RuntimeError) as error:
            raise PackingError(
                f"field {name!r} of sample {index} cannot be joined along its first dimension "
                f"({error}); pad the others to one shape, or name it in sample_fields"
            ) from error
    return torch.cat(parts) if parts else None


def has_axes(positions: Any) -> bool:
    return positions is not None and len(positions) > 0 and np.ndim(positions[0]) > 0


def own_axes(
    samples: Sequence[Mapping[str, Any]], joined: Sequence[str], always: bool | None
) -> list[torch.Tensor | None] | None:
    """Each sample's positions on three axes, or None where they just count. None for one axis."""
    if always is False or (not always and all(map(_AXIS_FIELDS.isdisjoint, samples))):
        return None
    own = [_read_axes(sample, index, joined) for index, sample in enumerate(samples)]
    return own if always or any(axes is not None for axes in own) else None


def _read_axes(sample: Mapping[str, Any], index: int, joined: Sequence[str]) -> torch.Tensor | None:
    if not has_axes(sample.get("position_ids")):
        for name in _GRIDS:
            if name in joined and is_present(sample.get(name)):
                raise PackingError(
                    f"sample {index} has {name}, but no position_ids of shape [3, L]; get them "
                    "from vision_position_ids, or for a model with one axis pass "
                    "vision_positions=False"
                )
        return None
    length = len(sample["input_ids"])
    try:
        positions = as_media(sample["position_ids"], "position_ids").long().cpu()
    except (TypeError, ValueError, RuntimeError):
        positions = torch.empty(0)
    if positions.shape == (1, length):
        return None
    if positions.shape not in ((3, length), (4, length), (3, 1, length), (4, 1, length)):
        raise PackingError(
            f"field 'position_ids' of sample {index} must have the shape [3, {length}]; get it "
            "from vision_position_ids"
        )
    return positions[-3:].reshape(3, length)
