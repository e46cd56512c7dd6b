"""Keeps a learning-rate scheduler on the first run's steps, when a new plan takes others."""

import math
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from packing import PackingError
from packing.torch._trainers.mixin.checkpoints import Timeline


class PacedScheduler:
    """Steps `scheduler` as often as the first run would have, for the data that is done."""

    def __init__(self, scheduler: LRScheduler, timeline: Timeline) -> None:
        self.scheduler = scheduler
        self._timeline = timeline
        self._step = timeline.step

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "scheduler"), name)

    def step(self) -> None:
        self._step += 1
        for _ in range(int(self._timeline.first_run_step(self._step)) - self.scheduler.last_epoch):
            self.scheduler.step()


def paced(scheduler: object, timeline: Timeline, is_trainers: bool) -> object:
    """A loaded `scheduler`, whose rate now follows the share of the data that is done."""
    inner = getattr(scheduler, "scheduler", scheduler)  # within Accelerate's wrapper
    if hasattr(inner, "patience"):  # it follows a metric
        return scheduler
    if isinstance(inner, LambdaLR):  # its rates are not saved, and can be read between steps
        if is_trainers or _has_saved_rate(inner, timeline.first_run_step(timeline.step)):
            inner.lr_lambdas = [
                lambda step, rate=rate: rate(timeline.first_run_step(step))  # type: ignore[misc]
                for rate in inner.lr_lambdas
            ]
            return scheduler
    elif isinstance(scheduler, LRScheduler) and hasattr(scheduler, "last_epoch"):
        return PacedScheduler(scheduler, timeline)
    raise PackingError(
        f"the checkpoint had {timeline.pace:g} steps per epoch and this plan has "
        f"{timeline.steps_an_epoch}, which your {type(inner).__name__} cannot follow; make a torch "
        "scheduler in create_scheduler from its num_training_steps, or set max_steps to its end"
    )


def _has_saved_rate(scheduler: Any, step: float) -> bool:
    """Whether it was made for the first run's steps, and so gives the checkpoint's rate."""
    rates = (scheduler.lr_lambdas[0](at) * scheduler.base_lrs[0] for at in (step, int(step)))
    return any(math.isclose(rate, scheduler.get_last_lr()[0], rel_tol=1e-5) for rate in rates)
