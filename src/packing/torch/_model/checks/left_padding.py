"""Whether a model's outputs depend on its rows' left padding, which shifts their positions.

Two rows with one prompt may be padded differently. They can share it only if the model reads the
distances between positions, as rotary embeddings do, and never the positions themselves. We find
that out by running a sample at a near and at a far position.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from packing.torch._model.checks.trial import Trial, distance, isolated, main_output
from packing.torch._model.core.families import family_of, scales_by_width
from packing.torch._model.core.inspection import attention_layers
from packing.torch._model.core.state import switched_off
from packing.torch._model.core.types import Model
from packing.torch._model.mixers.switch import reads_left_padding

_NEAR = 5
_SCALING = ("mul", "__mul__", "__rmul__", "rms_norm", "layer_norm")


def reads_columns(decoder: Model) -> bool:
    """Whether a layer may count a row's left padding, whatever its positions are."""
    packing = decoder._packing
    by_column = packing.attends_by_paths or family_of(decoder).query_scales
    return bool(by_column or any(map(reads_left_padding, packing.mixers)))


def ignores_left_padding(decoder: Model, device: torch.device) -> bool:
    """Tries a short sample at other positions. Rotary embeddings read only their differences."""
    if reads_columns(decoder) or scales_by_width(decoder.config):
        return False
    trial = Trial(decoder, device)
    ids = trial.samples[0][None].to(device)
    is_half = trial.tolerance > 0.05
    rotaries = [
        module
        for module in decoder.modules()
        if any("inv_freq" in name for name in module._buffers)
    ]
    takes_positions = "position_ids" in decoder._argument_names
    if is_half and takes_positions and not rotaries:  # only full precision could tell
        return False

    def run(shift: int, *hooks: RemovableHandle) -> list[Tensor]:
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        if takes_positions:
            inputs["position_ids"] = torch.arange(ids.shape[1], device=device)[None] + shift
        with contextlib.ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook)
            return [main_output(decoder.forward(**inputs))]

    with isolated(decoder), switched_off(decoder._packing):
        first = run(0)
        if not distance(run(_NEAR), first) <= trial.tolerance:
            return False
        # Far positions round badly, so the rotary embeddings keep the first ones. Whatever then
        # changes comes from another use of them.
        most = getattr(decoder.config, "max_position_embeddings", None) or 2**17
        far = max(most - 2 * ids.shape[1], _NEAR)
        back = functools.partial(_shifted, -far)
        found = run(
            far, *(module.register_forward_pre_hook(back, with_kwargs=True) for module in rotaries)
        )
        if not distance(found, first) <= 4 * distance(run(0), first) + (1e-7 if rotaries else 1e-3):
            return False
        gaps = _gaps_by_layer(run, attention_layers(decoder), rotaries)
    return all(gap <= trial.tolerance / (10 if is_half else 1) for gap in gaps)


def _shifted(shift: int, module: Module, args: Any, kwargs: Any) -> Any:
    given = inspect.signature(module.forward).bind(*args, **kwargs)
    if given.arguments.get("position_ids") is not None:
        given.arguments["position_ids"] = given.arguments["position_ids"] + shift
    return given.args, given.kwargs


def _gaps_by_layer(
    run: Callable[..., object], layers: Sequence[Module], rotaries: list[Module]
) -> list[float]:
    """How each attention layer's output moves when all tokens turn alike, on the same input.

    A quarter turn is exact in any precision. Weights that scale a query or a key after its rotation
    would move it, but not while they are all equal, as at the start of training.
    """
    outputs: list[Any] = []
    gaps: list[float] = []

    def compare(_: Module, __: object, output: Any) -> Any:
        gaps.append(distance([output[0]], [outputs[len(gaps)][0]]))
        return outputs[len(gaps) - 1]

    def turned(cos: int, sin: int) -> Iterator[RemovableHandle]:
        def turn(_: Module, __: object, output: Any) -> Any:
            if not torch.is_tensor(output):
                return torch.full_like(output[0], cos), torch.full_like(output[1], sin)
            if output.is_complex():
                return torch.full_like(output, complex(cos, sin))
            gaps.append(math.inf)  # a form that we do not know
            return output

        return (rotary.register_forward_hook(turn) for rotary in rotaries)

    with _UnevenScales():
        kept = (
            layer.register_forward_hook(lambda *given: outputs.append(given[2])) for layer in layers
        )
        run(0, *kept, *turned(1, 0))
        if not gaps:
            run(_NEAR, *(layer.register_forward_hook(compare) for layer in layers), *turned(0, 1))
    return gaps


class _UnevenScales(TorchFunctionMode):
    """Gives each weight or vector that scales something unequal values, and changes no weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _SCALING:
            args, kwargs = tree_map_only(Tensor, _uneven, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _uneven(value: Tensor) -> Tensor:
    if not value.is_floating_point() or not (value.ndim == 1 or isinstance(value, Parameter)):
        return value
    steps = torch.arange(value.numel(), device=value.device).view(value.shape)
    return value * (0.6 + 0.4 * steps.sin()).to(value.dtype)
