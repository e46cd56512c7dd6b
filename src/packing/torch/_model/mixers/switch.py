"""A mixer's `forward`, with its choice between forking and whole paths.

Forking computes a shared prefix once, but needs a family that we know, and samples whose padding
changes nothing. Whole paths are exact in every other case.
"""

from typing import Any

import torch

from packing.torch._model.core.mixer_layout import MixerLayout
from packing.torch._model.core.patching import argument_names, home_of
from packing.torch._model.core.state import LAYOUT
from packing.torch._model.core.types import Arguments, Layer
from packing.torch._model.mixers.forking import by_forking, ignores_left_padding
from packing.torch._model.mixers.layers import layout_for
from packing.torch._model.mixers.paths import by_name, by_paths, ignores_one_rows_mask, masked


def forward(mixer: Layer, /, *args: Any, **kwargs: Any) -> Any:
    if (layout := layout_for(mixer, kwargs.pop(LAYOUT, None))) is None:
        return mixer._unpacked_forward(*args, **kwargs)
    return _run(mixer, layout, args, kwargs)


def reads_left_padding(mixer: Layer) -> bool:
    """Whether a token's output may depend on how much padding comes before its sample."""
    return not (mixer._packing.forks and ignores_left_padding(mixer))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(mixer: Layer, layout: MixerLayout, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    given = by_name(mixer, args, kwargs)
    unattended = layout.row.unattended
    is_plain = not (layout.has_holes or (layout.has_left_padding and reads_left_padding(mixer)))
    is_own = home_of(mixer._unpacked_forward) == home_of(type(mixer).forward)
    if mixer._packing.forks and is_plain and is_own:  # and not a whole layer from the Hub
        inputs = given if unattended is None else masked(mixer, given, ~unattended[None])
        if unattended is not None and ignores_one_rows_mask():
            name = argument_names(type(mixer).forward)[0]
            inputs[name] = inputs[name].masked_fill(unattended[:, None], 0)
        if (output := by_forking(mixer, layout, inputs)) is not None:
            return output
    return by_paths(mixer, layout, given, lambda inputs, _: mixer._unpacked_forward(**inputs))
