"""Under torchrun: times whole steps by every plan, and prints one JSON line of figures.

Arguments: the samples a step, and the repeats. A third, "generated", needs no real lengths.
"""

import contextlib
import json
import os
import random
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the process group alive for good

from bench.training.memory import watch_memory
from bench.training.model import backward, collate, make_model, make_samples, pad, scaled_lengths
from bench.training.plans import PADDED, PLANS
from bench.workloads import load
from packing import Cost, warmup


class Step:
    """One optimiser step from fixed weights. Ranks meet after every micro-batch, as in FSDP."""

    def __init__(self, method, samples, capacity, device):
        self.method, self.samples, self.device = method, samples, device
        self.model = make_model(device, packed=method != PADDED)
        self.seconds = self.waiting = self.loss = self.peak = 0
        cost, lengths = Cost.from_config(self.model.config), [len(sample) for sample in samples]
        with self.timed():
            plan = PLANS[method](lengths, cost, capacity, dist.get_world_size())
        self.planning, self.tokens, self.slots = self.seconds, sum(lengths), plan[dist.get_rank()]

    @contextlib.contextmanager
    def timed(self):
        peak = watch_memory(self.device)
        dist.barrier()
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start
        self.peak = max(self.peak, peak())

    def train(self, slot):
        with self.timed():
            samples = [self.samples[index] for index in self.slots[slot]]
            batch = (pad if self.method == PADDED else collate)(samples)
            self.loss += backward(self.model, batch, self.tokens - len(self.samples))
            arrived = time.perf_counter()
            dist.barrier()
            self.waiting += time.perf_counter() - arrived

    def finish(self):
        parameters = list(self.model.parameters())
        optimizer = torch.optim.AdamW(parameters)
        with self.timed():
            for parameter in parameters:
                dist.all_reduce(parameter.grad)
            optimizer.step()
            norm = torch.nn.utils.get_total_norm([each.grad for each in parameters]).item()
        ranks = [None] * dist.get_world_size()
        own = (self.seconds, self.planning, self.waiting, self.loss, self.peak)
        dist.all_gather_object(ranks, own)
        seconds, planning, waiting, losses, peaks = zip(*ranks, strict=True)
        return {
            "rate": self.tokens / max(seconds),
            "planning": max(planning) / max(seconds),
            "waiting": sum(waiting) / sum(seconds),
            "bytes": max(peaks),
            "loss": sum(losses),
            "norm": norm,
        }


def run_steps(samples, capacity, device, order):
    """A step by each plan. They take turns by micro-batch, so a slow spell hits all alike."""
    steps = [Step(method, samples, capacity, device) for method in PLANS]
    for slot in range(max(len(step.slots) for step in steps)):
        for step in order.sample(steps, len(steps)):
            if slot < len(step.slots):
                step.train(slot)
    return {step.method: step.finish() for step in steps}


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
    order = random.Random(0)
    warmup()
    run_steps(samples[:32], capacity, device, order)
    steps = [
        run_steps(samples[repeat * count : (repeat + 1) * count], capacity, device, order)
        for repeat in range(repeats)
    ]
    figures = {method: [step[method] for step in steps] for method in PLANS}
    if dist.get_rank() == 0:
        print(json.dumps({"figures": figures, "device": device}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), "generated" in sys.argv)
