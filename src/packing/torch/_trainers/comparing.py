"""`pack_trainer(compare=N)`: runs a step again, packed and untouched, and then undoes that.

The step first trains as any other does, and each micro-batch's inputs and state are recorded. Its
gradient waits on the CPU while the micro-batches are replayed three times.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from packing import PackingError
from packing.torch._batch.names import MEDIA_FIELDS
from packing.torch._model.checks.snapshot import Snapshot, foreign_hooks
from packing.torch._model.core.dropout import RandomState, devices_of, drawing_from, random_state
from packing.torch._model.core.state import unpacked
from packing.torch._step.measuring import Measured, local, measuring, with_more_padding
from packing.torch._trainers.backend import TrainerBackend
from packing.torch._trainers.calls import Conditions, answering
from packing.torch._trainers.kinds import has_gradient_hook, models_of, own_loss
from packing.torch._trainers.packer import Packer

if TYPE_CHECKING:
    from transformers import Trainer

Gradient = list[Tensor | None]  # by weight: this rank's part, on the CPU


@dataclass(kw_only=True)
class _Recorded:
    """A micro-batch. `step` is the user's `training_step` on it."""

    inputs: Any
    step: Callable[[], Any]
    conditions: Conditions
    state: Snapshot
    random: RandomState
    prepared: Any = None


class Comparison:
    def __init__(self, trainer: "Trainer", packer: Packer, steps: int) -> None:
        if steps and trainer.is_deepspeed_enabled:
            raise PackingError(
                "DeepSpeed steps the optimizer in the backward pass, so a step cannot run twice; "
                "compare under DDP or FSDP"
            )
        self._packer, self._steps = packer, steps
        self._run: object = None
        self._left, self._unlogged = 0, dict[str, float]()
        self._recorded: list[_Recorded] = []
        self._now: _Recorded | None = None  # the micro-batch that is running
        self._is_replaying = False

    @contextlib.contextmanager
    def recording(
        self, trainer: "Trainer", model: nn.Module, inputs: Any, step: Callable[[], Any]
    ) -> Iterator[None]:
        """Stands around a micro-batch."""
        if self._run is not trainer.state:
            self._run, self._left, self._recorded = trainer.state, self._steps, []
        if not self._left:
            yield
            return
        if any(map(has_gradient_hook, model.parameters())):
            raise PackingError(
                "a hook or the optimizer acts on each backward pass, so a step cannot run twice; "
                "leave out compare"
            )
        state, random = self._state(trainer)
        conditions = Conditions(model, trainer.args.device, watches=True)
        self._now = _Recorded(
            inputs=inputs, step=step, conditions=conditions, state=state, random=random
        )
        self._recorded.append(self._now)
        try:
            yield
        finally:
            self._now = None
        if trainer.accelerator.sync_gradients:
            self._compare(trainer, model)
            self._recorded, self._left = [], self._left - 1

    def prepared(self, trainer: "Trainer", prepare: Callable[[Any], Any], inputs: Any) -> Any:
        """`prepare(inputs)`, which may generate. A replay gets what it gave the first time."""
        now = self._now
        if now is None or inputs is not now.inputs:
            return prepare(inputs)
        if not self._is_replaying:
            now.prepared = prepare(inputs)
            now.state, now.random = self._state(trainer)
        return _cloned(now.prepared)

    def _state(self, trainer: "Trainer") -> tuple[Snapshot, RandomState]:
        modules = [each for model in models_of(trainer) for each in model.modules()]
        code = [*own_loss(trainer, self._packer.stock), *foreign_hooks(modules).values()]
        devices = devices_of(models_of(trainer)[0], trainer.args.device)
        return Snapshot(modules, [trainer, *code]), random_state(devices)

    def _compare(self, trainer: "Trainer", model: nn.Module) -> None:
        weights = [each for each in model.parameters() if each.requires_grad]
        trained, (after, random) = _gradient(weights), self._state(trainer)
        models = [model, *models_of(trainer)]
        self._is_replaying = True
        try:
            with drawing_from(random), self._packer.replaying(trainer):
                with unpacked(*models_of(trainer), *self._packer.helpers):
                    # This one goes first, so that the timed ones both find the caches warm.
                    with answering(dict.fromkeys(models), with_more_padding):
                        self._replay(trainer, model, packs=False)
                    reshaped = _gradient(weights)
                    theirs = self._replay(trainer, model, packs=False)
                sums = _squares(weights, trained, reshaped)
                ours = self._replay(trainer, model, packs=True)
        finally:
            self._is_replaying, self._now = False, None
            after.restore()
        if not Conditions(model, trainer.args.device, True).has_weights_of(
            self._recorded[0].conditions
        ):
            raise PackingError(
                "training_step changes the weights, so it cannot run twice; leave out compare"
            )
        for weight, each in zip(weights, trained, strict=True):
            if each is None or weight.grad is None:
                weight.grad = None if each is None else each.to(weight.device)
            else:
                local(weight.grad).copy_(each)
        self._report(trainer, self._packer.ranks.gather((theirs, ours, sums)))

    def _replay(self, trainer: "Trainer", model: nn.Module, packs: bool) -> Measured:
        recorded, state = self._recorded, trainer.accelerator.gradient_state
        backend = TrainerBackend(trainer, model, recorded[0].inputs, None)
        self._packer.upcoming = [each.inputs for each in recorded]
        model.zero_grad()
        with measuring(model, set(recorded[0].random)) as found:
            for each in recorded:
                self._now, is_last = each, each is recorded[-1]
                with contextlib.ExitStack() as stack:
                    with found.paused():
                        each.state.restore()
                        vars(trainer)["log"] = lambda *_, **__: None  # a loss may log by itself
                        stack.enter_context(each.conditions.again())
                        stack.enter_context(drawing_from(each.random))
                    state._set_sync_gradients(is_last)
                    stack.enter_context(contextlib.nullcontext() if is_last else backend.unsynced())
                    if packs:
                        stack.enter_context(self._packer.microbatch(trainer, model, each.inputs))
                    each.step()
        return found

    def _report(self, trainer: "Trainer", ranks: list[tuple[Measured, Measured, Tensor]]) -> None:
        """The slowest and the fullest rank decide."""
        *ways, sums = zip(*ranks, strict=True)
        theirs, ours = (max(each.seconds for each in way) for way in ways)
        peaks = [max(each.peak for each in way) for way in ways]
        size, gap, rounding = torch.stack(sums).sum(dim=0).sqrt().tolist()
        speed, memory = theirs / ours, max(peaks[1], 1) / max(peaks[0], 1)
        gap, rounding = (each / size if size else float(each > 0) for each in (gap, rounding))
        figures = {
            "speed": speed,
            "memory": memory,
            "gradient_difference": gap,
            "rounding": rounding,
        }
        self._unlogged = {f"packing/{name}": value for name, value in figures.items()}
        trainer.control.should_log = True
        if trainer.accelerator.is_main_process:
            print(
                f"packing, step {trainer.state.global_step + 1}: the update took {ours:.3g} s, and "
                f"{theirs:.3g} s untouched: {speed:.2f} times the speed, in {memory:.2f} times the "
                f"memory.\nIts gradient differs from the untouched one by {gap:.1e}. Another shape "
                f"of batch alone moves that one by {rounding:.1e}.",
                flush=True,
            )

    def metrics(self) -> dict[str, float]:
        found, self._unlogged = self._unlogged, {}
        return found


def _cloned(inputs: Any) -> Any:
    """A loss may change its inputs. Large tensors, such as pixels, are not copied."""
    other = copy.copy(inputs)
    for name in list(other) if hasattr(other, "keys") else ():
        if torch.is_tensor(other[name]) and other[name].ndim <= 2 and name not in MEDIA_FIELDS:
            other[name] = other[name].clone()
    return other


def _gradient(weights: list[nn.Parameter]) -> Gradient:
    return [None if x.grad is None else local(x.grad).to("cpu", copy=True) for x in weights]


def _squares(weights: list[nn.Parameter], *others: Gradient) -> Tensor:
    """Of the weights' gradient, and of its difference from each of the others."""
    sums = torch.zeros(1 + len(others), dtype=torch.float64, device="cpu")
    for weight, *parts in zip(weights, *others, strict=True):
        own = 0.0 if weight.grad is None else local(weight.grad).cpu().float()
        for at, each in enumerate([None, *parts]):
            sums[at] += torch.as_tensor(own if each is None else own - each).double().square().sum()
    return sums
