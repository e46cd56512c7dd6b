"""`forward_backward` on two gloo ranks, in each wrapper, against the plain loop in the same one."""

import gc
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from packing import PackingError, PrefixTree
from packing.torch import forward, forward_backward
from tests.support.architectures import image_sample, padded_images, small
from tests.support.closeness import assert_close
from tests.support.models import tiny_vision_model
from tests.torch.loop.plain import (
    loss_fn,
    padded,
    plain_outputs,
    samples,
    take_gradient,
)

OPTIONS = {"capacity": 70, "mask": "wanted"}


def fsdp1(model, **options):
    policy = ModuleWrapPolicy({type(model.get_decoder().layers[0])})
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS = [DistributedDataParallel, fsdp1, partial(fsdp1, use_orig_params=True), fsdp2]


def own_loss(outputs, part):
    """Each rank has a divisor of its own."""
    return loss_fn(outputs, part) / (1 + dist.get_rank())


def plain_step(model, rows):
    batch = padded(rows or samples(1))
    outputs = plain_outputs(model, batch)
    (own_loss(outputs, batch) * bool(rows)).backward()
    return outputs.log_probs.detach()[: len(rows)]


def as_the_plain_loop(wrap):
    plain, model = wrap(small("llama")), wrap(small("llama"))
    for counts in ((9, 4), (0, 7), (6, 6)):
        rows = samples(counts[dist.get_rank()], seed=dist.get_rank())
        expected = plain_step(plain, rows)
        for found in (
            forward(model, padded(rows), **OPTIONS),
            forward_backward(model, padded(rows), own_loss, compare=counts[0] == 6, **OPTIONS),
        ):
            torch.testing.assert_close(
                found.log_probs.flatten(), expected.flatten(), atol=1e-4, rtol=0
            )
        assert_close(take_gradient(model), take_gradient(plain))
    assert found.metrics["packing/gradient_difference"] < 1e-4


def over_two_calls(wrap):
    """The loop accumulates by itself, within `no_sync` where its wrapper has that."""
    plain, model = wrap(small("llama")), wrap(small("llama"))
    first, second = (samples(6, seed=dist.get_rank() + offset) for offset in (0, 2))
    for each, step in (
        (plain, partial(plain_step, plain)),
        (model, lambda rows: forward_backward(model, rows, own_loss, **OPTIONS)),
    ):
        with getattr(each, "no_sync", torch.enable_grad)():
            step(first)
        step(second)
    assert_close(take_gradient(model), take_gradient(plain))


def a_group_that_is_dealt_is_computed_once():
    model, both = DistributedDataParallel(small("llama")), samples(16, groups=2)
    for row in both:
        row["wanted"][-1] = 1
    rows = both[dist.get_rank() * 8 :][:8]
    metrics = forward_backward(model, rows, own_loss, capacity=99, mask="wanted").metrics
    assert metrics["packing/computed_over_distinct"] == 1
    computed = model.module._packing.counts["computed"]
    assert computed < 0.6 * PrefixTree([row["input_ids"] for row in both]).tokens()


def with_images():
    """Only rank 0 has any, and every rank must run the tower."""
    images = [None] * 3 if dist.get_rank() else [1, 1, 2]
    batch = padded_images(
        [image_sample("qwen2_5_vl", x, response=[9, 10 + n]) for n, x in enumerate(images)]
    )
    batch["wanted"] = batch["attention_mask"] * (batch["input_ids"] < 46)
    batch["advantage"] = torch.tensor([1.0, -2.0, 0.5])
    plain = DistributedDataParallel(tiny_vision_model("qwen2_5_vl"), find_unused_parameters=True)
    own_loss(plain_outputs(plain, batch), batch).backward()
    model = DistributedDataParallel(tiny_vision_model("qwen2_5_vl"))
    forward_backward(model, batch, own_loss, capacity=40, mask="wanted")
    assert_close(take_gradient(model), take_gradient(plain))


def faults_raise_on_every_rank():
    rows = samples(6, seed=dist.get_rank())

    def mean_on_one(outputs, part):
        return outputs.log_probs.sum() / (len(part["name"]) if dist.get_rank() else 1)

    with pytest.raises(PackingError, match="not a sum over the rows"):
        forward_backward(DistributedDataParallel(small("llama")), rows, mean_on_one, **OPTIONS)
    with pytest.raises(PackingError, match="'lock' cannot move"):
        locked = [{**row, "lock": threading.Lock() if dist.get_rank() else 0} for row in rows]
        forward_backward(DistributedDataParallel(small("llama")), locked, loss_fn, **OPTIONS)
    with pytest.raises((PackingError, ZeroDivisionError), match="division by zero"):
        model = DistributedDataParallel(small("llama"))
        forward_backward(model, rows, lambda *x: loss_fn(*x) * (1 / dist.get_rank()), **OPTIONS)


if __name__ == "__main__":
    gc.freeze()
    dist.init_process_group("gloo")
    for wrapper in WRAPPERS:
        as_the_plain_loop(wrapper)
        over_two_calls(wrapper)
    a_group_that_is_dealt_is_computed_once()
    with_images()
    faults_raise_on_every_rank()
    print("every check passed", flush=True)
    gc.collect()  # DDP must go before the group
    dist.destroy_process_group()
