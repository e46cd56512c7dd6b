"""What the patched modules of one model share: its settings, and the call that is running.

A call passes through the outer model, the decoder and the head, whose signatures we cannot change.
They leave notes for each other in a `PackedCall`, which the model's `ModelPacking` holds until the
call ends.
"""

import contextlib
import contextvars
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from packing import PackingError
from packing.torch._batch.media import Media
from packing.torch._model.core.mixer_layout import MixerLayout
from packing.torch._model.core.packed_row import PackedRow
from packing.torch._model.core.patching import overriding
from packing.torch._model.core.types import Config, Layer

CACHES = ("cache", "past_key_values")
NAME = "packing"  # of our attention
ONE_THREAD = "another thread is running this model packed; use one, and DDP for several GPUs"
LAYOUT = "packed_layout"  # the keyword that brings a layout to the mixers
_OPENING = threading.Lock()
_READ: contextvars.ContextVar[torch.Tensor | None] = contextvars.ContextVar("read", default=None)


class _NotCopied(dict[object, Any]):
    """A copy of the model gets an empty one, since these may hold process groups."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _NotCopied, ()


@dataclass(frozen=True, kw_only=True)
class Caller:
    """What a trainer knows of the code that is calling its model.

    Attributes:
        is_known: we have tested the code, or its author has asked for this model to be packed.
            Other code may read the outputs at padding, and nothing would show a read without
            gradients. So its calls skip padding only if they return nothing of it.
        on_padding: called when that makes a call with gradients compute its padding.
        reducing_flags: arguments under which the model returns nothing of the padding.
        thread: the only thread whose calls are packed.
    """

    is_known: bool = True
    on_padding: Callable[[], None] | None = None
    reducing_flags: tuple[str, ...] = ()
    thread: int | None = None

    @property
    def is_other_thread(self) -> bool:
        return self.thread not in (None, threading.get_ident())


@dataclass(kw_only=True, eq=False)
class ModelPacking:
    """A model's settings and counts. Each module that we patch holds it as `_packing`."""

    share_prefixes: bool
    is_causal: bool
    layers: dict[Layer, Callable[..., Any]] = field(default_factory=dict)  # with our `forward`
    mixers: list[Layer] = field(default_factory=list)
    forks: bool = False  # whether those run on the packed row itself
    attends_by_paths: bool = False  # its attention is run as a mixer that we do not know
    call: "PackedCall | None" = None
    layout: MixerLayout | None = None  # for the mixers, while a packed row runs
    ignores_left_padding: bool | None = None  # tried at the first call that shares prefixes
    is_on: bool = True
    caller: Caller = Caller()
    needs_trial: bool = False  # it could not run yet, and runs at the first call
    passes_text: bool | None = None  # whether the models around the decoder add nothing to text
    head_skips: bool = False  # a packed row has run, and its head is still to come
    shared_caches: dict[str, bool] = field(default_factory=dict)  # by kind: if a prefill may share
    loops: dict[object, Any] = field(default_factory=_NotCopied)  # what a training loop remembers
    counts: Counter[str] = field(default_factory=Counter)

    def zeroes_left_padding(self, config: Config) -> bool:
        """Whether attention gives zeros where it sees no token, as under a fused kernel's mask.

        Under a mask of floats, which is eager attention's and any layer's own, it gives the mean of
        the whole row's values.
        """
        return config._attn_implementation not in (None, "eager") and not self.attends_by_paths


class StateChooser(Protocol):
    """A caller that wants only some of the decoder's states, such as those that predict a label."""

    router_logits: tuple[torch.Tensor, ...] | None

    def choose(self, hidden: torch.Tensor, row: PackedRow | None = None) -> torch.Tensor: ...


@dataclass(kw_only=True, eq=False)
class DistinctLogits:
    """The head runs on each distinct state once, and its logits are then spread out again."""

    inverse: torch.Tensor  # by logit that the caller wants: its row of `distinct`
    rows: torch.Tensor  # by row of `distinct`: one such logit's index
    distinct: torch.Tensor | None = None
    spread: torch.Tensor | None = None


@dataclass(kw_only=True, eq=False)
class PackedCall:
    """One call of a packed model, from its outermost `forward` to its head."""

    thread: int = field(default_factory=threading.get_ident)
    # What the caller tells the decoder.
    scoring: StateChooser | None = None
    pools: bool = False  # the caller wants a classifier's scores only
    read: torch.Tensor | None = None  # `[B, T]`: the outputs that a loss or a pooling reads
    # What the models around the decoder tell it.
    hides_padding: bool = False  # their outputs hold nothing of the padding
    withheld: dict[str, Any] = field(default_factory=dict)  # for the model beneath a pooling head
    given: dict[str, Any] = field(default_factory=dict)  # the arguments that had the ids
    boundaries: dict[str, Any] = field(default_factory=dict)  # a collated row's `BOUNDARY_FIELDS`
    media: list[Media] | None = None  # those of `given`, if their rows are known
    logits_to_keep: int | torch.Tensor = 0
    has_head: bool = False
    caches: bool = False  # the outer config's `use_cache`, which the decoder does not see
    # Closing this ends the deferral of masks.
    deferral: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    # What the decoder tells the head, and the head tells the loss.
    row: PackedRow | None = None
    logits: DistinctLogits | None = None

    @property
    def is_this_thread(self) -> bool:
        return self.thread == threading.get_ident()


@contextlib.contextmanager
def open_call(packing: ModelPacking) -> Iterator[PackedCall]:
    """The call that is running, or else a new one that ends with this block."""
    with _OPENING:
        before = packing.call
        call = packing.call = before or PackedCall(read=_READ.get())
    if not call.is_this_thread:
        raise PackingError(ONE_THREAD)
    try:
        yield call
    finally:
        call.deferral.close()
        if before is None:
            packing.head_skips = False
            packing.call = None


@contextlib.contextmanager
def reading(read: torch.Tensor | None) -> Iterator[None]:
    """Tells any model's calls of this shape `[B, T]` which outputs an outside loss reads."""
    token = _READ.set(read)
    try:
        yield
    finally:
        _READ.reset(token)


@contextlib.contextmanager
def switched_off(*packings: ModelPacking) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for packing in packings:
            stack.enter_context(overriding(packing, is_on=False))
        yield


def unpacked(*models: Any) -> contextlib.AbstractContextManager[None]:
    return switched_off(*filter(None, map(find_packing, models)))


def find_packing(model: Any) -> ModelPacking | None:
    """The state of a packed model, in any wrappers. None if it is not packed, or switched off."""
    for module in model.modules():
        packing: ModelPacking | None = vars(module).get("_packing")
        if packing is not None and packing.is_on:
            return packing
    return None


def stats_of(counts: Counter[str] | None, *, reset: bool) -> dict[str, int]:
    """What `packing_stats` gives for a model's counts, or raises for a model with none."""
    if counts is None:
        raise PackingError("this model does not pack; call enable_packing on it first")
    stats = {f"{name}_tokens": counts[name] for name in ("padded", "real", "computed")}
    stats["saved_tokens"] = counts["padded"] - counts["computed"]
    if reset:
        counts.clear()
    return stats


class NoCache:
    """What a packed call gives for a cache. With None, decoding would go on from nothing."""


def by_name(module: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    # torch 2.8 cannot compile a `zip` with `strict` across a graph break.
    return {**dict(zip(module._argument_names, args)), **kwargs}  # noqa: B905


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
