"""The rollout engine's two halves. No server runs, and the worker's half records the training."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica

from tests.verl.attention import attend_by_sample

FOLDER = Path(os.environ["MAIN_PPO_FOLDER"])


class Replica(RolloutReplica):
    async def launch_servers(self):
        self._server_address = f"canned-{self.replica_rank}"


class Rollout(BaseRollout):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        worker = sys._getframe(1).f_locals["self"]
        self.actor = worker.actor.engine
        for role in ("actor", "ref"):
            if getattr(worker, role) is not None:
                record(role, getattr(worker, role).engine)

    async def resume(self, tags): ...

    async def release(self): ...

    async def update_weights(self, weights, global_steps=None, peft_config=None, **_):
        """Saves this rank's shards. On a CPU, reading verl's LoRA tensors segfaults."""
        if not peft_config:
            list(weights)  # gathering them is a collective
        trained = (each for each in self.actor.module.parameters() if each.requires_grad)
        shards = [getattr(x, "_local_tensor", x).detach().flatten() for x in trained]
        torch.save(torch.cat(shards), FOLDER / f"weights-{global_steps}-{self.actor.rank}.pt")


def record(role, engine):
    """Notes each batch's rows, its time, and the tokens that pass the last norm."""
    tokens = []
    run = engine.forward_backward_batch
    norm = next(x for name, x in engine.module.named_modules() if name.endswith("model.norm"))
    norm.register_forward_hook(lambda _, given, __: tokens.append(given[0][..., 0].numel()))
    if type(engine).__name__ != "PackedEngine":
        attend_by_sample(engine.module)

    def recorded(data, loss_function, forward_only=False):
        tokens.clear()
        rows = [each.tolist() for each in data["input_ids"].unbind()]
        # The older trainer pads them, with token 0.
        prompts = [int(each.count_nonzero()) for each in data["prompts"].unbind()]
        torch.distributed.barrier()
        start = time.perf_counter()
        result = run(data, loss_function, forward_only)
        torch.distributed.barrier()
        seconds = time.perf_counter() - start
        found = {"role": role, "trains": not forward_only, "rows": rows, "prompts": prompts}
        with (FOLDER / f"rank-{engine.rank}.jsonl").open("a") as file:
            print(json.dumps({**found, "tokens": sum(tokens), "seconds": seconds}), file=file)
        return result

    engine.forward_backward_batch = recorded
