"""When a trainer's models are checked, and how they run if a check objects."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from packing.torch._distributed.exchange import Ranks
from packing.torch._model.checks.snapshot import foreign_hooks
from packing.torch._model.core.inspection import outermost
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.sharding import is_sharded
from packing.torch._model.core.state import find_packing, switched_off
from packing.torch._step.heads import Call, Head
from packing.torch._step.rows import Unsupported
from packing.torch._step.verify import (
    check_guards,
    check_head,
    check_rows,
    real_rows,
    runs_unpacked,
    trial_rows,
)
from packing.torch._trainers.interception import Step


class Checks:
    """All ranks call each method together, and reach one verdict.

    Attributes:
        fault: why the models must run unpacked, if so.
        engine: the policy in all its wrappers.
    """

    def __init__(self, ranks: Ranks, compares: bool) -> None:
        self._ranks, self._compares = ranks, compares
        self.engine: nn.Module | None = None
        self.fault: str | None = None
        self._checked: object = None  # the models, their hooks and the kind of loss
        self._hooks: set[int] = set()
        self._has_checked_step = False
        self._head_fault: str | None = None
        self._head_faults: dict[object, str | None] = {}

    def check_models(self, models: list[nn.Module], has_own_loss: bool) -> None:
        """On a few made-up rows, in training mode. It runs again when a hook is added."""
        hooks = set(foreign_hooks(module for each in models for module in each.modules()))
        state = [id(outermost(each)) for each in models], hooks, has_own_loss
        if not any(self._ranks.gather(state != self._checked)):
            return
        self._checked, self._hooks, self._has_checked_step = state, hooks, False
        self.fault = None
        for model in filter(find_packing, models):
            rows = trial_rows(model, self._ranks.device)
            is_policy = model is models[0]
            if is_policy or foreign_hooks(model.modules()):
                self.fault = self.fault or self._agreed(
                    self._tried(check_guards, model, rows, has_own_loss)
                )
            if is_policy and self._compares:
                self.fault = self.fault or self._agreed(self._tried(check_rows, model, rows))

    def check_step(self, model: nn.Module, step: Step) -> None:
        """On the first step that is regrouped. Raises `Unsupported` if it must not be."""
        assert step.trained is not None
        if not self._has_checked_step:
            self._has_checked_step, rows = True, step.passes[step.trained.number]
            head, device = rows.head, self._ranks.device
            with step.trained.conditions.autocast():
                self._head_fault = self._agreed(self.head_fault(model, head, rows.calls[0]))
                if self._compares:
                    batch = real_rows(rows.rows[0], rows.plan.capacity, head.pad_id, device)
                    self.fault = self._agreed(self._tried(check_rows, model, batch))
        if cause := self.fault or self._head_fault:
            raise Unsupported(cause)

    def head_fault(self, model: nn.Module, head: Head, call: Call) -> str | None:
        """This rank's own verdict on our answers to calls with these arguments."""
        form = id(outermost(model)), *sorted(k for k, v in call.items() if v is not None)
        if form not in self._head_faults:
            self._head_faults[form] = self._tried(check_head, model, head, call, self._ranks.device)
        return self._head_faults[form]

    def _tried(self, check: Callable[..., str | None], model: nn.Module, *given: Any) -> str | None:
        """An error is an objection, unless only packing brings it about."""
        try:
            with self._ranks.unguarded(is_sharded(model)):
                return check(model, *given)
        except Exception as error:
            if is_sharded(model) or (check is not check_head and runs_unpacked(model, given[0])):
                raise
            return f"a trial of its model raises {error!r}"
        finally:
            _forget_passes(self.engine)

    def _agreed(self, cause: str | None) -> str | None:
        return next(filter(None, self._ranks.gather(cause)), None)

    def has_new_hook(self, model: nn.Module) -> bool:
        return bool(foreign_hooks(model.modules()).keys() - self._hooks)

    @contextlib.contextmanager
    def applied(self, models: list[nn.Module], has_own_loss: bool) -> Iterator[None]:
        """Turns packing off after a fault, or for each call under a hook that a loss has added."""
        packings = {model: packing for model in models if (packing := find_packing(model))}
        with contextlib.ExitStack() as stack:
            if self.fault:
                stack.enter_context(switched_off(*packings.values()))
            for model, packing in packings.items() if has_own_loss else ():
                stack.enter_context(overriding(packing, veto=partial(self._new_hook, model)))
            yield

    def _new_hook(self, model: nn.Module) -> str | None:
        return "a hook that would see the packed row" if self.has_new_hook(model) else None


def _forget_passes(engine: nn.Module | None) -> None:
    """ZeRO-3 fetches weights ahead in the order of the last pass, which ours must not set."""
    if zero := getattr(getattr(engine, "optimizer", None), "parameter_offload", None):
        zero.empty_partition_cache()
        if not (coordinator := zero.get_param_coordinator()).is_invalid_trace():
            coordinator._invalidate_trace()
