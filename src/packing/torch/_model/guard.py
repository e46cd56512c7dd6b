"""Makes sure that a transformers model keeps the samples of a collated row apart.

A collator never sees its model. So once one exists, a wrapper around the call of any model looks
for the collator's fields. At the first such call the model gets the isolation trial, and one that
fails is packed, or refused. The same wrapper keeps the cap of `microbatches` that share prefixes.
All other calls pass through.
"""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from packing import PackingError
from packing.torch._batch.caps import ON_SHARING, check_cap, needs_sharing
from packing.torch._batch.names import FIRST_LABELS, IGNORED
from packing.torch._data.batch import ON_USE
from packing.torch._data.collator import PackedCollator
from packing.torch._model.checks.isolation import PAD_INSTEAD, TRYING, isolation_fault
from packing.torch._model.core import inspection
from packing.torch._model.core.families import family_of
from packing.torch._model.core.sharding import is_sharded
from packing.torch._model.core.state import has_several_samples
from packing.torch._model.core.types import Arguments
from packing.torch._model.enabling import disable_packing, enable_packing

_TAKES = "_takes_collated_rows"  # a model's attribute: which calls with such a row need no check
_PLAIN = "plain"
_ALL = "all"
_GUARDED: set[type] = set()
_TRIED: weakref.WeakSet[Module] = weakref.WeakSet()


def guard_models() -> None:
    """Wraps the calls of transformers' models, if the program uses that library."""
    if sys.modules.get("transformers") is None:
        return
    if not _GUARDED:
        from torch._dynamo import OptimizedModule
        from transformers import PreTrainedModel

        _guard(PreTrainedModel)
        _guard(OptimizedModule)  # so that the trial comes before the tracing
    # PEFT calls its model's `forward` directly.
    for name in ("PeftModel", "PeftMixedModel"):
        kind = getattr(sys.modules.get("peft"), name, None)
        if kind is not None and kind not in _GUARDED:
            _guard(kind)


ON_USE.append(guard_models)
ON_SHARING.append(guard_models)


def _guard(kind: Any) -> None:
    call = kind.__call__

    def guarded(model: Module, /, *args: Any, **kwargs: Any) -> Any:
        if "seq_lengths" in kwargs and "seq_idx" in kwargs:
            if not _is_safe(model, kwargs):
                _keep_apart(model, kwargs)
            if FIRST_LABELS in kwargs:
                kwargs = _with_first_labels(model, kwargs)
        elif not torch.compiler.is_compiling() and needs_sharing(
            ids := kwargs.get("input_ids", args[0] if args else None)
        ):
            with _within_the_cap(model, ids):
                return call(model, *args, **kwargs)
        return call(model, *args, **kwargs)

    kind.__call__ = guarded
    _GUARDED.add(kind)


@contextlib.contextmanager
def _within_the_cap(model: Module, ids: Any) -> Iterator[None]:
    """For a micro-batch that fits its cap only if the model shares prefixes.

    A reference model is easily forgotten, so a call without gradients is packed for its length.
    """
    if _has_packing(model):
        yield
        return
    advice = "it is not packed; call enable_packing(model, share_prefixes=True)"
    if torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters()):
        check_cap([ids], ids.numel(), advice)
    enable_packing(model, share_prefixes=True, check=model not in _TRIED)
    _TRIED.add(model)
    try:
        yield
    finally:
        disable_packing(model)


def _has_packing(model: Module) -> bool:
    return any("_packing" in vars(module) for module in model.modules())


def _is_safe(model: Module, given: Arguments) -> bool:
    """`torch.compile` traces this."""
    takes = getattr(model, _TAKES, None)
    return hasattr(model, "_packing") or takes == _ALL or (takes == _PLAIN and _is_plain(given))


def _is_plain(given: Arguments) -> bool:
    """With a padding mask or a cache, transformers does not look for the samples' boundaries."""
    mask = given.get("attention_mask")
    return getattr(mask, "ndim", None) != 2 and given.get("use_cache") is False


def trust(model: Module) -> None:
    """Lets all calls of `model` and its parts pass."""
    from transformers import PreTrainedModel

    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            setattr(module, _TAKES, _ALL)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _keep_apart(model: Module, given: Arguments) -> None:
    try:
        inner = inspection.outermost(model)
    except PackingError:  # a compiled module of another kind
        return
    if TRYING.get() or _is_safe(inner, given):
        return
    with torch.compiler.set_stance("force_eager"):
        if (fault := _fault(model, given)) is None:
            trust(inner)
            setattr(inner, _TAKES, _PLAIN)
            return
        try:
            enable_packing(model)
        except PackingError as error:
            if has_several_samples(given):
                cause = f"{type(inner).__name__} cannot be packed: {error.reason}"
                raise PackingError(f"{fault}. {cause}; {PAD_INSTEAD}") from error


def _fault(model: Module, given: Arguments) -> str | None:
    """Ranks that share weights must all run the same trial, whatever their rows."""
    inner = inspection.outermost(model)
    if not _is_plain(given):
        return "with an attention_mask, or without use_cache=False, packed samples see each other"
    try:
        decoder = inspection.nested_models(inner)[-1]
        in_chunks = getattr(decoder.config, "attention_chunk_size", None)
        if in_chunks or family_of(decoder).query_scales or inspection.has_odd_attention(decoder):
            return f"{type(inner).__name__}'s attention counts the columns of a packed row"
        width = None if is_sharded(model) else given["seq_idx"].numel()
        fault = isolation_fault(model, PackedCollator(), width)
    except (PackingError, NotImplementedError) as error:
        return f"{type(inner).__name__} cannot be tried on a packed row: {error}"
    return fault.cause if fault else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_first_labels(model: Module, given: Arguments) -> Arguments:
    """Gives each sample's first label back to a model that does not predict the next token."""
    firsts = given.pop(FIRST_LABELS)
    labels = given.get("labels")
    if labels is not None and inspection.has_head(model, inspection.TOKEN_HEADS):
        given["labels"] = labels.where(firsts == IGNORED, firsts)
    return given
