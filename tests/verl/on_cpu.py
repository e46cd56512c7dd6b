"""Lets verl run on CPUs. Import it before the rest of verl."""

import os
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA

_COUNTS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
_DEVICE = SimpleNamespace(
    **dict.fromkeys((*_COUNTS, "empty_cache", "set_device", "synchronize"), lambda *_: 0),
    current_device=lambda: "cpu",
    is_available=lambda: False,
    get_device_name=lambda *_: "CPU",
    mem_get_info=lambda *_: (1, 1),
    get_rng_state=torch.get_rng_state,
)


class Cpu(PlatformCUDA):
    device_name, device_module = "cpu", _DEVICE

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def empty_cache(self):
        pass


os.environ["VERL_ENGINE_DEVICE"] = "cuda"
set_platform(Cpu())
# FSDP1 refuses to broadcast weights from a CPU, though gloo can.
_init_utils._check_module_states_for_sync_module_states = lambda _: None
