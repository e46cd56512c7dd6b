"""One update on one rank, after the statement in the first argument has changed verl."""

import sys

import torch.distributed as dist

from tests.support.models import tiny_model
from tests.verl.workers import make_batch, make_worker, policy_loss

# isort: split
import verl.workers.utils.losses

if __name__ == "__main__":
    exec(sys.argv[1], {"verl": verl})
    sys.stderr = sys.stdout
    dist.init_process_group("gloo")
    worker = make_worker(tiny_model(), is_packed=True)
    worker.set_loss_fn(policy_loss())
    samples = [{"prompt": [3, 4, 5], "response": [6 + at], "advantage": 1} for at in range(2)]
    batch = make_batch(samples, use_dynamic_bsz=False, micro_batch_size_per_gpu=2)
    assert worker.train_batch(batch)["metrics"]["packing/saved_share"] == 0
    assert type(worker.engine).__name__ == "FSDPEngineWithLMHead"
    print("passed")
