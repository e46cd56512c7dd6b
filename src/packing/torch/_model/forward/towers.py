"""Sends each distinct image, video or clip of a call through its tower once.

The responses to one prompt each bring a copy of its images. We wrap the model's encoder, give it
the first copy of each, and repeat its outputs for the others. If those outputs cannot be told apart
by item, the encoder runs on everything, as it would have.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packing._core.types import Int64s
from packing.torch._batch.media import Media
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.types import Model

# By the field with the values: the methods that encode them, or else the module that does.
_ENCODERS = {
    "pixel_values": ("get_image_features",),
    "pixel_values_videos": ("get_video_features",),
    "input_features": ("get_audio_features", "audio_tower"),
}


@contextlib.contextmanager
def encoding_once(model: Model, found: list[Media]) -> Iterator[None]:
    """For the length of a call, the model's encoders skip the items that they have had."""
    with contextlib.ExitStack() as stack:
        for media in found:
            _, firsts, copies = np.unique(media.fingerprints, True, True)
            name = _encoder_of(model, media)
            if name is None or len(firsts) == len(copies) or _mixes_items(model):
                continue
            holder = model
            if isinstance(tower := getattr(model, name), torch.nn.Module):
                holder, name = tower, "forward"  # type: ignore[assignment]
            own = getattr(holder, name)
            encode = functools.partial(_encode, own, media, firsts, copies)
            functools.update_wrapper(encode, own)  # `generate` reads its signature
            stack.enter_context(overriding(holder, **{name: encode}))
        yield


def _encoder_of(model: Model, media: Media) -> str | None:
    """verl's `forward` goes around the methods, straight to the tower."""
    is_direct = type(model).forward.__module__.startswith("verl.") and _grid_of(media) is not None
    names = ("visual",) if is_direct else _ENCODERS[media.name]
    return next((name for name in names if hasattr(model, name)), None)


def _grid_of(media: Media) -> Tensor | None:
    return next((grid for name, grid in media.fields.items() if name.endswith("grid_thw")), None)


def _mixes_items(model: Model) -> bool:
    return any(
        module.training and isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
        for module in model.modules()
    )


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator, no-untyped-call]
def _encode(
    encode: Callable[..., Any],
    media: Media,
    firsts: Int64s,
    copies: Int64s,
    *args: Any,
    **kwargs: Any,
) -> Any:
    patches = media.offsets[media.name]
    values = [*args, *kwargs.values()]
    tensors = [value for value in values if torch.is_tensor(value) and value.ndim]
    if not any(len(tensor) == patches[-1] for tensor in tensors):
        return encode(*args, **kwargs)  # the model has rearranged them
    if kwargs.get("grid_thw", grid := _grid_of(media)) is not grid:
        return encode(*args, **kwargs)  # one tower takes both images and videos

    def distinct(value: Any) -> Any:
        for offsets in (np.arange(len(copies) + 1), patches) if _is_listed(value) else ():
            if len(value) == offsets[-1]:
                return _take(value, offsets, firsts)
        return value

    output = encode(*map(distinct, args), **{name: distinct(kwargs[name]) for name in kwargs})
    tokens = np.bincount(media.items[media.items >= 0], minlength=len(copies))
    # An output has one entry for each item, for each of its tokens, or for each of its patches.
    sizes = [np.ones_like(firsts), tokens[firsts], np.diff(patches)[firsts]]
    layouts = [np.append(0, counts.cumsum()) for counts in sizes]

    def repeated(value: Any, is_by_layer: bool = False) -> Any:
        if is_by_layer and isinstance(value, list | tuple):
            return type(value)(map(repeated, value))
        for offsets in layouts if _is_listed(value) else ():
            if len(value) == offsets[-1]:
                return _take(value, offsets, copies)
        if torch.is_tensor(value) and value.ndim > 2 and len(value) == 1:
            return repeated(value[0])[None]
        return value

    if not isinstance(output, Mapping):
        return encode(*args, **kwargs)
    main = "pooler_output" if "pooler_output" in output else "last_hidden_state"
    fields = {name: repeated(value, is_by_layer=name != main) for name, value in output.items()}
    if _size(fields[main]) <= _size(output[main]):  # its items cannot be told apart
        return encode(*args, **kwargs)
    for name, value in fields.items():
        output[name] = value  # type: ignore[index]
    return output


def _is_listed(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim > 0)


def _size(value: Any) -> int:
    return int(value.numel()) if torch.is_tensor(value) else sum(map(_size, value))


def _take(value: Any, offsets: Int64s, items: Int64s) -> Any:
    parts = [value[offsets[item] : offsets[item + 1]] for item in items]
    return torch.cat(parts) if torch.is_tensor(value) else type(value)(itertools.chain(*parts))
