"""Finds a model's decoder, and what would keep us from running it exactly."""

import inspect
from typing import Any

import torch

from packing import PackingError
from packing.torch._model.decoder import PackedDecoder, uses_flash
from packing.torch._model.layers import evaluating, main_output, stateful_layer, trial_tokens
from packing.torch._model.switch import implementation

# Padded on the right, the left and both sides. The first two and the last two begin alike.
_TRIAL_MASKS = ("111111111111", "111111110000", "000001111111", "001111111100", "001111110000")
_SHARED = 5


def outermost(model: Any) -> Any:
    """The transformers model inside any wrappers, such as PEFT's or DDP's."""
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    found = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is None:
        raise PackingError(f"model is a {type(model).__name__}; give a transformers model")
    return found


def find_decoder(model: Any) -> Any:
    """The innermost model that holds the token embeddings."""
    from transformers import PreTrainedModel

    if model.config.is_encoder_decoder:
        raise PackingError("it has an encoder and a decoder, with attention between them")
    table = model.get_input_embeddings()
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [each for each in models if any(module is table for module in each.modules())][-1]


def attention_layers(decoder: Any) -> list[Any]:
    """Those whose `forward` looks its attention up by name."""
    codes = (
        (module, inspect.unwrap(type(module).forward).__code__) for module in decoder.modules()
    )
    return [module for module, code in codes if "ALL_ATTENTION_FUNCTIONS" in code.co_names]


def is_causal(decoder: Any, layers: list[Any]) -> bool:
    settings = (getattr(each, "is_causal", True) for each in (decoder.config, *layers))
    return all(settings) and getattr(decoder.config, "use_bidirectional_attention", None) not in (
        True,
        "all",
    )


def refuse_by_structure(decoder: Any, layers: list[Any], share_prefixes: bool) -> None:
    config = decoder.config
    own_attention = uses_flash(config) and not share_prefixes
    if layer := stateful_layer(decoder):
        raise PackingError(
            f"{layer} is a recurrent or convolution layer, which no mask keeps apart"
        )
    if not layers:
        raise PackingError("its attention does not go through transformers' AttentionInterface")
    if "position_ids" not in inspect.signature(decoder.forward).parameters:
        raise PackingError("it takes no position_ids")
    if getattr(config, "attention_chunk_size", None) or getattr(
        config, "attn_temperature_tuning", None
    ):
        raise PackingError("its attention depends on a token's place in the row, as chunks do")
    if not own_attention and getattr(config, "attn_logit_softcapping", None):
        raise PackingError("its attention has a soft cap, which SDPA does not reproduce")
    if not own_attention and any(getattr(layer, "sinks", None) is not None for layer in layers):
        raise PackingError("it has attention sinks, which SDPA does not reproduce")


def refuse_by_trial(model: Any, packed: PackedDecoder) -> None:
    table = model.get_input_embeddings().weight
    mask = torch.tensor(
        [[int(digit) for digit in row] for row in _TRIAL_MASKS], device=table.device
    )
    tokens = torch.stack(trial_tokens(model, (mask.shape[1],) * len(mask))).to(table.device)
    tokens[1, :_SHARED], tokens[-1, :_SHARED] = tokens[0, :_SHARED], tokens[-2, :_SHARED]

    def run() -> torch.Tensor:
        output = model.base_model(input_ids=tokens, attention_mask=mask, use_cache=False)
        return main_output(output)[mask > 0]

    config = packed.module.config
    runs_here = not uses_flash(config) or table.device.type != "cpu"
    if not runs_here and not model._supports_sdpa:
        return  # FlashAttention cannot be tried before the model is on a GPU
    name = config._attn_implementation if runs_here else "sdpa"
    with evaluating(model), torch.no_grad(), implementation(config, name):
        packed.is_on = False
        try:
            expected = run()
            torch.equal(expected, expected)  # weights on the meta device fail only here
        except Exception as error:
            raise PackingError(
                f"the untouched model does not run here ({error!r}). If its weights are sharded or "
                "not loaded yet, pass check=False"
            ) from error
        packed.is_on = True
        try:
            found = run()
        except PackingError:
            raise
        except Exception as error:
            raise PackingError(f"its attention does not run on a packed row ({error!r})") from error
    if not packed.counts["computed"] < packed.counts["padded"]:
        raise PackingError("it builds its own masks before its decoder is called")
    packed.counts.clear()
    difference = float(
        (found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)
    )
    if not difference <= _tolerance(table):
        raise PackingError(f"a packed trial differs from the padded one by {difference:.2%}")


def _tolerance(table: torch.Tensor) -> float:
    """Rows of another shape add up in another order."""
    if table.element_size() < 4 or torch.is_autocast_enabled(table.device.type):
        return 0.1
    return 1e-4 if table.is_cpu else 1e-2  # a GPU may multiply in TensorFloat-32
