"""Brings the layout of a packed row to the mixers inside a decoder layer.

A layer need not pass its keywords on to its mixer, so we leave the layout in the model's state
while the layer runs. Gradient checkpointing runs the layer again after the call has ended, and so
that run must set it too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from packing.torch._model.core.mixer_layout import MixerLayout
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.state import LAYOUT, ModelPacking
from packing.torch._model.core.types import Layer

_CHECKPOINT = "_gradient_checkpointing_func"


def layout_for(module: Layer, given: MixerLayout | None) -> MixerLayout | None:
    return given or getattr(getattr(module, "_packing", None), "layout", None)


@contextlib.contextmanager
def laid_out(packing: ModelPacking, layout: MixerLayout) -> Iterator[None]:
    """Gives the mixers `layout`, also in a checkpoint's second run.

    An older transformers checkpoints a layer in `__call__`, before our `forward` can act.
    """
    with overriding(packing, layout=layout), contextlib.ExitStack() as stack:
        for layer in packing.layers:
            if _CHECKPOINT in vars(layer) and type(layer).__call__ is not torch.nn.Module.__call__:
                ours = functools.partial(_checkpoint, vars(layer)[_CHECKPOINT], layer, layout)
                stack.enter_context(overriding(layer, **{_CHECKPOINT: ours}))
        yield


def forward(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
    """Brings the layout to the layer's mixers, also when a checkpoint runs it again."""
    if (layout := layout_for(layer, kwargs.get(LAYOUT))) is None:
        return layer._unpacked_forward(*args, **kwargs)
    return _within(layer, layout, layer._unpacked_forward, *args, **kwargs)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator, no-untyped-call]
def _within(
    layer: Layer, layout: MixerLayout, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    checkpoint = vars(layer).get(_CHECKPOINT)
    packing = layer._packing
    if checkpoint is not None:
        vars(layer)[_CHECKPOINT] = functools.partial(_checkpoint, checkpoint, layer, layout)
    before = packing.layout
    packing.layout = layout
    try:
        return function(*args, **kwargs)
    finally:
        packing.layout = before
        if checkpoint is not None:
            vars(layer)[_CHECKPOINT] = checkpoint


def _checkpoint(
    checkpoint: Any, layer: Layer, layout: MixerLayout, function: Callable[..., Any], *args: Any
) -> Any:
    return checkpoint(functools.partial(_within, layer, layout, function), *args)
