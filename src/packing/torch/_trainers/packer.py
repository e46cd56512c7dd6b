"""What a packed trainer keeps between calls, and its choice of how each step and pass runs."""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packing.torch._distributed.exchange import Ranks
from packing.torch._model.enabling import enable_packing
from packing.torch._model.inspection import is_causal, nested_models, outermost
from packing.torch._model.sharding import is_sharded
from packing.torch._model.state import Packing, find_packing
from packing.torch._step.dropout import drawing_from, random_state
from packing.torch._step.heads import Call, ScoreHead
from packing.torch._step.planning import Planner, cost_of
from packing.torch._step.regrouping import Regrouping, counting
from packing.torch._step.rows import Unsupported
from packing.torch._trainers.kinds import KINDS, loss_obstacle, model_obstacle, stock_class
from packing.torch._trainers.step import Microbatch, Step


def models_of(trainer: Any) -> list[Any]:
    return [
        each for each in (trainer.model, getattr(trainer, "ref_model", None)) if each is not None
    ]


class Packer:
    """The state of one trainer, whose class was `original`."""

    def __init__(self, trainer: Any, capacity: int | None, shares: bool, check: bool) -> None:
        self.original, self.capacity, self.shares, self.check = (
            type(trainer),
            capacity,
            shares,
            check,
        )
        self.kind = KINDS[stock_class(self.original).__name__]
        accelerator = trainer.accelerator
        self.ranks = Ranks(
            accelerator.num_processes, accelerator.process_index, trainer.args.device
        )
        self.has_told = False
        self.run: Any = None  # the state of the trainer's run
        self.largest = 0  # the most rows times width that it has made in this run
        self.unlogged: Counter[str] = Counter()

    def enable(self, trainer: Any) -> None:
        """Enables packing. Ranks try the models at their first call, when all have the weights."""
        self.model = outermost(trainer.model)
        for model in models_of(trainer):
            shares = self.shares and is_causal(nested_models(outermost(model))[-1])
            enable_packing(model, share_prefixes=shares, check=self.check and self.ranks.count == 1)
            if (packing := find_packing(model)) and self.check and self.ranks.count > 1:
                packing.needs_trial = True

    def begin(self, trainer: Any) -> None:
        """Starts afresh if `train` was called anew, perhaps with another model or batch size."""
        if self.run is not trainer.state:
            self.run, self.largest, self.is_tried = trainer.state, 0, False
            self.batches: list[Microbatch] = []
            self.counted: Counter[str] = Counter()
            if outermost(trainer.model) is not self.model:
                self.enable(trainer)
            self.obstacle = self.find_obstacle(trainer)
            self.is_additive = self.kind.is_additive(trainer)

    def find_obstacle(self, trainer: Any) -> str | None:
        if cause := model_obstacle(trainer) or loss_obstacle(trainer, self.original):
            self.tell(cause)
        return cause

    def tell(self, cause: object) -> None:
        if not self.has_told:
            self.has_told = True
            warnings.warn(
                f"{self.original.__name__} keeps its own micro-batches, packed inside the model, "
                f"because {cause}. That trains the same, but is slower than regrouping them",
                stacklevel=2,
            )

    def training_step(
        self, trainer: Any, train: Callable[..., Tensor], model: Any, inputs: Any, num_items: Any
    ) -> Tensor:
        """Puts a micro-batch aside, and trains on all of them with the step's last."""
        self.begin(trainer)
        if (packing := find_packing(trainer.model)) is None:  # it was disabled on the model alone
            return train(trainer, model, inputs, num_items)
        before, is_last = packing.counts.copy(), trainer.accelerator.sync_gradients
        if self.obstacle:
            loss = train(trainer, model, inputs, num_items)
        else:
            model.train()
            if callable(getattr(trainer.optimizer, "train", None)):
                trainer.optimizer.train()
            self.batches.append(Microbatch(trainer._prepare_inputs(inputs), num_items))
            loss = torch.zeros((), device=trainer.args.device)
            if is_last:
                batches, self.batches = self.batches, []
                with self.ranks.guard():
                    step = Step(trainer, self.kind.head(model), batches, self.ranks, train)
                    loss = _total(trainer, self._step(trainer, step, packing))
        self.counted.update(packing.counts - before)
        if is_last:
            self.unlogged += sum(self.ranks.gather(self.counted), Counter())
            self.counted = Counter()
        return loss

    def _step(self, trainer: Any, step: Step, packing: Packing) -> list[Tensor]:
        step.capture()
        try:
            planned = self._plan(trainer, step)
            if planned and not self.is_tried:
                self._try(trainer, step, packing)
        except Unsupported as cause:
            planned = []
            self.tell(cause)
        if not planned:
            return step.as_they_are(functools.partial(self.infer, trainer))
        if planned[1:]:
            step.answer_others(planned[1:])
        with counting(step.model, planned[0].calls):
            losses = step.regrouped(planned[0])
        self.is_additive &= not step.guessed_wrong
        return losses

    def _plan(self, trainer: Any, step: Step) -> list[Regrouping]:
        """The calls with gradients, and then the others. Nothing if regrouping does not pay.

        A reference gets the policy's plan, so that rounding leaves equal models' outputs equal.
        """
        calls = [batch.call for batch in step.batches]
        shapes = [getattr(call.get("input_ids"), "shape", (0, 0)) for call in calls]
        self.largest = max(self.largest, *(shape[0] * shape[-1] for shape in shapes))
        regroup = functools.partial(
            Regrouping,
            step.head,
            ranks=self.ranks,
            planner=self._planner(trainer, self.largest, max(shape[0] for shape in shapes)),
            in_pairs=self.kind.in_pairs,
            is_additive=self.is_additive and not step.head.routes(calls[0]),
        )
        rows = regroup(calls)
        if not (rows.plan.is_needed or rows.plan.is_faster):
            return []
        return [rows, *map(regroup, zip(*(batch.others for batch in step.batches), strict=True))]

    def _try(self, trainer: Any, step: Step, packing: Packing) -> None:
        """Checks the head once in a run, and leaves no trace of that."""
        device, counts, cause = trainer.args.device, packing.counts.copy(), None
        try:
            with drawing_from(random_state(device), device), self.ranks.unguarded(step.is_sharded):
                step.head.check(step.batches[0].call, trainer.model)
        except Unsupported as error:
            cause = str(error)
        packing.counts, self.is_tried = counts, True
        self.obstacle = next(filter(None, self.ranks.gather(cause)), None)
        if self.obstacle:
            raise Unsupported(self.obstacle)

    def _planner(self, trainer: Any, largest: int, most_rows: int) -> Planner:
        packings = list(map(find_packing, models_of(trainer)))
        if None in packings:
            raise Unsupported("packing is disabled on one of its models")
        return Planner(
            capacity=self.capacity,
            largest=largest,
            most_rows=most_rows,
            shares=all(each and each.share_prefixes for each in packings),
            cost=cost_of(self.model.config),
        )

    def infer(self, trainer: Any, model: Any, call: Call) -> Any:
        """Answers a call without gradients, under any cap that the user gave."""
        if self.capacity and (self.kind.head is ScoreHead or call.get("fused_lm_head")):
            with contextlib.suppress(Unsupported):
                return self.regroup(trainer, model, call, None)
        with self.ranks.unguarded(is_sharded(model)):
            return model(**call)

    def regroup(self, trainer: Any, model: Any, call: Call, batch_size: int | None) -> Any:
        """Answers a call without gradients, which the trainer would split by `batch_size`."""
        count, width = call["input_ids"].shape
        count = min(batch_size or count, count)
        largest = max(self.largest, count * width)
        if batch_size and trainer.model.training:
            self.largest = largest
        head, planner = self.kind.head(model), self._planner(trainer, largest, count)
        with self.ranks.guard():
            rows = Regrouping(head, [call], self.ranks, planner, in_pairs=False, is_additive=True)
            if batch_size or rows.plan.is_needed:
                return rows.infer(head)[0]
        return model(**call)

    def saved_share(self) -> float | None:
        """Of the tokens that all ranks' trainers made since the last call."""
        counts, self.unlogged = self.unlogged, Counter()
        return 1 - counts["computed"] / counts["padded"] if counts["padded"] else None


def _total(trainer: Any, losses: list[Tensor]) -> Tensor:
    """The sum, in which `Trainer` has its running mean stand for a loss that is not finite."""
    total = torch.zeros_like(losses[0], dtype=torch.float32)
    for loss in losses:
        if trainer.args.logging_nan_inf_filter and not loss.isfinite():
            steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
            loss = (trainer._tr_loss + total) / steps
        total += loss
    return total
