"""Under torchrun: times whole steps by every plan, and prints one JSON line of figures.

Arguments: the samples a step, and the repeats. A third, "generated", needs no real lengths.
"""

import ctypes
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from bench.training.model import backward, collate, make_model, make_samples, pad, scaled_lengths
from bench.training.plans import PADDED, PLANS
from bench.workloads import load
from packing import Cost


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


def run_step(method, samples, capacity, device):
    """One optimiser step from the same weights. Ranks meet after every micro-batch, as in FSDP."""
    model = make_model(device)
    optimizer = torch.optim.AdamW(model.parameters())
    cost, lengths = Cost.from_config(model.config), [len(sample) for sample in samples]
    peak = watch_memory(device)
    dist.barrier()
    start = time.perf_counter()
    plan = PLANS[method](lengths, cost, capacity, dist.get_world_size())
    planning = time.perf_counter() - start
    loss = waiting = 0.0
    for each in plan[dist.get_rank()]:
        batch = (pad if method == PADDED else collate)([samples[index] for index in each])
        loss += backward(model, batch, sum(lengths) - len(lengths))
        arrived = time.perf_counter()
        dist.barrier()
        waiting += time.perf_counter() - arrived
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    seconds = time.perf_counter() - start

    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (seconds, planning, waiting, loss, peak()))
    seconds, planning, waiting, losses, peaks = zip(*ranks, strict=True)
    return {
        "rate": sum(lengths) / max(seconds),
        "planning": max(planning) / max(seconds),
        "waiting": sum(waiting) / sum(seconds),
        "bytes": max(peaks),
        "loss": sum(losses),
        "norm": norm,
    }


def main(count, repeats, generated=False):
    dist.init_process_group("gloo")
    gpus = torch.cuda.device_count()
    device = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu"
    lengths, capacity = (
        (load("short", count * repeats)[0].clip(2).tolist(), 2048)
        if generated
        else scaled_lengths()
    )
    samples = make_samples(lengths)
    figures = {method: [] for method in PLANS}
    for method in PLANS:
        run_step(method, samples[:32], capacity, device)
    for repeat in range(repeats):
        # Methods take turns at going first, so that drift favours none.
        turn = repeat % len(PLANS)
        for method in [*PLANS][turn:] + [*PLANS][:turn]:
            step = samples[repeat * count : (repeat + 1) * count]
            figures[method].append(run_step(method, step, capacity, device))
    if dist.get_rank() == 0:
        print(json.dumps({"figures": figures, "device": device}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), "generated" in sys.argv)
