"""What is known of verl's own losses before they run. Of any other loss, nothing is.

Knowing a loss saves work. The head can skip the tokens that it does not read, a slot's backward
pass can follow its forward pass, and rows with no advantage need no backward pass at all.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from verl.trainer.ppo import core_algos
from verl.workers.utils.losses import ppo_loss, sft_loss
from verl.workers.utils.padding import no_padding_2_padding

from packing.torch._step.heads import Call

# Of the others, `clip_cov` and `kl_cov` rank a micro-batch's tokens, and `bypass_mode` may
# normalise over all ranks. `dro` has a gradient where the advantage is zero.
_BY_ADVANTAGE = ("vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "geo_mean", "cispo")
_ADDITIVE = (*_BY_ADVANTAGE, "dro")


class KnownLoss:
    """The facts about one loss function.

    Attributes:
        is_additive: a row's gradient needs no other row's outputs, and the loss may run early.
        reads: gives the indices of a micro-batch's tokens whose outputs the loss reads.
    """

    def __init__(self, loss: Callable[..., Any] | None) -> None:
        function = None
        config = None
        if type(loss) is functools.partial:
            function = loss.func
            config = loss.keywords.get("config")
        self.is_additive = function is sft_loss
        self._follows_advantages = False
        self.reads: Callable[[Call], Tensor] | None = _labelled if function is sft_loss else None
        if function is ppo_loss and config is not None:
            mode = config.policy_loss.get("loss_mode", "vanilla")
            is_stock = core_algos.get_policy_loss_fn(mode).__module__ == core_algos.__name__
            self.is_additive = is_stock and mode in _ADDITIVE
            self.reads = _responses
            has_more = config.use_kl_loss or config.entropy_coeff
            self._follows_advantages = is_stock and mode in _BY_ADVANTAGE and not has_more

    def idle(self, call: Call) -> list[bool]:
        """By row, whether it is expected to have no gradient."""
        if not self._follows_advantages:
            return []
        advantages = call["advantages"]
        advantages = advantages.to_padded_tensor(0) if advantages.is_nested else advantages
        return list((advantages == 0).all(dim=1).tolist())


def _labelled(call: Call) -> Tensor:
    mask: Tensor = call["loss_mask"].values()
    return mask.roll(-1).nonzero()[:, 0]


def _responses(call: Call) -> Tensor:
    numbers: Tensor = no_padding_2_padding(torch.arange(len(call["input_ids"].values())) + 1, call)
    return numbers[numbers > 0] - 1
