"""Peak memory, on Linux or a GPU."""

import ctypes
from pathlib import Path

import torch


def watch_memory(device):
    """A function that gives the peak rise since now: of GPU allocations, or of resident memory."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        return lambda: torch.cuda.max_memory_allocated(device) - start

    def peak():
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    start = peak()
    return lambda: peak() - start
