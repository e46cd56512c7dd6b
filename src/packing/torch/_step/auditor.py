"""Decides when a run's models are audited, and keeps the verdict.

An audit is due at steps 1, 2, 4, 8 and so on, and then at a fixed interval, so that a fault which
begins later is found too. It is also due whenever a model's settings or hooks have changed, and at
every step while a user's own code acts inside a model. `_model/checks/audit.py` has the audit.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from packing.torch._distributed.exchange import Ranks
from packing.torch._model.checks.audit import find_difference, find_side_effects
from packing.torch._model.checks.conditions import Settings
from packing.torch._model.checks.hooks import watching_hooks
from packing.torch._model.checks.sampling import (
    Batch,
    as_in_training,
    made_up_rows,
    sample,
    short_rows,
)
from packing.torch._model.core.foreign import foreign_hooks
from packing.torch._model.core.sharding import is_sharded
from packing.torch._model.core.state import find_packing, switched_off, unpacked
from packing.torch._model.core.warning import Obstacle
from packing.torch._step.head_audit import find_head_difference
from packing.torch._step.heads import Call, Head
from packing.torch._step.regrouping import Regrouping
from packing.torch._step.rows import Row, join

_INTERVAL = 64  # steps, once the doubling has reached it


def is_scheduled(step: int) -> bool:
    """Whether a step, counted from 1, is audited even if nothing has changed."""
    return step % _INTERVAL == 0 or step.bit_count() == 1


class Auditor:
    """All ranks call its methods together, but for `audited`, and reach one verdict.

    Attributes:
        fault: why the models must run unpacked from now on, if so.
        is_due: whether this step is audited.
        has_foreign_code: some rank's models have a hook, a module or a `forward` of a user's own.
        has_seen_a_change: at some step, a user's loss has made a call that was not predicted.
        has_seen_a_hook_act: one did so on a step's real rows, though not on made-up ones.
        acts_inside: such code does more than watch. A module or a `forward` always counts.
        can_differentiate: an audit may make backward passes. Under FSDP, those reduce gradients.
        arguments: makes a framework's call of the model from ids and a mask.
        after_a_pass: called after our extra passes, for a framework that remembers its last one.
    """

    def __init__(self, ranks: Ranks, *, compares: bool) -> None:
        self._ranks = ranks
        self._compares = compares
        self._steps = 0
        # Those of the last audits. A framework may switch between two, as for an adapter.
        self._settings: deque[list[Settings]] = deque(maxlen=2)
        self._call_fault: Obstacle | None = None  # why a user's own calls run unpacked
        self._head_faults: dict[object, Obstacle | None] = {}
        self._has_audited_rows = False  # in this step
        self._has_audited_long_rows = False
        self.fault: Obstacle | None = None
        self.is_due = False
        self.has_foreign_code = False
        self.acts_inside = False
        self.has_seen_a_change = False
        self.has_seen_a_hook_act = False
        self.can_differentiate = True
        self.arguments: Callable[[Batch], Batch] = lambda batch: batch
        self.after_a_pass: Callable[[], None] = lambda: None

    def begin_step(self, models: Sequence[nn.Module], *, has_readers: bool) -> None:
        """Audits the packed models on made-up rows, if that is due. The first model is the policy.

        `has_readers`: the program has other code of a user's own, such as a loss or a callback.
        """
        self._steps += 1
        self._has_audited_rows = False
        models = [model for model in models if find_packing(model)]
        self.is_due = not self.fault and self._find_out_if_due(models)
        if self.is_due:
            self._head_faults.clear()
            has_readers = self._ranks.any(has_readers)
            for model in models:
                self._audit_model(model, has_readers, is_policy=model is models[0])
            self._settings.append(list(map(Settings, models)))

    def _find_out_if_due(self, models: Sequence[nn.Module]) -> bool:
        ranks = self._ranks
        settings = list(map(Settings, models))
        is_same = any(
            len(settings) == len(audited) and all(map(Settings.are_as, settings, audited))
            for audited in self._settings
        )
        has_hooks = any(of_model.hooks for of_model in settings)
        has_forwards = any(of_model.forwards for of_model in settings)
        reports = ranks.gather((not is_same, has_hooks, has_forwards))
        changes, hooks, forwards = zip(*reports, strict=True)
        self.has_foreign_code = any(hooks) or any(forwards)
        self.acts_inside = any(forwards) or (any(hooks) and self.has_seen_a_hook_act)
        if any(hooks) and not self.acts_inside:
            # A list, since a sharded model's check needs every rank, whatever the others found.
            verdicts = [self._do_hooks_act(model) for model in models]
            self.acts_inside = ranks.any(any(verdicts))
        return is_scheduled(self._steps) or any(changes) or self.acts_inside

    def _do_hooks_act(self, model: nn.Module) -> bool:
        def run(_: Ranks) -> Obstacle | None:
            with as_in_training(model), unpacked(model), watching_hooks(model) as hooks:
                sample(model, self._made_up(model))
            return Obstacle("a hook acts") if hooks.any else None

        return self._tried(model, run) is not None

    def _audit_model(self, model: nn.Module, has_readers: bool, *, is_policy: bool) -> None:
        trains = is_policy and self._trains(model)
        if is_policy or self.has_foreign_code:
            self._agree(
                lambda: self._find_side_effects(model, trains=trains, has_readers=has_readers)
            )
        self._agree(lambda: self._compare(model, self._made_up(model), trains=trains))

    def audit_rows(self, rows: Regrouping) -> Obstacle | None:
        """Audits the policy and its head on a step's own rows, if that is due."""
        model = rows.head.model
        if self.is_due and not self._has_audited_rows:
            self._has_audited_rows = True
            batch = rows.head.arguments(self._some_of(rows))
            self._agree(lambda: self._compare(model, batch, trains=self._trains(model)))
        if self.fault:
            return self.fault
        return self._ranks.first(self.head_fault(rows.head, rows.calls[0]))

    def _some_of(self, rows: Regrouping) -> Batch:
        """At first two long rows with any media, and later two short ones."""
        head = rows.head
        device = self._ranks.device
        own = [row for call in rows.rows for row in call]
        if self._has_audited_long_rows:
            first = join([own[0].without_media()], head.pad_id, torch.device("cpu"))
            return short_rows(head.model, first, device)
        self._has_audited_long_rows = True
        chosen = _two_rows(own, rows.plan.capacity)
        if is_sharded(head.model):  # all ranks must run the same towers
            kinds = self._ranks.gather(len(chosen[0].media))
            sender = kinds.index(max(kinds))
            chosen = self._ranks.gather(chosen if self._ranks.rank == sender else None)[sender]
        return join(chosen, head.pad_id, device)

    def head_fault(self, head: Head, call: Call) -> Obstacle | None:
        """This rank's verdict on our answers to calls with these arguments."""
        form = id(head.inner), head.form_of(call)
        if form not in self._head_faults:
            self._head_faults[form] = self._tried(
                head.model, lambda _: find_head_difference(head, call, self._ranks.device)
            )
        return self._head_faults[form]

    @contextlib.contextmanager
    def audited(self, model: nn.Module, call: Call) -> Iterator[None]:
        """Stands around a user's own call, and audits the model as that code has just set it up.

        After a fault, this call and all later ones of that code run unpacked.
        """
        if not find_packing(model):
            yield
            return
        shared = self._ranks if is_sharded(model) else self._ranks.alone()
        has_hooks = shared.any(bool(foreign_hooks(model.modules())))
        if not self._call_fault and (self.is_due or has_hooks or self.has_foreign_code):
            self._call_fault = self._audit_call(model, call, has_hooks)
        with unpacked(model) if self._call_fault else contextlib.nullcontext():
            yield

    def _audit_call(self, model: nn.Module, call: Call, has_hooks: bool) -> Obstacle | None:
        fault = (
            self._find_side_effects(model, trains=False, has_readers=True) if has_hooks else None
        )
        rows = short_rows(model, call, self._ranks.device)
        return fault or self._compare(model, rows, trains=False)

    def _made_up(self, model: nn.Module, variant: int = 0) -> Batch:
        return self.arguments(made_up_rows(model, self._ranks.device, variant))

    def _find_side_effects(
        self, model: nn.Module, *, trains: bool, has_readers: bool
    ) -> Obstacle | None:
        batches = self._made_up(model), self._made_up(model, variant=1)
        check = functools.partial(find_side_effects, model, batches)
        return self._tried(
            model, lambda ranks: check(ranks, trains=trains, has_readers=has_readers)
        )

    def _trains(self, model: nn.Module) -> bool:
        return self.can_differentiate and any(weight.requires_grad for weight in model.parameters())

    def _compare(self, model: nn.Module, batch: Batch, *, trains: bool) -> Obstacle | None:
        if not self._compares:
            return None
        return self._tried(model, lambda ranks: find_difference(model, batch, ranks, trains=trains))

    def _tried(
        self, model: nn.Module, check: Callable[[Ranks], Obstacle | None]
    ) -> Obstacle | None:
        """Runs a check, and counts an error in it as an obstacle.

        With sharded weights the error is raised, since the other ranks wait inside the model.
        """
        shares_weights = is_sharded(model)
        try:
            with self._ranks.unguarded(shares_weights):
                return check(self._ranks if shares_weights else self._ranks.alone())
        except Exception as error:
            if shares_weights or isinstance(error, torch.OutOfMemoryError):
                raise
            return Obstacle(f"a trial of its model on a few short rows raises {error!r}")
        finally:
            self.after_a_pass()

    def _agree(self, check: Callable[[], Obstacle | None]) -> None:
        self.fault = self.fault or self._ranks.first(check())

    @contextlib.contextmanager
    def applied(self, models: Sequence[nn.Module]) -> Iterator[None]:
        """Turns packing off for the block, if an audit has failed."""
        with switched_off(*filter(None, map(find_packing, models if self.fault else ()))):
            yield


def _two_rows(rows: Sequence[Row], capacity: int) -> list[Row]:
    """Two rows for an audit, in half the cap: the shortest of those with the most media.

    Rows of text are cut to fit. A row with media cannot be cut, so it may have to run alone.
    There is always some padding, since a batch with nothing to skip would not run packed at all.
    """
    chosen = sorted(rows, key=lambda row: (-len(row.media), row.width))[:2]
    if any(row.media for row in chosen):
        fits_both = 2 * max(row.width for row in chosen) <= capacity // 2
        return chosen if fits_both else [chosen[0].with_padding(chosen[0].width // 16 + 1)]
    width = max(capacity // 4, 4)
    first = chosen[0]
    second = chosen[-1]
    start = max(int(first.columns["attention_mask"].argmax()) - width // 4, 0)
    first = first.cut(start, start + width)
    start = int(second.columns["attention_mask"].argmax())
    return [first, second.cut(start, start + max(first.width * 2 // 3, 1))]
