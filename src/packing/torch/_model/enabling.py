"""`enable_packing`, `disable_packing` and `packing_stats`."""

import warnings
from typing import Any, TypeVar

from packing import PackingError
from packing._core.errors import with_context
from packing.torch._model import survey
from packing.torch._model.decoder import PackedDecoder

Model = TypeVar("Model")
_PAD_INSTEAD = "to batch it with little padding, plan with padded=True"


def enable_packing(model: Model, *, share_prefixes: bool = False, check: bool = True) -> Model:
    """Make a transformers model skip the padding in its batches, in place.

    It takes the batches that it took before, and gives the same outputs and gradients at every real
    position. Its hidden states at padding are zeros. Calls with a cache, such as `generate`'s, run
    as before. A model that cannot be run exactly raises `PackingError`, and stays as it was.

    Args:
        share_prefixes: also compute once the tokens with which several rows begin, at the same
            positions.
        check: compare a short trial with the untouched model.
    """
    inner, before = survey.outermost(model), find_packed(model)
    packed = None
    try:
        decoder = survey.find_decoder(inner)
        layers = survey.attention_layers(decoder)
        survey.refuse_by_structure(decoder, layers, share_prefixes)
        is_causal = survey.is_causal(decoder, layers)
        if share_prefixes and not is_causal:
            raise PackingError(
                "its tokens attend both ways, so a prefix depends on what follows it. Leave out "
                "share_prefixes"
            )
        disable_packing(model)
        packed = PackedDecoder(decoder, layers, bool(share_prefixes), is_causal)
        if check:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                survey.refuse_by_trial(inner, packed)
    except BaseException as error:
        if packed is not None:
            packed.remove()
            if before is not None:
                PackedDecoder(
                    decoder, layers, before.share_prefixes, is_causal
                ).counts = before.counts
        if not isinstance(error, PackingError):
            raise
        raise with_context(
            error, place=f"{type(inner).__name__} cannot be packed: ", advice=_PAD_INSTEAD
        ) from error.__cause__
    return model


def disable_packing(model: Model) -> Model:
    """Undo `enable_packing`. A model without it stays as it is."""
    if (packed := find_packed(model)) is not None:
        packed.remove()
    return model


def packing_stats(model: Any, *, reset: bool = False) -> dict[str, float]:
    """The tokens in the calls since `enable_packing` or the last `reset`, generation aside.

    `padded_tokens` is what the model was given, `real_tokens` leaves out the padding, and
    `computed_tokens` is what its decoder ran. `saved_tokens` is the first less the last.
    """
    if (packed := find_packed(model)) is None:
        raise PackingError("this model does not pack; call enable_packing on it first")
    stats = {f"{name}_tokens": packed.counts[name] for name in ("padded", "real", "computed")}
    if reset:
        packed.counts.clear()
    return {**stats, "saved_tokens": stats["padded_tokens"] - stats["computed_tokens"]}


def find_packed(model: Any) -> PackedDecoder | None:
    return next(
        (vars(each)["_packing"] for each in model.modules() if "_packing" in vars(each)), None
    )
