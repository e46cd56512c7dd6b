"""Chooses a fused kernel by trying it, since kernels differ by release of torch and by GPU.

Each candidate runs forward and backward on a few tiny rows with shared prefixes. It is chosen if it
agrees with attention written out by hand in float64. That happens once for each kind of call.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packing.torch._model.attention import tiles, varlen
from packing.torch._model.attention.pattern import Pattern, Settings
from packing.torch._model.core.dropout import drawing_from, random_state
from packing.torch._model.core.packed_row import walk
from packing.torch._model.core.warning import warn_slow

KERNELS: dict[str, Any] = {"tiled": tiles, "flash": varlen.Flash(), "efficient": varlen.Efficient()}
_TOLERANCE = 0.03  # wide enough for bfloat16; a misplaced mask is off by far more
# The trials' rows, as each run's first depth and length. The last has a long prefix.
_APART = [(0, 6), (0, 3)]
_SHARED = [(0, 6), (4, 3)]
_LONG = [(0, 25), *[(24, 2), (25, 1)] * 6]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def choose_kernel(
    device: torch.device, dtype: torch.dtype, size: int, *kind: bool
) -> tuple[str, str]:
    """The first kernel that attends as we do, or else why none does.

    `kind` is whether the call has a window, is causal, and has dropout.
    """
    on_cuda = ["flash", "efficient"] if dtype.itemsize == 2 else ["efficient"]
    cause = ""
    for name in {"cpu": ["tiled"], "cuda": on_cuda}.get(device.type, []):
        if not (fault := _fault(KERNELS[name], device, dtype, size, *kind)):
            if cause:
                warn_slow(f"packed attention runs on the slower {name} kernel, because {cause}")
            return name, ""
        tried = f"the {name} kernel of torch {torch.__version__}, on {dtype} heads of {size}"
        cause = cause or f"{tried}, {fault}"
    return "", cause or f"there is no kernel for {device.type}"


@functools.cache
def _fault(
    kernel: Any,
    device: torch.device,
    dtype: torch.dtype,
    size: int,
    has_window: bool,
    is_causal: bool,
    has_dropout: bool,
) -> str:
    """Kernels differ on where queries stand, and on a window's edge."""
    back = 2 if has_window else -1
    settings = Settings(back, 0 if is_causal else back, size**-0.5)
    generator = torch.Generator("cpu").manual_seed(0)
    for runs in (_SHARED, _LONG) if is_causal else (_APART,):
        pattern, seen = _row(runs, settings)
        drawn = [
            torch.randn(len(seen), heads, size, generator=generator, device="cpu").to(dtype)
            for heads in (2, 2, 1, 1)
        ]
        gradient, *tensors = (tensor.to(device) for tensor in drawn)
        expected = _by_hand(drawn, seen)
        try:
            *found, _ = kernel.forward(*tensors, pattern, settings)
            # A backward pass would read a log-sum-exp of another shape out of bounds.
            if _agree(found, expected[:2]):
                found += kernel.backward(gradient, [*tensors, *found], [], pattern, settings)
            if not _agree(found, expected):
                return "gives other values"
            if has_dropout and not _drops(kernel, tensors, found[0], pattern, settings):
                return "does not draw the same dropout in both passes"
        except (RuntimeError, AttributeError, IndexError) as error:  # not in this build or GPU
            return f"raises {error!r}"
    return ""


def _agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    if [ours.shape for ours in found] != [theirs.shape for theirs in expected]:
        return False
    return all(
        (ours.cpu().double() - theirs).norm() <= _TOLERANCE * theirs.norm()
        for ours, theirs in zip(found, expected, strict=True)
    )


def _drops(
    kernel: Any, tensors: list[Tensor], whole: Tensor, pattern: Pattern, settings: Settings
) -> bool:
    """The output is linear in the values, so one draw gives two equal products."""
    settings = settings._replace(dropout=0.5)
    with drawing_from(random_state([whole.device])):
        output, lse, state = kernel.forward(*tensors, pattern, settings)
        for_value = kernel.backward(output, [*tensors, output, lse], state, pattern, settings)[2]
    _, _, value = tensors
    forward = output.float().mul(output).sum()
    backward = for_value.float().mul(value).sum()
    return not output.equal(whole) and bool((forward - backward).abs() <= _TOLERANCE * forward)


def _row(runs: list[tuple[int, int]], settings: Settings) -> tuple[Pattern, Tensor]:
    """The pattern, and `[queries, keys]`: what each sees."""
    depths = np.concatenate([np.arange(start, start + length) for start, length in runs])
    ends = np.zeros_like(depths)
    seen = np.zeros((len(depths), len(depths)), bool)
    for path in walk(np.cumsum([0, *(length for _, length in runs)]), depths):
        ends[path] = path[-1] + 1
        seen[np.ix_(path, path)] = True
    gaps = depths[:, None] - depths
    for side, reach in ((settings.back, gaps), (settings.ahead, -gaps)):
        seen &= (side < 0) | (reach <= side)
    first = np.where(seen, depths, len(depths)).min(axis=1)
    last = (seen * depths).max(axis=1)
    return Pattern(ends, depths, first, last), torch.from_numpy(seen)


def _by_hand(tensors: list[Tensor], seen: Tensor) -> list[Tensor]:
    """The output, the log-sum-exp and the three gradients, for one key head."""
    gradient, query, key, value = (tensor.double().transpose(0, 1) for tensor in tensors)
    scale = query.shape[-1] ** -0.5
    scores = (query @ key.mT * scale).masked_fill(~seen, -torch.inf)
    weights = scores.softmax(dim=-1)
    output = weights @ value
    for_scores = weights * (gradient @ value.mT - (gradient * output).sum(-1, True)) * scale
    for_query = for_scores @ key
    for_key = (for_scores.mT @ query).sum(0, keepdim=True)
    for_value = (weights.mT @ gradient).sum(0, keepdim=True)
    found = output, scores.logsumexp(-1), for_query, for_key, for_value
    return [tensor.transpose(0, 1) for tensor in found]
