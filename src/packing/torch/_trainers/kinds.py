"""What we know of particular trainers, and what keeps one from being regrouped."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from packing import PackingError
from packing.torch._model.families import scales_by_width
from packing.torch._model.inspection import is_causal, nested_models, outermost
from packing.torch._step.heads import CausalHead, Head, ScoreHead
from packing.torch._trainers.fused_head import FusedHead

_KNOWN = ("transformers.", "peft.", "torch.", "accelerate.", "deepspeed.", "trl.", "packing.")
LOG_PROBS = "_get_per_token_logps_and_entropies"
# A trainer that overrides one of these has a loss that we do not know.
_LOSS = (
    *("training_step", "compute_loss", "_compute_loss", LOG_PROBS, "_compute_kl_logps"),
    *("get_high_entropy_mask", "get_off_policy_mask", "get_gamma_weights"),
)


@dataclass(frozen=True, kw_only=True)
class Kind:
    """How a stock trainer uses its model.

    Attributes:
        in_pairs: its loss reads each row of a batch's first half with that of the second.
        is_additive: whether a row's or a pair's gradient needs no other row's outputs. This only
            saves time: a step that finds otherwise corrects itself.
    """

    head: type[Head] = FusedHead
    in_pairs: bool = False
    is_additive: Callable[[Any], bool] = lambda trainer: True


KINDS = {
    "GRPOTrainer": Kind(is_additive=lambda trainer: trainer.top_entropy_quantile >= 1),
    "RLOOTrainer": Kind(),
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


def overridden(trainer: Any, kind: type, *names: str) -> str | None:
    """The first of these methods that is not the stock trainer's. `kind` is the user's class."""
    stock = stock_class(kind)
    for name in (name for name in names if hasattr(stock, name)):
        method = getattr(kind, name)
        is_stock = method is getattr(stock, name) and _is_theirs(inspect.unwrap(method))
        if not is_stock or name in vars(trainer):
            return name
    return None


def refuse_parallelism(trainer: Any) -> None:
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


def model_obstacle(trainer: Any) -> str | None:
    """Why a row's outputs may depend on the batch that it is in, or may not move."""
    config = outermost(trainer.model).config.get_text_config()
    adapters = getattr(trainer.model, "peft_config", {}).values()
    causes = {
        "several ranks share each batch": trainer.get_tp_size() > 1,
        "NEFTune's noise depends on a batch's width": trainer.neftune_noise_alpha,
        "its rotary embeddings depend on a batch's width": scales_by_width(config),
        "its model returns attention weights": config.output_attentions,
        "its adapter adds tokens, or acts on only some": any(
            each.is_prompt_learning or getattr(each, "alora_invocation_tokens", None)
            for each in adapters
        ),
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def _has_stock_loss(model: Any) -> bool:
    """Whether only known code stands between the labels and the loss. No trial can show that."""
    inner = outermost(model)
    around = [each for each in model.modules() if any(x is inner for x in each.modules())]
    return all(map(_is_known, [inner.loss_function, *(each.forward for each in around)]))


def _is_known(function: Any) -> bool:
    """By its globals, since `functools.wraps` copies `__module__`."""
    code = getattr(function, "func", function)
    home = getattr(code, "__globals__", {}).get("__name__", type(code).__module__)
    wrapped = getattr(function, "__wrapped__", None)
    return home.startswith(_KNOWN) and (wrapped is None or _is_known(wrapped))


def loss_obstacle(trainer: Any, kind: type) -> str | None:
    """Why we cannot tell what the trainer does with a micro-batch."""
    if name := overridden(trainer, kind, *_LOSS):
        return f"it has its own {name}"
    inner, head = outermost(trainer.model), KINDS[stock_class(kind).__name__].head
    predicts = inner.get_output_embeddings() is not None and is_causal(nested_models(inner)[-1])
    is_custom = head is CausalHead and not _has_stock_loss(trainer.model)
    causes = {
        "it has a compute_loss_func": trainer.compute_loss_func is not None,
        "it smooths labels": trainer.label_smoother is not None,
        "LOMO updates the weights in each backward pass": "lomo" in str(trainer.args.optim).lower(),
        "its model computes a loss that is not a causal language model's": not predicts
        and head is not ScoreHead,
        "its model has a forward or a loss_function that is not transformers' own": is_custom,
    }
    return next((cause for cause, holds in causes.items() if holds), None)
