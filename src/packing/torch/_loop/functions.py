"""`forward` and `forward_backward`.

Both read a rank's rows, pack the model, and run one `Step` with all other ranks. The loss is a sum
over rows, so each slot's loss runs between that slot's forward and backward pass.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from packing import PackingError
from packing._core.inputs import flag, whole_number
from packing.torch._distributed.exchange import Group, Ranks
from packing.torch._loop.backend import Backward, LoopBackend, ranks_of
from packing.torch._loop.comparing import compare_with_padded
from packing.torch._loop.head import LoopHead
from packing.torch._loop.losses import LossFunction, Outputs, PartLosses
from packing.torch._loop.rows import LoopBatch, stand_in
from packing.torch._model.core.families import scales_by_width
from packing.torch._model.core.inspection import outermost
from packing.torch._model.core.sharding import is_deepspeed, is_sharded
from packing.torch._model.core.state import find_packing
from packing.torch._model.enabling import enable_packing
from packing.torch._model.heads.logprobs import check_model, check_temperature
from packing.torch._step.backend import forget_passes
from packing.torch._step.comparing import refuse_gradient_hooks
from packing.torch._step.rows import Unsupported
from packing.torch._step.run import Run
from packing.torch._step.step import Step
from packing.torch._step.traits import LossTraits


@dataclass
class _Loop:
    """What a model's calls of one of the two functions remember."""

    run: Run
    checked_losses: set[object] = field(default_factory=set)  # by their code
    has_deferred: bool = False  # the last call left gradients that are yet to be reduced


def forward(
    model: nn.Module,
    batch: Any,
    *,
    capacity: int,
    mask: str | None = None,
    group: Group = None,
    temperature: float = 1.0,
    entropy: bool = False,
) -> Outputs:
    """The log-probabilities of one rank's rows, without gradients: those of a reference, say.

    The arguments are those of `forward_backward`. All ranks of the group must call it together.
    """
    ranks = ranks_of(model, group)
    with ranks.together():
        rows = LoopBatch(batch, mask, None, ranks.device)
        head = _checked_head(model, rows, capacity, temperature, entropy)
    loop = _loop_of(model, ranks, capacity, trains=False)
    loop.run.auditor.can_differentiate = False
    with torch.no_grad(), _refusing(), ranks.guard():
        step = _plan(loop.run, head, rows, None)
        with loop.run.tally.counting(model, padded=sum(rows.widths)):
            step.infer()
    torch.clear_autocast_cache()  # its copies of the weights have no gradient
    return _result(loop.run, step, rows)


def forward_backward(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    *,
    capacity: int,
    mask: str | None = None,
    group: Group = None,
    together: Any = None,
    temperature: float = 1.0,
    entropy: bool = False,
    backward: Backward | None = None,
    compare: bool = False,
) -> Outputs:
    """Adds the gradient of one rank's rows of one optimizer step, and computes each prompt once.

    The gradient is the one that each rank would get from one call of `loss_fn` on all its own rows,
    and one backward pass. Rows run on whichever rank shares most with them. All ranks of the group
    must call it together, though they may hold unequal numbers of rows, or none. The model is
    packed in place, as by `enable_packing(model, share_prefixes=True)`.

    Args:
        model: a causal language model, in any wrappers such as DDP, FSDP, DeepSpeed and PEFT.
        batch: a dict of padded tensors with `input_ids`, or a list of samples. It may have images.
        loss_fn: takes `Outputs` and a part, and returns a sum over the part's rows. A part is a
            padded dict with every column of some of this rank's rows. The first call runs it a few
            more times, and raises if it is not such a sum.
        capacity: the most tokens to compute at a time. A longer row runs alone.
        mask: the column that marks the wanted tokens. A row with none is not computed.
        group: the ranks that exchange rows. By default, those that the model's wrapper spans.
        together: a column's name, or a label for each row. Rows with one label stay in one part.
        temperature: divides the logits.
        entropy: also compute the entropy of the same distributions.
        backward: stands for `Tensor.backward`, as a gradient scaler needs. DeepSpeed's is found.
        compare: also run the rows in padded batches, print a verdict, and add it to `metrics`.
    """
    ranks = ranks_of(model, group)
    backend = LoopBackend(model, backward, ranks.device)
    with ranks.together():
        rows = LoopBatch(batch, mask, together, ranks.device)
        rows.refuse_fixed_columns(has_other_ranks=ranks.count > 1)
        head = _checked_head(model, rows, capacity, temperature, entropy)
        _check_training(model, loss_fn, backend, flag(compare, "compare"))
    if compare:
        refuse_gradient_hooks(model, ranks)
    loop = _loop_of(model, ranks, capacity, trains=True)
    has_gradients = loop.has_deferred or any(
        weight.grad is not None for weight in model.parameters()
    )
    loop.run.auditor.can_differentiate = not ranks.any(is_sharded(model) and has_gradients)
    loop.has_deferred = backend.is_deferred
    with torch.enable_grad(), _refusing(), ranks.guard():
        step = _plan(loop.run, head, rows, backend)
        losses = PartLosses(rows, step.rows, loss_fn)
        with loop.run.tally.counting(model, padded=sum(rows.widths)):
            loop.run.tally.is_listening = False
            gradients = step.train_by_slot(losses.of_slot, losses.of_all)
        code = getattr(getattr(loss_fn, "func", loss_fn), "__code__", type(loss_fn))
        if ranks.any(code not in loop.checked_losses) and losses.check_sum(ranks):
            loop.checked_losses.add(code)
        result = _result(loop.run, step, rows, losses.total)
        if compare:
            result.metrics.update(compare_with_padded(step, gradients, backend))
    return result


def _checked_head(
    model: nn.Module, rows: LoopBatch, capacity: int, temperature: float, entropy: bool
) -> LoopHead:
    whole_number(capacity, "capacity")
    check_model(model)
    check_temperature(temperature)
    head = LoopHead(model, float(temperature), flag(entropy, "entropy"))
    rope = getattr(head.config, "rope_parameters", None) or {}
    most = getattr(head.config, "max_position_embeddings", 0)
    usual = rope.get("original_max_position_embeddings") or most
    if scales_by_width(head.config) and max(rows.widths, default=0) > usual:
        raise PackingError(
            f"past {usual:,} tokens, this model's rotary embeddings depend on a batch's width, so "
            "its rows cannot be regrouped; use microbatches with padded=True"
        )
    return head


def _check_training(model: nn.Module, loss_fn: object, backend: LoopBackend, compare: bool) -> None:
    if not callable(loss_fn):
        raise PackingError(f"loss_fn is a {type(loss_fn).__name__}; give a function")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise PackingError("no weight of this model needs a gradient; call forward in its place")
    if compare and (is_deepspeed(model) or backend.is_deferred):
        raise PackingError(
            "a step cannot run twice under DeepSpeed or within no_sync; leave out compare"
        )


def _loop_of(model: nn.Module, ranks: Ranks, capacity: int, *, trains: bool) -> _Loop:
    """Packs the model if it is not yet. The trial runs within a call, when FSDP has its weights."""
    packing = find_packing(model)
    if packing is None or not packing.share_prefixes:
        enable_packing(model, share_prefixes=True, check=not is_sharded(model))
        packing = outermost(model)._packing
        packing.needs_trial |= is_sharded(model)
    loop: _Loop = packing.loops.setdefault((trains, ranks.group), _Loop(Run(ranks)))
    loop.run.ranks = ranks
    loop.run.capacity = int(capacity)
    loop.run.auditor.after_a_pass = functools.partial(forget_passes, model)
    loop.run.restart()
    return loop


def _plan(run: Run, head: LoopHead, rows: LoopBatch, backend: LoopBackend | None) -> Step:
    assert run.capacity is not None
    run.begin_step([head.model], has_readers=False)
    names = run.ranks.first(list(rows.rows[0].columns) if rows.rows else None)
    own = rows.rows or [stand_in(names or ["input_ids", "attention_mask"])]
    traits = LossTraits(together=[[rows.labels[index] for index in rows.computed] or [0]])
    step = Step(run, head, [head.call_of(own)], largest=run.capacity, loss=traits, backend=backend)
    step.audit()
    return step


def _result(run: Run, step: Step, rows: LoopBatch, loss: Tensor | None = None) -> Outputs:
    if loss is None:
        run.tally.add(step.rows.rows)
    run.end_step()
    values = {name: rows.as_given(value) for name, value in step.rows.of_call(0).items()}
    return Outputs(
        log_probs=values["log_probs"],
        entropy=values.get("entropy"),
        loss=loss,
        metrics=run.tally.metrics(trains=loss is not None),
    )


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """A loop has no micro-batches of its own to fall back on."""
    try:
        yield
    except Unsupported as error:
        raise PackingError(
            f"this step's rows cannot be regrouped, because {error.obstacle.cause}; run them "
            "unpacked, in the parts of microbatches(padded=True)"
        ) from error
