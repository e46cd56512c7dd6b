"""`attention`: our operator, for a model that is not transformers'."""

import math
from numbers import Real

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from packing import Layout, TreeLayout
from packing._core.errors import bad_argument
from packing._core.inputs import whole_number
from packing.torch._model.attention.backends import causal_attention
from packing.torch._model.attention.mask import PackedMask
from packing.torch._model.core.packed_row import branches

_MASKS = WeakIdKeyDictionary()  # by layout, and then by window, so that all layers share one


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: TreeLayout | Layout,
    *,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """Causal attention over one packed row, in which each token sees only its own sample's.

    Tensors are `[tokens, heads, head size]`, and so is the result. Keys and values may have fewer
    heads than queries. Take the tokens' positions from `layout.position_ids`.

    Args:
        layout: from `PrefixTree.layout`, for a row that holds each shared prefix once, or from
            `packing.layout`, for samples end to end.
        scale: multiplies the scores. By default it is one over the root of the head size.
        window: how many tokens each one sees, itself included. By default it sees all before it.

    >>> from packing import PrefixTree
    >>> row = PrefixTree([[1, 2, 3], [1, 2, 4]]).layout([0, 1])
    >>> values = torch.arange(4.0).view(4, 1, 1).expand(4, 1, 8)
    >>> attention(0 * values, values, values, row)[:, 0, 0]  # the mean of what each token sees
    tensor([0.0000, 0.5000, 1.0000, 1.3333])
    """
    mask = _mask_of(layout, window)
    _check(query, key, value, mask.fields.shape[1], scale)
    if not len(query):
        return query.new_zeros(*query.shape[:2], value.shape[2])
    return causal_attention(query, key, value, mask, scale=scale)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mask_of(layout: TreeLayout | Layout, window: int | None) -> PackedMask:
    if not isinstance(layout, TreeLayout | Layout):
        found = f"is a {type(layout).__name__}"
        raise bad_argument(
            "layout", found, "give the result of PrefixTree.layout or packing.layout"
        )
    window = None if window is None else whole_number(window, "window")
    masks: dict[int | None, PackedMask] = _MASKS.setdefault(layout, {})  # type: ignore[no-untyped-call]
    if window not in masks:
        edges = layout.cu_seqlens_q if isinstance(layout, TreeLayout) else layout.cu_seqlens_padded
        ends, _ = branches(np.unique(edges).astype(np.int64), layout.position_ids)
        masks[window] = PackedMask.causal(ends, layout.position_ids, window)
    return masks[window]


def _check(query: Tensor, key: Tensor, value: Tensor, tokens: int, scale: float | None) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not torch.is_tensor(tensor) or tensor.ndim != 3 or len(tensor) != tokens:
            found = (
                f"has the shape {list(tensor.shape)}" if torch.is_tensor(tensor) else "is no tensor"
            )
            advice = f"give [{tokens}, heads, head size], since the layout has {tokens:,} tokens"
            raise bad_argument(name, found, advice)
    if query.shape[1] % key.shape[1] or value.shape[1] != key.shape[1]:
        found = (
            f"has {key.shape[1]} heads, the query {query.shape[1]} and the value {value.shape[1]}"
        )
        raise bad_argument("key", found, "give it the value's, which must divide the query's")
    if key.shape[2] != query.shape[2]:
        raise bad_argument(
            "key", f"has heads of {key.shape[2]}", f"give it the query's, {query.shape[2]}"
        )
    if scale is not None and not (isinstance(scale, Real) and math.isfinite(scale)):
        raise bad_argument("scale", f"is {scale!r}", "give a number")
