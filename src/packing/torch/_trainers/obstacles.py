"""What keeps a trainer's rows from being regrouped, as far as that shows without running it.

Each function returns the first `Obstacle` that it finds, or None. A trainer with an obstacle still
trains, on its own micro-batches, and the user is told the cause once.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from packing import PackingError
from packing._private_names import missing, release_of
from packing.torch._model.core.families import scales_by_width
from packing.torch._model.core.foreign import foreign_hooks, gradient_hooks, home, is_foreign
from packing.torch._model.core.inspection import is_causal, nested_models, outermost
from packing.torch._model.core.sharding import find_ddp
from packing.torch._model.core.warning import Obstacle
from packing.torch._step.heads import CausalHead, ScoreHead
from packing.torch._trainers.fused_head import FusedHead
from packing.torch._trainers.kinds import KINDS, READ_NO_PADDING, library_class, models_of
from packing.torch._trainers.stock import names_in, own_code

if TYPE_CHECKING:
    from transformers import Trainer

_LIBRARIES = ("trl", "transformers", "packing", "builtins")
_FIRST_FUSED_HEAD = (1, 15)  # the release of TRL that added it
_IN_THE_LOSS = "To gain more, put that code in compute_loss, around the stock loss"
_OWN_FORWARD = Obstacle(
    "its model has a forward or a loss_function that is not transformers' own", _IN_THE_LOSS
)
ACTS_INSIDE = Obstacle(
    "it has a loss of its own, and a hook or a layer of its own acts inside its model",
    "To gain more, train without one of the two",
)
ASKS_FOR_MORE = Obstacle(
    "its loss asks the model for more than the stock loss does",
    "It tries again at later steps. To gain more, use only what the stock loss gets from the model",
)


@dataclass(frozen=True, kw_only=True)
class OwnCode:
    """What a trainer has beyond the stock one of `KINDS`.

    Attributes:
        has_loss: its loss is other code, be that a user's or TRL's.
        has_users_loss: some of that code is a user's.
        is_unchecked_trainer: it is a trainer of TRL's that may read outputs at padding.
        is_any: it has a user's loss, method or callback.
    """

    has_loss: bool
    has_users_loss: bool
    is_unchecked_trainer: bool
    is_any: bool

    @classmethod
    def of(cls, trainer: "Trainer", stock: type) -> "OwnCode":
        loss = _own_loss(trainer, stock)
        library = library_class(type(trainer))
        has_users_loss = any(map(is_foreign, loss))
        is_derived = any(
            base.__module__.partition(".")[0] not in _LIBRARIES for base in type(trainer).__mro__
        )
        has_callback = any(map(is_foreign, trainer.callback_handler.callbacks))
        return cls(
            has_loss=bool(loss),
            has_users_loss=has_users_loss,
            is_unchecked_trainer=library is not stock and library.__name__ not in READ_NO_PADDING,
            is_any=has_users_loss or is_derived or has_callback,
        )

    @classmethod
    def of_any(cls, ranks: Sequence["OwnCode"]) -> "OwnCode":
        """A user may wrap a method on one rank only, and all must take the same way."""
        return cls(
            **{name: any(vars(own_code)[name] for own_code in ranks) for name in vars(ranks[0])}
        )


def _own_loss(trainer: "Trainer", stock: type) -> list[Any]:
    """The code that makes this trainer's loss differ from the stock one."""
    found = own_code(trainer, stock, "compute_loss")
    found += own_code(trainer, stock, "_prepare_inputs", follows=False)
    found += own_code(trainer, stock, "training_step", follows=False)
    # TRL's trainers have set this to a string, only so that `Trainer` does not scale their loss.
    if callable(trainer.compute_loss_func):
        found.append(trainer.compute_loss_func)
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


def library_obstacle(stock: type) -> Obstacle | None:
    """Why this release of TRL cannot be regrouped, if so."""
    has_fused_head = KINDS[stock.__name__].head is FusedHead
    if has_fused_head and release_of(trl := sys.modules["trl"]) < _FIRST_FUSED_HEAD:
        return Obstacle(
            f"TRL {trl.__version__} computes all the logits of each one",
            "You would gain more by upgrading to TRL 1.15 or later",
        )
    cause = (has_fused_head and missing("fused head")) or missing(stock.__name__)
    return Obstacle(cause, "To gain more, upgrade rl-packing") if cause else None


def model_obstacle(trainer: "Trainer") -> Obstacle | None:
    """Why a row's outputs may depend on the batch that it is in, or may not move."""
    config = outermost(trainer.model).config.get_text_config()
    adapters = getattr(trainer.model, "peft_config", {}).values()
    wrappers = [module for model in models_of(trainer) for module in _around(model)]
    if trainer.get_tp_size() > 1:
        return Obstacle("several ranks share each batch")
    if trainer.neftune_noise_alpha:
        return Obstacle(
            "NEFTune's noise depends on a batch's width", "To gain more, unset neftune_noise_alpha"
        )
    if scales_by_width(config):
        return Obstacle("its rotary embeddings depend on a batch's width")
    if config.output_attentions or config.output_hidden_states:
        return Obstacle(
            "its model returns every layer's values",
            "To gain more, turn off output_attentions and output_hidden_states in its config",
        )
    if any(
        adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)
        for adapter in adapters
    ):
        return Obstacle("its adapter adds tokens, or acts on only some")
    if not all(_is_stock(module.forward) for module in wrappers):
        return _OWN_FORWARD
    if foreign_hooks(wrappers):
        return Obstacle(
            "its model has a hook that sees each batch",
            "To gain more, remove that hook. If Weights & Biases added it, unset WANDB_WATCH",
        )
    return None


def _around(model: nn.Module) -> list[nn.Module]:
    """The transformers model, and its wrappers."""
    found = [model]
    inner = outermost(model)
    while found[-1] is not inner:
        found.append(next(child for child in found[-1].children() if inner in child.modules()))
    return found


def _is_stock(function: object) -> bool:
    """With all that it wraps. TRL's head takes the place of the `forward` that it wraps."""
    wrapped = getattr(function, "__wrapped__", None)
    is_last = wrapped is None or home(function).startswith("trl.")
    return not is_foreign(function) and (is_last or _is_stock(wrapped))


def _drops_gradients(engine: nn.Module) -> bool:
    """ZeRO-1 and 2 with offloading kept only the first and the last backward pass of a step."""
    if not getattr(getattr(engine, "optimizer", None), "cpu_offload", False):
        return False
    zero = sys.modules["deepspeed"]
    return (zero.__version_major__, zero.__version_minor__, zero.__version_patch__) < (0, 20, 4)


def step_obstacle(trainer: "Trainer", stock: type, model: nn.Module) -> Obstacle | None:
    """Why the gradients of a step's micro-batches must come one by one, or their calls be run."""
    from transformers import TrainerCallback

    inner = outermost(model)
    head = KINDS[stock.__name__].head
    ddp = find_ddp(model)
    loss = _own_loss(trainer, stock)
    codes = [function.__code__ for function in loss if hasattr(function, "__code__")]
    names = set[str]().union(*map(names_in, codes))
    substeps = (callback.on_substep_end for callback in trainer.callback_handler.callbacks)
    predicts = inner.get_output_embeddings() is not None and is_causal(nested_models(inner)[-1])
    if obstacle := library_obstacle(stock):
        return obstacle
    if steps := own_code(trainer, stock, "training_step", follows=False):
        cause = "it has its own training_step"
        return Obstacle(cause, _IN_THE_LOSS) if any(map(is_foreign, steps)) else Obstacle(cause)
    if callable(trainer.compute_loss_func):
        return Obstacle("it has a compute_loss_func, which gets all the logits of each one")
    if trainer.label_smoother is not None:
        return Obstacle("it smooths labels", "To gain more, unset label_smoothing_factor")
    if names & {"grad", "backward", "clip_grad_norm_"}:
        return Obstacle("its loss takes or reads gradients")
    if loss and ddp and ddp.static_graph:
        return Obstacle(
            "DDP has a static graph, which its own loss may change",
            "To gain more, unset ddp_static_graph",
        )
    if _drops_gradients(model):
        return Obstacle(
            "DeepSpeed before 0.20.4 drops offloaded gradients", "To gain more, upgrade DeepSpeed"
        )
    if any(
        getattr(method, "__func__", method) is not TrainerCallback.on_substep_end
        for method in substeps
    ):
        return Obstacle(
            "a callback acts after each one",
            "To gain more, act in on_step_end in place of on_substep_end",
        )
    if any(map(gradient_hooks, model.parameters())):
        return Obstacle(
            "a hook or the optimizer acts on each one's gradient",
            "To gain more, do without that. If Weights & Biases added the hook, unset WANDB_WATCH",
        )
    if not predicts and head is not ScoreHead:
        return Obstacle("its model computes a loss that is not a causal language model's")
    if head is CausalHead and not _is_stock(inner.loss_function):
        return _OWN_FORWARD
    return None
