"""`enable_packing` and `disable_packing`, for a model.

Enabling patches the model in place, at three depths: the models around the decoder, the decoder
itself, and the layers through which tokens affect each other. A short trial then compares it with
the untouched model. If anything fails, the patches come off again.
"""

import functools
from typing import Any, TypeVar, cast

from torch.nn import Module

from packing import PackingError
from packing._core.errors import with_context
from packing._private_names import require
from packing.torch._model.attention import switch
from packing.torch._model.checks.trial import try_packing
from packing.torch._model.core import inspection
from packing.torch._model.core.families import family_of
from packing.torch._model.core.patching import patch, patch_layer, unpatch
from packing.torch._model.core.state import ModelPacking, find_packing
from packing.torch._model.forward.decoder import decoder_forward
from packing.torch._model.forward.outer import outer_forward
from packing.torch._model.forward.prefill import generate
from packing.torch._model.heads.logits import add_hooks, remove_hooks
from packing.torch._model.mixers import layers
from packing.torch._model.mixers import switch as mixers

Given = TypeVar("Given")
_PAD_INSTEAD = "to batch it with little padding, plan with padded=True"


def enable_packing(model: Given, *, share_prefixes: bool = False, check: bool = True) -> Given:
    """Make a transformers model skip the padding in its batches, in place.

    It takes the batches that it took before, and gives the same outputs and gradients at every real
    position. Its hidden states at padding are zeros. Calls with a cache run unpacked. A model that
    cannot be run exactly raises `PackingError`, and stays as it was.

    Args:
        share_prefixes: also compute once the tokens with which several rows begin. Their
            left padding may differ, unless the model's outputs depend on it. `generate` then
            computes each distinct prompt once.
        check: compare a short trial with the untouched model. If that cannot run yet, as when its
            weights are not loaded, the trial runs at the first call.
    """
    inner = inspection.outermost(model)
    before = find_packing(model)
    require("model")
    try:
        inspection.refuse_by_structure(inner, share_prefixes)
        decoder = inspection.nested_models(inner)[-1]
        packing = ModelPacking(
            share_prefixes=bool(share_prefixes), is_causal=inspection.is_causal(decoder)
        )
        masks_itself = family_of(decoder).masks_itself
        packing.attends_by_paths = masks_itself or inspection.has_odd_attention(decoder)
        _install(model, packing)
        if check:
            try_packing(model, packing)
    except BaseException as error:
        if find_packing(model) is not before:
            _install(model, before)
        if not isinstance(error, PackingError):
            raise
        raise with_context(
            error, place=f"{type(inner).__name__} cannot be packed: ", advice=_PAD_INSTEAD
        ) from error.__cause__
    return model


def _install(model: Any, packing: ModelPacking | None) -> None:
    """Patches the model's modules to follow `packing`, in place of any other."""
    disable_packing(model)
    if packing is None:
        return
    *outer, decoder = inspection.nested_models(inspection.outermost(model))
    forwards: dict[Any, Any] = {**dict.fromkeys(outer, outer_forward), decoder: decoder_forward}
    # PEFT's adaption prompt holds the model's old `forward` as its own.
    held = next(iter(forwards)).forward
    for module in model.modules():
        if module not in forwards and vars(module).get("forward") == held:
            forwards[module] = _wrapper_forward
    for module, forward in forwards.items():
        patch(module, forward)
        module._packing = packing
    packing.mixers = inspection.find_mixers(decoder)
    packing.forks = family_of(decoder).forks
    by_paths = inspection.attention_layers(decoder) if packing.attends_by_paths else []
    around_mixers = inspection.layers_around(decoder, packing.mixers + by_paths)
    packing.layers = {
        **dict.fromkeys(around_mixers, layers.forward),
        **dict.fromkeys(inspection.attention_layers(decoder), switch.forward),
        **dict.fromkeys(packing.mixers, mixers.forward),
    }
    for layer, forward in packing.layers.items():
        patch_layer(layer, forward)
        layer._packing = packing
    if outer and (head := outer[0].get_output_embeddings()) is not None:
        add_hooks(head, packing)
    shares_media = packing.share_prefixes and len(outer) > 1
    if shares_media and "generate" not in vars(outer[0]) and outer[0].can_generate():
        outer[0].generate = functools.partial(generate, outer[0])
    packing.is_on = True


def _wrapper_forward(wrapper: Module, /, *args: Any, **kwargs: Any) -> Any:
    return inspection.outermost(wrapper).forward(*args, **kwargs)


def disable_packing(model: Given) -> Given:
    """Undo `enable_packing`. A model without it stays as it is."""
    if (packing := find_packing(model)) is not None:
        packing.is_on = False  # for patches that another library has wrapped or copied since
        for module in cast(Module, model).modules():
            remove_hooks(module, packing)
            if vars(module).get("_packing") is packing:
                del module._packing
                if getattr(vars(module).get("generate"), "func", None) is generate:
                    del module.generate
                unpatch(module)
    return model
