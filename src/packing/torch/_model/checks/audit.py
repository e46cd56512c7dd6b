"""The audit: runs a few rows with and without packing, and objects if the model is another one.

It looks for no particular cause. Whatever hook, layer or setting is in force when it runs is part
of both runs, so a fault of a kind that nobody has listed shows like any other.

1. `find_side_effects` looks for what no comparison shows: state that the model or a hook keeps of
   the tokens that pass, and gradients that do not come from the loss.
2. `find_difference` compares states and gradients, within a limit that `limits.py` measures.

Neither leaves a trace. Ranks that share a model's weights must run it equally often, so each choice
goes through `ranks`. For any other model, that is this rank alone.
"""

import contextlib
import statistics

import numpy as np
from torch import Tensor, nn

from packing.torch._distributed.exchange import Ranks
from packing.torch._model.checks.hooks import watching_hooks
from packing.torch._model.checks.limits import TIMES_ROUNDING, gap, nudged
from packing.torch._model.checks.sampling import Batch, Sample, as_in_training, sample
from packing.torch._model.checks.snapshot import Snapshot, holds, is_same
from packing.torch._model.core.dropout import devices_of, has_drawn, random_state
from packing.torch._model.core.state import unpacked
from packing.torch._model.core.warning import Obstacle

# A router may choose another expert by rounding alone. A real fault shows in every attempt.
_ATTEMPTS = 3
# In float32, a kernel that adds in another order is further off than one changed bit leads to.
_LEAST_FOR_STATES = 3e-5
_LEAST_FOR_GRADIENTS = 2e-4
_REMOVE_IT = "To get the gain, train without that layer or hook"


def find_side_effects(
    model: nn.Module, batches: tuple[Batch, Batch], ranks: Ranks, *, trains: bool, has_readers: bool
) -> Obstacle | None:
    """Runs two batches of one shape, with other tokens.

    `has_readers`: the program has other code of a user's own, which may read a hook's notes.
    """
    with as_in_training(model) as traces, watching_hooks(model) as hooks:
        # A layer may set itself up in its first call.
        sample(model, batches[0], 1.0 if trains else None)
        modules = Snapshot(model.modules())
        kept = _floats_or_arrays(traces.of_modules.changes()) if has_readers else []
        notes = traces.of_foreign_code.take_changes(with_appended=has_readers)
        gradients = sample(model, batches[1], 0.0 if trains else None).gradients
        other_notes = traces.of_foreign_code.take_changes(with_appended=has_readers)
        own_cause = side_effect(modules, gradients)
        if not own_cause and hooks.replaced_gradients:
            own_cause = "a hook changes the gradients inside its model"
        # A count of tokens is the same for both batches, and the experts' loads are not.
        if not own_cause and (kept or not is_same(notes, other_notes)):
            own_cause = "training may depend on what a hook or a layer keeps of a call"
    cause = ranks.first(own_cause)
    return Obstacle(cause, _REMOVE_IT) if cause else None


def side_effect(modules: Snapshot, gradients: list[Tensor]) -> str | None:
    """After a pass with a loss of zero, which gave these gradients."""
    if any(holds(change, _is_number) for change in modules.changes()):
        return "its model counts or averages what passes through it"
    if any((gradient.abs() > 0).any() for gradient in gradients):
        return "a layer adds a gradient of its own in the backward pass"
    return None


def _is_number(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) or type(value) in (int, float)


def _floats_or_arrays(changes: list[object]) -> list[object]:
    def is_computed(value: object) -> bool:
        if isinstance(value, Tensor):
            return value.is_floating_point() and not isinstance(value, nn.Parameter)
        return isinstance(value, float | np.ndarray)

    return [change for change in changes if holds(change, is_computed)]


def find_difference(
    model: nn.Module, batch: Batch, ranks: Ranks, *, trains: bool, training_mode: bool = True
) -> Obstacle | None:
    """Compares the packed model with the untouched one. With `trains`, the gradients too."""

    noisy: list[bool] = []

    def run(seed: int, *, packed: bool) -> Sample:
        with as_in_training(model, training_mode), nudged(model, seed):
            before = random_state(devices_of(model))
            with contextlib.nullcontext() if packed else unpacked(model):
                found = sample(model, batch, 1.0 if trains else None)
            noisy.append(has_drawn(before))
        return found

    for attempt in range(_ATTEMPTS):
        expected = run(2 * attempt, packed=False)
        if training_mode and ranks.any(noisy[0]):  # noise that we cannot turn off in training
            return find_difference(model, batch, ranks, trains=trains, training_mode=False)
        rounded = run(2 * attempt + 1, packed=False)
        differing = ranks.first(what_differs(run(2 * attempt, packed=True), expected, rounded))
        if differing is None:
            return None
    return Obstacle(
        f"its packed model gives other {differing} in training",
        "To get the gain, train without any layer, adapter or hook that mixes tokens",
    )


def what_differs(found: Sample, expected: Sample, rounded: Sample) -> str | None:
    rounding = gap(rounded.states, expected.states)
    if gap(found.states, expected.states) > TIMES_ROUNDING * rounding + _LEAST_FOR_STATES:
        return "outputs"
    if not expected.gradients:
        return None
    # A gradient that is nearly zero is all rounding, so it is measured against the others.
    size = _usual([float(gradient.norm()) for gradient in expected.gradients]) / 10
    triples = list(zip(found.gradients, expected.gradients, rounded.gradients, strict=True))
    roundings = [gap(other, theirs, size) for _, theirs, other in triples]
    usual = _usual(roundings)
    for (ours, theirs, _), rounding in zip(triples, roundings, strict=True):
        if gap(ours, theirs, size) > TIMES_ROUNDING * max(rounding, usual) + _LEAST_FOR_GRADIENTS:
            return "gradients"
    return None


def _usual(values: list[float]) -> float:
    """The median of those above zero."""
    return statistics.median([value for value in values if value > 0] or [0.0])
