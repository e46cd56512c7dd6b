"""`Step`: one pass of one model over some micro-batches, on regrouped rows.

The framework's losses see their own micro-batches, and the model sees ours. An adapter describes
each micro-batch as a call of the model, and the step does the rest:

1. It plans all ranks' rows, and says whether regrouping them is worth it.
2. `forward` audits the model if that is due, and runs the plan. Where it can predict a slot's
   gradient, it applies that at once.
3. Each real loss gets its `outputs`, and goes to `backward`, which keeps their gradients.
4. `finish` runs the slots again whose real gradients are not the predicted ones.

An adapter that owns its loop calls `train` for all of that:

    step = Step(run, head, calls, largest=..., loss=LossTraits(), backend=backend)
    if step.is_worth_it:
        step.train(lambda call, values: loss_of(calls[call], values), predictor)
"""

import contextlib
from collections.abc import Callable, Sequence

from torch import Tensor

from packing import PackingError
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.core.sharding import is_sharded
from packing.torch._model.core.state import find_packing
from packing.torch._step.backend import Backend
from packing.torch._step.gradients import WAY_OUT, GradientCache, SlotLoss
from packing.torch._step.heads import Call, Head, Values
from packing.torch._step.planning import Planner, call_tokens, cost_of
from packing.torch._step.predicting import Predictor
from packing.torch._step.regrouping import Regrouping
from packing.torch._step.rows import Unsupported
from packing.torch._step.run import Run
from packing.torch._step.traits import LossTraits

Setting = Callable[[], contextlib.AbstractContextManager[object]]


class Step:
    """Every rank makes one, and calls the same methods. `Unsupported` raises on all or on none.

    Args:
        largest: the most tokens in one of the framework's own micro-batches. It is the default cap.
        backend: for a pass with gradients, and for one that must get the same plan as that.
        ranks: those that exchange rows, if not all of the run's.
        setting: stands around each forward pass, as autocast does.
    """

    def __init__(
        self,
        run: Run,
        head: Head,
        calls: Sequence[Call],
        *,
        largest: int,
        loss: LossTraits,
        backend: Backend | None = None,
        ranks: Ranks | None = None,
        setting: Setting = contextlib.nullcontext,
    ) -> None:
        self._run = run
        self._loss = loss
        self._backend = backend
        self._setting = setting
        self._ranks = ranks or run.ranks
        packing = find_packing(head.inner)
        is_predictable = loss.is_trusted and loss.is_additive and not run.predicting.is_on
        planner = Planner(
            capacity=run.capacity,
            largest=largest,
            shares=bool(packing and packing.share_prefixes),
            cost=cost_of(head.inner.config),
            call_tokens=call_tokens(head.inner.config, self._ranks.device),
            is_multimodal=head.config is not head.inner.config,
            is_collective=backend.is_collective if backend else is_sharded(head.model),
            trains=backend is not None,
            is_additive=backend is None or is_predictable,
        )
        self.rows = Regrouping(head, calls, self._ranks, planner, loss)

    @property
    def is_worth_it(self) -> bool:
        """Whether regrouping is faster than the framework's micro-batches, or the cap needs it."""
        return self.rows.plan.is_faster or self.rows.plan.is_needed

    def infer(self) -> None:
        """The pass without gradients. `rows.of_call` then gives each call's values."""
        with self._setting():
            self.rows.infer()

    def audit(self) -> None:
        """Raises `Unsupported` if the model or its head gives other results on our rows."""
        with self._setting():
            if obstacle := self._run.auditor.audit_rows(self.rows):
                raise Unsupported(*obstacle)

    def forward(self, predict: Predictor | None) -> None:
        assert self._backend is not None
        self.audit()
        # A loss of a user's own may ask for the gradient of a weight, which must then be an error.
        weights: list[Tensor] = []
        if not self._loss.is_trusted and not self._backend.is_collective:
            model = self.rows.head.model
            weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._cache = GradientCache(self.rows, self._backend, self._setting, weights)
        self._cache.forward(predict if self.rows.plan.is_one_pass else None)
        # Such a loss may skip a micro-batch that overflows. Its rows would spoil their whole slot.
        if not self._loss.is_trusted and self._ranks.any(not self.rows.are_finite()):
            raise Unsupported("the model gave NaN or infinite values in one of its steps")
        self._run.tally.add(self.rows.rows)

    def outputs(self, call: int) -> Values:
        """A micro-batch's values, for its real loss."""
        return self._cache.outputs(call)

    def release(self) -> None:
        """Frees the graph that we hold, to make room for a call that runs by itself."""
        self._cache.release()

    def backward(self, loss: Tensor) -> None:
        """For each real loss, in place of the back end's."""
        assert self._backend is not None
        must_agree = self._backend.is_collective and not self._loss.is_trusted

        def check(reaches_weights: bool) -> None:
            if must_agree and len(set(self._ranks.gather(reaches_weights))) > 1:
                raise PackingError(
                    "the loss reads the weights by itself on only some ranks, so their gradients "
                    f"cannot be reduced; do so on all, or {WAY_OUT}"
                )

        self._cache.backward(loss, check)

    def finish(self, *, syncs: bool) -> None:
        """Gives the weights the rest of their gradients. `syncs`: the optimizer steps next."""
        assert self._backend is not None
        cache = self._cache
        plan = self.rows.plan
        reports = self._ranks.gather((cache.pending(), cache.is_used))
        pending = set[int]().union(*(slots for slots, _ in reports))
        if plan.is_one_pass:
            predicted = range(plan.idle, len(plan.slots) - 1)
            self._run.predicting.note(has_failed=not pending.isdisjoint(predicted))
        # If every loss skipped its micro-batch, the weights get no gradient, and Adam stays still.
        is_used = any(is_used for _, is_used in reports)
        if is_used or plan.is_one_pass or self._backend.steps_in_backward:
            cache.replay(pending, syncs)
        else:
            cache.release()

    def train_by_slot(self, of_slot: SlotLoss, of_all: Callable[[Values], Tensor]) -> Values:
        """The whole step, for one call whose loss is a sum over its rows. Returns its gradients.

        Such a loss needs no prediction, and runs on each slot's rows. If the rows that it reads
        together do not fit one slot, all slots run twice, and `of_all` gets all values in between.
        """
        assert self._backend is not None
        if not self.rows.plan.is_one_pass:
            self.train(lambda _, values: of_all(values), None)
            return self._cache.gradients
        self._run.tally.add(self.rows.rows)
        return GradientCache(self.rows, self._backend, self._setting, []).sweep(of_slot)

    def train(self, loss: Callable[[int, Values], Tensor], predict: Predictor | None) -> None:
        """The whole step. `loss` runs once for each micro-batch, in order."""
        self.forward(predict)
        for call in range(len(self.rows.calls)):
            self.backward(loss(call, self.outputs(call)))
        self.finish(syncs=True)
