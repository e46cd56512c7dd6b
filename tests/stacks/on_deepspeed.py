"""Checks that `test_deepspeed.py` starts on two gloo ranks."""

import os
import sys

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from packing.torch import forward, forward_backward
from tests.support import trainers
from tests.support.architectures import small
from tests.support.closeness import assert_close
from tests.support.sizes import tiny
from tests.support.trainers import compare, dpo, grpo, plain, sft
from tests.torch.loop.plain import loss_fn, padded, plain_outputs, samples
from tests.torch.trainers.two_ranks import (
    SPLIT,
    idle_rows_leave_the_ranks_level,
    media_move_and_every_rank_runs_each_tower,
    own_losses,
)


def zero(stage, **options):
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    config.update(zero_allow_untested_optimizer=True, zero_force_ds_cpu_optimizer=False)
    config.update(gradient_clipping="auto", zero_optimization={"stage": stage, **options})
    return {"deepspeed": config, "use_cpu": False}


def stage_2():
    compare(grpo, beta=0.1, **SPLIT, **zero(2))
    compare(dpo, {"capacity": 50}, **zero(2))
    own_losses(**zero(2))
    media_move_and_every_rank_runs_each_tower(**zero(2))


def stage_2_with_offload():
    offload = zero(2, offload_optimizer={"device": "cpu", "pin_memory": False})
    tells = "drops offloaded" if sys.modules["deepspeed"].__version__.startswith("0.18") else None
    for steps in (1, 2):
        settings = {"gradient_accumulation_steps": steps, "max_steps": 2, **offload}
        compare(sft, {"capacity": 50}, tells, **settings)


def stage_3():
    trainers.NOT_COMPARED.append("flos")  # it counts the weights that happen to be gathered
    sharded = zero(3, stage3_param_persistence_threshold=0)
    compare(grpo, beta=0.1, **SPLIT, **sharded)
    for make in (plain, sft, dpo):
        compare(make, {"capacity": 50}, max_steps=2, **sharded)
    own_losses(**sharded)
    media_move_and_every_rank_runs_each_tower(**sharded)
    idle_rows_leave_the_ranks_level(**sharded)
    # One rank gets the rows that share a prompt, and would run its mixers in another way.
    rows = [{"input_ids": [*range(3, 43), 3 + at]} for at in range(4)]
    rows += [{"input_ids": list(range(4 + at, 15 + at))} for at in range(4)]
    given = {"given": {"train_dataset": rows}, "gradient_accumulation_steps": 2}
    compare(plain, name=lambda: tiny("jamba"), **given, **sharded)


def own_loop():
    """With a stepped engine, and with one that accumulates over two calls."""
    import deepspeed

    def weights(step, stage, accumulation):
        model = small("llama")
        config = zero(stage, stage3_param_persistence_threshold=0)["deepspeed"]
        config |= {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
        config |= {"gradient_accumulation_steps": accumulation}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for turn in range(4):
            step(engine, padded(samples(9 - 5 * dist.get_rank(), seed=turn + dist.get_rank())))
            engine.step()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            start = small("llama").parameters()
            return torch.cat(
                [(x - y).flatten() for x, y in zip(model.parameters(), start, strict=True)]
            )

    def plain_step(engine, batch):
        engine.backward(loss_fn(plain_outputs(engine, batch), batch))

    def packed_step(engine, batch):
        forward(engine, batch, capacity=70, mask="wanted")
        forward_backward(engine, batch, loss_fn, capacity=70, mask="wanted")

    for settings in ((2, 1), (2, 2), (3, 1), (3, 2)):
        assert_close(weights(packed_step, *settings), weights(plain_step, *settings), 1e-3)


def main():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    # gloo writes into views of the weights, which an older DeepSpeed leaves to autograd.
    comm = deepspeed.comm
    comm.all_gather_into_tensor = torch.no_grad()(comm.all_gather_into_tensor)
    build = trainers.build

    def afresh(*arguments, **settings):
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(True)
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        trainer = build(*arguments, **settings)
        assert trainer.is_deepspeed_enabled
        return trainer

    trainers.build = afresh
    dist.init_process_group("gloo")
    for name in sys.argv[1:]:
        globals()[name]()
        print(f"passed {name}", flush=True)


if __name__ == "__main__":
    main()
