"""verl's own `TrainingWorker`, with and without us, and batches as its RL trainer sends them."""

import contextlib
import tempfile
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

import tests.verl.on_cpu  # noqa: F401

# isort: split
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils as tu
from verl.workers.config import (
    FSDPActorConfig,
    FSDPEngineConfig,
    FSDPOptimizerConfig,
    HFModelConfig,
    PolicyLossConfig,
    TrainingWorkerConfig,
)
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine_workers import TrainingWorker
from verl.workers.utils.losses import ppo_loss

from packing.torch._model.core.inspection import nested_models, outermost
from tests.support.models import tiny_tokenizer

FLOAT32 = {"param_dtype": "fp32"}


def make_worker(model, is_packed, settings=(), **engine):
    """Its optimizer changes no weight, and it keeps each step's gradient as `gradient`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        with mock.patch.object(dist, "get_rank", lambda *_: 0):  # each rank saves its own copy
            model.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        model_config = HFModelConfig(
            path=folder,
            load_tokenizer=False,
            external_lib="packing.verl" if is_packed else None,
            override_config={"attn_implementation": "sdpa"},
            **dict(settings),
        )
        if not is_packed:
            stock = mock.patch.object(EngineRegistry, "get_engine_cls")
            stack.enter_context(stock).return_value = FSDPEngineWithLMHead
        engine = {"mixed_precision": FLOAT32, "use_torch_compile": False, **engine}
        config = TrainingWorkerConfig(
            model_type="language_model",
            model_config=model_config,
            engine_config=FSDPEngineConfig(**engine),
            optimizer_config=FSDPOptimizerConfig(lr=0.0, clip_grad=1e9, total_training_steps=9),
            checkpoint_config=CheckpointConfig(),
        )
        worker = TrainingWorker(config)
        torch.manual_seed(0)
        worker.reset()

    def keep(*_):
        found = [each.grad for each in worker.engine.module.parameters() if each.grad is not None]
        worker.gradient = torch.cat([getattr(x, "_local_tensor", x).flatten() for x in found])

    if worker.engine.optimizer is not None:
        worker.engine.optimizer.register_step_pre_hook(keep)
    return worker


@contextlib.contextmanager
def counting(worker):
    """Gives a list of the tokens in each pass through the decoder."""
    tokens, decoder = [], nested_models(outermost(worker.engine.module))[-1]
    with decoder.norm.register_forward_hook(lambda _, x, __: tokens.append(x[0][..., 0].numel())):
        yield tokens


def policy_loss(mode="vanilla", **settings):
    config = FSDPActorConfig(
        strategy="fsdp",
        rollout_n=1,
        ppo_micro_batch_size_per_gpu=1,
        policy_loss=PolicyLossConfig(
            loss_mode=mode, clip_cov_ratio=0.2, kl_cov_ratio=0.2, dro_beta=0.1
        ),
        **settings,
    )
    return partial(ppo_loss, config=config)


def nested(rows):
    return torch.nested.as_nested_tensor(
        [torch.tensor(x).long() for x in rows], layout=torch.jagged
    )


def make_batch(samples, **settings):
    """This rank's share of samples with a `prompt`, a `response` and an `advantage`."""
    total, own = len(samples), samples[dist.get_rank() :: dist.get_world_size()]
    ids = [each["prompt"] + each["response"] for each in own]
    mask = pad_sequence([torch.ones(len(x["response"]), dtype=torch.long) for x in own], True)
    noise = torch.rand(2, *mask.shape, generator=torch.Generator().manual_seed(0))
    positions = [x.get("positions", torch.arange(len(y))) for x, y in zip(own, ids, strict=True)]
    fields = {
        "input_ids": nested(ids),
        "position_ids": tu.nested_tensor_from_tensor_list(positions, ragged_idx=positions[0].ndim),
        "prompts": nested(each["prompt"] for each in own),
        "responses": nested(each["response"] for each in own),
        "response_mask": mask,
        "loss_mask": mask,
        "advantages": mask * torch.tensor([[float(each["advantage"])] for each in own]),
        "old_log_probs": -3.5 - noise[0],
        "ref_log_prob": -3.5 - noise[1],
    }
    if any("media" in each for each in samples):
        fields["multi_modal_inputs"] = [each.get("media", {}) for each in own]
    settings = {"temperature": 1.0, "max_response_len": mask.shape[1], **settings}
    fields |= {
        name: settings.pop(name) for name in list(settings) if torch.is_tensor(settings[name])
    }
    return tu.get_tensordict(fields, {"global_batch_size": total, **settings})
