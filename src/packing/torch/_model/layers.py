"""What can be told of a transformers model from its modules."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_STATEFUL = ("linear", "mamba", "conv", "recurrent", "hybrid")


def stateful_layer(model: Any) -> str | None:
    """The name of a layer that carries state along the row, which no mask can stop."""
    text = model.get_decoder() if hasattr(model, "get_decoder") else model
    for module in text.modules():
        for child in module.children():
            if isinstance(child, torch.nn.RNNBase) or (
                isinstance(child, torch.nn.Conv1d) and child.kernel_size != (1,)
            ):
                return type(module).__name__
    kinds = getattr(text.config, "layer_types", None) or ()
    recurrent = (kind for kind in kinds if any(word in kind for word in _STATEFUL))
    return next(recurrent, type(model).__name__ if getattr(model, "_is_stateful", False) else None)


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def trial_tokens(model: Any, lengths: tuple[int, ...]) -> list[torch.Tensor]:
    """Random ids from the middle of the vocabulary, which are the least likely to be special."""
    size = model.get_input_embeddings().weight.shape[0]
    low, high = size // 4, max(3 * size // 4, 2)
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(low, high, (length,), generator=generator) for length in lengths]


def main_output(output: Any) -> torch.Tensor:
    """The logits or hidden states, which a router's loss may stand before."""
    values = output.values() if isinstance(output, dict) else output
    return next(value for value in values if isinstance(value, torch.Tensor) and value.ndim > 1)
