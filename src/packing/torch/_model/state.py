"""What the patched modules of one model share."""

import contextlib
import contextvars
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from packing import PackingError
from packing.torch._model.row import PackedRow

CACHES = ("cache", "past_key_values")
NAME = "packing"  # of our attention
ONE_THREAD = "another thread is running this model packed; use one, and DDP for several GPUs"
LAYOUT = "packed_layout"  # the keyword
# The collator's account of where its samples lie.
ROW_FIELDS = (
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("seq_idx", "seq_lengths"),
)


@dataclass(kw_only=True, eq=False)
class Packing:
    """A model's settings and counts. Each module that we patch holds it as `_packing`."""

    share_prefixes: bool
    is_causal: bool
    layers: dict[Any, Any] = field(default_factory=dict)  # their `forward`, by layer
    mixers: list[Any] = field(default_factory=list)
    forks: bool = False  # whether those run on the packed row itself
    attends_by_paths: bool = False  # its attention is run as a mixer that we do not know
    layout: Any = None  # for the mixers, while a packed row runs
    is_on: bool = True
    veto: Callable[[], str | None] | None = None  # gives the cause, if a call must run unpacked
    needs_trial: bool = False  # it could not run yet, and runs at the first call
    head_skips: bool = False  # a packed row has run, and its head is still to come
    counts: Counter[str] = field(default_factory=Counter)

    def zeroes_left_padding(self, config: Any) -> bool:
        """Whether attention gives zeros where it sees no token, as under a fused kernel's mask.

        Under a mask of floats, which is eager attention's and any layer's own, it gives the mean of
        the whole row's values.
        """
        return config._attn_implementation not in (None, "eager") and not self.attends_by_paths


@dataclass(kw_only=True, eq=False)
class OuterCall:
    """What passes between the decoder and the models around it, in one call."""

    packing: Packing
    given: dict[str, Any] = field(default_factory=dict)  # if they make its embeddings from ids
    read: torch.Tensor | None = None  # `[B, T]`: the outputs that their loss or pooling reads
    row_fields: dict[str, Any] = field(default_factory=dict)
    logits_to_keep: Any = 0
    has_head: bool = False
    caches: bool = False  # by their config, whose `use_cache` the decoder is not told of
    restore_masks: Callable[[], None] | None = None  # if theirs are put off
    row: PackedRow | None = None  # what the decoder ran, for the head
    head_inverse: torch.Tensor | None = None  # by logit that the caller wants: the head's row

    def stop_deferring(self) -> None:
        if self.restore_masks is not None:
            self.restore_masks()
            self.restore_masks = None


OUTER_CALL: contextvars.ContextVar[OuterCall | None] = contextvars.ContextVar("call", default=None)
READ: contextvars.ContextVar[torch.Tensor | None] = contextvars.ContextVar("read", default=None)


def outer_call(packing: Packing) -> OuterCall:
    call = OUTER_CALL.get()
    if call is not None and call.packing is packing:
        return call
    return OuterCall(packing=packing, read=READ.get())


@contextlib.contextmanager
def reading(read: torch.Tensor | None) -> Iterator[None]:
    """Tells calls of this shape `[B, T]` which outputs a loss outside the model reads."""
    token = READ.set(read)
    try:
        yield
    finally:
        READ.reset(token)


@contextlib.contextmanager
def switched_off(*packings: Packing) -> Iterator[None]:
    for each in packings:
        each.is_on = False
    try:
        yield
    finally:
        for each in packings:
            each.is_on = True


def find_packing(model: Any) -> Packing | None:
    found = (vars(each).get("_packing") for each in model.modules())
    return next((each for each in found if each is not None and each.is_on), None)


class NoCache:
    """What a packed call gives for a cache. With None, decoding would go on from nothing."""


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(module._argument_names, args, strict=False)), **kwargs}


def is_generating(given: dict[str, Any]) -> bool:
    """Whether a call reads a cache, or fills one outside training. `torch.compile` traces this."""
    caches = [given.get(name) for name in CACHES]
    if any(isinstance(cache, NoCache) for cache in caches):
        raise PackingError(
            "a packed call keeps no cache; pass use_cache=True to each call that needs one"
        )
    if any(cache is not None for cache in caches):
        if has_several_samples(given):
            raise PackingError(
                "this call has a cache, as under prefix tuning, so the samples of its collated row "
                "would not be kept apart; pad the samples"
            )
        return True
    if not given.get("use_cache") or torch.is_grad_enabled():
        return False
    return given.get("cu_seq_lens_q") is None and not has_several_samples(given)


def has_several_samples(given: dict[str, Any]) -> bool:
    """Whether a call has such a row from our collator."""
    return given.get("seq_lengths") is not None and len(given["seq_lengths"]) > 1
