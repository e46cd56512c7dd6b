"""The adapter between `Trainer` and the step.

The trainer's loop runs as it always does. At a step's first micro-batch we look ahead at the
others, as far as their rows exist, and run them all. Each real loss is then served in its turn.
"""

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from packing import PackingError
from packing.torch._batch.moving import on_host
from packing.torch._batch.samples import predicting
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.checks.trial import isolated
from packing.torch._model.core.inspection import is_causal, nested_models, outermost, pools
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.sharding import is_sharded
from packing.torch._model.core.state import find_packing, reading
from packing.torch._model.enabling import disable_packing, enable_packing
from packing.torch._step.heads import Call
from packing.torch._step.planning import Planner, StepPlan, call_tokens, cost_of
from packing.torch._step.rows import Unsupported
from packing.torch._step.tally import Tally
from packing.torch._step.verify import trial_rows
from packing.torch._trainers.backend import TrainerBackend, stock_step
from packing.torch._trainers.checks import Checks
from packing.torch._trainers.interception import Step
from packing.torch._trainers.kinds import (
    KINDS,
    helpers_of,
    model_obstacle,
    models_of,
    own_loss,
    step_obstacle,
    stock_class,
)
from packing.torch._trainers.stock import Generates, quiet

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
        self._run, self._obstacle, self.has_own_loss = _Run(), None, False
        self.window: _Window | None = None
        self._is_in_step = self.is_in_loss = False
        self._told: set[bool] = set()
        self._has_advised, self.helpers = False, list[nn.Module]()
        self.tally = Tally(self.ranks)

    def enable(self, trainer: "Trainer") -> None:
        """Enables packing. Ranks try the models at their first call, when all have the weights."""
        self.model, self.helpers = outermost(trainer.model), helpers_of(trainer)
        for model in models_of(trainer):
            self._enable(model, self.check and self.ranks.count == 1)
            if (packing := find_packing(model)) and self.check and self.ranks.count > 1:
                packing.needs_trial = True
        for model in self.helpers:
            with _leaving_alone(model):
                if not pools(inner := outermost(model)) and inner.get_output_embeddings() is None:
                    raise PackingError("whoever calls it may read its states at padding")
                self._enable(model, self.check)

    def _enable(self, model: nn.Module, check: bool) -> None:
        shares = self.shares and is_causal(nested_models(outermost(model))[-1])
        enable_packing(model, share_prefixes=shares, check=check)

    def find_obstacle(self, trainer: "Trainer", model: nn.Module) -> str | None:
        self.has_own_loss = bool(own_loss(trainer, self.stock))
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
        for helper in self.helpers:
            if (packing := find_packing(helper)) and packing.needs_trial:
                with _leaving_alone(helper), isolated(helper):
                    helper(**trial_rows(helper, self.ranks.device))
        with self.ranks.guard():
            causes = self.ranks.gather(self.find_obstacle(trainer, model))
            self.checks.check_models(models_of(trainer) + self.helpers, self.has_own_loss)
        self._obstacle = self.checks.fault or next(filter(None, causes), None)  # type: ignore[assignment]
        self._tell(self._obstacle)

    def end_step(self, trainer: "Trainer") -> None:
        """A step that was broken off keeps the gradients of the losses that ran."""
        window, self.window, self._is_in_step = self.window, None, False
        if self._run.state is trainer.state and window and window.is_regrouped and window.step:
            window.step.finish(syncs=False)

    @contextlib.contextmanager
    def microbatch(self, trainer: "Trainer", model: nn.Module, inputs: Any) -> Iterator[None]:
        """Stands around the whole of `training_step`, with any code of the user's."""
        if self._run.state is not trainer.state:
            self._run, self.window, self._is_in_step = _Run(state=trainer.state), None, False
            self.tally = Tally(self.ranks)
        is_next = bool(self.upcoming) and self.upcoming[0] is inputs
        self.upcoming = self.upcoming[1:] if is_next else []
        if not self._is_in_step:
            self._examine(trainer, model)
        self._is_in_step = True
        try:
            with self.tally.counting(models_of(trainer)[0]), self.as_checked(trainer, inputs):
                yield
        except BaseException:
            self.window, self._is_in_step = None, False
            raise
        if trainer.accelerator.sync_gradients:
            self.tally.end_step()
            self._is_in_step = False

    @contextlib.contextmanager
    def as_checked(self, trainer: "Trainer", inputs: Any) -> Iterator[None]:
        with self.checks.applied(models_of(trainer) + self.helpers, self.has_own_loss):  # noqa: SIM117
            with reading(predicting(inputs) if isinstance(inputs, Mapping) else None):
                yield

    @contextlib.contextmanager
    def replaying(self, trainer: "Trainer") -> Iterator[None]:
        """For a step that runs again, and must leave our counts as they are."""
        apart = overriding(self, tally=Tally(self.ranks), _run=copy.copy(self._run))
        with apart, contextlib.ExitStack() as stack:
            for packing in filter(None, map(find_packing, models_of(trainer) + self.helpers)):
                stack.callback(setattr, packing, "counts", packing.counts.copy())
            yield

    def regroups(self, trainer: "Trainer") -> bool:
        is_on = all(map(find_packing, models_of(trainer)))
        return bool(self.window) or (is_on and not self._obstacle and not self._run.obstacle)

    def training_step(
        self, trainer: "Trainer", model: nn.Module, inputs: Any, count: Any
    ) -> Tensor:
        """In place of `Trainer.training_step`."""
        window = self.window
        backend = window.backend if window else TrainerBackend(trainer, model, inputs, count)
        if window:
            model.train()
        inputs = trainer._prepare_inputs(inputs)
        self.tally.is_listening = False
        self.window = window = window or self._open(trainer, model, inputs, count, backend)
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
            with self.as_checked(trainer, inputs), faults:
                loss = run(trainer.accelerator.backward)
        self.window = window if window.done < window.size else None
        return loss

    def _open(
        self, trainer: "Trainer", model: nn.Module, inputs: Any, count: Any, backend: TrainerBackend
    ) -> _Window:
        """Plans this micro-batch with those that follow, and runs their forward passes."""

        def loss(inputs: Any, count: Any) -> Any:
            other = quiet(trainer, self.stock)
            with other.compute_loss_context_manager():
                found = other.compute_loss(model, copy.copy(inputs), num_items_in_batch=count)
            return found / backend.divisor

        # The trusted losses run on the CPU, where their metrics need not wait for the device.
        count, *batches = on_host([count, inputs, *self._look_ahead(trainer)])
        window = _Window(size=len(batches), backend=backend)
        is_known = not (self.has_own_loss or self._run.has_mispredicted)
        try:
            with self.ranks.guard():
                losses = [functools.partial(loss, each, count) for each in batches]
                window.step = step = self.new_step(trainer, model, losses, not self.has_own_loss)
                if step.trained is None:
                    raise Unsupported("its loss calls the model with no gradient")
                planner = dataclasses.replace(
                    self.new_planner(trainer, step.calls(step.trained.number), in_training=True),
                    trains=True,
                    is_collective=backend.is_collective,
                    in_pairs=self.kind.in_pairs,
                    is_additive=is_known and self.kind.is_additive(trainer),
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
        by_row = (each["advantages"].reshape(len(each["advantages"]), -1) for each in batches)
        return [(~each.any(dim=1)).tolist() for each in by_row]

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
        other = quiet(trainer, self.stock, moves=False)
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

    def new_step(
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

    def new_planner(self, trainer: "Trainer", calls: list[Call], in_training: bool) -> Planner:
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
            call_tokens=call_tokens(self.model.config, self.ranks.device),
        )


@contextlib.contextmanager
def _leaving_alone(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it may not even have token embeddings
        disable_packing(model)
        name, cause = type(outermost(model)).__name__, str(error).rpartition("; to batch")[0]
        warnings.warn(f"the trainer's {name} is left as it is: {cause or error}", stacklevel=2)
