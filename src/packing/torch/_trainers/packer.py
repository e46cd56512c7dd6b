"""The adapter between `Trainer` and the step.

The trainer's loop runs as it always does. At a step's first micro-batch we look ahead at the
others, as far as their rows exist, and run them all. Each real loss is then served in its turn.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from packing import PackingError
from packing.torch._batch.moving import on_host
from packing.torch._batch.samples import predicting
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.checks.sampling import made_up_rows
from packing.torch._model.checks.trial import isolated
from packing.torch._model.core.inspection import is_causal, nested_models, outermost, pools
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.sharding import is_sharded
from packing.torch._model.core.state import Caller, find_packing, reading
from packing.torch._model.core.warning import Obstacle
from packing.torch._model.enabling import disable_packing, enable_packing
from packing.torch._step.backend import Backend, forget_passes
from packing.torch._step.rows import Unsupported
from packing.torch._step.run import Run
from packing.torch._step.traits import LossTraits
from packing.torch._trainers.backend import TrainerBackend, stock_step
from packing.torch._trainers.calls import with_own_tensors
from packing.torch._trainers.interception import Interception
from packing.torch._trainers.kinds import KINDS, helpers_of, models_of, stock_class
from packing.torch._trainers.obstacles import (
    ACTS_INSIDE,
    ASKS_FOR_MORE,
    OwnCode,
    model_obstacle,
    step_obstacle,
)
from packing.torch._trainers.stock import Generates, quiet
from packing.torch._trainers.telling import Teller

if TYPE_CHECKING:
    from transformers import Trainer


@dataclass(kw_only=True)
class Window:
    """The micro-batches that were planned together. `done` of them have had their turn."""

    size: int
    backend: Backend
    interception: Interception | None = None
    is_regrouped: bool = False
    done: int = 0


class Packer:
    """The state of one trainer, whose class was `original`.

    Attributes:
        own_code: what any rank's trainer has of a user's own code, as of this step.
        upcoming: the step's micro-batches that the trainer has yet to train on.
        largest: the most rows times width that the trainer has made in this call of `train`.
    """

    def __init__(self, trainer: "Trainer", capacity: int | None, shares: bool, check: bool) -> None:
        self.original = type(trainer)
        self.stock = stock_class(type(trainer))
        self.kind = KINDS[self.stock.__name__]
        accelerator = trainer.accelerator
        ranks = Ranks(accelerator.num_processes, accelerator.process_index, trainer.args.device)
        self.run = Run(ranks, capacity=capacity, check=check)
        self.teller = Teller(self.original.__name__)
        self.own_code = OwnCode.of(trainer, self.stock)
        self.upcoming: list[Any] = []
        self.largest = 0
        self.window: Window | None = None
        self.is_in_step = False
        self.is_in_loss = False
        self.helpers: list[nn.Module] = []
        self._shares = shares
        self._check = check
        self._obstacle: Obstacle | None = None
        self._state: object = None  # the trainer's, which is new in each call of `train`

    def enable(self, trainer: "Trainer") -> None:
        """Enables packing. Ranks try the models at their first call, when all have the weights."""
        self.model = outermost(trainer.model)
        self.helpers = helpers_of(trainer)
        is_alone = self.run.ranks.count == 1
        for model in models_of(trainer):
            self._enable(model, self._check and is_alone)
            if (packing := find_packing(model)) and self._check and not is_alone:
                packing.needs_trial = True
        for model in self.helpers:
            with self._leaving_alone(model):
                if not pools(inner := outermost(model)) and inner.get_output_embeddings() is None:
                    raise PackingError("whoever calls it may read its states at padding")
                self._enable(model, self._check)

    def _enable(self, model: nn.Module, check: bool) -> None:
        shares = self._shares and is_causal(nested_models(outermost(model))[-1])
        enable_packing(model, share_prefixes=shares, check=check)

    @contextlib.contextmanager
    def _leaving_alone(self, model: nn.Module) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # it may not even have token embeddings
            disable_packing(model)
            self.teller.left_alone(model, getattr(error, "reason", repr(error)))

    def models(self, trainer: "Trainer", model: nn.Module) -> list[nn.Module]:
        """Each model that the trainer holds, in all its wrappers. `model` is the policy."""
        return [model, *models_of(trainer)[1:], *self.helpers]

    def find_obstacle(self, trainer: "Trainer", model: nn.Module) -> Obstacle | None:
        """This rank's own reason not to regroup, if it has one."""
        return model_obstacle(trainer) or step_obstacle(trainer, self.stock, model)

    def _begin_step(self, trainer: "Trainer", model: nn.Module) -> None:
        """Looks anew each time, since a callback may add a hook or change the loss."""
        ranks = self.run.ranks
        auditor = self.run.auditor
        if outermost(trainer.model) is not self.model:
            self.enable(trainer)
        for helper in self.helpers:
            if (packing := find_packing(helper)) and packing.needs_trial:
                with self._leaving_alone(helper), isolated(helper):
                    helper(**made_up_rows(helper, ranks.device))
        auditor.after_a_pass = functools.partial(forget_passes, model)
        policy = models_of(trainer)[0]
        with ranks.guard():
            report = self.find_obstacle(trainer, model), OwnCode.of(trainer, self.stock)
            obstacles, own_codes = zip(*ranks.gather(report), strict=True)
            self.own_code = OwnCode.of_any(own_codes)
            self.run.begin_step(self.models(trainer, policy), has_readers=self.own_code.is_any)
            self._obstacle = next(filter(None, obstacles), None)
            if self.own_code.has_loss and auditor.acts_inside:
                self._obstacle = self._obstacle or ACTS_INSIDE
        self.tell(self._obstacle)

    def tell(self, obstacle: Obstacle | None) -> None:
        fault = self.run.auditor.fault
        self.teller.keeps_microbatches(fault or obstacle, is_packed=not fault)

    def end_step(self, trainer: "Trainer") -> None:
        """A step that was broken off keeps the gradients of the losses that ran."""
        window = self.window
        is_same_run = self._state is trainer.state
        has_unreduced = self.is_in_step and is_same_run and is_sharded(models_of(trainer)[0])
        self.run.auditor.can_differentiate = not has_unreduced
        self.window = None
        self.is_in_step = False
        if is_same_run and window and window.is_regrouped and window.interception:
            window.interception.finish(syncs=False)

    @contextlib.contextmanager
    def microbatch(self, trainer: "Trainer", model: nn.Module, inputs: Any) -> Iterator[None]:
        """Stands around the whole of `training_step`, with any code of the user's."""
        if self._state is not trainer.state:
            self._state = trainer.state
            self.window = None
            self.is_in_step = False
            self.largest = 0
            self.run.restart()
        is_next = bool(self.upcoming) and self.upcoming[0] is inputs
        self.upcoming = self.upcoming[1:] if is_next else []
        if not self.is_in_step:
            self._begin_step(trainer, model)
        self.is_in_step = True
        try:
            with self.run.tally.counting(models_of(trainer)[0]), self.as_audited(trainer, inputs):
                yield
        except BaseException:
            self.window = None
            self.is_in_step = False
            raise
        if trainer.accelerator.sync_gradients:
            self.run.end_step()
            self.is_in_step = False

    @contextlib.contextmanager
    def as_audited(self, trainer: "Trainer", inputs: Any) -> Iterator[None]:
        """Stands around the trainer's code, in which any call of a model may be a user's."""
        read = predicting(inputs) if isinstance(inputs, Mapping) else None
        models = self.models(trainer, models_of(trainer)[0])
        with (
            self.run.auditor.applied(models),
            self.called_by(models, is_known=False),
            reading(read),
        ):
            yield

    @contextlib.contextmanager
    def called_by(self, models: Sequence[nn.Module], *, is_known: bool) -> Iterator[None]:
        caller = Caller(
            is_known=is_known,
            on_padding=self.teller.computes_padding,
            reducing_flags=("fused_lm_head",),
            thread=threading.get_ident(),
        )
        with contextlib.ExitStack() as stack:
            for packing in filter(None, map(find_packing, models)):
                stack.enter_context(overriding(packing, caller=caller))
            yield

    def regroups(self, trainer: "Trainer") -> bool:
        if self.window:  # what was planned together must finish together
            return True
        is_on = all(map(find_packing, models_of(trainer))) and not self.run.auditor.fault
        return is_on and not self._obstacle and not self.run.regrouping.is_on

    def training_step(
        self, trainer: "Trainer", model: nn.Module, inputs: Any, count: Any
    ) -> Tensor:
        """In place of `Trainer.training_step`."""
        if self.window is None:
            backend = TrainerBackend(trainer, model, inputs, count)
            inputs = trainer._prepare_inputs(inputs)
            batches = [inputs, *self._look_ahead(trainer)]
            self.window = self.open(trainer, model, batches, count, backend)
        else:
            model.train()
            inputs = trainer._prepare_inputs(inputs)
        step = functools.partial(stock_step, trainer, model, inputs, count, trainer.compute_loss)
        syncs = trainer.accelerator.sync_gradients
        return self.take_turn(trainer, inputs, step, trainer.accelerator.backward, syncs=syncs)

    def take_turn(
        self,
        trainer: "Trainer",
        inputs: Any,
        step: Callable[[Callable[..., None]], Tensor],
        backward: Callable[..., None],
        *,
        syncs: bool,
    ) -> Tensor:
        """The window's next micro-batch. `step` computes its loss, and gives that to a function."""
        window = self.window
        assert window is not None
        interception = window.interception
        window.done += 1
        self.run.tally.is_listening = not window.is_regrouped
        if interception is not None and window.is_regrouped:
            with window.backend.unsynced(), interception.serving(window.done - 1):
                loss = step(lambda loss, **_: interception.backward(loss))
            if window.done == window.size:
                with self.run.ranks.guard():
                    has_missed = interception.finish(syncs=syncs)
                self.run.regrouping.note(has_failed=has_missed)
                self.tell(ASKS_FOR_MORE if has_missed else None)
        else:
            faults = interception.sharing_faults() if interception else contextlib.nullcontext()
            with self.as_audited(trainer, inputs), faults:
                loss = step(backward)
        if window.done == window.size:
            self.window = None
        return loss

    def open(
        self,
        trainer: "Trainer",
        model: nn.Module,
        batches: list[Any],
        count: Any,
        backend: TrainerBackend,
    ) -> Window:
        """Plans these micro-batches together, and runs their forward passes."""

        def loss(inputs: Any) -> Any:
            other = quiet(trainer, self.stock)
            with other.compute_loss_context_manager():
                found = other.compute_loss(model, copy.copy(inputs), num_items_in_batch=count)
            return found / backend.divisor

        # The trusted losses run on the CPU, where their metrics need not wait for the device.
        count, *batches = on_host([count, *batches])
        if self.own_code.has_loss:  # it may change its inputs in place
            batches = list(map(with_own_tensors, batches))
        traits = LossTraits(
            is_trusted=not self.own_code.has_loss,
            is_additive=self.kind.is_additive(trainer),
            in_pairs=self.kind.in_pairs,
            idle=self.kind.idle_rows(trainer, batches),
        )
        window = Window(size=len(batches), backend=backend)
        self.run.tally.is_listening = False
        with self.run.ranks.guard():
            try:
                losses = [functools.partial(loss, batch) for batch in batches]
                interception = self.intercept(trainer, model, losses, is_trusted=traits.is_trusted)
                self.largest = max(self.largest, interception.largest)
                step = interception.plan(self.largest, traits, backend)
                self.teller.advise_on_capacity(step.rows.plan)
                if interception.is_worth_it:
                    with self.called_by(self.models(trainer, model), is_known=True):
                        interception.forward()
                    window.is_regrouped = True
                window.interception = interception
            except Unsupported as error:
                self.tell(error.obstacle)
        self.tell(None)
        return window

    def intercept(
        self,
        trainer: "Trainer",
        model: nn.Module,
        losses: Sequence[Callable[[], Any]],
        *,
        is_trusted: bool,
        ranks: Ranks | None = None,
        has_one_pass: bool = False,
    ) -> Interception:
        return Interception(
            self.run,
            ranks or self.run.ranks,
            list(dict.fromkeys([model, *models_of(trainer)])),
            losses,
            self.kind.head,
            is_trusted=is_trusted,
            has_one_pass=has_one_pass,
        )

    def _look_ahead(self, trainer: "Trainer") -> Iterator[Any]:
        """The step's later micro-batches, up to the first for which a trainer must generate."""
        if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
            return
        other = quiet(trainer, self.stock, moves=False)
        with contextlib.suppress(Generates):
            for inputs in self.upcoming:
                if hasattr(other, "_step"):
                    other._step += 1
                yield other._prepare_inputs(inputs)
