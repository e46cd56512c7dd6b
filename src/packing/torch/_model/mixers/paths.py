"""The generic way to run a causal mixer: each sample's whole path, as the padded batch had it.

Each token takes its output from one sample. That is exact whatever the layer does, but a shared
prefix saves nothing in it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from packing import PackingError
from packing.torch._model.mixers.layout import Batch, Layout, gather, scatter
from packing.torch._model.sharding import runs_in_pieces


def by_paths(mixer: Any, layout: Layout, given: dict[str, Any], mask_name: str | None) -> Any:
    """`given` are the mixer's arguments by name. Those with a value per token are laid out anew."""
    count, (leaves, structure) = len(layout.row), _pytree.tree_flatten(given)
    chosen = [at for at, x in enumerate(leaves) if torch.is_tensor(x) and x.shape[:2] == (1, count)]
    if not chosen:
        raise PackingError(f"{type(mixer).__name__} takes no input of shape [batch, tokens, ...]")

    def run(batch: Batch, *tensors: Tensor) -> Any:
        spread = dict(zip(chosen, (gather(each, batch.tokens) for each in tensors), strict=True))
        inputs = _pytree.tree_unflatten(
            [spread.get(at, x) for at, x in enumerate(leaves)], structure
        )
        return mixer._unpacked_forward(**inputs | ({mask_name: batch.real} if mask_name else {}))

    tensors = [leaves[at] for at in chosen]
    made = layout.get("paths", tensors[0].device, count if runs_in_pieces(mixer) else 2**62)
    # Autograd would save the padding, and a shared prefix once for each of its samples.
    saves = torch.is_grad_enabled() and sum(x.tokens.numel() for x in made.batches) > 1.5 * count
    outputs = [
        checkpoint(run, batch, *tensors, use_reentrant=False) if saves else run(batch, *tensors)
        for batch in made.batches
    ]

    def joined(*parts: Any) -> Any:
        if not torch.is_tensor(parts[0]) or parts[0].shape[:2] != made.batches[0].tokens.shape:
            return None  # a final state, say
        return scatter(list(parts), made.places)

    return _pytree.tree_map(joined, *outputs)
