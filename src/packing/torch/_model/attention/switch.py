"""Turns a model's attention to ours for the length of one packed call."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

from packing import PackingError
from packing.torch._model.attention.backends import attend
from packing.torch._model.attention.mask import PackedMask
from packing.torch._model.attention.rules import read_spans, read_window
from packing.torch._model.patching import implementation
from packing.torch._model.row import PackedRow

NAME = "packing"
_CALL: contextvars.ContextVar[tuple[PackedRow, Any, str, Any]] = contextvars.ContextVar("row")
_RUNNING: dict[int, PackedRow] = {}  # by the id of a config
ONE_THREAD = "another thread is running this model packed; use one, and DDP for several GPUs"


@contextlib.contextmanager
def attending_to(row: PackedRow, config: Any, mask: PackedMask | None) -> Iterator[None]:
    """`mask`, if given, stands for any that the decoder makes."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, _make_mask)
    # The first call to end would turn the other's attention back, and its samples would mix.
    if _RUNNING.setdefault(id(config), row) is not row:
        raise PackingError(ONE_THREAD)
    token = _CALL.set((row, config, config._attn_implementation or "eager", mask))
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
    row, config, name, mask = call
    if mask is None:
        seen = read_window(mask_function, local_size)
        mask = PackedMask(
            row, config, name, seen or read_spans(mask_function, row.samples, of_batch=False)
        )
    return mask  # type: ignore[no-any-return]


def forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An attention layer's `forward`. A checkpoint runs it again after the decoder's has ended."""
    if not any(isinstance(value, PackedMask) for value in (*args, *kwargs.values())):
        return layer._unpacked_forward(*args, **kwargs)
    with implementation(layer.config, NAME):
        return layer._unpacked_forward(*args, **kwargs)
