"""Packed, distributed, resumable training in PyTorch. Needs the extra `torch`."""

from packing._extras import needs_extra

with needs_extra("torch", "packing.torch"):
    from packing.torch._batch.images import vision_position_ids
    from packing.torch._batch.loss import loss_scale, sum_loss
    from packing.torch._batch.splitting import Microbatches, microbatches
    from packing.torch._data.accelerate import prepare_loader
    from packing.torch._data.collator import PackedCollator
    from packing.torch._data.sampler import PackedBatchSampler
    from packing.torch._distributed.scatter import (
        Share,
        check_agreement,
        equal_counts,
        gather,
        scatter,
    )
    from packing.torch._loop.functions import forward, forward_backward
    from packing.torch._loop.losses import Outputs
    from packing.torch._model import guard as _guard  # noqa: F401 (it listens for collators)
    from packing.torch._model.attention.plain import attention
    from packing.torch._model.checks.isolation import check_isolation
    from packing.torch._model.enabling import enable_packing
    from packing.torch._model.heads.logprobs import token_logprobs
    from packing.torch._trainers.mixin.trainer import PackedTrainerMixin
    from packing.torch._trainers.pack_trainer import disable_packing, pack_trainer, packing_stats

__all__ = [
    "Microbatches",
    "Outputs",
    "PackedBatchSampler",
    "PackedCollator",
    "PackedTrainerMixin",
    "Share",
    "attention",
    "check_agreement",
    "check_isolation",
    "disable_packing",
    "enable_packing",
    "equal_counts",
    "forward",
    "forward_backward",
    "gather",
    "loss_scale",
    "microbatches",
    "pack_trainer",
    "packing_stats",
    "prepare_loader",
    "scatter",
    "sum_loss",
    "token_logprobs",
    "vision_position_ids",
]
