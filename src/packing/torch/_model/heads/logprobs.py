"""`token_logprobs`: each token's log-probability, with no logits kept.

RL needs one number for each response token, while logits take a whole vocabulary for each. This
file checks the arguments and finds the wanted tokens. `scoring.py` runs the head on them.
"""

import math
from numbers import Real
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from packing import PackingError
from packing._core.errors import bad_argument
from packing._private_names import require
from packing.torch._batch.samples import one_token_for_no_rows, read_samples
from packing.torch._model.core.inspection import is_causal, nested_models, outermost
from packing.torch._model.heads.scoring import score

_NOT_TAKEN = ("labels", "shift_labels", "logits_to_keep", "inputs_embeds", "return_dict")


@overload
def token_logprobs(
    model: Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    entropy: Literal[False] = False,
    **model_inputs: Any,
) -> Tensor: ...
@overload
def token_logprobs(
    model: Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    entropy: Literal[True],
    **model_inputs: Any,
) -> tuple[Tensor, Tensor]: ...
def token_logprobs(
    model: Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    **model_inputs: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each token's log-probability given the real tokens before it, without keeping any logits.

    The result is float32, has the shape of `input_ids`, and carries gradients. It is 0 at padding,
    at each sample's first token and wherever `mask` is 0. The head runs once for each distinct
    position that predicts a wanted token.

    Args:
        model: a causal language model, packed or not, in any wrappers such as DDP, FSDP and PEFT.
        temperature: divides the logits.
        entropy: also return the entropy of the same distributions.
        model_inputs: go to the model, as `position_ids` and `pixel_values` must.
    """
    check_model(model)
    _check(input_ids, attention_mask, mask, temperature, model_inputs)
    given = {**model_inputs, "input_ids": input_ids, "attention_mask": attention_mask}
    given = {"use_cache": False, **(one_token_for_no_rows(given) or given)}
    samples = read_samples(given, is_causal=True)
    ids = given["input_ids"]
    is_wanted = np.ones(len(samples.indices), bool)
    if mask is not None and len(mask):
        is_wanted = (mask != 0).cpu().numpy().ravel()[samples.indices]
    is_wanted[samples.offsets[:-1]] = False
    wanted = np.flatnonzero(is_wanted)
    places = samples.indices[wanted]
    sources = samples.indices[wanted - 1]
    if not len(wanted):  # the head must still run, since other ranks wait for its gradient
        places = sources = np.append(samples.indices, 0)[:1]
    indices = torch.from_numpy(places).to(ids.device)
    options = {"temperature": float(temperature), "entropy": bool(entropy)}
    _, scores = score(model, given, sources, ids.flatten()[indices].long(), **options)
    spread = scores.new_zeros(len(scores), input_ids.numel()).index_copy(
        1, indices[: len(wanted)].to(scores.device), scores[:, : len(wanted)]
    )
    logprobs, *entropies = spread.float().view(len(scores), *input_ids.shape).to(ids.device)
    return (logprobs.clone(), entropies[0].clone()) if entropy else logprobs.clone()


def check_model(model: Module) -> None:
    inner = outermost(model)
    require("model")
    name = type(inner).__name__
    if inner.get_output_embeddings() is None:
        raise PackingError(f"{name} has no language head; load it with AutoModelForCausalLM")
    if inner.config.is_encoder_decoder or not is_causal(nested_models(inner)[-1]):
        raise PackingError(f"{name} is not causal, so it does not predict tokens from earlier ones")


def check_temperature(temperature: float) -> None:
    is_number = isinstance(temperature, Real) and not isinstance(temperature, bool)
    if not is_number or not 0 < temperature < math.inf:
        raise bad_argument("temperature", f"is {temperature!r}", "give a number above 0")


def _check(
    ids: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor | None,
    temperature: float,
    others: dict[str, Any],
) -> None:
    if not torch.is_tensor(ids) or ids.ndim != 2 or ids.is_floating_point() or not ids.shape[1]:
        raise bad_argument("input_ids", "is not [rows, tokens]", "give a padded tensor of ids")
    for name, given in (("attention_mask", attention_mask), ("mask", mask)):
        if given is not None and (not torch.is_tensor(given) or given.shape != ids.shape):
            found = f"has shape {list(given.shape)}" if torch.is_tensor(given) else "is no tensor"
            raise bad_argument(name, found, f"give it the shape of input_ids, {list(ids.shape)}")
    check_temperature(temperature)
    for name in _NOT_TAKEN:
        if others.pop(name, None) is not None and name in ("logits_to_keep", "inputs_embeds"):
            raise PackingError(f"token_logprobs takes no {name}; give input_ids, and a mask")
