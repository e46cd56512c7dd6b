"""Measures how far rounding alone moves a model's results.

A packed row adds up its numbers in another order, so its results differ a little from the padded
batch's. How little depends on the model and its precision, so no constant can be the limit. We run
the untouched model twice, and the second time change the last bit of some of its embeddings. From
there on, every operation rounds differently, as it does on a batch of another shape.

    with nudged(model, seed=1):
        other = run()
    rounding = gap(other, run())
"""

import contextlib

import torch
from torch import Tensor, nn

from packing.torch._model.core.inspection import outermost

TIMES_ROUNDING = 3  # a packed result may be this many times as far off
_NUDGED_SHARE = 1 / 8  # of an embedding's features
_TENSOR_FLOAT_32 = 2.0**-10  # its precision


def nudged(model: nn.Module, seed: int) -> contextlib.AbstractContextManager[object]:
    """Changes the model's embeddings by about one rounding error. Equal tokens stay equal."""
    table: nn.Module = outermost(model).get_input_embeddings()
    return table.register_forward_hook(lambda _, __, output: nudge(output, seed))


def nudge(states: Tensor, seed: int) -> Tensor:
    size = states.shape[-1]
    generator = torch.Generator("cpu").manual_seed(seed)
    chosen = torch.randperm(size, generator=generator, device="cpu") < size * _NUDGED_SHARE
    return states * (1 + chosen.to(states.device, states.dtype) * _precision(states))


def _precision(values: Tensor) -> float:
    """The relative size of the last bit that the layers after these values keep."""
    found = torch.finfo(values.dtype).eps
    if torch.is_autocast_enabled(values.device.type):
        found = max(found, torch.finfo(torch.get_autocast_dtype(values.device.type)).eps)
    if values.is_cuda and _allows_tensor_float_32():
        found = max(found, _TENSOR_FLOAT_32)
    return float(found)


def _allows_tensor_float_32() -> bool:
    settings = torch.backends.cuda.matmul
    if hasattr(settings, "fp32_precision"):  # from torch 2.9, which may refuse the older name
        return bool(settings.fp32_precision == "tf32")
    return bool(settings.allow_tf32)


def gap(found: Tensor, expected: Tensor, least_size: float = 0.0) -> float:
    """Their distance over the size of `expected`. NaN where that is not finite itself."""
    expected = expected.float()
    if not expected.isfinite().all():
        return torch.nan
    distance = (found.to(expected) - expected).norm()
    size = expected.norm().clamp(min=max(least_size, 1e-30))
    return float((distance / size).nan_to_num(torch.inf))
