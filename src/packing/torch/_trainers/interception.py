"""Predict, then serve: how a step gets between a trainer's loss and its model.

`Trainer` has no list of a step's calls. Each loss makes its own, one micro-batch at a time. So:

1. Trusted copies of the losses run first, with no model behind them, and show each call.
2. The calls of each pass, such as the policy's and the reference's, become one `Step`.
3. Each real loss then runs once, in order. A call that matches a predicted one gets its values, and
   any other simply runs.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from packing import PackingError
from packing.torch._batch.moving import HOST
from packing.torch._batch.samples import has_equal_rows
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.checks.conditions import Conditions, Scrutiny
from packing.torch._model.checks.hooks import HookEffects, watching_hooks
from packing.torch._model.core.answering import answering
from packing.torch._model.core.dropout import (
    RandomState,
    devices_of,
    drops,
    has_drawn,
    load_random_state,
    random_state,
)
from packing.torch._model.core.sharding import is_sharded
from packing.torch._step.backend import Backend
from packing.torch._step.gradients import WAY_OUT
from packing.torch._step.heads import Call, Head, Values
from packing.torch._step.predicting import ByMicrobatch
from packing.torch._step.rows import Unsupported, known_arguments
from packing.torch._step.run import Run
from packing.torch._step.step import Step
from packing.torch._step.traits import LossTraits
from packing.torch._trainers.calls import LossOnly, NotedCall
from packing.torch._trainers.obstacles import ACTS_INSIDE


@dataclass(kw_only=True, eq=False)
class Prediction:
    """A call that a loss is expected to make."""

    module: nn.Module
    call: NotedCall
    pass_number: int  # the policy's calls are one pass, and the reference's another
    index: int  # among the calls of that pass
    is_served: bool = False


class Interception:
    """Some micro-batches of one optimizer step, or of a pass without gradients.

    Every rank of `ranks` makes one. `Unsupported` raises on all of them or on none.

    Args:
        models: every module that a loss may call. The first is the policy, in all its wrappers.
        losses: a trusted copy of each micro-batch's loss. It may run early, and often.
        is_trusted: the real losses are the same code as those.
        has_one_pass: all calls are parts of one pass. Otherwise each loss makes one call of each.
    """

    def __init__(
        self,
        run: Run,
        ranks: Ranks,
        models: Sequence[nn.Module],
        losses: Sequence[Callable[[], Any]],
        head: type[Head],
        *,
        is_trusted: bool,
        has_one_pass: bool = False,
    ) -> None:
        self._run = run
        self._ranks = ranks
        self._models = models
        self._losses = losses
        self._head = functools.cache(head)
        self._is_trusted = is_trusted
        self._has_one_pass = has_one_pass
        self._is_sharded = is_sharded(models[0])
        self._steps: list[Step] = []  # by pass
        self._conditions: dict[int, Conditions] = {}  # by pass
        self._backend: Backend | None = None
        self._random_state: RandomState | None = None  # after our forward passes
        self._reads_of_more = 0  # served calls whose loss then asked for logits
        self._has_trained = False  # in this micro-batch
        self._predictions: list[list[Prediction]] = []  # by micro-batch
        cause = None
        try:
            self._predictions = [self._predict(index) for index in range(len(losses))]
        except Exception as error:
            cause = f"the stock loss does not run on its batches ({error!r})"
        forms = set(map(_passes_of, self._predictions))
        causes, all_forms, counts = zip(*ranks.gather((cause, forms, len(losses))), strict=True)
        self._is_level = len(set(counts)) == 1  # all ranks have as many micro-batches
        if len(set().union(*all_forms)) > 1 or () in forms:
            causes += ("its micro-batches call the model in different ways",)
        if cause := next(filter(None, causes), None):
            raise Unsupported(cause)

    def _predict(self, index: int) -> list[Prediction]:
        found: list[Prediction] = []

        def note(module: nn.Module, /, **call: Any) -> Any:
            number = 0 if self._has_one_pass else len(found)
            if number not in self._conditions:  # trusted code gives all micro-batches the same
                self._conditions[number] = Conditions(module, self._ranks.device, Scrutiny.MODES)
            # A loss of a user's own may take its own fields out of the batch first.
            noted = NotedCall(call if self._is_trusted else known_arguments(call))
            place = len(found) if self._has_one_pass else index
            found.append(Prediction(module=module, call=noted, pass_number=number, index=place))
            return self._head(module).answer(call, {})

        with answering(self._models, note):
            self._losses[index]()
        return found

    @property
    def _trained(self) -> int | None:
        """The first pass with gradients. A call of any later one simply runs."""
        for number, conditions in self._conditions.items():
            if conditions.trains:
                return number
        return None

    def _of_pass(self, number: int) -> list[Prediction]:
        predictions = itertools.chain.from_iterable(self._predictions)
        return [prediction for prediction in predictions if prediction.pass_number == number]

    def _calls(self, number: int) -> list[Call]:
        return [prediction.call.arguments for prediction in self._of_pass(number)]

    @property
    def largest(self) -> int:
        """The most rows times width in a call of the main pass."""
        calls = self._calls(self._trained or 0)
        shapes = (getattr(call.get("input_ids"), "shape", [0]) for call in calls)
        return int(max(shape[0] * shape[-1] for shape in shapes))

    def plan(self, largest: int, loss: LossTraits, backend: Backend | None = None) -> Step:
        """Plans every pass, and returns the main one.

        Passes on equal rows get one plan, so that rounding leaves equal models' outputs equal.
        """
        if backend is not None and self._trained is None:
            raise Unsupported("its loss calls the model with no gradient")
        self._backend = backend
        modules = {prediction.pass_number: prediction.module for prediction in self._predictions[0]}
        main = self._trained or 0
        trained_passes = sum(conditions.trains for conditions in self._conditions.values())
        if trained_passes > 1 or self._head(modules[main]).routes(self._calls(main)[0]):
            loss = dataclasses.replace(loss, is_additive=False, idle=())
        for number, module in sorted(modules.items()):
            step = Step(
                self._run,
                self._head(module),
                self._calls(number),
                largest=largest,
                loss=loss,
                backend=backend,
                ranks=self._ranks,
                setting=self._conditions[number].autocast,
            )
            self._steps.append(step)
        return self._steps[main]

    @property
    def is_worth_it(self) -> bool:
        is_needed = any(step.rows.plan.is_needed for step in self._steps)
        return is_needed or self._steps[self._trained or 0].is_worth_it

    def forward(self) -> None:
        """Runs every pass."""
        trained = None
        if self._backend and self._trained is not None:
            trained = self._steps[self._trained]
            trained.audit()  # before hooks are muted, and before the reference's pass is spent
        before = random_state(devices_of(self._models[0], self._ranks.device))
        with self._muting_hooks() as effects:
            if not all(conditions.trains for conditions in self._conditions.values()):
                self._in_each_pass(self._infer)
            if trained:
                trained.forward(ByMicrobatch(trained.rows, self._trusted_loss))
        if not self._is_trusted:
            if self._ranks.any(any(effect.any for effect in effects)):
                self._run.auditor.has_seen_a_hook_act = True
                load_random_state(before)
                raise Unsupported(*ACTS_INSIDE)
            self._in_each_pass(self._note_conditions)
            if has_drawn(before):  # until a call is served, dropout draws as it would have
                self._random_state = random_state(before)
                load_random_state(before)

    def _in_each_pass(self, act: Callable[[int, nn.Module], None]) -> None:
        """Acts from within the first trusted loss, which picks each pass's adapter and mode."""
        remaining = iter(self._predictions[0])

        def answer(module: nn.Module, /, **call: Any) -> Any:
            prediction = next(remaining)
            if prediction.index == 0:
                act(prediction.pass_number, module)
            return self._head(module).answer(call, {})

        with answering(self._models, answer):
            self._losses[0]()

    def _infer(self, number: int, _: nn.Module) -> None:
        if not self._conditions[number].trains:
            self._steps[number].infer()

    def _note_conditions(self, number: int, module: nn.Module) -> None:
        """After the passes, since a model may set things up as it first runs."""
        self._conditions[number] = self._conditions_now(module)
        self._conditions[number].make_reference()
        self._run.auditor.after_a_pass()

    def _conditions_now(self, module: nn.Module, *, is_first: bool = True) -> Conditions:
        """A few rows run for a step's first micro-batch, and for the rest if there is any doubt."""
        auditor = self._run.auditor
        has_doubt = auditor.is_due or auditor.has_foreign_code or auditor.has_seen_a_change
        if self._is_trusted:
            scrutiny = Scrutiny.MODES
        elif is_first or has_doubt:
            scrutiny = Scrutiny.OUTPUTS
        else:
            scrutiny = Scrutiny.STATE
        return Conditions(module, self._ranks.device, scrutiny)

    @contextlib.contextmanager
    def _muting_hooks(self) -> Iterator[list[HookEffects]]:
        """A call is served only while no hook acts, so our passes run as if none did.

        Gives what each model's hooks tried to do all the same.
        """
        with contextlib.ExitStack() as stack:
            models = [] if self._is_trusted else self._models
            yield [stack.enter_context(watching_hooks(model, mutes=True)) for model in models]

    def _trusted_loss(self, index: int, values: Values) -> Tensor:
        """A micro-batch's loss, if the pass with gradients gave these values."""
        remaining = iter(self._predictions[index])

        def answer(module: nn.Module, /, **call: Any) -> Any:
            number = next(remaining).pass_number
            rows = self._steps[number].rows
            given = values if number == self._trained else rows.of_call(index, HOST)
            return self._head(module).answer(call, given)

        with answering(self._models, answer):
            loss: Tensor = self._losses[index]()
        return loss

    def serving(self, index: int) -> contextlib.AbstractContextManager[None]:
        """Stands around the real loss of a micro-batch."""
        self._has_trained = False
        return answering(self._models, functools.partial(self._serve, self._predictions[index]))

    def _serve(
        self, predictions: list[Prediction], module: nn.Module, /, *args: Any, **call: Any
    ) -> Any:
        """Answers one call of a real loss: with its predicted values, or else by running it."""
        now = self._conditions_now(module, is_first=predictions is self._predictions[0])
        found = None if args else self._match(predictions, call, now)
        # Where a pass is a collective, all ranks must make it or none.
        must_agree = self._is_sharded
        trains = now.trains and self._backend is not None
        if trains and self._backend:
            is_collective = self._backend.is_collective
            # ZeRO-1 and 2 have no collective in a forward pass, so ranks may differ in how many
            # calls they make. They can agree on each micro-batch's first call only.
            may_serve = not self._has_trained or self._is_sharded or not is_collective
            if not may_serve or (found and found.pass_number != self._trained):
                found = None
            must_agree = may_serve and is_collective
            self._has_trained = True
        if must_agree and not self._is_trusted and self._ranks.any(found is None):
            found = None
        if found is None:
            self._run.auditor.has_seen_a_change = True
            return self._run_by_itself(module, module, *args, **call)

        found.is_served = True
        if self._random_state is not None:
            load_random_state(self._random_state)
            self._random_state = None
        step = self._steps[found.pass_number]
        values = step.outputs(found.index) if trains else step.rows.of_call(found.index)
        output = self._head(module).answer(call, values)
        if type(output) is not dict:
            return output

        def run_for_logits() -> Any:
            self._reads_of_more += 1
            with now.again(), now.autocast(), torch.set_grad_enabled(now.trains):
                return self._run_by_itself(module, module._call_impl, **call)

        return LossOnly(output["loss"], run_for_logits)

    def _match(
        self, predictions: list[Prediction], call: Call, now: Conditions
    ) -> Prediction | None:
        for prediction in predictions:
            is_waiting = not prediction.is_served and prediction.call.is_as(call)
            if is_waiting and now.are_as(self._conditions[prediction.pass_number]):
                # A loss may pass a row twice, to compare two draws of dropout. We would merge them.
                has_copies = not self._is_trusted and has_equal_rows(call) and drops(now.model)
                return None if has_copies else prediction
        return None

    def _run_by_itself(
        self, module: nn.Module, function: Callable[..., Any], /, *args: Any, **call: Any
    ) -> Any:
        if self._backend and self._trained is not None and torch.is_grad_enabled():
            self._steps[self._trained].release()
        if self._is_trusted:
            return function(*args, **call)
        with self._run.auditor.audited(module, call):
            return function(*args, **call)

    def backward(self, loss: Tensor) -> None:
        """For each real loss, in place of the back end's."""
        assert self._trained is not None
        self._steps[self._trained].backward(loss)

    def finish(self, *, syncs: bool) -> bool:
        """Ends the step. Returns whether most calls with gradients had to run by themselves."""
        assert self._trained is not None
        step = self._steps[self._trained]
        then = self._conditions[self._trained]
        ours = self._of_pass(self._trained)
        served = sum(prediction.is_served for prediction in ours)
        has_lost_values = False
        if not self._is_trusted:
            now = Conditions(ours[0].module, self._ranks.device, Scrutiny.STATE)
            has_lost_values = now.have_lost_values_of(then) or now.has_other_code_than(then)
            if now.were_written_since(then):  # autograd would refuse the graph that we hold
                step.release()
        reports = self._ranks.gather((served, self._reads_of_more, len(ours), has_lost_values))
        all_served, reads_of_more, calls, any_lost_values = map(sum, zip(*reports, strict=True))
        if all_served and any_lost_values:
            raise _changed_in_a_step()
        with then.again(), self._muting_hooks() as effects:
            step.finish(syncs=syncs)
        has_acted = any(effect.wrote_in_place or effect.replaced_gradients for effect in effects)
        if all_served and has_acted:
            raise _changed_in_a_step()
        return bool(2 * (all_served - reads_of_more) < calls)

    @contextlib.contextmanager
    def sharing_faults(self) -> Iterator[None]:
        """For micro-batches that run as they are: a fault in a call raises on all ranks."""

        def answer(module: nn.Module, /, *args: Any, **call: Any) -> Any:
            with self._ranks.guard():
                output = module(*args, **call)
            self._ranks.gather(None)
            return output

        is_safe = self._is_trusted and self._is_level and not self._is_sharded
        with answering(self._models[:1] if is_safe and self._ranks.count > 1 else [], answer):
            yield


def _passes_of(predictions: list[Prediction]) -> tuple[int, ...]:
    """The passes that one micro-batch's loss calls, in order."""
    return tuple(dict.fromkeys(prediction.pass_number for prediction in predictions))


def _changed_in_a_step() -> PackingError:
    return PackingError(
        "the model or its weights changed between two micro-batches of a step, so the first one's "
        f"gradient is lost; change them once a step, or {WAY_OUT}"
    )
