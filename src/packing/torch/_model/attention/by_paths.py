"""Attention that we cannot reproduce, such as sparse attention, run as any other mixer is."""

from typing import Any

import torch
from torch.utils import _pytree

from packing.torch._model.attention.deferred import MaskRequest
from packing.torch._model.attention.mask import PackedMask
from packing.torch._model.mixers.layout import MixerLayout
from packing.torch._model.mixers.paths import by_name, by_paths
from packing.torch._model.patching import implementation
from packing.torch._model.types import Layer


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_by_paths(layer: Layer, layout: MixerLayout, args: Any, kwargs: dict[str, Any]) -> Any:
    """The layer gets its own attention back, and the model's own masks for the paths."""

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
            inputs["attention_mask"] = _pytree.tree_map(lambda x: for_paths(x, real), masks)
        with implementation(layer.config, layout.implementation):
            return layer._unpacked_forward(**inputs)

    given = by_name(layer, args, kwargs)
    # Some layers hand the next ones the columns that they chose, as many as a batch's width allows.
    return by_paths(layer, layout, given, run, same_width=True)
