"""The adapter between `Trainer` and the step.

The trainer's loop runs as it always does. At a step's first micro-batch we look ahead at the
others, as far as their rows exist, and run them all. Each real loss is then served in its turn.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from packing import PackingError
from packing.torch._batch.samples import predicting
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.enabling import disable_packing, enable_packing
from packing.torch._model.inspection import is_causal, nested_models, outermost
from packing.torch._model.outer import pools
from packing.torch._model.sharding import is_sharded
from packing.torch._model.state import find_packing, reading, switched_off
from packing.torch._model.trial import isolated
from packing.torch._step.backend import find_ddp
from packing.torch._step.calls import answering
from packing.torch._step.heads import Call, CausalHead
from packing.torch._step.planning import Planner, StepPlan, cost_of
from packing.torch._step.rows import Unsupported
from packing.torch._step.step import Step
from packing.torch._step.tally import Tally
from packing.torch._step.verify import trial_rows
from packing.torch._trainers.backend import TrainerBackend, stock_step
from packing.torch._trainers.checks import Checks
from packing.torch._trainers.fused_head import FusedHead
from packing.torch._trainers.kinds import (
    KINDS,
    LOG_PROBS,
    helpers_of,
    model_obstacle,
    models_of,
    own_loss,
    step_obstacle,
    stock_class,
)
from packing.torch._trainers.stock import Generates, own_code, quiet

if TYPE_CHECKING:
    from transformers import Trainer


@dataclasses.dataclass(kw_only=True)
class _Run:
    """What is learnt in one call of `train`, whose state is `state`."""

    state: object = None
    largest: int = 0  # the most rows times width that the trainer has made
    obstacle: str | None = None  # why its steps are not regrouped, from running one
    has_mispredicted: bool = False


@dataclasses.dataclass(kw_only=True)
class _Window:
    """The micro-batches that were planned together. `done` of them have had their turn."""

    size: int
    backend: TrainerBackend
    step: Step | None = None
    is_regrouped: bool = False
    done: int = 0


class Packer:
    """The state of one trainer, whose class was `original`.

    Attributes:
        upcoming: the step's micro-batches that the trainer has yet to train on.
    """

    def __init__(self, trainer: "Trainer", capacity: int | None, shares: bool, check: bool) -> None:
        self.original, self.stock = type(trainer), stock_class(type(trainer))
        self.kind = KINDS[self.stock.__name__]
        self.capacity, self.shares, self.check = capacity, shares, check
        accelerator = trainer.accelerator
        self.ranks = Ranks(
            accelerator.num_processes, accelerator.process_index, trainer.args.device
        )
        self.checks = Checks(self.ranks, check)
        self.upcoming: list[Any] = []
        self._run, self._obstacle, self._has_own_loss = _Run(), None, False
        self._window: _Window | None = None
        self._is_in_step = self._is_in_loss = False
        self._told: set[bool] = set()
        self._has_advised, self._helpers = False, list[nn.Module]()
        self.tally = Tally(self.ranks)

    def enable(self, trainer: "Trainer") -> None:
        """Enables packing. Ranks try the models at their first call, when all have the weights."""
        self.model = outermost(trainer.model)
        for model in models_of(trainer):
            shares = self.shares and is_causal(nested_models(outermost(model))[-1])
            enable_packing(model, share_prefixes=shares, check=self.check and self.ranks.count == 1)
            if (packing := find_packing(model)) and self.check and self.ranks.count > 1:
                packing.needs_trial = True
        self._helpers = helpers_of(trainer)
        for model in self._helpers:
            with self._leaving_alone(model):
                shares = self.shares and is_causal(nested_models(outermost(model))[-1])
                enable_packing(model, share_prefixes=shares, check=self.check)

    @contextlib.contextmanager
    def _leaving_alone(self, model: nn.Module) -> Iterator[None]:
        try:
            yield
        except (PackingError, NotImplementedError) as error:  # it may have no token embeddings
            disable_packing(model)
            name, cause = type(outermost(model)).__name__, str(error).rpartition("; to batch")[0]
            warnings.warn(f"the trainer's {name} is left as it is: {cause or error}", stacklevel=2)

    def find_obstacle(self, trainer: "Trainer", model: nn.Module) -> str | None:
        self._has_own_loss = bool(own_loss(trainer, self.stock))
        cause = model_obstacle(trainer) or step_obstacle(trainer, self.stock, model)
        self._tell(cause)
        return cause

    def _tell(self, cause: object) -> None:
        is_packed = not self.checks.fault
        if cause and is_packed not in self._told:
            self._told.add(is_packed)
            how = "packed inside the model" if is_packed else "with packing off"
            warnings.warn(
                f"{self.original.__name__} keeps its own micro-batches, {how}, because {cause}. "
                "That is slower than regrouping them",
                stacklevel=2,
            )

    def _examine(self, trainer: "Trainer", model: nn.Module) -> None:
        """Before each step, since a callback may add a hook or change the loss at any time."""
        if outermost(trainer.model) is not self.model:
            self.enable(trainer)
        self.checks.engine = model
        for helper in self._helpers:
            if (packing := find_packing(helper)) and packing.needs_trial:
                with self._leaving_alone(helper), isolated(helper):
                    helper(**trial_rows(helper, self.ranks.device))
        with self.ranks.guard():
            causes = self.ranks.gather(self.find_obstacle(trainer, model))
            self.checks.check_models(models_of(trainer) + self._helpers, self._has_own_loss)
        self._obstacle = self.checks.fault or next(filter(None, causes), None)  # type: ignore[assignment]
        self._tell(self._obstacle)

    def end_step(self, trainer: "Trainer") -> None:
        """A step that was broken off keeps the gradients of the losses that ran."""
        window, self._window, self._is_in_step = self._window, None, False
        if self._run.state is trainer.state and window and window.is_regrouped and window.step:
            window.step.finish(syncs=False)

    @contextlib.contextmanager
    def microbatch(self, trainer: "Trainer", model: nn.Module, inputs: Any) -> Iterator[None]:
        """Stands around the whole of `training_step`, with any code of the user's."""
        if self._run.state is not trainer.state:
            self._run, self._window, self._is_in_step = _Run(state=trainer.state), None, False
            self.tally = Tally(self.ranks)
        is_next = bool(self.upcoming) and self.upcoming[0] is inputs
        self.upcoming = self.upcoming[1:] if is_next else []
        if not self._is_in_step:
            self._examine(trainer, model)
        self._is_in_step = True
        try:
            with self.tally.counting(models_of(trainer)[0]), self._as_checked(trainer, inputs):
                yield
        except BaseException:
            self._window, self._is_in_step = None, False
            raise
        if trainer.accelerator.sync_gradients:
            self.tally.end_step()
            self._is_in_step = False

    @contextlib.contextmanager
    def _as_checked(self, trainer: "Trainer", inputs: Any) -> Iterator[None]:
        with self.checks.applied(models_of(trainer) + self._helpers, self._has_own_loss):  # noqa: SIM117
            with reading(predicting(inputs) if isinstance(inputs, Mapping) else None):
                yield

    def regroups(self, trainer: "Trainer") -> bool:
        is_on = all(map(find_packing, models_of(trainer)))
        return bool(self._window) or (is_on and not self._obstacle and not self._run.obstacle)

    def training_step(
        self, trainer: "Trainer", model: nn.Module, inputs: Any, count: Any
    ) -> Tensor:
        """In place of `Trainer.training_step`."""
        window = self._window
        backend = window.backend if window else TrainerBackend(trainer, model, inputs, count)
        if window:
            model.train()
        inputs = trainer._prepare_inputs(inputs)
        self.tally.is_listening = False
        self._window = window = window or self._open(trainer, model, inputs, count, backend)
        self.tally.is_listening = not window.is_regrouped
        step, at, window.done = window.step, window.done, window.done + 1
        run = functools.partial(stock_step, trainer, model, inputs, count, trainer.compute_loss)
        if step is not None and window.is_regrouped:
            with backend.unsynced(), step.serving(at):
                loss = run(lambda loss, **_: step.backward(loss))
            if window.done == window.size:
                self._finish(step, trainer.accelerator.sync_gradients)
        else:
            faults = step.sharing_faults() if step else contextlib.nullcontext()
            with self._as_checked(trainer, inputs), faults:
                loss = run(trainer.accelerator.backward)
        self._window = window if window.done < window.size else None
        return loss

    def _open(
        self, trainer: "Trainer", model: nn.Module, inputs: Any, count: Any, backend: TrainerBackend
    ) -> _Window:
        """Plans this micro-batch with those that follow, and runs their forward passes."""

        def loss(inputs: Any) -> Any:
            other = quiet(trainer, self.stock)
            with other.compute_loss_context_manager():
                found = other.compute_loss(model, copy.copy(inputs), num_items_in_batch=count)
            return found / backend.divisor

        batches = [inputs, *self._look_ahead(trainer)]
        window, run = _Window(size=len(batches), backend=backend), self._run
        is_known = not (self._has_own_loss or run.has_mispredicted)
        try:
            with self.ranks.guard():
                losses = [functools.partial(loss, each) for each in batches]
                window.step = step = self._step(trainer, model, losses, not self._has_own_loss)
                if step.trained is None:
                    raise Unsupported("its loss calls the model with no gradient")
                calls = step.calls(step.trained.number)
                planner = self._planner(trainer, calls, in_training=True)
                is_additive = is_known and self.kind.is_additive(trainer)
                planner = dataclasses.replace(
                    planner, in_pairs=self.kind.in_pairs, is_additive=is_additive
                )
                planner = dataclasses.replace(
                    planner, trains=True, is_collective=backend.is_collective
                )
                is_worth_it = step.plan(planner, self._idle(trainer, batches))
                self._advise(step.passes[step.trained.number].plan)
                if is_worth_it:
                    self.checks.check_step(models_of(trainer)[0], step)
                    step.forward(backend)
                    self.tally.add(step.passes[step.trained.number].rows)
                    window.is_regrouped = True
        except Unsupported as cause:
            window.step = None
            self._tell(cause)
        return window

    def _idle(self, trainer: "Trainer", batches: list[Any]) -> list[list[bool]]:
        if not self.kind.follows_advantages(trainer):
            return []
        found = [each["advantages"].reshape(len(each["advantages"]), -1).any(1) for each in batches]
        return [each.tolist() for each in (~torch.cat(found)).cpu().split(list(map(len, found)))]  # type: ignore[no-untyped-call]

    def _advise(self, plan: StepPlan) -> None:
        if not self._has_advised and (capacity := plan.better_capacity()):
            self._has_advised = True
            warnings.warn(
                f"under a cap of {plan.capacity:,} tokens, shared prefixes are computed many "
                f"times; pack_trainer(trainer, capacity={capacity}) avoids that, if memory allows",
                stacklevel=2,
            )

    def _look_ahead(self, trainer: "Trainer") -> Iterator[Any]:
        """The step's later micro-batches, up to the first for which a trainer must generate."""
        if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
            return
        other = quiet(trainer, self.stock)
        with contextlib.suppress(Generates):
            for inputs in self.upcoming:
                if hasattr(other, "_step"):
                    other._step += 1
                yield other._prepare_inputs(inputs)

    def _finish(self, step: Step, syncs: bool) -> None:
        with self.ranks.guard():
            step.finish(syncs)
        self._run.has_mispredicted |= step.has_mispredicted
        if step.has_missed:
            self._run.obstacle = "its loss asks the model for more than the stock loss does"
            self._tell(self._run.obstacle)

    def _step(
        self,
        trainer: "Trainer",
        model: nn.Module,
        losses: list[Any],
        is_trusted: bool,
        is_one_pass: bool = False,
    ) -> Step:
        models = list(dict.fromkeys([model, *models_of(trainer)]))
        head, ranks = self.kind.head, self.ranks
        return Step(models, losses, head, ranks, is_trusted=is_trusted, is_one_pass=is_one_pass)

    def _planner(self, trainer: "Trainer", calls: list[Call], in_training: bool) -> Planner:
        shapes = [getattr(call.get("input_ids"), "shape", (0, 0)) for call in calls]
        largest = max(self._run.largest, *(shape[0] * shape[-1] for shape in shapes))
        self._run.largest = largest if in_training else self._run.largest
        packings = map(find_packing, models_of(trainer))
        return Planner(
            capacity=self.capacity,
            largest=largest,
            is_multimodal=self.model.config.get_text_config() is not self.model.config,
            is_collective=is_sharded(self.model),
            shares=all(each and each.share_prefixes for each in packings),
            cost=cost_of(self.model.config),
        )

    @contextlib.contextmanager
    def computing_loss(self, trainer: "Trainer", model: nn.Module) -> Iterator[None]:
        """On a CPU, TRL's head scores all positions, so any call gets only its targets scored."""

        def answer(module: nn.Module, /, *args: Any, **call: Any) -> Any:
            is_fused = call.get("fused_lm_head") and call.get("return_dict") is not False
            if (
                is_fused
                and not args
                and find_packing(module)
                and not self.checks.has_new_hook(module)
            ):
                head, inner = FusedHead(module), getattr(find_ddp(module), "module", module)
                with contextlib.suppress(Unsupported):
                    if not head.routes(call) and not self.checks.head_fault(inner, head, call):
                        return head.answer(call, head.alone(call))
            return module(*args, **call)

        was_in_loss, self._is_in_loss = self._is_in_loss, torch.is_grad_enabled()
        is_served = self._window is not None and self._window.is_regrouped
        helps = self._is_in_loss and not is_served and self.ranks.device.type == "cpu"
        helps = helps and not is_sharded(model) and not model_obstacle(trainer)
        try:
            with answering({model, *models_of(trainer)} if helps else (), answer):
                yield
        finally:
            self._is_in_loss = was_in_loss

    def scoring(
        self, trainer: "Trainer", model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        """Stands around a pass for old or reference log-probabilities."""
        if torch.is_grad_enabled() or self._is_in_loss or self._window is not None:
            return contextlib.nullcontext()
        method = getattr(quiet(trainer, self.stock), LOG_PROBS)
        try:
            given = inspect.signature(method).bind(model, *args, **kwargs).arguments
        except TypeError:  # a subclass has other arguments
            return contextlib.nullcontext()
        # Without a batch size, this is a loss being evaluated, which fits the trainer's own cap.
        if not (given.get("batch_size") or self.capacity):
            return contextlib.nullcontext()
        is_trusted = not own_code(trainer, self.stock, LOG_PROBS)
        return self._inferring(trainer, model, lambda: method(**given), is_trusted, True)

    @contextlib.contextmanager
    def evaluating(
        self, trainer: "Trainer", model: nn.Module, inputs: Any, is_loss_only: bool
    ) -> Iterator[None]:
        """Stands around `prediction_step`."""
        self._has_own_loss, models = bool(own_loss(trainer, self.stock)), models_of(trainer)
        if self.ranks.count == 1 and self._has_own_loss:
            self.checks.check_models(models + self._helpers, self._has_own_loss)
        is_online = hasattr(trainer, LOG_PROBS)
        is_padded = isinstance(inputs, Mapping) and inputs.get("attention_mask") is not None
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._as_checked(trainer, inputs))
            if is_padded and not (is_loss_only or is_online or pools(self.model)):
                # Whoever gets the logits may read those at padding.
                stack.enter_context(switched_off(*filter(None, map(find_packing, models))))
            elif self.capacity and not is_online and self.kind.head is not CausalHead:
                other = quiet(trainer, self.stock)

                def loss() -> Any:
                    return other.compute_loss(model, other._prepare_inputs(inputs))

                if not step_obstacle(trainer, self.stock, model):
                    stack.enter_context(
                        self._inferring(trainer, model, loss, not self._has_own_loss)
                    )
            yield

    def _inferring(
        self,
        trainer: "Trainer",
        model: nn.Module,
        function: Callable[[], Any],
        is_trusted: bool,
        is_one_pass: bool = False,
    ) -> contextlib.AbstractContextManager[None]:
        """Runs the calls that `function` makes without gradients, and then serves them."""
        if all(map(find_packing, models_of(trainer))) and not model_obstacle(trainer):
            with contextlib.suppress(Unsupported), self.ranks.guard(), torch.no_grad():
                step = self._step(trainer, model, [function], is_trusted, is_one_pass)
                in_training = is_one_pass and models_of(trainer)[0].training
                if step.plan(self._planner(trainer, step.calls(0), in_training)):
                    step.forward()
                    return step.serving(0)
        return contextlib.nullcontext()
