"""Predict, then serve: a framework's own losses see their own micro-batches, and the model ours.

Trusted copies of the losses run first, with no model behind them, and show each call. The rows of
those calls run on a plan. Then each real loss runs once, in order. A call that matches a predicted
one gets its values, and any other simply runs.
"""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from packing import PackingError
from packing.torch._batch.moving import HOST
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.core.sharding import is_sharded
from packing.torch._step.backend import Backend
from packing.torch._step.gradients import GradientCache
from packing.torch._step.heads import Call, Head, Values
from packing.torch._step.planning import Planner
from packing.torch._step.regrouping import Regrouping
from packing.torch._step.rows import Unsupported, known_arguments
from packing.torch._trainers.calls import Conditions, LossOnly, answering, same_rows


@dataclass(eq=False)
class Prediction:
    """A call that a loss is expected to make. It is call `at` of pass `number`."""

    module: nn.Module
    call: Call
    conditions: Conditions
    number: int
    at: int
    is_served: bool = False


class Step:
    """Some micro-batches of one optimizer step, or of a pass without gradients.

    Args:
        models: every module that a loss may call. The first is the policy, in all its wrappers.
        losses: a trusted copy of each micro-batch's loss. It may run early, and often.
        is_trusted: the real losses are the same code as those.
        is_one_pass: all calls are parts of one pass. Otherwise each loss makes one call of each.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        losses: Sequence[Callable[[], Any]],
        head: type[Head],
        ranks: Ranks,
        *,
        is_trusted: bool,
        is_one_pass: bool = False,
    ) -> None:
        self.models, self.losses, self.ranks, self.is_trusted = models, losses, ranks, is_trusted
        self._head, self._is_sharded = functools.cache(head), is_sharded(models[0])
        self.passes: list[Regrouping] = []
        self.cache: GradientCache | None = None
        self.has_mispredicted = False  # a gradient, so that slots ran again
        self.has_missed = False  # most of the calls with gradients
        self.predictions: list[list[Prediction]] = []
        self._is_one_pass, self._reads_more, cause = is_one_pass, 0, None
        try:
            self.predictions = self._predict_all()
        except Exception as error:
            cause = f"the stock loss does not run on its batches ({error!r})"
        forms = {tuple(dict.fromkeys(x.number for x in each)) for each in self.predictions}
        causes, all_forms, counts = zip(*ranks.gather((cause, forms, len(losses))), strict=True)
        self.is_level = len(set(counts)) == 1  # all ranks have as many micro-batches
        if len(set().union(*all_forms)) > 1 or () in forms:
            causes += ("its micro-batches call the model in different ways",)
        if cause := next(filter(None, causes), None):
            raise Unsupported(cause)

    def _predict_all(self) -> list[list[Prediction]]:
        by_pass: dict[int, Conditions] = {}  # trusted code gives each the same in all micro-batches
        return [self._predict(at, by_pass) for at in range(len(self.losses))]

    def _predict(self, at: int, by_pass: dict[int, Conditions]) -> list[Prediction]:
        found: list[Prediction] = []

        def note(module: nn.Module, /, **call: Any) -> Any:
            number, place = (0, len(found)) if self._is_one_pass else (len(found), at)
            by_pass[number] = by_pass.get(number) or self._conditions(module)
            # A loss of a user's own may take its own fields out of the batch first.
            given = call if self.is_trusted else known_arguments(call)
            found.append(Prediction(module, given, by_pass[number], number, place))
            return self._head(module).answer(call, {})

        with answering(self.models, note):
            self.losses[at]()
        return found

    def _conditions(self, module: nn.Module) -> Conditions:
        return Conditions(module, self.ranks.device, watches=not self.is_trusted)

    @property
    def trained(self) -> Prediction | None:
        """The first micro-batch's call with gradients. Any later one simply runs."""
        return next((each for each in self.predictions[0] if each.conditions.trains), None)

    def calls(self, number: int) -> list[Call]:
        return [x.call for each in self.predictions for x in each if x.number == number]

    def plan(self, planner: Planner, idle: Sequence[Sequence[bool]] = ()) -> bool:
        """Whether regrouping is faster, or the cap needs it. Passes on equal rows get one plan,
        so that rounding leaves equal models' outputs equal.

        `idle`: by micro-batch and row, whether it is expected to have no gradient.
        """
        firsts = {each.number: each for each in reversed(self.predictions[0])}
        main = (self.trained or firsts[0]).number
        trains = [each.conditions.trains for each in firsts.values()]
        if sum(trains) > 1 or self._head(firsts[main].module).routes(firsts[main].call):
            planner, idle = dataclasses.replace(planner, is_additive=not any(trains)), ()
        for number, first in sorted(firsts.items()):
            head = self._head(first.module)
            calls = self.calls(number)
            self.passes.append(Regrouping(head, calls, self.ranks, planner, idle))
        return self.passes[main].plan.is_faster or any(x.plan.is_needed for x in self.passes)

    def forward(self, backend: Backend | None = None) -> None:
        """Runs every pass. Those without gradients run within a loss, which picks their adapter."""
        remaining = iter(self.predictions[0])

        def infer(module: nn.Module, /, **call: Any) -> Any:
            each = next(remaining)
            if not each.conditions.trains and not each.at:
                self.passes[each.number].infer()
            return self._head(module).answer(call, {})

        if not all(each.conditions.trains for each in self.predictions[0]):
            with answering(self.models, infer):
                self.losses[0]()
        if backend is not None and (trained := self.trained) is not None:
            rows, self._backend = self.passes[trained.number], backend
            is_open = not (self.is_trusted or backend.is_collective)
            weights = [each for each in rows.head.model.parameters() if each.requires_grad]
            self.cache = GradientCache(
                rows, backend, trained.conditions.autocast, list(weights) if is_open else []
            )
            self.cache.forward(self._gradients if rows.plan.is_one_pass else None)
        if not self.is_trusted:  # a model may set things up as it first runs
            self.predictions = self._predict_all()

    def _gradients(self, at: int, values: Values) -> Values:
        """The trusted loss's gradients for a micro-batch's values."""
        values = {name: each.detach() for name, each in values.items()}
        leaves = {k: v.requires_grad_() for k, v in values.items() if v.is_floating_point()}
        remaining = iter(self.predictions[at])

        def answer(module: nn.Module, /, **call: Any) -> Any:
            each = next(remaining)
            given = values if each.conditions.trains else self.passes[each.number].of_call(at, HOST)
            return self._head(module).answer(call, given)

        with keeping_tensors(), answering(self.models, answer):
            found = torch.autograd.grad(self.losses[at](), [*leaves.values()], allow_unused=True)
        return {name: each for name, each in zip(leaves, found, strict=True) if each is not None}

    def serving(self, at: int) -> contextlib.AbstractContextManager[None]:
        """Stands around the real loss of a micro-batch."""
        self._has_trained = False
        return answering(self.models, functools.partial(self._serve, self.predictions[at]))

    def _serve(
        self, predictions: list[Prediction], module: nn.Module, /, *args: Any, **call: Any
    ) -> Any:
        now, trained = self._conditions(module), self.trained
        waiting = (each for each in predictions if not each.is_served and not args)
        matches = (x for x in waiting if same_rows(call, x.call) and now.are_as(x.conditions))
        found = next(matches, None)
        # Where a pass is a collective, all ranks must make it or none.
        must_agree = self._is_sharded
        if now.trains and self.cache and trained:
            is_first = not self._has_trained or self._is_sharded or not self._backend.is_collective
            found = found if is_first and found and found.number == trained.number else None
            must_agree, self._has_trained = is_first and self._backend.is_collective, True
        if must_agree and not self.is_trusted and not all(self.ranks.gather(found is not None)):
            found = None
        if found is None:
            return self._run(module, *args, **call)
        found.is_served = True
        if self.cache and now.trains:
            output = self._head(module).answer(call, self.cache.outputs(found.at))
        else:
            output = self._head(module).answer(call, self.passes[found.number].of_call(found.at))
        if type(output) is not dict:
            return output

        def run() -> Any:
            self._reads_more += 1
            with now.again(), now.autocast(), torch.set_grad_enabled(now.trains):
                return self._run(module._call_impl, **call)

        return LossOnly(output["loss"], run)

    def _run(self, model: Callable[..., Any], /, *args: Any, **call: Any) -> Any:
        if self.cache and torch.is_grad_enabled():
            self.cache.release()
        return model(*args, **call)

    def backward(self, loss: Tensor) -> None:
        """For each real loss, in place of the back end's."""

        def check(reaches_weights: bool) -> None:
            must_agree = self._backend.is_collective and not self.is_trusted
            if must_agree and len(set(self.ranks.gather(reaches_weights))) > 1:
                raise PackingError(
                    "the loss reads the weights by itself on only some ranks, so their gradients "
                    "cannot be reduced; do so on all, or call disable_packing(trainer)"
                )

        assert self.cache is not None
        self.cache.backward(loss, check)

    def finish(self, syncs: bool) -> None:
        """Gives the weights the rest of their gradients. `syncs`: the optimizer steps next."""
        assert self.cache is not None and self.trained is not None
        first, plan = self.trained, self.cache.rows.plan
        ours = [x for each in self.predictions for x in each if x.number == first.number]
        served = sum(each.is_served for each in ours)
        if served and not self._conditions(first.module).has_weights_of(first.conditions):
            raise PackingError(
                "the weights changed between two micro-batches of a step, so the first one's "
                "gradient is lost; change them once a step, or call disable_packing(trainer)"
            )
        own = self.cache.pending(), Counter(served=served - self._reads_more, calls=len(ours))
        slots, counts = zip(*self.ranks.gather(own), strict=True)
        pending, total = set[int]().union(*slots), sum(counts, Counter[str]())
        self.has_missed = 2 * total["served"] < total["calls"]
        self.has_mispredicted = plan.is_one_pass and bool(
            pending & set(range(plan.idle, len(plan.slots) - 1))
        )
        with first.conditions.again():
            self.cache.replay(pending, syncs)

    @contextlib.contextmanager
    def sharing_faults(self) -> Iterator[None]:
        """For micro-batches that run as they are: a fault in a call raises on all ranks."""

        def answer(module: nn.Module, /, *args: Any, **call: Any) -> Any:
            with self.ranks.guard():
                output = module(*args, **call)
            self.ranks.gather(None)
            return output

        is_safe = self.is_trusted and self.is_level and not self._is_sharded
        with answering(self.models[:1] if is_safe and self.ranks.count > 1 else [], answer):
            yield


def keeping_tensors() -> contextlib.AbstractContextManager[None]:
    """Hides a graph from activation offloading, which counts on one backward pass for each."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
