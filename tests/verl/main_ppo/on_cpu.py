"""Gives every process that imports verl a CPU platform, and a rollout engine named `canned`."""

import importlib

import torch
import torch.distributed as dist

import tests.verl.on_cpu  # noqa: F401

# isort: split
from verl.utils import fsdp_utils
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

ENGINE = "tests.verl.main_ppo.rollout"
_ROLLOUT_REGISTRY["canned", "async"] = f"{ENGINE}.Rollout"
RolloutReplicaRegistry.register("canned", lambda: importlib.import_module(ENGINE).Replica)

torch.manual_seed(0)  # for the first weights of an adapter
# verl would ask for the backend "cpu:gloo,cpu:gloo", which torch refuses.
_init = dist.init_process_group
dist.init_process_group = lambda backend=None, **options: _init("gloo", **options)
# Moving FSDP1's weights builds the device name "cpu:cpu", and pinning memory needs an accelerator.
fsdp_utils.load_fsdp_model_to_gpu = fsdp_utils.offload_fsdp_model_to_cpu = lambda *_, **__: None
torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
