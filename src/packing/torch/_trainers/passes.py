"""A packed trainer's calls outside a regrouped step: scoring, evaluation, and its own batches.

A callback may make such a call on one rank only. So rows move between ranks only where all of them
are known to be calling: within TRL's own generation, or on a model whose weights they share.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from packing._private_names import missing
from packing.torch._batch.moving import on_host
from packing.torch._distributed.exchange import Ranks
from packing.torch._model.core.answering import answering
from packing.torch._model.core.foreign import foreign_hooks, has_foreign_code, is_foreign
from packing.torch._model.core.inspection import pools
from packing.torch._model.core.sharding import is_sharded
from packing.torch._model.core.state import find_packing, unpacked
from packing.torch._step.heads import CausalHead
from packing.torch._step.rows import Unsupported
from packing.torch._step.traits import LossTraits
from packing.torch._trainers.fused_head import FusedHead
from packing.torch._trainers.kinds import LOG_PROBS, models_of
from packing.torch._trainers.obstacles import (
    OwnCode,
    library_obstacle,
    model_obstacle,
    step_obstacle,
)
from packing.torch._trainers.packer import Packer
from packing.torch._trainers.stock import own_code, quiet

if TYPE_CHECKING:
    from transformers import Trainer


@contextlib.contextmanager
def computing_loss(packer: Packer, trainer: "Trainer", model: nn.Module) -> Iterator[None]:
    """Stands around `compute_loss`, for the calls that run by themselves."""
    auditor = packer.run.auditor
    is_users = packer.own_code.has_users_loss
    is_served = packer.window is not None and packer.window.is_regrouped
    # On a CPU, TRL's head scores all positions, so we give it only the targets.
    picks_targets = (
        torch.is_grad_enabled()
        and not is_served
        and packer.run.ranks.device.type == "cpu"
        and not is_sharded(model)
        and not model_obstacle(trainer)
        and not missing("fused head")
    )

    def answer(module: nn.Module, /, *args: Any, **call: Any) -> Any:
        with auditor.audited(module, call) if is_users else contextlib.nullcontext():
            is_fused = call.get("fused_lm_head") and call.get("return_dict") is not False
            is_watched = is_users and foreign_hooks(module.modules())
            if picks_targets and is_fused and not args and find_packing(module) and not is_watched:
                head = FusedHead(module)
                with contextlib.suppress(Unsupported):
                    if not head.routes(call) and not auditor.head_fault(head, call):
                        return head.answer(call, head.alone(call))
            return module(*args, **call)

    models = packer.models(trainer, model)
    # A step that is being served intercepts the policy and the reference by itself.
    answered = packer.helpers if is_served else [*models, *models_of(trainer)]
    is_checked = not is_users and not packer.own_code.is_unchecked_trainer
    known = [held for held in models if is_checked and not is_foreign(held)]
    was_in_loss = packer.is_in_loss
    packer.is_in_loss = torch.is_grad_enabled()
    try:
        with (
            packer.called_by(known, is_known=True),
            answering(answered if picks_targets or is_users else (), answer),
        ):
            yield
    finally:
        packer.is_in_loss = was_in_loss


def scoring(
    packer: Packer,
    trainer: "Trainer",
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    is_called_by_trl: bool,
) -> contextlib.AbstractContextManager[None]:
    """Stands around a pass for old or reference log-probabilities."""
    if torch.is_grad_enabled() or packer.is_in_loss or packer.window is not None:
        return contextlib.nullcontext()
    if library_obstacle(packer.stock):
        return contextlib.nullcontext()
    method = getattr(quiet(trainer, packer.stock, moves=False), LOG_PROBS)
    try:
        given = inspect.signature(method).bind(model, *args, **kwargs).arguments
    except TypeError:  # a subclass has other arguments
        return contextlib.nullcontext()
    # Without a batch size, this is a loss being evaluated, which fits the trainer's own cap.
    if not (given.get("batch_size") or packer.run.capacity):
        return contextlib.nullcontext()
    given = on_host(given)
    is_everyone = is_sharded(model) or (is_called_by_trl and packer.is_in_step)
    return _inferring(
        packer,
        trainer,
        model,
        lambda: method(**given),
        ranks=packer.run.ranks if is_everyone else packer.run.ranks.alone(),
        is_trusted=not own_code(trainer, packer.stock, LOG_PROBS),
        is_scoring=True,
    )


@contextlib.contextmanager
def evaluating(
    packer: Packer, trainer: "Trainer", model: nn.Module, inputs: Any, is_loss_only: bool
) -> Iterator[None]:
    """Stands around `prediction_step`."""
    ranks = packer.run.ranks if is_sharded(model) else packer.run.ranks.alone()
    packer.own_code = OwnCode.of_any(ranks.gather(OwnCode.of(trainer, packer.stock)))
    models = models_of(trainer)
    is_online = hasattr(trainer, LOG_PROBS)
    is_padded = isinstance(inputs, Mapping) and inputs.get("attention_mask") is not None
    # No audit runs here, and a user's loss may read what a user's hook or layer has kept.
    is_unsafe = packer.own_code.has_users_loss and ranks.any(has_foreign_code(*models))
    with contextlib.ExitStack() as stack:
        stack.enter_context(packer.as_audited(trainer, inputs))
        # Whoever gets the logits may read those at padding.
        gives_logits = not (is_loss_only or is_online or pools(packer.model))
        if (is_padded and gives_logits) or (is_unsafe and (is_padded or is_online)):
            stack.enter_context(unpacked(*models))
        elif packer.run.capacity and not is_online and packer.kind.head is not CausalHead:
            other = quiet(trainer, packer.stock, moves=False)

            def loss() -> Any:
                return other.compute_loss(model, other._prepare_inputs(inputs))

            if not ranks.any(bool(step_obstacle(trainer, packer.stock, model))):
                is_trusted = not packer.own_code.has_loss
                stack.enter_context(
                    _inferring(packer, trainer, model, loss, ranks=ranks, is_trusted=is_trusted)
                )
        yield


def _inferring(
    packer: Packer,
    trainer: "Trainer",
    model: nn.Module,
    function: Callable[[], Any],
    *,
    ranks: Ranks,
    is_trusted: bool,
    is_scoring: bool = False,
) -> contextlib.AbstractContextManager[None]:
    """Runs the calls that `function` makes without gradients, and then serves them."""
    is_able = all(map(find_packing, models_of(trainer))) and not model_obstacle(trainer)
    abilities, trusts = zip(*ranks.gather((is_able, is_trusted)), strict=True)
    is_trusted = all(trusts)
    if all(abilities):
        with contextlib.suppress(Unsupported), ranks.guard(), torch.no_grad():
            interception = packer.intercept(
                trainer,
                model,
                [function],
                is_trusted=is_trusted,
                ranks=ranks,
                has_one_pass=is_scoring,
            )
            largest = max(packer.largest, interception.largest)
            if is_scoring and packer.is_in_step:
                packer.largest = largest
            interception.plan(largest, LossTraits(is_trusted=is_trusted))
            if interception.is_worth_it:
                interception.forward()
                return interception.serving(0)
    return contextlib.nullcontext()
