"""Hooks on a packed model's head, so that it and the loss skip padding and repeated tokens.

The decoder gives its states back in the padded shape, since the model's own code expects that. A
hook before the head picks each distinct state once, and a hook after it spreads the logits out
again. The usual cross-entropy then reads the distinct logits only.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from packing.torch._batch.names import IGNORED
from packing.torch._model.core.foreign import is_foreign
from packing.torch._model.core.packed_row import repad
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.state import DistinctLogits, ModelPacking, PackedCall
from packing.torch._model.core.types import Model


def add_hooks(head: Module, packing: ModelPacking) -> None:
    head.register_forward_pre_hook(functools.partial(_before, packing), prepend=True)
    head.register_forward_hook(functools.partial(_after, packing))


def remove_hooks(module: Module, packing: ModelPacking) -> None:
    """By argument, because a handle would not follow a copy of the model."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [k for k, hook in hooks.items() if getattr(hook, "args", ()) == (packing,)]:
            del hooks[key]


def _before(packing: ModelPacking, _: object, args: tuple[Tensor, ...]) -> Tensor | None:
    return _distinct(packing, *args) if packing.head_skips and len(args) == 1 else None


def _after(packing: ModelPacking, _: object, args: object, logits: Tensor) -> Tensor | None:
    return _spread(packing, logits) if packing.head_skips else None


def _kept(tokens: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """The entries of `[B, T]` that the model gives its head."""
    if isinstance(logits_to_keep, int):
        return tokens[:, -logits_to_keep:]
    if logits_to_keep.ndim < 2:
        return tokens[:, logits_to_keep]
    is_mask = logits_to_keep.dtype == torch.bool
    return tokens[logits_to_keep] if is_mask else tokens.take_along_dim(logits_to_keep, dim=1)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _distinct(packing: ModelPacking, hidden: Tensor) -> Tensor | None:
    """`[B, kept, hidden]` to `[1, distinct, hidden]`. None if that saves nothing, or differs."""
    if (call := packing.call) is None or call.row is None or not call.is_this_thread:
        return None
    row = call.row
    call.row = None
    tokens = _kept(row.inverse.view(*row.samples.shape), call.logits_to_keep).to(hidden.device)
    if tokens.shape != hidden.shape[:-1]:
        return None
    distinct, inverse = tokens.flatten().unique(return_inverse=True)  # type: ignore[no-untyped-call]
    count = int((distinct < len(row)).sum())
    flat = hidden.flatten(0, -2)
    if count in (0, len(flat)):
        return None
    places = torch.arange(len(flat), device=flat.device)
    chosen = torch.empty_like(distinct).scatter_(0, inverse, places)
    if not _are_copies(flat, chosen[inverse], inverse == count):
        return None  # there is dropout before the head, say
    call.logits = DistinctLogits(inverse=inverse.view(tokens.shape), rows=chosen[:count])
    return flat.index_select(0, chosen[:count])[None]


def _are_copies(states: Tensor, originals: Tensor, is_padding: Tensor) -> bool:
    return bool(((states[originals] == states).all(dim=1) | is_padding).all())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _spread(packing: ModelPacking, logits: Tensor) -> Tensor | None:
    call = packing.call
    if call is None or not call.is_this_thread or not (found := call.logits):
        return None
    if found.distinct is not None:  # the model calls its head a second time
        return None
    found.distinct = logits.squeeze(0)
    spread = repad(found.distinct, found.inverse.flatten())
    found.spread = spread.view(*found.inverse.shape, *logits.shape[2:])
    return found.spread


def loss_on_distinct_logits(model: Model, call: PackedCall) -> AbstractContextManager[None]:
    """transformers' causal loss makes several float32 copies of the logits that it gets."""
    own = model.loss_function

    def loss(logits: Tensor, labels: Tensor, *args: Any, **options: Any) -> Any:
        found = call.logits
        shapes = {logits.shape[:2], getattr(labels, "shape", None)}
        if not found or found.distinct is None or shapes != {found.inverse.shape} or len(args) > 1:
            return own(logits, labels, *args, **options)
        distinct = found.distinct
        if logits is not found.spread:  # the model has scaled or capped them since
            distinct = logits.flatten(0, 1).index_select(0, found.rows)
        return _cross_entropy(distinct, found.inverse, labels, **options)

    is_usual = not is_foreign(own) and _is_cross_entropy(own)
    return overriding(model, _loss_function=loss) if is_usual else nullcontext()


def _cross_entropy(
    logits: Tensor,
    inverse: Tensor,
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    shift_labels: Tensor | None = None,
    ignore_index: int = IGNORED,
    **_: object,
) -> Tensor:
    """`logits` are `[distinct, vocabulary]`, and `inverse` gives each label's row of them."""
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=ignore_index)
    targets = shift_labels.to(logits.device).view_as(inverse)
    counted = targets != ignore_index
    scores = logits.log_softmax(dim=-1, dtype=torch.float32)
    found = scores[inverse.clamp(max=len(logits) - 1), targets.where(counted, 0)]
    count = counted.sum() if num_items_in_batch is None else num_items_in_batch
    if torch.is_tensor(count):
        count = count.to(found.device)
    return -found.where(counted, 0).sum() / count


@functools.cache
def _is_cross_entropy(function: Callable[..., Tensor]) -> bool:
    logits = torch.arange(42.0, device="cpu").view(2, 3, 7).sin() * 3
    labels = torch.tensor([[1, 5, IGNORED], [2, 0, 6]], device="cpu")
    inverse = torch.arange(6, device="cpu").view(2, 3)
    tried: list[dict[str, Any]] = [{}, {"num_items_in_batch": 11, "shift_labels": labels.flip(0)}]
    try:
        return all(
            torch.allclose(
                function(logits=logits, labels=labels, vocab_size=7, **options),
                _cross_entropy(logits.flatten(0, 1), inverse, labels, **options),
            )
            for options in tried
        )
    except Exception:  # it takes other arguments, or is a kernel for GPUs
        return False
