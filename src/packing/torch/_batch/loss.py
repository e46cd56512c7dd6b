"""Loss scaling, so that the gradient does not depend on how a step is split.

Packed micro-batches hold different numbers of tokens, so a mean of their means would weigh tokens
unequally. Instead each one adds its losses up, and all are scaled by one factor for the whole step.
"""

from collections.abc import Mapping
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from packing import PackingError

By = Literal["token", "sample"]


class Totals(Protocol):
    @property
    def ranks(self) -> int: ...
    @property
    def total_loss_samples(self) -> int: ...
    @property
    def total_loss_tokens(self) -> int | None: ...


def check_by(by: str) -> None:
    if by not in ("token", "sample"):
        raise PackingError(f"by is {by!r}; choose from 'token', 'sample'")


def loss_scale(plan: Totals, by: By = "token") -> float:
    """What to multiply each micro-batch's `sum_loss` by, for a `Schedule` or a `Share`.

    The accumulated gradient is then that of the mean over the whole step's loss tokens, or over its
    samples that have any. It assumes that the ranks' gradients are averaged, as DDP and FSDP do.
    """
    check_by(by)
    total = plan.total_loss_samples if by == "sample" else plan.total_loss_tokens
    if total is None:
        raise PackingError(
            f"scaling by {by} needs loss_tokens, one count per sample, when the plan is made; "
            "lengths do not tell which tokens are masked"
        )
    return plan.ranks / max(total, 1)


def sum_loss(losses: Tensor, mask: Tensor, batch: Mapping[str, Any], by: By = "token") -> Tensor:
    """Add up one row's per-token `losses` where `mask` is set: all of them, or each sample's mean.

    >>> from packing.torch import PackedCollator
    >>> batch = PackedCollator()([[1], [2, 3]])
    >>> losses = torch.tensor([[4.0, 1, 1]])
    >>> [sum_loss(losses, losses > 0, batch, by).item() for by in ("token", "sample")]
    [6.0, 5.0]
    """
    check_by(by)
    sequences = batch["seq_idx"].reshape(-1).to(losses.device)
    if not losses.numel() == mask.numel() == len(sequences):
        raise PackingError(
            f"sum_loss got {losses.numel()} losses and a mask of {mask.numel()} for a row of "
            f"{len(sequences)} tokens; give one per token, and pad shifted values with one in front"
        )
    counted = mask.reshape(-1).to(losses.device) != 0
    # Not a product: what is masked out may be NaN. Half precision is too coarse for a long sum.
    losses = (
        losses.reshape(-1).where(counted, 0).to(torch.promote_types(losses.dtype, torch.float32))
    )
    if by == "sample":
        counts = losses.new_zeros(len(batch["seq_lengths"]) + 1)  # one more for tail padding
        counts.index_add_(0, sequences, counted.to(losses.dtype))
        losses = losses / counts[sequences].clamp(min=1)
    return losses.sum()
