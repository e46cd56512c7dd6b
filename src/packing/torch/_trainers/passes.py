"""A packed trainer's calls outside a regrouped step: scoring, evaluation, and its own batches."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from packing._private_names import missing
from packing.torch._batch.moving import on_host
from packing.torch._model.core.inspection import pools
from packing.torch._model.core.sharding import is_sharded
from packing.torch._model.core.state import find_packing, unpacked
from packing.torch._step.backend import find_ddp
from packing.torch._step.heads import CausalHead
from packing.torch._step.rows import Unsupported
from packing.torch._trainers.calls import answering
from packing.torch._trainers.fused_head import FusedHead
from packing.torch._trainers.kinds import (
    LOG_PROBS,
    library_obstacle,
    model_obstacle,
    models_of,
    own_loss,
    step_obstacle,
)
from packing.torch._trainers.packer import Packer
from packing.torch._trainers.stock import own_code, quiet

if TYPE_CHECKING:
    from transformers import Trainer


@contextlib.contextmanager
def computing_loss(packer: Packer, trainer: "Trainer", model: nn.Module) -> Iterator[None]:
    """On a CPU, TRL's head scores all positions, so any call gets only its targets scored."""

    def answer(module: nn.Module, /, *args: Any, **call: Any) -> Any:
        is_fused = call.get("fused_lm_head") and call.get("return_dict") is not False
        if (
            is_fused
            and not args
            and find_packing(module)
            and not packer.checks.has_new_hook(module)
        ):
            head, inner = FusedHead(module), getattr(find_ddp(module), "module", module)
            with contextlib.suppress(Unsupported):
                if not head.routes(call) and not packer.checks.head_fault(inner, head, call):
                    return head.answer(call, head.alone(call))
        return module(*args, **call)

    was_in_loss, packer.is_in_loss = packer.is_in_loss, torch.is_grad_enabled()
    is_served = packer.window is not None and packer.window.is_regrouped
    helps = packer.is_in_loss and not is_served and packer.ranks.device.type == "cpu"
    helps = helps and not is_sharded(model) and not model_obstacle(trainer)
    helps = helps and not missing("fused head")
    try:
        with answering({model, *models_of(trainer)} if helps else (), answer):
            yield
    finally:
        packer.is_in_loss = was_in_loss


def scoring(
    packer: Packer,
    trainer: "Trainer",
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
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
    if not (given.get("batch_size") or packer.capacity):
        return contextlib.nullcontext()
    given, is_trusted = on_host(given), not own_code(trainer, packer.stock, LOG_PROBS)
    return _inferring(packer, trainer, model, lambda: method(**given), is_trusted, True)


@contextlib.contextmanager
def evaluating(
    packer: Packer, trainer: "Trainer", model: nn.Module, inputs: Any, is_loss_only: bool
) -> Iterator[None]:
    """Stands around `prediction_step`."""
    packer.has_own_loss, models = bool(own_loss(trainer, packer.stock)), models_of(trainer)
    if packer.ranks.count == 1 and packer.has_own_loss:
        packer.checks.check_models(models + packer.helpers, packer.has_own_loss)
    is_online = hasattr(trainer, LOG_PROBS)
    is_padded = isinstance(inputs, Mapping) and inputs.get("attention_mask") is not None
    with contextlib.ExitStack() as stack:
        stack.enter_context(packer.as_checked(trainer, inputs))
        if is_padded and not (is_loss_only or is_online or pools(packer.model)):
            # Whoever gets the logits may read those at padding.
            stack.enter_context(unpacked(*models))
        elif packer.capacity and not is_online and packer.kind.head is not CausalHead:
            other = quiet(trainer, packer.stock, moves=False)

            def loss() -> Any:
                return other.compute_loss(model, other._prepare_inputs(inputs))

            if not step_obstacle(trainer, packer.stock, model):
                stack.enter_context(
                    _inferring(packer, trainer, model, loss, not packer.has_own_loss)
                )
        yield


def _inferring(
    packer: Packer,
    trainer: "Trainer",
    model: nn.Module,
    function: Callable[[], Any],
    is_trusted: bool,
    is_one_pass: bool = False,
) -> contextlib.AbstractContextManager[None]:
    """Runs the calls that `function` makes without gradients, and then serves them."""
    if all(map(find_packing, models_of(trainer))) and not model_obstacle(trainer):
        with contextlib.suppress(Unsupported), packer.ranks.guard(), torch.no_grad():
            step = packer.new_step(trainer, model, [function], is_trusted, is_one_pass)
            in_training = is_one_pass and models_of(trainer)[0].training
            if step.plan(packer.new_planner(trainer, step.calls(0), in_training)):
                step.forward()
                return step.serving(0)
    return contextlib.nullcontext()
