"""Hooks on a packed model's head, so that it skips padding and tokens that it has seen."""

import functools

import torch
from torch import Tensor
from torch.nn import Module

from packing.torch._model.row import repad
from packing.torch._model.state import Packing


def add_hooks(head: Module, packing: Packing) -> None:
    head.register_forward_pre_hook(functools.partial(_before, packing), prepend=True)
    head.register_forward_hook(functools.partial(_after, packing))


def remove_hooks(module: Module, packing: Packing) -> None:
    """By argument, because a handle would not follow a copy of the model."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [k for k, hook in hooks.items() if getattr(hook, "args", ()) == (packing,)]:
            del hooks[key]


def _before(packing: Packing, _: object, args: tuple[Tensor, ...]) -> Tensor | None:
    return _distinct(packing, *args) if packing.head_skips and len(args) == 1 else None


def _after(packing: Packing, _: object, args: object, logits: Tensor) -> Tensor | None:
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
def _distinct(packing: Packing, hidden: Tensor) -> Tensor | None:
    """`[B, kept, hidden]` to `[1, distinct, hidden]`. None if that saves nothing, or differs."""
    if (call := packing.call) is None or call.row is None or not call.is_this_thread:
        return None
    row, call.row = call.row, None
    tokens = _kept(row.inverse.view(*row.samples.shape), call.logits_to_keep).to(hidden.device)
    if tokens.shape != hidden.shape[:-1]:
        return None
    distinct, inverse = tokens.flatten().unique(return_inverse=True)  # type: ignore[no-untyped-call]
    count, flat = int((distinct < len(row)).sum()), hidden.flatten(0, -2)
    if count in (0, len(flat)):
        return None
    places = torch.arange(len(flat), device=flat.device)
    chosen = torch.empty_like(distinct).scatter_(0, inverse, places)
    if not ((flat[chosen[inverse]] == flat).all(dim=1) | (inverse == count)).all():
        return None  # there is dropout before the head, say
    call.head_inverse = inverse.view(tokens.shape)
    return flat.index_select(0, chosen[:count])[None]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _spread(packing: Packing, logits: Tensor) -> Tensor | None:
    if (call := packing.call) is None or call.head_inverse is None or not call.is_this_thread:
        return None
    inverse, call.head_inverse = call.head_inverse, None
    return repad(logits.squeeze(0), inverse.flatten()).view(*inverse.shape, *logits.shape[2:])
