"""Measures the time and the peak memory of a block, for `compare`.

An accelerator keeps count of its own peak. A CPU does not, so there the profiler records each
allocation, and the peak is the highest running sum.
"""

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
    modules = {
        device: torch.get_device_module(device) for device in devices if device.type != "cpu"
    }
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
        events: list[Any] = profiler.kineto_results.events()
        allocations = [event for event in events if event.name() == "[memory]"]
        allocations.sort(key=lambda event: event.start_ns())
        changes = [event.nbytes() for event in allocations]
        weights = sum(local(weight).nbytes for weight in model.parameters())
        found.peak = weights + int(torch.tensor([0, *changes]).cumsum(0).max())
