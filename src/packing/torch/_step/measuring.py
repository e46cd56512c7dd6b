"""Measures the time and the peak memory of a block."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from packing.torch._model.core.sharding import local


@dataclass
class Measured:
    seconds: float = 0.0
    peak: int = 0  # bytes of tensors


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
