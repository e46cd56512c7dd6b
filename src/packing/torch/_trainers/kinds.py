"""What we know of particular trainers, and what keeps one from being regrouped."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from packing import PackingError
from packing._private_names import missing, release_of
from packing.torch._model.checks.snapshot import foreign_hooks, home, is_foreign
from packing.torch._model.core.families import scales_by_width
from packing.torch._model.core.inspection import is_causal, nested_models, outermost
from packing.torch._step.backend import find_ddp
from packing.torch._step.heads import CausalHead, Head, ScoreHead
from packing.torch._trainers.fused_head import FusedHead
from packing.torch._trainers.stock import names_in, own_code

if TYPE_CHECKING:
    from transformers import Trainer

LOG_PROBS = "_get_per_token_logps_and_entropies"
_FIRST_FUSED_HEAD = (1, 15)  # the release of TRL that added it
_OWN_FORWARD = "its model has a forward or a loss_function that is not transformers' own"


@dataclass(frozen=True, kw_only=True)
class Kind:
    """How a stock trainer uses its model.

    Attributes:
        in_pairs: its loss reads each row of a batch's first half with that of the second.
        is_additive: whether a row's or a pair's gradient needs no other row's outputs. This only
            saves time: a step that finds otherwise corrects itself.
        follows_advantages: whether a row whose advantage is 0 has no gradient. So does this.
    """

    head: type[Head] = FusedHead
    in_pairs: bool = False
    is_additive: Callable[[Any], bool] = lambda trainer: True
    follows_advantages: Callable[[Any], bool] = lambda trainer: False


KINDS = {
    "GRPOTrainer": Kind(
        is_additive=lambda trainer: trainer.top_entropy_quantile >= 1,
        follows_advantages=lambda trainer: not (trainer.beta or trainer._entropy_bonus_enabled),
    ),
    "RLOOTrainer": Kind(follows_advantages=lambda trainer: True),
    "DPOTrainer": Kind(
        in_pairs=True,
        is_additive=lambda trainer: not any("aot" in each for each in trainer.loss_types),
    ),
    "KTOTrainer": Kind(  # its baseline is a mean over the ranks
        is_additive=lambda trainer: trainer.args.world_size == 1 or not trainer.calculate_KL
    ),
    "RewardTrainer": Kind(head=ScoreHead, in_pairs=True),
    "SFTTrainer": Kind(),
    "Trainer": Kind(head=CausalHead),
}


def _is_theirs(each: Any) -> bool:
    return str(getattr(each, "__module__", "")).startswith(("trl.trainer.", "transformers."))


def stock_class(kind: type) -> type:
    return next(each for each in kind.__mro__ if each.__name__ in KINDS and _is_theirs(each))


def packs_by_itself(trainer: "Trainer") -> bool:
    """TRL's `AsyncGRPOTrainer` does. Axolotl has another class of that name, which does not."""
    return any(
        each.__name__ == "AsyncGRPOTrainer" and each.__module__.startswith("trl.")
        for each in type(trainer).__mro__
    )


def library_obstacle(stock: type) -> str | None:
    """Why this release of TRL cannot be regrouped, if so."""
    if KINDS[stock.__name__].head is FusedHead:
        trl = sys.modules["trl"]
        if release_of(trl) < _FIRST_FUSED_HEAD:
            return (
                f"TRL {trl.__version__} computes all the logits of each one; upgrading to TRL 1.15 "
                "or later would gain more"
            )
        if cause := missing("fused head"):
            return cause
    return missing(stock.__name__)


def models_of(trainer: "Trainer") -> list[nn.Module]:
    """The policy, and any reference."""
    found = trainer.model, getattr(trainer, "ref_model", None)
    return [each for each in found if each is not None]


def helpers_of(trainer: "Trainer") -> list[nn.Module]:
    """The other transformers models that it holds, such as reward models and teachers."""
    found, seen = [], {outermost(each) for each in models_of(trainer)}
    for value in vars(trainer).values():
        value = list(value.values()) if isinstance(value, dict) else value
        for each in value[:64] if isinstance(value, list | tuple) else [value]:
            with contextlib.suppress(PackingError):
                if isinstance(each, nn.Module) and outermost(each) not in seen:
                    seen.add(outermost(each))
                    found.append(each)
    return found


def refuse_parallelism(trainer: "Trainer") -> None:
    if trainer.args.n_gpu > 1:
        raise PackingError(
            "this trainer would run its model on several GPUs in one process; start one process "
            "per GPU with torchrun, or show it one GPU with CUDA_VISIBLE_DEVICES"
        )
    if trainer.get_cp_size() > 1 or trainer.get_sp_size() > 1:
        raise PackingError(
            "context parallelism gives each rank a part of every row, and packing needs them "
            "whole; leave one of the two off"
        )


def model_obstacle(trainer: "Trainer") -> str | None:
    """Why a row's outputs may depend on the batch that it is in, or may not move."""
    config = outermost(trainer.model).config.get_text_config()
    adapters = getattr(trainer.model, "peft_config", {}).values()
    causes = {
        "several ranks share each batch": trainer.get_tp_size() > 1,
        "NEFTune's noise depends on a batch's width": trainer.neftune_noise_alpha,
        "its rotary embeddings depend on a batch's width": scales_by_width(config),
        "its model returns every layer's values": config.output_attentions
        or config.output_hidden_states,
        "its adapter adds tokens, or acts on only some": any(
            each.is_prompt_learning or getattr(each, "alora_invocation_tokens", None)
            for each in adapters
        ),
        _OWN_FORWARD: not all(_is_stock(x.forward) for y in models_of(trainer) for x in _around(y)),
        "its model has a hook that sees each batch": any(map(_has_outer_hook, models_of(trainer))),
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def _around(model: nn.Module) -> list[nn.Module]:
    """The transformers model, and its wrappers."""
    found, inner = [model], outermost(model)
    while found[-1] is not inner:
        found.append(next(each for each in found[-1].children() if inner in each.modules()))
    return found


def _has_outer_hook(model: nn.Module) -> bool:
    return bool(foreign_hooks(_around(model)))


def _is_stock(function: object) -> bool:
    """With all that it wraps. TRL's head takes the place of the `forward` that it wraps."""
    wrapped = getattr(function, "__wrapped__", None)
    is_last = wrapped is None or home(function).startswith("trl.")
    return not is_foreign(function) and (is_last or _is_stock(wrapped))


def has_gradient_hook(weight: Any) -> bool:
    """One that the back end did not add, as a layerwise optimizer's or a clamp."""
    tables = weight._backward_hooks, weight._post_accumulate_grad_hooks
    hooks = (hook for table in tables for hook in (table or {}).values())
    return any(not home(hook).startswith(("torch.distributed.", "deepspeed.")) for hook in hooks)


def _drops_gradients(engine: nn.Module) -> bool:
    """ZeRO-1 and 2 with offloading kept only the first and the last backward pass of a step."""
    if not getattr(getattr(engine, "optimizer", None), "cpu_offload", False):
        return False
    zero = sys.modules["deepspeed"]
    return (zero.__version_major__, zero.__version_minor__, zero.__version_patch__) < (0, 20, 4)


def own_loss(trainer: "Trainer", stock: type) -> list[Any]:
    """The code that makes this trainer's loss differ from the stock one."""
    found = own_code(trainer, stock, "compute_loss")
    found += own_code(trainer, stock, "_prepare_inputs", follows=False)
    found += own_code(trainer, stock, "training_step", follows=False)
    # TRL's trainers have set this to a string, only so that `Trainer` does not scale their loss.
    return found + [each for each in [trainer.compute_loss_func] if callable(each)]


def step_obstacle(trainer: "Trainer", stock: type, model: nn.Module) -> str | None:
    """Why the gradients of a step's micro-batches must come one by one, or their calls be run."""
    from transformers import TrainerCallback

    if cause := library_obstacle(stock):
        return cause
    inner, head, ddp = outermost(model), KINDS[stock.__name__].head, find_ddp(model)
    predicts = inner.get_output_embeddings() is not None and is_causal(nested_models(inner)[-1])
    own = own_loss(trainer, stock)
    names = {name for each in own if hasattr(each, "__code__") for name in names_in(each.__code__)}
    substeps = (each.on_substep_end for each in trainer.callback_handler.callbacks)
    causes = {
        "it has its own training_step": own_code(trainer, stock, "training_step", follows=False),
        "it has a compute_loss_func": callable(trainer.compute_loss_func),
        "it smooths labels": trainer.label_smoother is not None,
        "its loss takes or reads gradients": names & {"grad", "backward", "clip_grad_norm_"},
        "DDP has a static graph, which its own loss may change": own and ddp and ddp.static_graph,
        "DeepSpeed before 0.20.4 drops offloaded gradients": _drops_gradients(model),
        "a callback acts after each one": any(
            getattr(each, "__func__", each) is not TrainerCallback.on_substep_end
            for each in substeps
        ),
        "a hook or the optimizer acts on each one's gradient": any(
            map(has_gradient_hook, model.parameters())
        ),
        "its model computes a loss that is not a causal language model's": not predicts
        and head is not ScoreHead,
        _OWN_FORWARD: head is CausalHead and not _is_stock(inner.loss_function),
    }
    return next((cause for cause, holds in causes.items() if holds), None)
