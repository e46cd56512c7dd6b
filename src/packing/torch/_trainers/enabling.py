"""`pack_trainer`, and the class that it gives a trainer."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from packing import PackingError
from packing._core.inputs import flag, whole_number
from packing.torch._batch.names import IGNORED
from packing.torch._model import enabling
from packing.torch._model.inspection import outermost
from packing.torch._model.outer import pools
from packing.torch._model.state import find_packing, reading, switched_off
from packing.torch._step.rows import Unsupported
from packing.torch._trainers.calls import answering
from packing.torch._trainers.hooks import TrainerPart, require_hooks
from packing.torch._trainers.kinds import (
    LOG_PROBS,
    model_obstacle,
    overridden,
    refuse_parallelism,
    stock_class,
)
from packing.torch._trainers.packer import Packer, models_of

Target = TypeVar("Target")
SAVED = "packing/saved_share"
_HOOKS = (
    *("training_step", "prediction_step", "compute_loss", "log", "_prepare_inputs"),
    *("get_tp_size", "get_cp_size", "get_sp_size", "_defer_fsdp_gradient_reduction"),
)


def pack_trainer(
    trainer: Target, *, capacity: int | None = None, share_prefixes: bool = True, check: bool = True
) -> Target:
    """Make a built transformers or TRL trainer reach the same weights in less time, in place.

    Within each optimizer step, rows are regrouped so that shared prefixes are computed once, no
    padding is computed, and all ranks have equal work. The loss, the metrics and the checkpoints
    stay the trainer's own. The log gains `packing/saved_share`. A trainer that cannot be regrouped
    exactly keeps its micro-batches, packed inside the model, and warns once.

    Args:
        capacity: the most tokens to compute at a time. A longer row runs alone. By default, the
            most rows times width that the trainer's own batches have had.
        share_prefixes, check: as in `enable_packing`, for the model and any reference model.
    """
    if not _is_trainer(trainer):
        raise PackingError(
            f"trainer is a {type(trainer).__name__}; give a built transformers or TRL trainer, or "
            "call enable_packing on a model"
        )
    capacity = None if capacity is None else whole_number(capacity, "capacity")
    shares, check = flag(share_prefixes, "share_prefixes"), flag(check, "check")
    if any(each.__name__ == "AsyncGRPOTrainer" for each in type(trainer).__mro__):
        warnings.warn("AsyncGRPOTrainer packs by itself, so it is left as it is", stacklevel=2)
        return trainer
    require_hooks(trainer, *_HOOKS)
    refuse_parallelism(trainer)
    if "_packer" in vars(trainer):
        disable_packing(trainer)
    packer = Packer(trainer, capacity, shares, check)
    unpacked = [model for model in models_of(trainer) if find_packing(model) is None]
    try:
        packer.enable(trainer)
        packer.find_obstacle(trainer)
    except BaseException:
        for model in unpacked:
            enabling.disable_packing(model)
        raise
    vars(trainer)["_packer"], trainer.__class__ = packer, _packed_class(packer.original)  # type: ignore[arg-type]
    return trainer


def disable_packing(model: Target) -> Target:
    """Undo `enable_packing` on a model, or `pack_trainer` on a trainer. Any other is unchanged."""
    if not _is_trainer(model):
        return enabling.disable_packing(model)
    if (packer := vars(model).pop("_packer", None)) is not None:
        model.__class__ = packer.original
    for each in models_of(model):
        enabling.disable_packing(each)
    return model


def _is_trainer(value: object) -> bool:
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(value, module.Trainer)


class _Before(TrainerPart):
    """Comes before the user's class, and plans the passes without gradients."""

    _packer: Packer

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with reading(_read_by_labels(inputs)):
            return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        packer, is_online = self._packer, hasattr(self, LOG_PROBS)
        given = model, inputs, prediction_loss_only, *args
        step = functools.partial(super().prediction_step, *given, **kwargs)
        is_padded = isinstance(inputs, Mapping) and inputs.get("attention_mask") is not None
        if is_padded and not (prediction_loss_only or is_online or pools(outermost(self.model))):
            # Whoever gets the logits may read those at padding.
            with switched_off(*filter(None, map(find_packing, models_of(self)))):
                return step()
        if not packer.capacity or is_online or packer.find_obstacle(self):
            with reading(_read_by_labels(inputs)):
                return step()

        def answer(module: Any, /, *given: Any, **call: Any) -> Any:
            return module(*given, **call) if given else packer.infer(self, module, call)

        with answering(self, model, answer):
            return step()


def _read_by_labels(inputs: Any) -> torch.Tensor | None:
    """The outputs that predict a label. A trainer may keep the labels from its model."""
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    if not torch.is_tensor(labels) or labels.ndim != 2:
        return None
    return torch.nn.functional.pad(labels[:, 1:] != IGNORED, (0, 1))


class _BeforeOnline(_Before):
    """For the trainers that score their own rollouts."""

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        method, packer = getattr(super(), LOG_PROBS), self._packer
        if torch.is_grad_enabled() or overridden(self, packer.original, LOG_PROBS):
            return method(model, *args, **kwargs)
        given = inspect.signature(method).bind(model, *args, **kwargs).arguments
        size = given.pop("batch_size", None)
        # Without a batch size, this is a loss being evaluated, which fits the trainer's own cap.
        is_planned = not given.get("compute_aux_loss") if size else packer.capacity
        if is_planned and not model_obstacle(self):

            def answer(module: Any, /, **call: Any) -> Any:
                return packer.regroup(self, module, call, size)

            with contextlib.suppress(Unsupported), answering(self, model, answer):
                return method(**given)
        return method(model, *args, **kwargs)


@functools.cache
def _packed_class(kind: type) -> type:
    """`kind` between our two parts, so that its own `training_step` sees every micro-batch."""
    from transformers import Trainer

    class Beneath(Trainer):
        _packer: Packer

        def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
            train = Trainer.training_step
            return self._packer.training_step(self, train, model, inputs, num_items_in_batch)

        def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
            if "loss" in logs and (share := self._packer.saved_share()) is not None:
                logs[SAVED] = share
            super().log(logs, *args, **kwargs)

    before = _BeforeOnline if hasattr(stock_class(kind), LOG_PROBS) else _Before
    bases = (before, Beneath) if kind is Trainer else (before, kind, Beneath)
    return type(kind.__name__, bases, {"__module__": kind.__module__})
