"""What we know of particular trainers, and which models they hold.

Every trainer derives from one of the stock classes in `KINDS`. That class tells which head its loss
calls, and which rows the loss reads together. To support a new trainer, add a line there.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from packing import PackingError
from packing.torch._model.core.inspection import outermost
from packing.torch._step.heads import CausalHead, Head, ScoreHead
from packing.torch._trainers.fused_head import FusedHead

if TYPE_CHECKING:
    from transformers import Trainer

LOG_PROBS = "_get_per_token_logps_and_entropies"


@dataclass(frozen=True, kw_only=True)
class Kind:
    """How a stock trainer uses its model.

    Attributes:
        in_pairs: its loss reads each row of a batch's first half with that of the second.
        is_additive: whether a row's or a pair's gradient needs no other row's outputs. This only
            saves time: a step that finds otherwise corrects itself.
        follows_advantages: whether a row whose advantage is 0 has no gradient. This too only
            saves time.
    """

    head: type[Head] = FusedHead
    in_pairs: bool = False
    is_additive: Callable[[Any], bool] = lambda trainer: True
    follows_advantages: Callable[[Any], bool] = lambda trainer: False

    def idle_rows(self, trainer: "Trainer", batches: list[Any]) -> list[list[bool]]:
        """By micro-batch and row, whether it is expected to have no gradient."""
        if not self.follows_advantages(trainer):
            return []
        idle = []
        for batch in batches:
            advantages = batch["advantages"]  # one for each row, or for each token
            has_advantage = advantages.reshape(len(advantages), -1).any(dim=1)
            idle.append((~has_advantage).tolist())
        return idle


KINDS = {
    "GRPOTrainer": Kind(
        is_additive=lambda trainer: trainer.top_entropy_quantile >= 1,
        follows_advantages=lambda trainer: not (trainer.beta or trainer._entropy_bonus_enabled),
    ),
    "RLOOTrainer": Kind(follows_advantages=lambda trainer: True),
    "DPOTrainer": Kind(
        in_pairs=True,
        is_additive=lambda trainer: not any("aot" in name for name in trainer.loss_types),
    ),
    "KTOTrainer": Kind(  # its baseline is a mean over the ranks
        is_additive=lambda trainer: trainer.args.world_size == 1 or not trainer.calculate_KL
    ),
    "RewardTrainer": Kind(head=ScoreHead, in_pairs=True),
    "SFTTrainer": Kind(),
    "Trainer": Kind(head=CausalHead),
}
# The losses of these read logits, so their rows are not regrouped. Our tests show that they read
# none at padding. Any other trainer of TRL's may, as ORPO and online DPO do for their metrics.
READ_NO_PADDING = ("DistillationTrainer", "GKDTrainer")


def _is_theirs(kind: Any) -> bool:
    return str(getattr(kind, "__module__", "")).startswith(("trl.trainer.", "transformers."))


def stock_class(kind: type) -> type:
    return next(base for base in kind.__mro__ if base.__name__ in KINDS and _is_theirs(base))


def library_class(kind: type) -> type:
    """The nearest class that is TRL's or transformers' own, which may not be one of `KINDS`."""
    classes = (base for base in kind.__mro__ if not vars(base).get("_is_packing"))
    return next(base for base in classes if base.__module__.startswith(("trl.", "transformers.")))


def packs_by_itself(trainer: "Trainer") -> bool:
    """TRL's `AsyncGRPOTrainer` does. Axolotl has another class of that name, which does not."""
    return any(
        base.__name__ == "AsyncGRPOTrainer" and base.__module__.startswith("trl.")
        for base in type(trainer).__mro__
    )


def models_of(trainer: "Trainer") -> list[nn.Module]:
    """The policy, and any reference."""
    found = trainer.model, getattr(trainer, "ref_model", None)
    return [model for model in found if model is not None]


def helpers_of(trainer: "Trainer") -> list[nn.Module]:
    """The other transformers models that it holds, such as reward models and teachers."""
    found = []
    seen = set(map(outermost, models_of(trainer)))
    for attribute in vars(trainer).values():
        for value in _first_items(attribute):
            with contextlib.suppress(PackingError):  # it is no transformers model
                if isinstance(value, nn.Module) and outermost(value) not in seen:
                    seen.add(outermost(value))
                    found.append(value)
    return found


def _first_items(attribute: object) -> Sequence[object]:
    """A list of reward models is short, while a list that is a dataset may be very long."""
    if isinstance(attribute, dict):
        attribute = list(attribute.values())
    return attribute[:64] if isinstance(attribute, list | tuple) else [attribute]
