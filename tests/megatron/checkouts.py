"""Runs the training step of a checkout of slime or miles on a CPU. Import `on_cpu` first.

Their data, losses and step are their own. What they import for rollouts, checkpoints and logging is
left out, and their optimizer is one that keeps the gradient.
"""

import importlib
import importlib.machinery
import os
import sys
import types
from argparse import Namespace
from pathlib import Path
from unittest import mock

from tests.megatron.models import gradient_of

# isort: split
import torch
from megatron.core import mpu

from packing.compat.slime import build_dp_schedule

_LEFT_OUT = ("httpx", "sglang", "sglang_router", "wandb", "megatron.training", "torch_memory_saver")
_OWN_LEFT_OUT = (".checkpoint", ".model_provider", ".bridge_lora_helpers", ".dumper_utils")


class _LeavingOut:
    def find_spec(self, name, *_):
        is_theirs = name.startswith(("slime.", "miles.")) and name.endswith(_OWN_LEFT_OUT)
        if is_theirs or any(f"{name}.".startswith(f"{each}.") for each in _LEFT_OUT):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


class Arguments(Namespace):
    """Any flag that is not given is off."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


def arguments(**changes):
    given = {"loss_type": "policy_loss", "advantage_estimator": "grpo", "entropy_coef": 0.01}
    given |= {"eps_clip": 0.2, "eps_clip_high": 0.28, "rollout_temperature": 0.9}
    given |= {"rollout_top_p": 1.0}
    given |= {"log_probs_chunk_size": -1, "data_pad_size_multiplier": 8, "qkv_format": "thd"}
    given |= {"use_dynamic_batch_size": True, "context_parallel_size": 1, "micro_batch_size": 1}
    given |= {"check_for_nan_in_loss_and_grad": True, "use_dynamic_global_batch_size": False}
    return Arguments(**given | changes)


class Checkout:
    def __init__(self, name):
        self.name, root = name, Path(os.environ[f"PACKING_{name.upper()}"])
        sys.path.insert(0, str(root))
        sys.meta_path.insert(0, _LeavingOut())
        # Its `__init__` patches libraries that need a GPU.
        package = types.ModuleType(f"{name}.backends.megatron_utils")
        package.__path__ = [str(root / name / "backends" / "megatron_utils")]
        importlib.import_module(f"{name}.backends")
        sys.modules[package.__name__] = package
        if name == "slime":
            accelerator = self._import("utils.accelerator")
            accelerator.device = accelerator.current_device = lambda *_: "cpu"
        torch.Tensor.cuda = lambda tensor, *_, **__: tensor
        self.model = self._import("backends.megatron_utils.model")
        shared = "backends.megatron_utils" if name == "slime" else "backends.training_utils"
        self._data, self._loss = (self._import(f"{shared}.{each}") for each in ("data", "loss"))
        self.own_schedule = self._import("utils.dp_schedule").build_dp_schedule
        self._stock = dict(vars(self.model))

    def _import(self, name):
        return importlib.import_module(f"{self.name}.{name}")

    def start_worker(self, args):
        """As a new process would, with `args.custom_megatron_init_path`."""
        vars(self.model).update(self._stock, get_args=lambda: args)
        if self.name == "miles":
            state = self._import("backends.megatron_utils.parallel").create_megatron_parallel_state
            parallel = self._import("backends.training_utils.parallel")
            parallel.set_parallel_state(state(parallel.GroupInfo(rank=0, size=1, group=None)))
            self.model.DumperMegatronUtil().wrap_forward_step = lambda function: function
        if path := args.custom_megatron_init_path:
            self._import("utils.misc").load_function(path)(args)

    def share_of(self, args, samples, tokens):
        """This rank's data, as the rollout manager would send it. `tokens`: use our schedule."""
        config = {"dp_size": mpu.get_data_parallel_world_size(), "cp_size": 1, "vpp_size": 1}
        config["microbatch_group_size_per_vp_stage"] = 1
        options = {"global_batch_size": len(samples), "rollout_indices": range(len(samples))}
        options |= {"tokens": [x["tokens"].tolist() for x in samples]} if tokens else {}
        make = build_dp_schedule if tokens else self.own_schedule
        lengths = [each["total_lengths"] for each in samples]
        partitions, bins, counts, _ = make(args, config, lengths, **options)
        rank = mpu.get_data_parallel_rank()
        data = {key: [samples[at][key] for at in partitions[rank]] for key in samples[0]}
        data |= {"micro_batch_indices": bins[rank], "num_microbatches": counts}
        return data | {"partition": partitions[rank], "rollouts": len(samples)}

    def _iterators(self, data):
        return [self._data.DataIterator(data, micro_batch_indices=data["micro_batch_indices"])]

    def log_probs(self, args, chunks, data):
        given = self._loss.get_log_probs_and_entropy, args, chunks, self._iterators(data)
        more = {"rollout_id": 0} if self.name == "miles" else {}
        return self.model.forward_only(*given, data["num_microbatches"], **more).get("log_probs")

    def train(self, args, chunks, data):
        """The logged metrics, and the gradient."""
        gradients, optimizer = [], mock.MagicMock()
        optimizer.step = lambda: (gradients.append(gradient_of(chunks)) or True, 0.0, 0)
        given = args, 0, 0, self._iterators(data), chunks, optimizer, mock.MagicMock()
        more = (None, 0) if self.name == "miles" else ()
        found = self.model.train_one_step(
            *given, *data["num_microbatches"], data["rollouts"], *more
        )
        return found[0], gradients[0]


def sample_of(prompt, response, advantage):
    mask = torch.ones(len(response), dtype=torch.int)
    return {
        "tokens": torch.tensor([*prompt, *response]),
        "total_lengths": len(prompt) + len(response),
        "response_lengths": len(response),
        "loss_masks": mask,
        "rollout_mask_sums": mask.sum(),
        "advantages": torch.full((len(response),), advantage),
    }
