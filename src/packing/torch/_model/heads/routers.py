"""The load-balancing loss of a mixture of experts, from totals that add up over rows.

That loss belongs to a micro-batch as a whole, and regrouping takes the micro-batch apart. So each
row takes its own totals home, where the loss of the original micro-batch is worked out from them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def router_totals(
    logits: Sequence[Tensor], tokens: Tensor | None, real: Tensor, top: int
) -> Tensor:
    """`[B, 2, experts]`: how often each row's tokens choose an expert, and its summed probability.

    `logits` are each layer's, by token of the packed row. `tokens` gives those by index in the
    flattened batch, unless it ran unpacked. `real` is `[B, T]`.
    """
    by_token: Tensor | int = 0
    for layer in logits:
        weights = layer.flatten(0, -2).to(real.device).softmax(dim=-1)
        chosen = torch.zeros_like(weights).scatter_(1, weights.topk(top).indices, 1)
        by_token = by_token + torch.stack([chosen, weights], dim=1).float()
    assert isinstance(by_token, Tensor)
    places = real.flatten().nonzero()[:, 0]
    spread = by_token.index_select(0, places if tokens is None else tokens.to(real.device)[places])
    rows = torch.split(spread, real.sum(dim=1).tolist())
    return torch.stack([row.sum(dim=0) for row in rows])


def router_loss(totals: Tensor, top: int) -> Tensor:
    """The loss of the Switch Transformer, over the rows with these totals."""
    counts, weights = totals.sum(dim=0)
    shares: Tensor = counts.detach() * len(counts) / (counts.detach().sum() / top) ** 2
    return torch.sum(shares * weights)
