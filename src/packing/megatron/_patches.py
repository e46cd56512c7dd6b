"""Runs a `GPTModel` on a `SharedRow`.

The model's own `forward` does the work. We give it the distinct tokens, and change two things
inside: rotary embeddings follow each token's depth, and attention follows the prefix tree.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from packing._core.types import Int64s
from packing.megatron._row import MASK, SharedRow, padded_to
from packing.torch._model.attention.backends import causal_attention
from packing.torch._model.core.patching import overriding


def attend(core: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    """The `forward` of each `core_attention`."""
    mask = getattr(options.get("packed_seq_params"), MASK, None)
    if mask is None:
        return core._unpacked_forward(query, key, value, *args, **options)
    return causal_attention(query, key, value, mask, scale=core.config.softmax_scale).flatten(1)


def run(model: Any, call: dict[str, Any], row: SharedRow | None, picked: Int64s | None) -> Any:
    """Runs `row`, or else the call's own. The head gets the states at `picked`, or all."""
    if row is not None:
        call = call | {
            "input_ids": take(call["input_ids"], 1, row.sources),
            "packed_seq_params": row.params(call["packed_seq_params"]),
            "position_ids": None,  # only models that we do not share read them
        }
    decode = functools.partial(_decode, model, model.decoder.forward, row, picked)
    with overriding(model.decoder, forward=decode):
        return model._unpacked_forward(**call)


def _decode(
    model: Any, stock: Any, row: SharedRow | None, picked: Int64s | None, /, **arguments: Any
) -> Any:
    if row is not None and arguments["rotary_pos_emb"] is not None:
        arguments["rotary_pos_emb"] = take(arguments["rotary_pos_emb"], 0, row.depths)
    states = stock(**arguments)
    if picked is None or not model.post_process:
        return states
    picked = padded_to(model.config.tensor_model_parallel_size, picked)
    return own_part(model, take(whole(model, states), 0, picked))


def take(values: Tensor, axis: int, indices: Int64s) -> Tensor:
    return values.index_select(axis, torch.from_numpy(indices).to(values.device))


def whole(model: Any, states: Tensor) -> Tensor:
    """Under sequence parallelism, each rank holds a part of the tokens."""
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather

    if model.config.sequence_parallel:
        states = gather(states, tensor_parallel_output_grad=False, group=model.pg_collection.tp)
    return states


def own_part(model: Any, states: Tensor) -> Tensor:
    from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region as scatter

    if model.config.sequence_parallel:
        states = scatter(states, group=model.pg_collection.tp)
    return states
