"""Turns a model's attention to ours for the length of one packed call."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

from packing import PackingError
from packing.torch._model.attention.backends import attend
from packing.torch._model.attention.mask import PackedMask, read_window
from packing.torch._model.patching import implementation
from packing.torch._model.row import PackedRow

NAME = "packing"
_CALL: contextvars.ContextVar[tuple[PackedRow, str]] = contextvars.ContextVar("row")
_RUNNING: dict[int, PackedRow] = {}  # by the id of a config
ONE_THREAD = "another thread is running this model packed; use one, and DDP for several GPUs"


@contextlib.contextmanager
def attending_to(row: PackedRow, config: Any) -> Iterator[None]:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, _make_mask)
    # The first call to end would turn the other's attention back, and its samples would mix.
    if _RUNNING.setdefault(id(config), row) is not row:
        raise PackingError(ONE_THREAD)
    token = _CALL.set((row, config._attn_implementation or "eager"))
    try:
        with implementation(config, NAME):
            yield
    finally:
        del _RUNNING[id(config)]
        _CALL.reset(token)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _make_mask(
    mask_function: Callable[..., Any], local_size: int | None = None, **_: Any
) -> PackedMask:
    """transformers' mask interface."""
    if (call := _CALL.get(None)) is None:
        raise PackingError(ONE_THREAD)
    return PackedMask(*call, *read_window(mask_function, local_size))


def forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An attention layer's `forward`. A checkpoint runs it again after the decoder's has ended."""
    if not any(isinstance(value, PackedMask) for value in (*args, *kwargs.values())):
        return layer._unpacked_forward(*args, **kwargs)
    with implementation(layer.config, NAME):
        return layer._unpacked_forward(*args, **kwargs)
