"""Turns a model's attention to ours for the length of one packed call.

transformers looks up its attention and its mask by a name in the config. We register ours under a
name of our own, and set that name only while a packed row runs. Generation keeps the model's own.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree

from packing import PackingError
from packing.torch._model.attention.backends import attend
from packing.torch._model.attention.deferred import MaskRequest
from packing.torch._model.attention.mask import PackedMask
from packing.torch._model.attention.rules import UNKNOWN_PATTERN, Rule, read_spans, read_window
from packing.torch._model.core.mixer_layout import MixerLayout
from packing.torch._model.core.packed_row import PackedRow
from packing.torch._model.core.patching import implementation
from packing.torch._model.core.state import LAYOUT, NAME, ONE_THREAD
from packing.torch._model.core.types import Config, Layer
from packing.torch._model.mixers.layers import layout_for
from packing.torch._model.mixers.paths import by_name, by_paths

_CALL = "_packed_call"  # kept on the config, which is all that a mask function gets of the model


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionCall:
    """What a decoder that runs a packed row tells its attention."""

    row: PackedRow
    implementation: str  # the model's own attention
    mask: PackedMask | None  # replaces any mask that the decoder makes
    paths: MixerLayout | None  # set if attention runs on each sample's whole path
    thread: int = field(default_factory=threading.get_ident)


@contextlib.contextmanager
def attending_to(call: AttentionCall, config: Config) -> Iterator[None]:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, _make_mask)
    # The first call to end would turn the other's attention back, and its samples would mix.
    if vars(config).setdefault(_CALL, call) is not call:
        raise PackingError(ONE_THREAD)
    try:
        with implementation(config, NAME):
            yield
    finally:
        del vars(config)[_CALL]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _make_mask(mask_function: Rule, local_size: int | None = None, **others: Any) -> PackedMask:
    """transformers' mask interface."""
    call: AttentionCall | None = vars(others["config"]).get(_CALL)
    if call is None or call.thread != threading.get_ident():
        raise PackingError(ONE_THREAD)
    mask = call.mask
    window = None if mask else read_window(mask_function, local_size)
    if call.paths is not None and window is None:
        raise PackingError(UNKNOWN_PATTERN)
    if mask is None:
        seen = window or read_spans(mask_function, call.row.samples, of_batch=False)
        mask = PackedMask(call.row, others["config"], call.implementation, seen)
    if call.paths is not None:
        mask.layout = call.paths
        mask.request = {**others, "mask_function": mask_function, "local_size": local_size}
    return mask


def forward(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
    """An attention layer's `forward`. A checkpoint runs it again after the decoder's has ended."""
    values = [*args, *kwargs.values()]
    values += [inner for value in values if type(value) is dict for inner in value.values()]
    masks = [value for value in values if isinstance(value, PackedMask)]
    if (packing := getattr(layer, "_packing", None)) is not None and packing.attends_by_paths:
        layout = masks[0].layout if masks else layout_for(layer, kwargs.get(LAYOUT))
        if layout is not None:
            return attend_by_paths(layer, layout, args, kwargs)
    if not masks:
        return layer._unpacked_forward(*args, **kwargs)
    with implementation(layer.config, NAME):
        return layer._unpacked_forward(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_by_paths(layer: Layer, layout: MixerLayout, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs attention that we cannot reproduce as any other mixer, with the model's own masks."""

    def for_paths(value: Any, real: torch.Tensor) -> Any:
        if isinstance(value, PackedMask):
            sizes = {"batch_size": len(real), "q_length": real.shape[1], "kv_length": real.shape[1]}
            arguments = value.request | sizes | {"attention_mask": real, "device": real.device}
            return MaskRequest(**arguments).fulfilled(layout.implementation)
        if torch.is_tensor(value) and value.shape == (1, len(layout.row) + 1):
            # Sparse attention's mask is the number of real tokens before each column.
            return torch.nn.functional.pad(real.cumsum(dim=1), (1, 0))
        return value

    def run(inputs: dict[str, Any], real: torch.Tensor) -> Any:
        if (masks := given.get("attention_mask")) is not None:
            inputs["attention_mask"] = _pytree.tree_map(lambda mask: for_paths(mask, real), masks)
        with implementation(layer.config, layout.implementation):
            return layer._unpacked_forward(**inputs)

    given = by_name(layer, args, kwargs)
    # Some layers hand the next ones the columns that they chose, as many as a batch's width allows.
    return by_paths(layer, layout, given, run, same_width=True)
