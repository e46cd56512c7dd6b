"""Gradient caching: losses see cached outputs, and the plan is replayed for their gradients.

That is exact for any loss, and costs one more forward pass. Where a row's gradient can be predicted
from its own slot, it is applied at once, and only what the real losses want beyond it is replayed.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from packing import PackingError
from packing.torch._batch.moving import HOST, on_host
from packing.torch._model.core.dropout import RandomState, devices_of, drawing_from, random_state
from packing.torch._step.backend import Backend
from packing.torch._step.heads import Values
from packing.torch._step.predicting import Predictor
from packing.torch._step.regrouping import Regrouping

# From a slot and the values of this rank's own rows in it, to their loss. None if there are none.
SlotLoss = Callable[[int, Values], Tensor | None]
_ROUNDING = 1e-5, 1e-3  # between two runs of a loss: on the CPU, and there and on a GPU
WAY_OUT = "train without packing"


class GradientCache:
    """The pass with gradients. Call `forward`, then `backward` on each loss, then `replay`.

    Args:
        conditions: stands around each forward pass.
        weights: those for which a loss might ask its outputs for a gradient by itself.
    """

    def __init__(
        self,
        rows: Regrouping,
        backend: Backend,
        conditions: Callable[[], contextlib.AbstractContextManager[object]],
        weights: list[Tensor],
    ) -> None:
        self.rows = rows
        self._backend = backend
        self._conditions = conditions
        self._anchor = torch.zeros((), requires_grad=True)
        self._weights = weights
        self._predicted = Values()
        self._real = Values()
        self._states: list[RandomState] = []
        self._last: Values | None = None  # the last slot's values, with their graph
        self._last_nodes = range(0)
        self._scale: Tensor | float | None = None  # the back end's, during a backward pass
        self._reached: dict[Tensor, None] = {}  # the weights that the losses read themselves
        self.is_used = False  # a real loss has given the model a gradient

    def forward(self, predict: Predictor | None) -> None:
        rows = self.rows
        last = len(self.rows.plan.slots) - 1
        devices = devices_of(rows.head.model, rows.ranks.device)
        rows.deal()
        for slot in range(last + 1):
            self._states.append(random_state(devices))
            holds = slot == last and self._backend.holds_graphs
            predicts = predict is not None and rows.plan.idle <= slot < last
            with self._backend.unsynced(), torch.set_grad_enabled(holds or predicts):
                first = _next_node()
                values = self._run(slot)
            rows.collect(slot, values)
            if holds:
                self._last = values
                self._last_nodes = range(first, _next_node())
            elif predict is not None and predicts:
                self._push(values, rows.hand_out(self._predict(slot, predict), slot), syncs=False)

    def sweep(self, loss_of: SlotLoss) -> Values:
        """In place of all the rest: each slot's forward pass, loss and backward pass in turn."""
        rows = self.rows
        last = len(rows.plan.slots) - 1
        rows.deal()
        for slot in range(last + 1):
            with self._backend.unsynced():
                values = self._run(slot)
            rows.collect(slot, values)
            self._real = self._real or self._zeros()
            own = {name: rows.values[name][rows.indices(name, slot)] for name in self._real}
            leaves = {k: v.to(rows.ranks.device).requires_grad_() for k, v in own.items()}
            gradients, of_others = self._differentiate(loss_of(slot, leaves), leaves)
            for name, each in gradients.items():
                self._real[name][rows.indices(name, slot)] = each
            self._push(values, rows.hand_out(gradients, slot), slot == last, of_others)
        return self._real

    def _differentiate(self, loss: Tensor | None, values: Values) -> tuple[Values, Tensor | None]:
        """The gradients of `values`, and a term that gives any other leaves theirs."""
        if loss is None:
            return {
                name: torch.zeros_like(each, device=HOST) for name, each in values.items()
            }, None
        leaves = [node.variable for node in _graph(loss) if hasattr(node, "variable")]
        others = [leaf for leaf in leaves if not any(leaf is each for each in values.values())]
        if others and not set(others).isdisjoint(self.rows.head.model.parameters()):
            raise PackingError(
                "the loss reads the model's weights or a tensor from inside it, which is no sum "
                "over its rows; give such a term a backward pass of its own"
            )
        found = torch.autograd.grad(loss, [*values.values(), *others], materialize_grads=True)
        terms = [(x * y).sum().to(loss) for x, y in zip(others, found[len(values) :], strict=True)]
        gradients = on_host(dict(zip(values, found, strict=False)))
        return gradients, torch.stack(terms).sum() if terms else None

    @property
    def gradients(self) -> Values:
        """After `pending`, and if nothing was predicted: those of this rank's own values."""
        return self._real

    def _run(self, slot: int) -> Values:
        with self._conditions():
            return self.rows.run(slot)

    def _zeros(self, device: torch.device = HOST) -> Values:
        values = self.rows.values.items()
        return {
            name: torch.zeros_like(each, device=device)
            for name, each in values
            if each.is_floating_point()
        }

    def _predict(self, slot: int, predict: Predictor) -> Values:
        """The gradients of this rank's own rows in the slot. They are noted as applied."""
        self._predicted = self._predicted or self._zeros()
        predicted = predict(slot)
        found = Values()
        for name, applied in self._predicted.items():
            indices = self.rows.indices(name, slot)
            if name in predicted:
                applied[indices] = predicted[name].nan_to_num(0, 0, 0).to(applied)
            found[name] = applied[indices]
        return found

    def outputs(self, call: int) -> Values:
        """A call's values, whose gradients come to this cache."""
        values = self.rows.of_call(call)
        self._real = self._real or self._zeros(self.rows.ranks.device)
        names = list(self._real)

        def keep(gradients: tuple[Tensor | None, ...]) -> None:
            if self._scale is None:
                raise PackingError(
                    f"the loss takes a gradient by itself, before its rows have theirs; {WAY_OUT}"
                )
            self.is_used = True
            for name, each in zip(names, gradients, strict=True):
                if each is not None:
                    self._real[name][self.rows.span(name, call)] += each / self._scale

        floats = [values[name] for name in names]
        cached = _Cached.apply(keep, floats, self._anchor, *self._weights)  # type: ignore[no-untyped-call]
        return {**values, **dict(zip(names, cached, strict=True))}

    def release(self) -> None:
        """Frees the last slot's graph, to make room for a call that was not predicted."""
        self._last = None

    def backward(self, loss: Tensor, check: Callable[[bool], None]) -> None:
        """A real loss's backward pass. It is the back end's if it reaches more than the cache."""
        nodes = list(_graph(loss))
        if self._weights and any(node._sequence_nr() in self._last_nodes for node in nodes):
            raise PackingError(
                "the loss reads a tensor from inside the model, which ran on other rows than the "
                f"loss gave it; {WAY_OUT}"
            )
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        self._reached.update(dict.fromkeys(leaves))
        # With other ranks, a weight that a loss reads by itself still needs our pass to be reduced.
        if self.rows.ranks.count > 1:
            self.is_used |= any(isinstance(leaf, nn.Parameter) for leaf in leaves)
        check(bool(leaves))
        try:
            self._scale = 1.0
            if leaves or not loss.requires_grad:
                if loss.requires_grad:
                    loss.register_hook(lambda scale: setattr(self, "_scale", scale))  # type: ignore[no-untyped-call]
                self._backend.backward(loss, syncs=False)
            else:
                loss.backward(inputs=[self._anchor])  # type: ignore[no-untyped-call]
        finally:
            self._scale = None

    def pending(self) -> set[int]:
        """The slots in which this rank's losses want other gradients than were applied."""
        self._real, slots = on_host(self._real) or self._zeros(), range(len(self.rows.plan.slots))
        found = []
        rounding = _ROUNDING[self.rows.ranks.device.type != "cpu"]
        for name, real in self._real.items():
            if (predicted := self._predicted.get(name)) is not None and real.numel():
                size = real.abs().nan_to_num(
                    0, 0
                )  # an infinite gradient is never the predicted one
                is_right = (real - predicted).abs() <= rounding * (size + size.mean())
                is_right &= predicted != 0
                real.sub_(predicted).masked_fill_(is_right, 0)
            found.append(torch.stack([real[self.rows.indices(name, at)].any() for at in slots]))
        return set(torch.stack(found).any(dim=0).nonzero().flatten().tolist())

    def replay(self, pending: set[int], syncs: bool) -> None:
        """Backward passes for all ranks' `pending` slots. The last slot's is always made."""
        last = len(self.rows.plan.slots) - 1
        plan = self.rows.plan
        others = sorted(pending - {last})
        if others and plan.has_media:  # only the first and the last active slot reach every tower
            others = [*(each for each in others if each != plan.idle), plan.idle]
        order = [last, *others]
        for at, slot in enumerate(order, 1):
            values = self._last
            self._last = None
            if values is None:
                with self._backend.unsynced(), drawing_from(self._states[slot]):
                    values = self._run(slot)
            own = {name: each[self.rows.indices(name, slot)] for name, each in self._real.items()}
            self._push(values, self.rows.hand_out(own, slot), syncs and at == len(order))

    def _push(
        self, values: Values, gradients: Values, syncs: bool, more: Tensor | None = None
    ) -> None:
        names = [name for name in gradients if values[name].requires_grad]
        loss = _Push.apply([gradients[name] for name in names], *map(values.get, names))  # type: ignore[no-untyped-call]
        loss = loss if more is None else loss + more.to(loss)
        with self.rows.ranks.unguarded(syncs or self._backend.is_collective):
            self._backend.backward(loss, syncs=syncs, weights=self._reached)


def _next_node() -> int:
    """Autograd numbers the nodes that a thread makes."""
    with torch.enable_grad():
        return int(torch.zeros((), requires_grad=True).neg().grad_fn._sequence_nr())  # type: ignore[union-attr]


def _graph(loss: Tensor) -> Iterator[Node]:
    """The nodes between a loss and the cache, or its leaves."""
    seen = set()
    stack = [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen and not hasattr(node, "keep"):
            seen.add(node)
            yield node
            stack += [each for each, _ in node.next_functions]


class _Cached(torch.autograd.Function):
    """Copies of `values`, whose gradients go to `keep` and no further."""

    @staticmethod
    def forward(ctx: Any, keep: Any, values: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.keep = keep
        ctx.count = len(inputs)
        ctx.set_materialize_grads(False)
        return tuple(each.clone() for each in values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.keep(gradients)
        return (None,) * (2 + int(ctx.count))


class _Push(torch.autograd.Function):
    """A loss of 1 that gives `values` these gradients, and zeros to those of stand-ins."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *values: Tensor) -> Tensor:
        ctx.gradients = [
            torch.cat(
                [
                    each.to(value, non_blocking=True),
                    value.new_zeros(len(value) - len(each), *value.shape[1:]),
                ]
            )
            for each, value in zip(gradients, values, strict=True)
        ]
        return values[0].new_ones((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(each * scale.to(each.device, non_blocking=True) for each in ctx.gradients)
