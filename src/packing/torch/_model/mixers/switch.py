"""A mixer's `forward`, with its choice between forking and whole paths."""

import functools
import inspect
from typing import Any

import torch

from packing.torch._model.mixers.forking import by_forking, ignores_left_padding
from packing.torch._model.mixers.layers import layout_for
from packing.torch._model.mixers.layout import Layout
from packing.torch._model.mixers.paths import by_paths
from packing.torch._model.state import LAYOUT

_MASKS = ("attention_mask", "conv_mask", "padding_mask")


def forward(mixer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (layout := layout_for(mixer, kwargs.pop(LAYOUT, None))) is None:
        return mixer._unpacked_forward(*args, **kwargs)
    return _run(mixer, layout, args, kwargs)


def reads_left_padding(mixer: Any) -> bool:
    """Whether a token's output may depend on how much padding comes before its sample."""
    return not (mixer._packing.forks and ignores_left_padding(mixer))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(mixer: Any, layout: Layout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    names = _parameters(type(mixer))
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    mask_name = next((name for name in _MASKS if name in names), None)
    is_plain = not (layout.has_holes or (layout.has_left_padding and reads_left_padding(mixer)))
    if mixer._packing.forks and is_plain:
        blind = layout.row.blind
        mask = {} if blind is None or not mask_name else {mask_name: ~blind[None]}
        if (output := by_forking(mixer, layout, given | mask)) is not None:
            return output
    return by_paths(mixer, layout, given, mask_name)


@functools.cache
def _parameters(kind: Any) -> tuple[str, ...]:
    found = inspect.signature(kind.forward).parameters.values()
    return tuple(each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD)[1:]
