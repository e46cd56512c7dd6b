"""`forward_backward(compare=True)`: the same rows again, packed and in padded batches.

The loss does not run again. Both replays start from the gradients that it gave the log-probs.
"""

import torch
from torch import Tensor

from packing.torch._loop.backend import LoopBackend
from packing.torch._step.comparing import compare
from packing.torch._step.heads import Values
from packing.torch._step.rows import join
from packing.torch._step.step import Step


def compare_with_padded(step: Step, gradients: Values, backend: LoopBackend) -> dict[str, float]:
    """Prints the verdict, and returns the figures. A step with no gradient has none."""
    rows = step.rows
    ranks = rows.ranks
    (own,) = rows.rows
    # As many rows as fit the cap at the full width, in the order in which they were given.
    size = max(rows.plan.capacity // max(row.width for row in own), 1)
    count = max(ranks.gather(-(-len(own) // size)))

    def weighted(values: Values, chosen: Tensor | slice) -> Tensor:
        """A loss that gives `values` the chosen ones of the real gradients."""
        terms = []
        for name, gradient in gradients.items():
            weights = gradient[chosen].to(values[name])
            terms.append(values[name][: len(weights)] * weights)
        return torch.cat(terms).sum()

    def untouched() -> None:
        first = 0  # of the batch's targets
        for number in range(count):
            batch = own[number * size : (number + 1) * size] or [own[0].stand_in()]
            targets = sum(len(row.sources) for row in batch)
            with backend.unsynced():
                values = rows.head.run(join(batch, rows.head.pad_id, ranks.device), batch, False)
            loss = weighted(values, slice(first, first + targets))
            backend.backward(loss, syncs=number == count - 1)
            first += targets

    def packed() -> None:
        step.train_by_slot(
            lambda slot, values: weighted(values, rows.indices("log_probs", slot)),
            lambda values: weighted(values, slice(None)),
        )

    comparison = compare([rows.head.model], ranks, untouched=untouched, packed=packed)
    if comparison is None:
        return {}
    if ranks.rank == 0:
        print(f"packing: {comparison}", flush=True)
    return comparison.metrics()
