"""`pack_trainer`, and the class that it gives a trainer.

The trainer object stays the same, and gets a subclass of its own class. That puts our methods on
both sides of the user's: `_Before` sees each call first, and `Beneath` stands in for `Trainer`'s
own `training_step`. Both hand the work to a `Packer`.
"""

import functools
import sys
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

from torch import nn

from packing import PackingError
from packing._core.inputs import flag, whole_number
from packing._private_names import require
from packing.torch._model import enabling
from packing.torch._model.core.state import find_packing, stats_of
from packing.torch._model.core.warning import warn
from packing.torch._trainers import passes
from packing.torch._trainers.base import TrainerPart
from packing.torch._trainers.comparing import Comparer
from packing.torch._trainers.kinds import (
    LOG_PROBS,
    helpers_of,
    models_of,
    packs_by_itself,
    stock_class,
)
from packing.torch._trainers.obstacles import refuse_parallelism
from packing.torch._trainers.packer import Packer

if TYPE_CHECKING:
    from transformers import Trainer

Target = TypeVar("Target")


def pack_trainer(
    trainer: Target,
    *,
    capacity: int | None = None,
    share_prefixes: bool = True,
    check: bool = True,
    compare: int = 0,
) -> Target:
    """Make a built transformers or TRL trainer reach the same weights in less time, in place.

    Within each optimizer step, rows are regrouped so that shared prefixes are computed once, no
    padding is computed, and all ranks have equal work. The loss, the metrics and the checkpoints
    stay the trainer's own. The log gains `packing/saved_share` and
    `packing/computed_over_distinct`. An audit runs as it trains. A trainer that cannot be
    regrouped exactly keeps its own micro-batches, and warns once.

    Args:
        capacity: the most tokens to compute at a time. A longer row runs alone. By default, the
            most rows times width that the trainer's own batches have had.
        share_prefixes: as in `enable_packing`, for every model that the trainer holds.
        check: compare a trial with the untouched model, and then a few real rows at steps 1, 2, 4,
            8 and so on.
        compare: also run this many of the first steps untouched, on the same samples, and log and
            print the speed, the peak memory, the difference in the gradient and a verdict. Each is
            trained on once, and takes about four times as long.
    """
    given = trainer
    if not _is_trainer(trainer):
        raise PackingError(
            f"trainer is a {type(trainer).__name__}; give a built transformers or TRL trainer, or "
            "call enable_packing on a model"
        )
    capacity = None if capacity is None else whole_number(capacity, "capacity")
    shares = flag(share_prefixes, "share_prefixes")
    check = flag(check, "check")
    steps = whole_number(compare, "compare", 0)
    if packs_by_itself(trainer):
        warn("AsyncGRPOTrainer packs by itself, so it is left as it is. Nothing needs to be done.")
        return given
    require("pack_trainer")
    refuse_parallelism(trainer)
    if "_packer" in vars(trainer):
        disable_packing(trainer)
    packer = Packer(trainer, capacity, shares, check)
    _pack(trainer, packer, Comparer(trainer, packer, steps))
    return given


def _pack(trainer: "Trainer", packer: Packer, comparer: Comparer) -> None:
    held = [*models_of(trainer), *helpers_of(trainer)]
    unpacked = [model for model in held if find_packing(model) is None]
    try:
        packer.enable(trainer)
        packer.tell(packer.find_obstacle(trainer, models_of(trainer)[0]))
    except BaseException:
        for model in unpacked:
            enabling.disable_packing(model)
        raise
    vars(trainer).update(_packer=packer, _comparer=comparer)
    trainer.__class__ = _packed_class(packer.original)  # type: ignore[arg-type]


def disable_packing(model: Target) -> Target:
    """Undo `enable_packing` on a model, or `pack_trainer` on a trainer. Any other is unchanged."""
    trainer: object = model
    if not _is_trainer(trainer):
        return enabling.disable_packing(model)
    if (packer := vars(trainer).pop("_packer", None)) is not None:
        trainer.__class__ = packer.original
        del vars(trainer)["_comparer"]
    for held in (*models_of(trainer), *helpers_of(trainer)):
        enabling.disable_packing(held)
    return model


def packing_stats(model: Any, *, reset: bool = False) -> dict[str, int]:
    """The tokens in the calls since packing was enabled or last `reset`, generation aside.

    `model` may be a trainer, which stands for its model. `padded_tokens` is what the model was
    given, `real_tokens` leaves out the padding, and `computed_tokens` is what its decoder ran.
    `saved_tokens` is the first less the last.
    """
    packing = find_packing(model.model if _is_trainer(model) else model)
    return stats_of(packing.counts if packing else None, reset=reset)


def _is_trainer(value: object) -> TypeGuard["Trainer"]:
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(value, module.Trainer)


class _Before(TrainerPart):
    """Comes before the user's class, and so sees each call before any code of theirs does."""

    _is_packing = True
    _packer: Packer
    _comparer: Comparer

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._packer.end_step(self)
        batches, count = super().get_batch_samples(*args, **kwargs)
        self._packer.upcoming = list(batches)
        return batches, count

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._comparer.before_microbatch(self, model)
        with self._packer.microbatch(self, model, inputs):
            loss = super().training_step(model, inputs, *args, **kwargs)
        self._comparer.after_microbatch(self, model)
        return loss

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._comparer.record(inputs, kwargs.get("num_items_in_batch"))
        with passes.computing_loss(self._packer, self, model):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with passes.evaluating(self._packer, self, model, inputs, prediction_loss_only):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)


class _BeforeOnline(_Before):
    """For the trainers that score their own rollouts."""

    _is_packing = True

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        by_trl = caller.startswith("trl.")
        with passes.scoring(self._packer, self, model, args, kwargs, is_called_by_trl=by_trl):
            return getattr(super(), LOG_PROBS)(model, *args, **kwargs)


@functools.cache
def _packed_class(kind: type) -> type:
    """`kind` between our two parts, so that its own `training_step` sees every micro-batch."""
    from transformers import Trainer

    class Beneath(Trainer):
        _is_packing = True
        _packer: Packer
        _comparer: Comparer

        def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
            if not self._packer.regroups(self):
                return super().training_step(model, inputs, num_items_in_batch)
            return self._packer.training_step(self, model, inputs, num_items_in_batch)

        def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
            if "loss" in logs or "train_loss" in logs:
                logs.update(self._packer.run.tally.metrics(of_the_run="loss" not in logs))
                logs.update(self._comparer.metrics())
            super().log(logs, *args, **kwargs)

    before = _BeforeOnline if hasattr(stock_class(kind), LOG_PROBS) else _Before
    bases = (before, Beneath) if kind is Trainer else (before, kind, Beneath)
    return type(kind.__name__, bases, {"__module__": kind.__module__, "_is_packing": True})
