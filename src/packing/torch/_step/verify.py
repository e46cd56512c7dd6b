"""Finds out by running whether a model in training mode, with its hooks, can be packed.

Each check returns its objection, or None. None leaves a trace.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from packing.torch._batch.names import IGNORED
from packing.torch._model.checks.snapshot import (
    BACKWARD_HOOKS,
    Snapshot,
    foreign_hooks,
    holds,
    is_foreign,
)
from packing.torch._model.checks.trial import isolated, main_output, tolerance
from packing.torch._model.core.dropout import devices_of, has_drawn, random_state
from packing.torch._model.core.inspection import nested_models, outermost, pad_id_of
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.sharding import is_sharded
from packing.torch._model.core.state import unpacked
from packing.torch._model.heads.routers import router_totals
from packing.torch._step.heads import Call, Head, ScoreHead, targets_of
from packing.torch._step.rows import TARGETS, Row, join
from packing.torch._trainers.interception import keeping_tensors

_SMALL_WEIGHT = 2**14  # values; the gradients of such weights are compared too


def trial_rows(model: nn.Module, device: torch.device) -> dict[str, Tensor]:
    """Three short rows, with padding. The first two begin alike."""
    size = outermost(model).config.get_text_config().vocab_size
    ids = torch.arange(24, device="cpu").view(3, 8) * 7 % max(min(size // 4, 19), 1) + size // 4
    ids[1, :4] = ids[0, :4]
    mask = torch.arange(8, device="cpu") < torch.tensor([[8], [6], [5]], device="cpu")
    return {
        "input_ids": ids.where(mask, pad_id_of(model)).to(device),
        "attention_mask": mask.long().to(device),
    }


def real_rows(rows: Sequence[Row], capacity: int, pad_id: int, device: torch.device) -> Call:
    """Two of these rows, or one if no more fit, with any media. Text is cut to half the cap."""
    chosen = sorted(rows, key=lambda row: (-len(row.media), len(row.columns["input_ids"])))[:2]
    if any(row.media for row in chosen):
        return join(chosen[: 1 + (2 * _width(chosen) <= capacity)], pad_id, device)
    width = max(capacity // 4, 4)
    starts = (max(int(x.columns["attention_mask"].argmax()) - width // 4, 0) for x in chosen)
    return join(
        [x.cut(at, at + width) for x, at in zip(chosen, starts, strict=True)], pad_id, device
    )


def _width(rows: Sequence[Row]) -> int:
    return max(len(row.columns["input_ids"]) for row in rows)


def check_guards(model: nn.Module, batch: Call, has_own_loss: bool) -> str | None:
    """The faults that no rounding can hide."""
    with _isolated(model) as (state, kept), _spying_on_backward_hooks(model) as changed:
        _run(model, batch, 1.0)
        between = Snapshot(model.modules())
        gradients = _run(model, batch, 0.0)[1:]
        causes = {
            "its model counts or averages what passes through it": any(
                holds(each, _is_number) for each in between.changes()
            ),
            "a layer adds a gradient of its own in the backward pass": any(
                (each.abs() > 0).any() for each in gradients
            ),
            "a hook changes the gradients inside its model": changed,
            "its loss may read what a hook or a layer keeps of a call": has_own_loss
            and any(holds(each, _is_computed) for each in (*state.changes(), *kept.changes())),
        }
    return next((cause for cause, is_true in causes.items() if is_true), None)


def _is_number(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) or type(value) in (int, float)


def _is_computed(value: object) -> bool:
    """A count of tokens or a position says nothing of the outputs."""
    if isinstance(value, nn.Parameter):
        return False
    return (
        value.is_floating_point()
        if isinstance(value, Tensor)
        else isinstance(value, float | np.ndarray)
    )


def check_rows(model: nn.Module, batch: Call, training: bool = True) -> str | None:
    """Compares outputs and gradients with those of the untouched model."""
    with _isolated(model, training):
        before = random_state(devices_of(model))
        with unpacked(model):
            expected = _run(model, batch, 1.0)
        if training and has_drawn(before):  # noise that we cannot turn off in training mode
            return check_rows(model, batch, training=False)
        found, most = _run(model, batch, 1.0), max(tolerance(model, expected[0].device), 1e-3)
    size = max((float(each.norm()) for each in expected[1:]), default=0.0)
    gaps = [_gap(found[0], expected[0], 0.0)]
    gaps += [_gap(*pair, size / 100) / 10 for pair in zip(found[1:], expected[1:], strict=True)]
    what = "outputs" if gaps[0] > most else "gradients"
    is_wrong = any(gap > most for gap in gaps)
    return f"its packed model gives other {what} in training" if is_wrong else None


def runs_unpacked(model: nn.Module, batch: Call) -> bool:
    """Whether the untouched model takes the checks' calls."""
    try:
        with _isolated(model), unpacked(model):
            _run(model, batch, 1.0)
    except Exception:
        return False
    return True


def _gap(found: Tensor, expected: Tensor, floor: float) -> float:
    """NaN if the untouched model gives that."""
    gap = (found.to(expected.device) - expected).norm() / expected.norm().clamp(
        min=max(floor, 1e-30)
    )
    return float(gap.nan_to_num(torch.inf) if expected.isfinite().all() else torch.nan)


def _run(model: nn.Module, batch: Call, scale: float) -> list[Tensor]:
    """The decoder's states at real tokens, and gradients for the embeddings and small weights."""
    inner, ids = outermost(model), batch["input_ids"]
    offsets: list[Tensor] = []
    states: list[Tensor] = []

    def add_offsets(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if not offsets:
            offsets.append(output.new_zeros(16, output.shape[-1]).requires_grad_())
        return output + offsets[0][inputs[0].to(output.device) % 16]

    options = {"logits_to_keep": 1} if "logits_to_keep" in inner._argument_names else {}
    trains = any(each.requires_grad for each in model.parameters())
    with (
        inner.get_input_embeddings().register_forward_hook(add_offsets),
        nested_models(inner)[-1].register_forward_hook(
            lambda _, __, output: states.append(main_output(output))
        ),
        torch.set_grad_enabled(trains),
    ):
        # Hooks and wrappers of a user's own may want labels, and see no packed row anyway.
        call = model if is_sharded(model) else (inner if is_foreign(model) else model).forward
        output = call(**batch, **options, use_cache=False)
        real = batch["attention_mask"].to(states[0].device) != 0
        values = states[0][:, -ids.shape[1] :][real].float()
        if not trains:
            return [values]
        weights = torch.arange(values.numel(), device=values.device).view_as(values).sin()
        # FSDP and ZeRO-3 begin a backward pass at the model's own outputs.
        loss = (values * weights).sum() * scale + main_output(output).flatten()[:0].sum().to(values)
        small = [] if is_sharded(model) else list(filter(_is_compared, model.parameters()))
        found = torch.autograd.grad(loss, [*offsets, *small], materialize_grads=True)
    return [values.detach(), *(each.float() for each in found)]


def _is_compared(weight: nn.Parameter) -> bool:
    return weight.requires_grad and weight.numel() <= _SMALL_WEIGHT and not weight._backward_hooks


def check_head(model: nn.Module, head: Head, call: Call, device: torch.device) -> str | None:
    """Whether our answer to such a call is the model's own, given the same outputs."""
    if isinstance(head, ScoreHead):
        return None
    batch = trial_rows(model, device)
    ids, real = batch["input_ids"], batch["attention_mask"] != 0
    labels = ids.masked_fill(~real | (ids == ids[0, 2]), IGNORED)
    given = {"labels": labels, TARGETS: labels.roll(-1, 1).masked_fill(~real, IGNORED)}
    given |= {"num_items_in_batch": ids.new_tensor(29)}
    flags = {name: each for name, each in call.items() if isinstance(each, bool)}
    tried = {**batch, **flags, "use_cache": False}
    tried |= {name: each for name, each in given.items() if call.get(name) is not None}
    most = max(tolerance(model, ids.device), 1e-3)
    targets, routers = targets_of(tried)[TARGETS], list[Any]()
    watching = nested_models(head.inner)[-1].register_forward_hook(
        lambda _, __, output: routers.append(output.get("router_logits"))
    )
    with _isolated(model), watching:
        output, exactness = model(**tried), 1e-4
        if (scores := output.get("log_probs")) is None:
            if (logits := output.get("logits")) is None:  # a fused kernel keeps none
                logits, exactness = model(**batch, use_cache=False).logits, most / 10
            scores = logits[:, : targets.shape[1]].float().log_softmax(dim=-1)
            scores = scores.gather(2, targets.clamp(min=0)[..., None].to(scores.device))[..., 0]
        values = {"log_probs": scores[targets.to(scores.device) != IGNORED]}
        if routers[0] and (chosen := getattr(head.config, "num_experts_per_tok", None)):
            values["router"] = router_totals(routers[0], None, real, chosen)
        answer, rows = head.answer(tried, values), head.rows(tried)
        ours = type(head)(model).run(join(rows, head.pad_id, ids.device), rows, False)
    name = type(head.inner).__name__
    for field in ("aux_loss", "loss"):
        theirs = output.get(field)
        if field in answer and (theirs is None or _gap(answer[field], theirs, 0) > exactness):
            return f"the loss of {name} is not plain cross-entropy and the router's usual loss"
    if _gap(ours["log_probs"], values["log_probs"], 0) > most:
        return f"the head of {name} gives other values on regrouped rows"
    return None


@contextlib.contextmanager
def _isolated(model: nn.Module, training: bool = True) -> Iterator[tuple[Snapshot, Snapshot]]:
    with contextlib.ExitStack() as stack, keeping_tensors():
        for module in model.modules():  # `autograd.grad` cannot pass a reentrant checkpoint
            if _is_reentrant(vars(module).get("_gradient_checkpointing_func")):
                stack.enter_context(overriding(module, _gradient_checkpointing_func=_CHECKPOINT))
        is_trained = any(each.requires_grad for each in model.parameters())
        yield stack.enter_context(isolated(model, training and is_trained))


_CHECKPOINT = functools.partial(checkpoint, use_reentrant=False)


def _is_reentrant(function: Callable[..., Any] | None) -> bool:
    return function is not None and getattr(function, "keywords", {}).get("use_reentrant", True)


@contextlib.contextmanager
def _spying_on_backward_hooks(model: nn.Module) -> Iterator[list[object]]:
    """Gives a list of what users' backward hooks return."""
    returned: list[object] = []

    def spy(hook: Callable[..., Any], *arguments: Any) -> Any:
        result = hook(*arguments)
        returned.extend([] if result is None else [hook])
        return result

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for table in (vars(module)[kind] for kind in BACKWARD_HOOKS):
                for key in table.keys() & foreign_hooks([module], BACKWARD_HOOKS):
                    stack.callback(table.__setitem__, key, table[key])
                    table[key] = functools.partial(spy, table[key])
        yield returned
