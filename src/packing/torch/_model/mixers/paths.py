"""The generic way to run a causal mixer: each sample's whole path, as the padded batch had it.

Each token takes its output from one sample. That is exact whatever the layer does, but a shared
prefix saves nothing in it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from packing import PackingError
from packing.torch._model.core.inspection import transformers_is_before
from packing.torch._model.core.mixer_layout import Batch, MixerLayout, gather, scatter
from packing.torch._model.core.patching import argument_names, overriding
from packing.torch._model.core.sharding import runs_in_pieces
from packing.torch._model.core.state import LAYOUT
from packing.torch._model.core.types import Arguments, Layer

_MASKS = ("attention_mask", "conv_mask", "padding_mask")


def by_name(mixer: Layer, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    given = {**dict(zip(argument_names(type(mixer).forward), args, strict=False)), **kwargs}
    return {name: value for name, value in given.items() if name != LAYOUT}


def masked(mixer: Layer, given: Arguments, real: Tensor) -> Arguments:
    """The arguments, with `real` as any padding mask that the mixer takes."""
    return given | {name: real for name in _MASKS if name in argument_names(type(mixer).forward)}


def ignores_one_rows_mask() -> bool:
    """Whether the mixers of this transformers may apply a mask only to several rows."""
    return transformers_is_before(5, 19)


def by_paths(
    mixer: Layer,
    layout: MixerLayout,
    given: Arguments,
    run: Callable[..., Any],
    same_width: bool = False,
) -> Any:
    """Calls `run(arguments, real)` with the per-token ones of `given` laid out as paths."""
    count = len(layout.row)
    leaves, structure = _pytree.tree_flatten(given)
    chosen = []  # the places of the arguments that have a value for each token
    for place, leaf in enumerate(leaves):
        if torch.is_tensor(leaf) and leaf.shape[:2] == (1, count):
            chosen.append(place)
    if not chosen:
        raise PackingError(f"{type(mixer).__name__} takes no input of shape [batch, tokens, ...]")
    packing = mixer._packing
    tensors = [leaves[place] for place in chosen]

    def run_batch(batch: Batch, *tensors: Tensor) -> Any:
        assert batch.real is not None
        spread = list(leaves)
        for place, tensor in zip(chosen, tensors, strict=True):
            spread[place] = gather(tensor, batch.tokens)
        inputs = _pytree.tree_unflatten(spread, structure)
        with overriding(packing, layout=None):  # for any mixers within this one
            return run(masked(mixer, inputs, batch.real), batch.real)

    # Where a call gathers weights, each rank must make one, whatever its own rows are.
    is_free = runs_in_pieces(mixer)
    most = count if is_free else 2**62
    made = layout.get("paths", tensors[0].device, most, same_width, ignores_one_rows_mask())
    is_large = sum(batch.tokens.numel() for batch in made.batches) > 1.5 * count
    if is_free and is_large and torch.is_grad_enabled():
        # Autograd would save the padding, and a shared prefix once for each of its samples.
        outputs = [
            checkpoint(run_batch, batch, *tensors, use_reentrant=False) for batch in made.batches
        ]
    else:
        outputs = [run_batch(batch, *tensors) for batch in made.batches]

    def joined(*parts: Any) -> Any:
        if not torch.is_tensor(parts[0]) or parts[0].shape[:2] != made.batches[0].tokens.shape:
            return None  # a final state, say
        return scatter(list(parts), made.places)

    if isinstance(outputs[0], tuple) and same_width:  # attention weights may pass for such values
        outputs = [(output[0], None, *output[2:]) for output in outputs]
    return _pytree.tree_map(joined, *outputs)
