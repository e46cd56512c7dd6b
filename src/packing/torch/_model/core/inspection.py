"""Finds a model's parts, and what would keep us from running it exactly.

transformers nests its models: a language model holds a decoder, perhaps inside a multimodal model,
and PEFT or DDP may wrap all of that. We find these parts by their structure and not by their names,
so that a new family works with no change here. A mixer is a layer, other than attention, through
which tokens affect each other.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.nn import Module

from packing import PackingError
from packing._private_names import release_of
from packing.torch._model.core.families import family_of
from packing.torch._model.core.patching import home_of
from packing.torch._model.core.state import CACHES, NAME, ONE_THREAD
from packing.torch._model.core.types import Layer, Model

SEQUENCE_HEADS = ("ForSequenceClassification",)  # one score for each sample
TOKEN_HEADS = ("ForTokenClassification", "ForMaskedLM")  # a token's label is not the next one's
_STATEFUL = ("linear", "mamba", "conv", "recurrent", "hybrid")
_PLAIN_ATTENTION = ("sdpa_attention", "flash_attention", "flex_attention")
_TORCH_CONTEXT_PARALLELISM = "torch.distributed.tensor.experimental._context_parallel._attention"


def transformers_is_before(*release: int) -> bool:
    import transformers

    return release_of(transformers) < release


def outermost(model: object) -> Any:
    """The transformers model inside any wrappers, such as PEFT's or DDP's."""
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    found = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is None:
        raise PackingError(f"model is a {type(model).__name__}; give a transformers model")
    return found


def nested_models(model: Model) -> list[Any]:
    """The transformers models that hold the token embeddings, from `model` in to its decoder."""
    from transformers import PreTrainedModel

    table = model.get_input_embeddings()
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [inner for inner in models if any(module is table for module in inner.modules())]


def pad_id_of(model: Module) -> int:
    return max(getattr(outermost(model).config.get_text_config(), "pad_token_id", None) or 0, 0)


def pools(model: Module) -> bool:
    return any(kind.__name__.endswith(SEQUENCE_HEADS) for kind in type(model).__mro__)


def has_head(model: Module, heads: tuple[str, ...]) -> bool:
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return any(kind.__name__.endswith(heads) for kind in kinds)


def attention_layers(decoder: Module) -> list[Any]:
    """Those whose `forward` looks its attention up by name."""
    return [module for module in decoder.modules() if "ALL_ATTENTION_FUNCTIONS" in _names(module)]


def _names(module: Module) -> tuple[str, ...]:
    """The globals and attributes that its class's `forward` names."""
    code: CodeType = inspect.unwrap(type(module).forward).__code__
    return code.co_names


def is_causal(decoder: Model) -> bool:
    parts = decoder.config, *attention_layers(decoder)
    both_ways = getattr(decoder.config, "use_bidirectional_attention", None) in (True, "all")
    return all(getattr(part, "is_causal", True) for part in parts) and not both_ways


def find_mixers(module: Module) -> list[Any]:
    """The parts of the decoder's layers, attention aside, that take a cache or convolve."""
    from transformers import PreTrainedModel
    from transformers.modeling_layers import GradientCheckpointingLayer

    larger = (GradientCheckpointingLayer, PreTrainedModel)
    found = []
    for child in module.children():
        holds_layers = (isinstance(part, larger) for part in child.modules())
        if _mixes(child) and not any(holds_layers) and not attention_layers(child):
            found.append(child)
        else:
            found += find_mixers(child)
    return list(dict.fromkeys(found))


def _mixes(module: Module) -> bool:
    return _takes_a_cache(type(module).forward) or any(map(_carries_state, module.children()))


@functools.cache
def _takes_a_cache(forward: Callable[..., Any]) -> bool:
    return not inspect.signature(forward).parameters.keys().isdisjoint(CACHES)


def _carries_state(module: Module) -> bool:
    is_convolution = isinstance(module, torch.nn.Conv1d) and module.kernel_size != (1,)
    return is_convolution or isinstance(module, torch.nn.RNNBase)


def has_odd_attention(decoder: Model) -> bool:
    """Whether its attention convolves, or is sparse, which a short trial would not show."""
    return any(
        type(child).__name__.endswith(("Indexer", "Compressor")) or _carries_state(child)
        for layer in attention_layers(decoder)
        for child in layer.children()
    )


def layers_around(decoder: Model, mixers: list[Layer]) -> list[Any]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = (layer for layer in decoder.modules() if isinstance(layer, GradientCheckpointingLayer))
    return [layer for layer in layers if not set(mixers).isdisjoint(layer.modules())]


def builds_masks(model: Model) -> bool:
    """Whether the model makes attention masks itself."""
    return any(name.startswith("create_") and "mask" in name for name in _names(model))


def stateful_layer(model: Model) -> str | None:
    """The name of a layer that carries state along the row, which no mask can stop."""
    text: Model = model.get_decoder()  # type: ignore[no-untyped-call]
    for module in text.modules():
        if any(map(_carries_state, module.children())):
            return type(module).__name__
    kinds = getattr(text.config, "layer_types", None) or ()
    recurrent = (kind for kind in kinds if any(word in kind for word in _STATEFUL))
    return next(recurrent, None)


def refuse_by_structure(model: Model, share_prefixes: bool) -> None:
    if model.config.is_encoder_decoder:
        raise PackingError("it has an encoder and a decoder, with attention between them")
    decoder = nested_models(model)[-1]
    mixers = find_mixers(decoder)
    attention = attention_layers(decoder)
    handled = {part for mixer in (*mixers, *attention) for part in mixer.modules()}
    for module in decoder.modules():
        if any(_carries_state(child) and child not in handled for child in module.children()):
            raise PackingError(
                f"{type(module).__name__} has a recurrent or convolution layer of its own, which "
                "we cannot run apart from the rest of it"
            )
    if not attention and not (mixers and stateful_layer(decoder)):
        raise PackingError("its attention does not go through transformers' AttentionInterface")
    if attention and "position_ids" not in inspect.signature(type(decoder).forward).parameters:
        raise PackingError("it takes no position_ids")
    if mixers and not is_causal(decoder):
        raise PackingError(
            f"its tokens attend both ways, and {type(mixers[0]).__name__} mixes them"
        )
    if cause := family_of(decoder).refusal:
        raise PackingError(cause)
    if share_prefixes and not is_causal(decoder):
        raise PackingError(
            "its tokens attend both ways, so a prefix depends on what follows it. Leave out "
            "share_prefixes"
        )
    refuse_foreign_attention(decoder, pre_hooks(decoder))


def refuse_foreign_attention(decoder: Model, hooks: list[object]) -> None:
    """Raises if someone else's attention is in charge, which ours would silently replace."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = decoder.config._attn_implementation or "eager"
    if name == NAME:
        raise PackingError(ONE_THREAD)
    function = ALL_ATTENTION_FUNCTIONS.get(name.removeprefix("paged|"))
    home = home_of(function)
    is_plain = home.removeprefix("transformers.integrations.") in _PLAIN_ATTENTION
    if function is not None and not is_plain:
        kind = "DeepSpeed's Ulysses" if "ulysses" in home else home
        raise PackingError(
            f"the attention {name!r} comes from {kind}, and packing would take its place. Use "
            "transformers' own eager, SDPA or FlashAttention, or leave packing off"
        )
    by_torch = getattr(sys.modules.get(_TORCH_CONTEXT_PARALLELISM), "_replaced_functions", ())
    by_accelerate = any("context_parallel" in getattr(hook, "__qualname__", "") for hook in hooks)
    if by_accelerate or torch.nn.functional.scaled_dot_product_attention in by_torch:
        raise PackingError(
            "context parallelism gives each rank a part of every row, and packing needs them "
            "whole. Leave one of the two off"
        )


def adds_tokens(model: Module) -> bool:
    """Whether PEFT puts a soft prompt or a prefix before each row."""
    wrappers = (module for module in model.modules() if type(module).__module__.startswith("peft."))
    configs = (
        config for wrapper in wrappers for config in getattr(wrapper, "peft_config", {}).values()
    )
    return any(config.is_prompt_learning for config in configs)


def adapts_by_row(hooks: list[object]) -> bool:
    """PEFT passes `adapter_names`, aLoRA's offsets and their like in hooks that last one call."""
    return any(home_of(hook).startswith("peft.") for hook in hooks)


def pre_hooks(decoder: Module) -> list[object]:
    modules = [decoder]
    for module in modules:  # several times as fast as `decoder.modules()`
        modules += [child for child in module._modules.values() if child is not None]
    return [hook for module in modules for hook in module._forward_pre_hooks.values()]
