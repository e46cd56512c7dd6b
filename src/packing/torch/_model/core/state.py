"""What the patched modules of one model share: its settings, and the call that is running."""

import contextlib
import contextvars
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from packing import PackingError
from packing.torch._batch.media import Media
from packing.torch._model.core.packed_row import PackedRow
from packing.torch._model.core.types import Config, Layer

if TYPE_CHECKING:
    from packing.torch._model.attention.mask import PackedMask
    from packing.torch._model.core.mixer_layout import MixerLayout
    from packing.torch._model.heads.scoring import Scoring

CACHES = ("cache", "past_key_values")
NAME = "packing"  # of our attention
ONE_THREAD = "another thread is running this model packed; use one, and DDP for several GPUs"
LAYOUT = "packed_layout"  # the keyword that brings a layout to the mixers
_OPENING = threading.Lock()
_READ: contextvars.ContextVar[torch.Tensor | None] = contextvars.ContextVar("read", default=None)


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
    layout: "MixerLayout | None" = None  # for the mixers, while a packed row runs
    ignores_left_padding: bool | None = None  # tried at the first call that shares prefixes
    is_on: bool = True
    veto: Callable[[], str | None] | None = None  # gives the cause, if a call must run unpacked
    needs_trial: bool = False  # it could not run yet, and runs at the first call
    passes_text: bool | None = None  # whether the models around the decoder add nothing to text
    head_skips: bool = False  # a packed row has run, and its head is still to come
    counts: Counter[str] = field(default_factory=Counter)

    def zeroes_left_padding(self, config: Config) -> bool:
        """Whether attention gives zeros where it sees no token, as under a fused kernel's mask.

        Under a mask of floats, which is eager attention's and any layer's own, it gives the mean of
        the whole row's values.
        """
        return config._attn_implementation not in (None, "eager") and not self.attends_by_paths


@dataclass(kw_only=True, eq=False)
class PackedCall:
    """One call of a packed model, from its outermost `forward` to its head."""

    thread: int = field(default_factory=threading.get_ident)
    # What the caller, and the models around the decoder, tell the decoder.
    scoring: "Scoring | None" = None  # set if the caller wants log-probabilities only
    pools: bool = False  # the caller wants a classifier's scores only
    withheld: dict[str, Any] = field(default_factory=dict)  # for the model beneath that head
    read: torch.Tensor | None = None  # `[B, T]`: the outputs that a loss or a pooling reads
    given: dict[str, Any] = field(default_factory=dict)  # the arguments that had the ids
    boundaries: dict[str, Any] = field(default_factory=dict)  # a collated row's `BOUNDARY_FIELDS`
    media: list[Media] | None = None  # those of `given`, if their rows are known
    logits_to_keep: int | torch.Tensor = 0
    has_head: bool = False
    caches: bool = False  # the outer config's `use_cache`, which the decoder does not see
    # Closing this ends the deferral of masks.
    deferral: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    # What the decoder tells its attention and the head.
    row: PackedRow | None = None
    implementation: str = "eager"  # the model's own attention
    mask: "PackedMask | None" = None  # replaces any mask that the decoder makes
    paths: "MixerLayout | None" = None  # set if attention runs on each sample's whole path
    head_inverse: torch.Tensor | None = None  # by logit that the caller wants: the head's row
    head_rows: torch.Tensor | None = None  # by row of the head: one such logit's index
    head_outputs: tuple[torch.Tensor, ...] = ()  # that inverse, the head's logits, and all of them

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
            packing.head_skips, packing.call = False, None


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
    for each in packings:
        each.is_on = False
    try:
        yield
    finally:
        for each in packings:
            each.is_on = True


def unpacked(*models: Any) -> contextlib.AbstractContextManager[None]:
    return switched_off(*filter(None, map(find_packing, models)))


def find_packing(model: Any) -> ModelPacking | None:
    found = (vars(each).get("_packing") for each in model.modules())
    return next((each for each in found if each is not None and each.is_on), None)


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
