"""`pack_trainer(compare=N)`: after a step has trained, runs its rows again in both ways.

The replays use a copy of the library's own loss, which changes nothing in the trainer. A loss of a
user's own never runs again, since it may keep state anywhere.
"""

import contextlib
import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from packing import PackingError
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.warning import warn
from packing.torch._step.comparing import compare, refuse_gradient_hooks
from packing.torch._trainers import passes
from packing.torch._trainers.backend import TrainerBackend
from packing.torch._trainers.calls import with_own_tensors
from packing.torch._trainers.kinds import library_class
from packing.torch._trainers.packer import Packer, Window
from packing.torch._trainers.stock import quiet

if TYPE_CHECKING:
    from transformers import Trainer


@dataclass(frozen=True, kw_only=True)
class _Microbatch:
    inputs: Any
    count: Any  # the trainer's `num_items_in_batch`
    window: Window | None  # those with the same one were planned together


class Comparer:
    """Records the micro-batches of a trainer's first `steps` steps that have a gradient."""

    def __init__(self, trainer: "Trainer", packer: Packer, steps: int) -> None:
        if steps and trainer.is_deepspeed_enabled:
            raise PackingError(
                "DeepSpeed steps the optimizer in the backward pass, so a step cannot run twice; "
                "compare under DDP or FSDP"
            )
        self._packer = packer
        self._steps = steps
        self._steps_left = 0
        self._state: object = None  # the trainer's, which is new in each call of `train`
        self._recorded: list[_Microbatch] = []
        self._is_first_call = False  # of `compute_loss`, in this micro-batch
        self._unlogged: dict[str, float] = {}

    def before_microbatch(self, trainer: "Trainer", model: nn.Module) -> None:
        if self._state is not trainer.state:
            self._state = trainer.state
            self._steps_left = self._steps
            self._recorded = []
        self._is_first_call = self._steps_left > 0
        if self._steps_left and not self._recorded:
            refuse_gradient_hooks(model, self._packer.run.ranks)

    def record(self, inputs: Any, count: Any) -> None:
        """Called with the arguments of `compute_loss`."""
        if self._is_first_call:
            self._is_first_call = False
            window = self._packer.window
            copied = with_own_tensors(inputs)
            self._recorded.append(_Microbatch(inputs=copied, count=count, window=window))

    def after_microbatch(self, trainer: "Trainer", model: nn.Module) -> None:
        self._is_first_call = False
        if not self._steps_left or not trainer.accelerator.sync_gradients:
            return
        try:
            self._compare(trainer, model)
        finally:
            self._recorded = []

    def _compare(self, trainer: "Trainer", model: nn.Module) -> None:
        packer = self._packer
        ranks = packer.run.ranks
        if ranks.any(not self._recorded):
            self._give_up("it does not call compute_loss")
            return
        # The replays must leave the run's counts, its pauses and its audits as they are.
        run = copy.copy(packer.run)
        run.restart()
        run.predicting = copy.copy(packer.run.predicting)
        try:
            with overriding(packer, run=run), overriding(run.auditor, is_due=False):
                comparison = compare(
                    packer.models(trainer, model),
                    ranks,
                    untouched=lambda: self._replay(trainer, model, packs=False),
                    packed=lambda: self._replay(trainer, model, packs=True),
                )
        except _StockLossFails as error:
            self._give_up(f"the stock loss does not run on its batches ({error.__cause__!r})")
            return
        if comparison is None:  # it waits for a step that has a gradient
            return
        self._steps_left -= 1
        self._unlogged = comparison.metrics()
        trainer.control.should_log = True
        if trainer.accelerator.is_main_process:
            loss = ", with the stock loss" if packer.own_code.has_users_loss else ""
            print(f"packing, step {trainer.state.global_step + 1}{loss}: {comparison}", flush=True)

    def _give_up(self, cause: str) -> None:
        self._steps_left = 0
        warn(
            f"the speed and the gradient of this trainer are not measured, because {cause}. "
            "Training goes on as it would have. To compare, time a run with and without packing."
        )

    def _replay(self, trainer: "Trainer", model: nn.Module, *, packs: bool) -> None:
        packer = self._packer
        recorded = self._recorded
        backend = _ReachingAll(trainer, model, recorded[0].inputs, recorded[0].count)
        for index, batch in enumerate(recorded):
            syncs = batch is recorded[-1]

            def step(backward: Callable[..., None], batch: _Microbatch = batch) -> Tensor:
                with backend.unsynced(), contextlib.ExitStack() as stack:
                    if packs:
                        stack.enter_context(packer.as_audited(trainer, batch.inputs))
                        stack.enter_context(passes.computing_loss(packer, trainer, model))
                    loss = _stock_loss(trainer, model, batch) / backend.divisor
                backward(loss)
                return loss

            def backward(loss: Tensor, syncs: bool = syncs) -> None:
                backend.backward(loss, syncs=syncs)

            if not (packs and batch.window and batch.window.is_regrouped):
                step(backward)
                continue
            if packer.window is None:
                inputs = [
                    later.inputs for later in recorded[index:] if later.window is batch.window
                ]
                packer.window = packer.open(trainer, model, inputs, batch.count, backend)
            packer.take_turn(trainer, batch.inputs, step, backward, syncs=syncs)

    def metrics(self) -> dict[str, float]:
        found = self._unlogged
        self._unlogged = {}
        return found


class _StockLossFails(Exception):
    """A trainer's batches may be meant for a loss of its own."""


def _stock_loss(trainer: "Trainer", model: nn.Module, batch: _Microbatch) -> Tensor:
    other = quiet(trainer, library_class(type(trainer)), moves=False)
    if callable(trainer.compute_loss_func):
        other.compute_loss_func = None
    try:
        with other.compute_loss_context_manager():
            inputs = with_own_tensors(batch.inputs)
            loss: Tensor = other.compute_loss(model, inputs, num_items_in_batch=batch.count)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _StockLossFails from error
    return loss


class _ReachingAll(TrainerBackend):
    """DDP waits for every weight's gradient, and the stock loss may not read all of them."""

    def backward(self, loss: Tensor, *, syncs: bool, weights: Collection[Tensor] = ()) -> None:
        trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        super().backward(loss, syncs=syncs, weights=trained if self._ddp else weights)
