"""`Trainer`'s backward pass, for any back end that Accelerate has.

`Trainer.training_step` scales the loss and passes options to the back end, in ways that change
between releases. We do not copy that logic. We run the method once on a loss of 1, and note what
comes out.
"""

import contextlib
import copy
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from packing.torch._model.core.sharding import find_ddp, is_sharded
from packing.torch._step.backend import reaching, synchronising
from packing.torch._trainers.stock import Overlay

if TYPE_CHECKING:
    from transformers import Trainer


def stock_step(
    trainer: "Trainer",
    model: nn.Module,
    inputs: Any,
    count: Any,
    loss: Callable[..., Any],
    backward: Callable[..., None],
) -> Tensor:
    """`Trainer.training_step` on prepared inputs, with another loss and backward pass."""
    from transformers import Trainer

    other: Any = copy.copy(trainer)
    other._prepare_inputs = lambda inputs: inputs
    other.compute_loss = loss
    other.accelerator = Overlay(trainer.accelerator, backward=backward)
    return Trainer.training_step(other, model, inputs, count)


def _defers_by_itself(trainer: "Trainer") -> bool:
    """From transformers 5.24, `Trainer` has its own `no_sync` for a model sharded as it loaded."""
    is_offered = hasattr(trainer, "_defer_fsdp_gradient_reduction")
    return is_offered and trainer.is_distributed_loading_by_transformers


class TrainerBackend:
    """Making one puts the model and the optimizer in training mode.

    Attributes:
        divisor: what `Trainer` divides this step's losses by.
    """

    def __init__(self, trainer: "Trainer", model: nn.Module, inputs: Any, count: Any) -> None:
        self._trainer = trainer
        self._model = model
        self._ddp = find_ddp(model)
        self._is_sharded = is_sharded(model)
        self._options = dict[str, Any]()
        self.is_collective = self._is_sharded or trainer.is_deepspeed_enabled
        self.steps_in_backward = trainer.is_deepspeed_enabled
        self.holds_graphs = not getattr(trainer.args, "activation_offloading", False)
        one = torch.ones((), dtype=torch.float64, device="cpu")
        scale = stock_step(trainer, model, inputs, count, lambda *_, **__: one, self._note_options)
        self.divisor = round(1 / scale.item(), 6)

    def _note_options(self, _: Tensor, **options: Any) -> None:
        self._options = options

    def unsynced(self) -> contextlib.AbstractContextManager[object]:
        trainer = self._trainer
        accelerator = self._trainer.accelerator
        # FSDP keeps whole gradients until it reduces them, so it waits only if it would have.
        is_single = self._is_sharded and trainer.args.gradient_accumulation_steps == 1
        syncs_each_batch = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        found: contextlib.AbstractContextManager[object]
        if self._ddp is not None:
            found = self._ddp.no_sync()
        elif is_single or syncs_each_batch or trainer.is_deepspeed_enabled:
            found = contextlib.nullcontext()
        elif self._is_sharded and _defers_by_itself(trainer):
            found = trainer._defer_fsdp_gradient_reduction()
        else:
            found = accelerator.no_sync(self._model)
        return found

    def backward(self, loss: Tensor, *, syncs: bool, weights: Collection[Tensor] = ()) -> None:
        accelerator = self._trainer.accelerator
        ddp = self._ddp
        with contextlib.ExitStack() as stack:
            if syncs and not self._is_sharded:
                loss = reaching(loss, weights)
            # A static graph counts each weight's gradients between two reductions.
            if ddp is not None and (syncs or ddp.static_graph):
                loss = synchronising(ddp, loss)
            elif not syncs:
                stack.enter_context(self.unsynced())
            # DeepSpeed steps the optimizer in a backward pass that has this flag.
            set_flag = accelerator.gradient_state._set_sync_gradients
            stack.callback(set_flag, accelerator.sync_gradients)
            set_flag(syncs)
            accelerator.backward(loss, **self._options)
