"""Whether a model's outputs depend on its rows' left padding, which shifts their positions."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor

from packing.torch._model.families import family_of, scales_by_width
from packing.torch._model.mixers.switch import reads_left_padding
from packing.torch._model.state import switched_off
from packing.torch._model.trial import Trial, distance, isolated, main_output
from packing.torch._model.types import Model

_NEAR = 5


def reads_columns(decoder: Model) -> bool:
    """Whether a layer may count a row's left padding, whatever its positions are."""
    packing = decoder._packing
    by_column = packing.attends_by_paths or family_of(decoder).query_scales
    return bool(by_column or any(map(reads_left_padding, packing.mixers)))


def ignores_left_padding(decoder: Model, device: torch.device) -> bool:
    """Tries a short sample at other positions. Rotary embeddings read only their differences.

    Far positions round badly, so there the rotary embeddings keep the first positions. Whatever
    then changes comes from another use of them.
    """
    if reads_columns(decoder) or scales_by_width(decoder.config):
        return False
    trial = Trial(decoder, device)
    ids = trial.samples[0][None].to(device)
    far = (getattr(decoder.config, "max_position_embeddings", None) or 2**17) - 2 * ids.shape[1]
    rotaries = [x for x in decoder.modules() if any("inv_freq" in name for name in x._buffers)]

    def run(shift: int, hidden_from: list[Any]) -> list[Tensor]:
        def shift_back(module: Any, args: Any, kwargs: Any) -> Any:
            given = inspect.signature(module.forward).bind(*args, **kwargs)
            if given.arguments.get("position_ids") is not None:
                given.arguments["position_ids"] = given.arguments["position_ids"] - shift
            return given.args, given.kwargs

        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        if "position_ids" in decoder._argument_names:
            inputs["position_ids"] = torch.arange(ids.shape[1], device=device)[None] + shift
        with contextlib.ExitStack() as stack:
            for each in hidden_from:
                stack.enter_context(each.register_forward_pre_hook(shift_back, with_kwargs=True))
            return [main_output(decoder.forward(**inputs))]

    # Without a rotary module to hide the shift from, only full precision can tell.
    if not rotaries and trial.tolerance > 0.05 and "position_ids" in decoder._argument_names:
        return False
    with isolated(decoder), switched_off(decoder._packing):
        first = run(0, [])
        if not distance(run(_NEAR, []), first) <= trial.tolerance:
            return False
        allowed = 4 * distance(run(0, []), first) + (1e-7 if rotaries else 1e-3)
        return distance(run(max(far, _NEAR), rotaries), first) <= allowed
