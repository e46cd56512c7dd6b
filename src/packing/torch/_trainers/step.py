"""One optimizer step. The trainer's own loss sees its own micro-batches, and the model sees ours.

A first, quiet run of the loss shows each micro-batch's call of the model. The rows of those calls
then run slot by slot. Before a slot's backward pass, the quiet loss guesses its rows' gradients.
After the last forward pass, the real loss runs on all outputs. If it wants other gradients than
the guesses, or none were made, the earlier slots run again for the difference.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from packing.torch._distributed.exchange import Ranks
from packing.torch._model.sharding import is_sharded
from packing.torch._step.dropout import drawing_from, random_state
from packing.torch._step.heads import Head, Values
from packing.torch._step.regrouping import Regrouping
from packing.torch._trainers.calls import answering, autocast_as_now, keeping_tensors, quiet


@dataclass(eq=False)
class Microbatch:
    inputs: Any
    num_items: Any
    call: dict[str, Any] = field(default_factory=dict)  # the one with gradients
    others: list[dict[str, Any]] = field(default_factory=list)  # such as the reference's
    answers: list[Any] = field(default_factory=list)  # to the others


class Step:
    """`train(trainer, model, inputs, num_items)` is `Trainer.training_step`."""

    def __init__(
        self, trainer: Any, head: Head, batches: list[Microbatch], ranks: Ranks, train: Any
    ) -> None:
        self.trainer, self.head, self.batches, self.ranks = trainer, head, batches, ranks
        self.model, self.device, self.train = head.model, trainer.args.device, train
        self.is_sharded, self.quiet = is_sharded(self.model), quiet(trainer)
        self.guessed_wrong = False

    def capture(self) -> None:
        """Notes each micro-batch's calls. No model runs."""

        def answer(batch: Microbatch, _: Any, /, **call: Any) -> Any:
            if torch.is_grad_enabled():
                batch.call, self.autocast = call, autocast_as_now(self.device)
            else:
                batch.others.append(call)
            return self.head.answer(call, {})

        for batch in self.batches:
            with answering(self.trainer, self.model, functools.partial(answer, batch)):
                self._call_loss(self.quiet, batch)

    def answer_others(self, planned: list[Regrouping]) -> None:
        """Runs all micro-batches' other calls from within one's loss, which picks the adapter."""
        first, remaining = self.batches[0], iter(planned)

        def answer(module: Any, /, **call: Any) -> Any:
            if torch.is_grad_enabled():
                return self.head.answer(call, {})
            found = next(remaining).infer(type(self.head)(module))
            for batch, each in zip(self.batches, found, strict=True):
                batch.answers.append(each)
            return first.answers[-1]

        with answering(self.trainer, self.model, answer):
            self._call_loss(self.quiet, first)

    def as_they_are(self, infer: Callable[..., Any]) -> list[Tensor]:
        """Trains on the trainer's own micro-batches, and returns their losses."""

        def answer(module: Any, /, **call: Any) -> Any:
            if not torch.is_grad_enabled():
                return infer(module, call)
            if self.is_sharded:
                return module(**call)
            with self.ranks.guard():
                output = module(**call)
            self.ranks.gather(None)
            return output

        def loss(batch: Microbatch) -> Tensor:
            with answering(self.trainer, self.model, answer):
                return self._call_loss(self.trainer, batch)

        with self.ranks.unguarded():
            return [
                self._train(functools.partial(loss, each), syncs=each is self.batches[-1])
                for each in self.batches
            ]

    def regrouped(self, rows: Regrouping) -> list[Tensor]:
        """Trains on the plan, and returns the losses of the trainer's own micro-batches."""
        self.rows, self.owed = rows, [Values() for _ in self.batches]
        guesses, last, states = rows.plan.is_one_pass, len(rows.plan.slots) - 1, []
        self.runs_twice = last > 0 and not guesses
        rows.deal()
        for slot in range(last):
            states.append(random_state(self.device))
            if guesses:
                self._train(functools.partial(self._guess, slot), syncs=False)
            else:
                with torch.no_grad():
                    rows.collect(slot, self._run(slot))
        scale = self._train(functools.partial(self._settle, last), syncs=not self.runs_twice)
        for slot in range(last) if self.runs_twice else ():
            with drawing_from(states[slot], self.device):
                self._train(functools.partial(self._repay, slot), syncs=slot == last - 1)
        return [loss * scale for loss in self.losses]

    def _run(self, slot: int) -> Values:
        with self.autocast():
            return self.rows.run(slot)

    def _guess(self, slot: int) -> Tensor:
        values = self._run(slot)
        places = self.rows.collect(slot, values)
        guesses = {at: self._gradients(self.quiet, at)[1] for at in {each.call for each in places}}
        guesses = {
            at: {k: v.nan_to_num(0, 0, 0) for k, v in each.items()} for at, each in guesses.items()
        }
        for _, call, row in places:
            paid = self.rows.spans[call].take(guesses[call], row)
            self.rows.spans[call].put(
                self.owed[call], row, {k: -v for k, v in paid.items()}, self.device
            )
        return push(values, self.rows.hand_out(slot, guesses))

    def _settle(self, slot: int) -> Tensor:
        """The last slot, with the real loss."""
        values, gradients, self.losses = self._run(slot), {}, []
        places = self.rows.collect(slot, values)
        with self.ranks.unguarded():
            for at, batch in enumerate(self.batches):
                self._set_syncing(batch is self.batches[-1])
                loss, gradients[at] = self._gradients(self.trainer, at)
                self.losses.append(loss)
        for at, owed in enumerate(self.owed):
            owed.update({name: each + owed.get(name, 0) for name, each in gradients[at].items()})
        for _, call, row in places:
            for each in self.rows.spans[call].take(self.owed[call], row).values():
                each.zero_()
        if slot and not self.runs_twice:
            is_right = all(
                (each.abs() <= 1e-5 * gradients[at][name].abs()).all()
                for at, owed in enumerate(self.owed)
                for name, each in owed.items()
            )
            self.runs_twice = self.guessed_wrong = not all(self.ranks.gather(is_right))
        self._set_syncing(not self.runs_twice)  # or DeepSpeed would step the optimizer too soon
        return push(values, self.rows.hand_out(slot, gradients))

    def _repay(self, slot: int) -> Tensor:
        return push(self._run(slot), self.rows.hand_out(slot, dict(enumerate(self.owed))))

    def _gradients(self, trainer: Any, at: int) -> tuple[Tensor, Values]:
        """A micro-batch's loss on the values so far, and its gradient for those that it reads."""
        values = {name: each.detach() for name, each in self.rows.values[at].items()}
        leaves = {k: v.requires_grad_() for k, v in values.items() if v.is_floating_point()}
        answers = iter(self.batches[at].answers)

        def answer(_: Any, /, **call: Any) -> Any:
            return self.head.answer(call, values) if torch.is_grad_enabled() else next(answers)

        with keeping_tensors(), answering(self.trainer, self.model, answer):
            loss = self._call_loss(trainer, self.batches[at])
            found = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        return loss.detach(), {k: v for k, v in zip(leaves, found, strict=True) if v is not None}

    def _call_loss(self, trainer: Any, batch: Microbatch) -> Tensor:
        with trainer.compute_loss_context_manager():
            inputs = copy.copy(batch.inputs)
            loss: Tensor = trainer.compute_loss(
                self.model, inputs, num_items_in_batch=batch.num_items
            )
        return loss

    def _train(self, loss: Callable[[], Tensor], *, syncs: bool) -> Tensor:
        """A backward pass from `loss()`, which `Trainer` scales and hands to its back end."""
        self._set_syncing(syncs)
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.nullcontext() if syncs else self._no_sync())

            def compute_loss(*_: Any, **__: Any) -> Tensor:
                found = loss()
                stack.enter_context(self.ranks.unguarded(syncs or self.is_sharded))
                return found

            other, batch = copy.copy(self.trainer), self.batches[-1]
            other._prepare_inputs, other.compute_loss = (lambda inputs: inputs), compute_loss
            scaled: Tensor = self.train(other, self.model, batch.inputs, batch.num_items)
        return scaled

    def _set_syncing(self, syncs: bool) -> None:
        self.trainer.accelerator.gradient_state._set_sync_gradients(syncs)

    def _no_sync(self) -> Any:
        """What `Trainer` puts around all but a step's last micro-batch."""
        trainer, accelerator = self.trainer, self.trainer.accelerator
        always = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        if always or trainer.is_deepspeed_enabled:
            return contextlib.nullcontext()
        if trainer.is_distributed_loading_by_transformers and self.is_sharded:
            return trainer._defer_fsdp_gradient_reduction()
        return accelerator.no_sync(self.model)


def push(values: Values, gradients: Values) -> Tensor:
    """A loss of 1 whose backward pass gives `values` these gradients, and the first one zeros."""
    first = next(iter(values))
    if len(gradients.get(first, ())) != len(values[first]):  # it has no rows, or no targets
        gradients = {**gradients, first: torch.zeros_like(values[first])}
    names = [name for name in gradients if values[name].requires_grad and len(gradients[name])]
    loss: Tensor = _Push.apply([gradients[name] for name in names], *map(values.get, names))  # type: ignore[no-untyped-call]
    return loss


class _Push(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *values: Tensor) -> Tensor:
        ctx.gradients = [
            each.to(value.device) for each, value in zip(gradients, values, strict=True)
        ]
        return gradients[0].new_ones((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(each * scale.to(each.device) for each in ctx.gradients)
