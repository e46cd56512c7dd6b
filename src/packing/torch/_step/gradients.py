"""Gradient caching: losses see cached outputs, and the plan is replayed for their gradients.

That is exact for any loss, and costs one more forward pass. Where a row's gradient can be predicted
from its own slot, it is applied at once, and only what the real losses want beyond it is replayed.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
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
# A prediction runs on the CPU. The real loss rounds differently from it, and more so on a GPU.
_CPU_ROUNDING = 1e-5
_GPU_ROUNDING = 1e-3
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
        """Runs every slot, and applies each predicted gradient.

        The last slot waits for the real losses, and keeps its graph if the back end allows that.
        """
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
                gradients = rows.hand_out(self._predict(slot, predict), slot)
                self._push(values, gradients, syncs=False)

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
            leaves = Values()
            for name in self._real:
                own = rows.values[name][rows.indices(name, slot)]
                leaves[name] = own.to(rows.ranks.device).requires_grad_()
            gradients, of_others = self._differentiate(loss_of(slot, leaves), leaves)
            for name, gradient in gradients.items():
                self._real[name][rows.indices(name, slot)] = gradient
            self._push(values, rows.hand_out(gradients, slot), syncs=slot == last, plus=of_others)
        return self._real

    def _differentiate(self, loss: Tensor | None, values: Values) -> tuple[Values, Tensor | None]:
        """The gradients of `values`, and a term that gives any other leaves theirs."""
        if loss is None:
            return _zeros_like(values, HOST), None
        own = set(values.values())
        others = [leaf for leaf in _leaves(_graph(loss)) if leaf not in own]
        if others and not set(others).isdisjoint(self.rows.head.model.parameters()):
            raise PackingError(
                "the loss reads the model's weights or a tensor from inside it, which is no sum "
                "over its rows; give such a term a backward pass of its own"
            )
        found = torch.autograd.grad(loss, [*values.values(), *others], materialize_grads=True)
        of_others = zip(others, found[len(values) :], strict=True)
        terms = [(leaf * gradient).sum().to(loss) for leaf, gradient in of_others]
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
        return _zeros_like(self.rows.values, device)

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
            for name, gradient in zip(names, gradients, strict=True):
                if gradient is not None:
                    self._real[name][self.rows.span(name, call)] += gradient / self._scale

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
        leaves = _leaves(nodes)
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
        """The slots in which this rank's losses want other gradients than were applied.

        From here on, the cache holds only what is still to be applied.
        """
        self._real = on_host(self._real) or self._zeros()
        rounding = _CPU_ROUNDING if self.rows.ranks.device.type == "cpu" else _GPU_ROUNDING
        pending = set()
        for name, real in self._real.items():
            predicted = self._predicted.get(name)
            if predicted is not None and real.numel():
                # An infinite gradient gets no tolerance, so it never passes for the predicted one.
                size = real.abs().nan_to_num(0, 0)
                is_right = (real - predicted).abs() <= rounding * (size + size.mean())
                is_right &= predicted != 0
                real.sub_(predicted).masked_fill_(is_right, 0)
            for slot in range(len(self.rows.plan.slots)):
                if real[self.rows.indices(name, slot)].any():
                    pending.add(slot)
        return pending

    def replay(self, pending: set[int], syncs: bool) -> None:
        """Backward passes for all ranks' `pending` slots. The last slot's is always made."""
        last = len(self.rows.plan.slots) - 1
        plan = self.rows.plan
        others = sorted(pending - {last})
        if others and plan.has_media:  # only the first and the last active slot reach every tower
            others = [*(slot for slot in others if slot != plan.idle), plan.idle]
        order = [last, *others]
        for turn, slot in enumerate(order, 1):
            values = self._last
            self._last = None
            if values is None:
                with self._backend.unsynced(), drawing_from(self._states[slot]):
                    values = self._run(slot)
            own = {name: real[self.rows.indices(name, slot)] for name, real in self._real.items()}
            self._push(values, self.rows.hand_out(own, slot), syncs=syncs and turn == len(order))

    def _push(
        self, values: Values, gradients: Values, *, syncs: bool, plus: Tensor | None = None
    ) -> None:
        """One backward pass, which gives `values` these gradients. `plus` is a further loss."""
        names = [name for name in gradients if values[name].requires_grad]
        loss = _Push.apply([gradients[name] for name in names], *map(values.get, names))  # type: ignore[no-untyped-call]
        if plus is not None:
            loss = loss + plus.to(loss)
        with self.rows.ranks.unguarded(syncs or self._backend.is_collective):
            self._backend.backward(loss, syncs=syncs, weights=self._reached)


def _zeros_like(values: Values, device: torch.device) -> Values:
    """A gradient of zero for each of `values` that can have one."""
    return {
        name: torch.zeros_like(value, device=device)
        for name, value in values.items()
        if value.is_floating_point()
    }


def _leaves(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _next_node() -> int:
    """The number that autograd gives next. Two of these tell which nodes were made in between."""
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
            stack += [parent for parent, _ in node.next_functions]


class _Cached(torch.autograd.Function):
    """Copies of `values`, whose gradients go to `keep` and no further."""

    @staticmethod
    def forward(ctx: Any, keep: Any, values: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.keep = keep
        ctx.count = len(inputs)
        ctx.set_materialize_grads(False)
        return tuple(value.clone() for value in values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.keep(gradients)
        return (None,) * (2 + int(ctx.count))


class _Push(torch.autograd.Function):
    """A loss of 1 that gives `values` these gradients, and zeros to those of stand-ins."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *values: Tensor) -> Tensor:
        ctx.gradients = []
        for gradient, value in zip(gradients, values, strict=True):
            of_stand_ins = value.new_zeros(len(value) - len(gradient), *value.shape[1:])
            ctx.gradients.append(torch.cat([gradient.to(value, non_blocking=True), of_stand_ins]))
        return values[0].new_ones((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(
            gradient * scale.to(gradient.device, non_blocking=True) for gradient in ctx.gradients
        )
