"""Small Megatron models on gloo ranks."""

import contextlib

from tests.megatron import on_cpu  # noqa: F401 (it must come before Megatron)

# isort: split
import torch
import torch.distributed as dist
from megatron.core import mpu
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

VOCABULARY = 64
_SIZES = [
    f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "virtual_pipeline", "expert")
]


@contextlib.contextmanager
def parallel(**settings):
    mpu.initialize_model_parallel(**{name: settings[name] for name in _SIZES if name in settings})
    yield
    dist.barrier()
    mpu.destroy_model_parallel()


def make_chunks(vocabulary=VOCABULARY, positions="rope", **settings):
    """In Megatron's DDP, with the same weights at each call."""
    defaults = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2}
    defaults |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "normalization": "RMSNorm"}
    defaults |= {"use_cpu_initialization": True, "variable_seq_lengths": True}
    defaults |= {"pipeline_dtype": torch.float32, "init_method_std": 0.2, "add_bias_linear": False}
    defaults |= {"moe_token_dispatcher_type": "alltoall", "batch_p2p_comm": False}
    config = TransformerConfig(**defaults | settings)
    config.finalize_model_grads_func = finalize_model_grads
    spec = get_gpt_layer_local_spec(config.num_moe_experts, normalization="RMSNorm")
    count = config.virtual_pipeline_model_parallel_size
    torch.manual_seed(0)
    chunks = []
    for stage in range(count) if count else [None]:
        model = GPTModel(
            config,
            spec,
            vocabulary,
            max_sequence_length=4096,
            pre_process=mpu.is_pipeline_first_stage(False, stage),
            post_process=mpu.is_pipeline_last_stage(False, stage),
            position_embedding_type=positions,
            vp_stage=stage,
        )
        model.model_type = ModelType.encoder_or_decoder
        model = Float16Module(config, model) if config.bf16 else model
        chunks.append(DistributedDataParallel(config, DistributedDataParallelConfig(), model))
    return chunks


def gradient_of(chunks):
    return torch.cat([x.main_grad.flatten().float() for each in chunks for x in each.parameters()])
