"""Turns a model's attention to ours for the length of one packed call."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

from packing import PackingError
from packing.torch._model.attention.backends import attend
from packing.torch._model.attention.by_paths import attend_by_paths
from packing.torch._model.attention.mask import PackedMask
from packing.torch._model.attention.rules import read_spans, read_window
from packing.torch._model.mixers.layers import layout_for
from packing.torch._model.patching import implementation
from packing.torch._model.row import PackedRow
from packing.torch._model.state import LAYOUT, NAME, ONE_THREAD

_CALL: contextvars.ContextVar[tuple[PackedRow, Any, str, Any, Any]] = contextvars.ContextVar("row")
_RUNNING: dict[int, PackedRow] = {}  # by the id of a config


@contextlib.contextmanager
def attending_to(
    row: PackedRow, config: Any, mask: PackedMask | None, paths: Any
) -> Iterator[None]:
    """`mask` stands for any that the decoder makes. With a layout of `paths`, layers run those."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, _make_mask)
    # The first call to end would turn the other's attention back, and its samples would mix.
    if _RUNNING.setdefault(id(config), row) is not row:
        raise PackingError(ONE_THREAD)
    token = _CALL.set((row, config, config._attn_implementation or "eager", mask, paths))
    try:
        with implementation(config, NAME):
            yield
    finally:
        del _RUNNING[id(config)]
        _CALL.reset(token)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _make_mask(
    mask_function: Callable[..., Any], local_size: int | None = None, **others: Any
) -> PackedMask:
    """transformers' mask interface."""
    if (call := _CALL.get(None)) is None:
        raise PackingError(ONE_THREAD)
    row, config, name, given, paths = call
    window = None if given else read_window(mask_function, local_size)
    if paths is not None and window is None:
        raise PackingError("its attention has a pattern that we do not reproduce")
    mask: PackedMask = given or PackedMask(
        row, config, name, window or read_spans(mask_function, row.samples, of_batch=False)
    )
    if paths is not None:
        mask.layout = paths
        mask.request = {**others, "mask_function": mask_function, "local_size": local_size}
    return mask


def forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An attention layer's `forward`. A checkpoint runs it again after the decoder's has ended."""
    values = [*args, *kwargs.values()]
    values += [each for value in values if type(value) is dict for each in value.values()]
    masks = [value for value in values if isinstance(value, PackedMask)]
    if (packing := getattr(layer, "_packing", None)) is not None and packing.attends_by_paths:
        layout = masks[0].layout if masks else layout_for(layer, kwargs.get(LAYOUT))
        if layout is not None:
            return attend_by_paths(layer, layout, args, kwargs)
    if not masks:
        return layer._unpacked_forward(*args, **kwargs)
    with implementation(layer.config, NAME):
        return layer._unpacked_forward(*args, **kwargs)
