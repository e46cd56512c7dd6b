"""Notices a model that numbers the columns of a packed row itself, as Llama 4 does.

Such a number may change nothing until thousands of tokens into a row, so a short trial's outputs
cannot show it. We follow the numbers instead, and see whether they reach the model's values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from packing.torch._model.core.families import family_of
from packing.torch._model.core.inspection import attention_layers
from packing.torch._model.core.state import ModelPacking
from packing.torch._model.core.types import Model

_INDEXING = ("etitem", "index", "gather", "scatter", "take")  # these only move values


class _ColumnWatch(TorchFunctionMode):
    def __init__(self, packing: ModelPacking) -> None:
        super().__init__()
        self.packing = packing
        self.reached_values = False
        self.by_column: dict[int, Tensor] = {}  # by id: the tensors made from column numbers alone

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        call = self.packing.call
        if call is None or call.row is None or not isinstance(output, Tensor):
            return output
        leaves = tree_leaves((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.numel() > 1]
        others = [tensor for tensor in inputs if id(tensor) not in self.by_column]
        counts = name == "arange" or (
            name == "cumsum" and all((ones == 1).all() for ones in others)
        )
        if (counts and output.numel() == len(call.row)) or (inputs and not others):
            self.by_column[id(output)] = output
        elif len(others) < len(inputs) and not any(word in name for word in _INDEXING):
            self.reached_values |= output.is_floating_point()
        return output


def counts_columns(decoder: Model, run: Callable[[], object]) -> bool:
    """Whether the packed call in `run` depends on column numbers that we do not correct."""
    homes = {type(layer).forward.__module__.split(".")[0] for layer in attention_layers(decoder)}
    if family_of(decoder).query_scales and homes == {"transformers"}:
        return False
    with torch.compiler.set_stance("force_eager"), _ColumnWatch(decoder._packing) as watch:
        run()
    return bool(watch.reached_values)
