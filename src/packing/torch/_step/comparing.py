"""`compare`: runs a step's rows again, packed and untouched, and says how they differ.

The gradient that the step has trained waits on the CPU, and is put back afterwards. Dropout is off,
so that only rounding separates the two. A third, untouched run measures how much that is.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from packing import PackingError
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.checks.limits import TIMES_ROUNDING, nudged
from packing.torch._model.checks.snapshot import leaving_no_trace
from packing.torch._model.core.dropout import (
    devices_of,
    drawing_from,
    random_state,
    without_dropout,
)
from packing.torch._model.core.foreign import gradient_hooks
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.sharding import local
from packing.torch._model.core.state import find_packing, unpacked
from packing.torch._step.measuring import Measured, measuring

Gradient = list[Tensor | None]  # by weight: this rank's part, on the CPU
_LEAST_LIMIT = 1e-4  # float32 may round a sum in another order more than it does one changed bit
_LEAST_GAIN = 1.05


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The slowest and the fullest rank decide. The differences are over the gradient's size."""

    seconds: float
    untouched_seconds: float
    memory: float
    gradient_difference: float
    rounding: float

    def metrics(self) -> dict[str, float]:
        return {
            "packing/speed": self.untouched_seconds / self.seconds,
            "packing/memory": self.memory,
            "packing/gradient_difference": self.gradient_difference,
            "packing/rounding": self.rounding,
        }

    def __str__(self) -> str:
        speed = self.untouched_seconds / self.seconds
        if self.gradient_difference > TIMES_ROUNDING * self.rounding + _LEAST_LIMIT:
            verdict = "the gradient differs by more than rounding, so train without packing"
        elif speed >= _LEAST_GAIN:
            verdict = "the same gradient up to rounding, in less time"
        else:
            verdict = "the same gradient up to rounding, but these rows gain no speed"
        return (
            f"the update took {self.seconds:.3g} s, and {self.untouched_seconds:.3g} s untouched: "
            f"{speed:.2f} times the speed, in {self.memory:.2f} times the memory.\n"
            f"With dropout off, its gradient differs from the untouched one by "
            f"{self.gradient_difference:.1e}. Rounding alone gives {self.rounding:.1e}.\n"
            f"Verdict: {verdict}."
        )


def refuse_gradient_hooks(model: nn.Module, ranks: Ranks) -> None:
    if ranks.any(any(map(gradient_hooks, model.parameters()))):
        raise PackingError(
            "a hook or the optimizer acts on each backward pass, so a step cannot run twice; "
            "leave out compare"
        )


def compare(
    models: Sequence[nn.Module],
    ranks: Ranks,
    *,
    untouched: Callable[[], object],
    packed: Callable[[], object],
) -> Comparison | None:
    """Each function gives the first model a step's reduced gradient. None if that is zero."""
    policy = models[0]
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    devices = devices_of(policy, ranks.device)

    def measure(step: Callable[[], object]) -> Measured:
        with ExitStack() as stack:
            stack.enter_context(drawing_from(random_state(devices)))
            for model in models:
                stack.enter_context(leaving_no_trace(model))
                stack.enter_context(without_dropout(model))
                if packing := find_packing(model):
                    stack.enter_context(overriding(packing, counts=packing.counts.copy()))
            policy.zero_grad()
            with measuring(policy, devices) as found:
                step()
        return found

    trained = _copied(weights)
    try:
        # This one goes first, so that both of the timed ones find the caches warm.
        with unpacked(*models), nudged(policy, seed=0):
            measure(untouched)
        rounded = _copied(weights)
        with unpacked(*models):
            theirs = measure(untouched)
        expected = _copied(weights)
        size = _squared_distance(weights, [None] * len(weights))
        rounding = _squared_distance(weights, rounded)
        del rounded
        ours = measure(packed)
        difference = _squared_distance(weights, expected)
    finally:
        _put_back(weights, trained)

    reports = ranks.gather((size, rounding, difference, theirs, ours))
    sizes, roundings, differences, all_theirs, all_ours = zip(*reports, strict=True)
    if not 0 < sum(sizes) < math.inf:
        return None
    our_peak = max(1, *(run.peak for run in all_ours))
    their_peak = max(1, *(run.peak for run in all_theirs))
    return Comparison(
        seconds=max(run.seconds for run in all_ours),
        untouched_seconds=max(run.seconds for run in all_theirs),
        memory=our_peak / their_peak,
        gradient_difference=math.sqrt(sum(differences) / sum(sizes)),
        rounding=math.sqrt(sum(roundings) / sum(sizes)),
    )


def _copied(weights: list[nn.Parameter]) -> Gradient:
    return [
        None if weight.grad is None else local(weight.grad).to("cpu", copy=True)
        for weight in weights
    ]


def _put_back(weights: list[nn.Parameter], gradient: Gradient) -> None:
    for weight, part in zip(weights, gradient, strict=True):
        if part is None:
            weight.grad = None
            continue
        if weight.grad is None:
            weight.grad = torch.empty_like(weight)
        local(weight.grad).copy_(part)


def _squared_distance(weights: list[nn.Parameter], other: Gradient) -> float:
    """Between the gradient that the weights have now, and another."""
    total = 0.0
    for weight, part in zip(weights, other, strict=True):
        own = 0.0 if weight.grad is None else local(weight.grad).cpu().float()
        difference = torch.as_tensor(own if part is None else own - part)
        total += float(difference.double().square().sum())
    return total
