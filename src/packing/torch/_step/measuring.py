"""Measures a step, and gives its batches another shape to show what rounding alone changes."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from packing.torch._batch.names import IGNORED, LABELS, MEDIA_FIELDS
from packing.torch._model.checks.left_padding import reads_columns
from packing.torch._model.core.families import family_of
from packing.torch._model.core.inspection import nested_models, outermost, pad_id_of

_COLUMNS = 3  # of added padding


@dataclass
class Measured:
    seconds: float = 0.0
    peak: int = 0  # bytes of tensors

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds -= time.perf_counter() - start


@contextlib.contextmanager
def measuring(model: nn.Module, devices: set[torch.device]) -> Iterator[Measured]:
    """The block's time, and its peak on the accelerators. On a CPU, it is beside the weights."""
    found = Measured()
    modules = {each: torch.get_device_module(each) for each in devices if each.type != "cpu"}
    profiler = None if modules else torch.autograd.profiler.profile(profile_memory=True)
    for device, module in modules.items():
        module.synchronize(device)
        module.reset_peak_memory_stats(device)
    with profiler or contextlib.nullcontext():
        start = time.perf_counter()
        yield found
        for device, module in modules.items():
            module.synchronize(device)
            found.peak += module.max_memory_allocated(device)
        found.seconds += time.perf_counter() - start
    if profiler is not None and profiler.kineto_results is not None:
        events: Any = (
            each for each in profiler.kineto_results.events() if each.name() == "[memory]"
        )
        changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
        weights = sum(local(each).nbytes for each in model.parameters())
        found.peak = weights + int(torch.tensor([0, *changes]).cumsum(0).max())


def local(tensor: Tensor) -> Tensor:
    """This rank's part of it."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def with_more_padding(model: nn.Module, /, *args: Any, **call: Any) -> Any:
    """The same call with a few more columns of padding, and its outputs without them."""
    inner, ids, mask = outermost(model), call.get("input_ids"), call.get("attention_mask")
    if args or ids is None or getattr(mask, "shape", None) != ids.shape or "seq_idx" in call:
        return model(*args, **call)
    decoder, (rows, width) = nested_models(inner)[-1], ids.shape
    packing, keep = decoder._packing, call.get("logits_to_keep")
    # Padding on the left moves every token, as another mix of prompts would.
    is_left = packing.is_causal and not reads_columns(decoder) and not torch.is_tensor(keep)
    if is_left and not packing.ignores_left_padding and call.get("position_ids") is None:
        call["position_ids"] = family_of(decoder).positions(decoder, ids, mask).expand(rows, -1)
    if is_left and getattr(call.get("labels"), "shape", None) == ids.shape:
        call["labels"] = pad(call["labels"][:, 1:], (1, 0), value=IGNORED)  # nothing predicted it
    if not is_left and isinstance(keep, int) and keep:
        call["logits_to_keep"] = keep + _COLUMNS
    fills = {"input_ids": pad_id_of(inner), "support_ids": -1, **dict.fromkeys(LABELS, IGNORED)}
    sides = (_COLUMNS, 0) if is_left else (0, _COLUMNS)
    for name, value in call.items():
        if torch.is_tensor(value) and name == "position_ids":
            call[name] = pad(value, sides)
        elif torch.is_tensor(value) and value.shape[:2] == ids.shape and name not in MEDIA_FIELDS:
            call[name] = pad(value, (0, 0) * (value.ndim - 2) + sides, value=fills.get(name, 0))
    wider = width + _COLUMNS
    widths = wider, wider - 1, None if is_left else call.get("logits_to_keep") or None

    def cropped(value: Any) -> Any:
        if torch.is_tensor(value) and value.ndim > 1 and len(value) == rows * wider:
            by_row = value.view(rows, wider, *value.shape[1:])  # a router's logits
            return cropped(by_row).flatten(0, 1)
        if torch.is_tensor(value) and value.ndim > 1 and value.shape[1] in widths:
            return value[:, sides[0] : value.shape[1] - sides[1]].contiguous()
        if isinstance(value, Mapping):
            return type(value)(**{name: cropped(each) for name, each in value.items()})
        return type(value)(map(cropped, value)) if type(value) in (list, tuple) else value

    return cropped(model(**call))
