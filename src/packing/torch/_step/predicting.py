"""Predicts the gradients of a slot's rows, before the real losses have run.

A slot holds rows of several micro-batches. If a row's gradient needs no other row's outputs, a
trusted copy of each of those micro-batches' losses gives it, and the backward pass can follow the
forward pass at once. A wrong prediction costs time, and never changes the result.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from packing.torch._batch.moving import HOST
from packing.torch._model.core.patching import keeping_tensors
from packing.torch._step.heads import Values
from packing.torch._step.regrouping import Regrouping

# From a slot, to the gradients of this rank's own rows in it. Any that it leaves out are zero.
Predictor = Callable[[int], Values]


def gradients_of(loss: Callable[[Values], Tensor], values: Values) -> Values:
    """The gradients of `loss(values)`."""
    values = {name: value.detach() for name, value in values.items()}
    leaves = Values()
    for name, value in values.items():
        if value.is_floating_point():
            leaves[name] = value.requires_grad_()
    with keeping_tensors():
        found = torch.autograd.grad(loss(values), [*leaves.values()], allow_unused=True)
    return {
        name: gradient for name, gradient in zip(leaves, found, strict=True) if gradient is not None
    }


class ByMicrobatch:
    """A `Predictor` that runs the loss of each micro-batch with a row in the slot.

    Often the gradient does not depend on the values, as in SFT and in GRPO's first iteration. The
    first micro-batch shows whether that is so, and then one run of each loss serves all its slots.
    """

    def __init__(self, rows: Regrouping, loss: Callable[[int, Values], Tensor]) -> None:
        self._rows = rows
        self._loss = loss
        self._is_constant: bool | None = None
        self._constants: dict[int, Values] = {}

    def __call__(self, slot: int) -> Values:
        rows = self._rows
        by_call = {call: self._of_call(call) for call in rows.calls_in(slot)}
        found = Values()
        for name in {name for gradients in by_call.values() for name in gradients}:
            indices = rows.indices(name, slot)
            found[name] = rows.values[name].new_zeros(len(indices), *rows.values[name].shape[1:])
            for call, gradients in by_call.items():
                if name in gradients:
                    span = rows.span(name, call)
                    is_inside = (span.start <= indices) & (indices < span.stop)
                    found[name][is_inside] = gradients[name][indices[is_inside] - span.start]
        return found

    def _of_call(self, call: int) -> Values:
        if call in self._constants:
            return self._constants[call]
        values = self._rows.of_call(call, HOST)
        found = gradients_of(lambda given: self._loss(call, given), values)
        if self._is_constant is None and any(gradient.any() for gradient in found.values()):
            others = gradients_of(lambda given: self._loss(call, given), _moved(values))
            self._is_constant = all(
                torch.equal(gradient, others[name]) for name, gradient in found.items()
            )
        if self._is_constant:
            self._constants[call] = found
        return found


def _moved(values: Values) -> Values:
    """Other values, each by an amount of its own."""

    def move(value: Tensor) -> Tensor:
        amounts = torch.arange(value.numel(), device=value.device).view(value.shape).sin() + 2
        return value - (amounts / 16).to(value.dtype)

    return {
        name: move(value) if value.is_floating_point() else value for name, value in values.items()
    }
