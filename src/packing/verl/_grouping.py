"""Orders a step's rows so that each prompt's lie in one of verl's mini-batches.

verl gives each rank an equal run of the batch, and a rank's mini-batches are equal runs of that. So
the order alone decides which rows an optimizer step sees.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from packing import partition


def grouped_order(
    prompts: Sequence[Hashable | None],
    lengths: Sequence[int],
    *,
    mini_batch_size: int,
    ranks: int,
    seed: Sequence[int],
) -> list[int]:
    """The rows' new order. A prompt of None marks a row of padding, which may go anywhere.

    >>> order = grouped_order("abab", [5, 9, 5, 9], mini_batch_size=2, ranks=1, seed=[0])
    >>> sorted(sorted(order[start : start + 2]) for start in (0, 2))
    [[0, 2], [1, 3]]
    """
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    for rows in _mini_batches(prompts, mini_batch_size, np.random.default_rng(seed)):
        shares = partition([lengths[row] for row in rows], ranks, equal_size=True)
        for own, share in zip(by_rank, shares, strict=True):
            own += [rows[place] for place in share]
    return [row for own in by_rank for row in own]


def _mini_batches(
    prompts: Sequence[Hashable | None], size: int, random: np.random.Generator
) -> list[list[int]]:
    """Each has exactly `size` rows. A group is cut only where sizes do not add up to that."""
    by_prompt: dict[Hashable | None, list[int]] = defaultdict(list)
    for row, prompt in enumerate(prompts):
        by_prompt[prompt].append(row)
    spare = by_prompt.pop(None, [])
    # Groups arrive as their responses finish, and so in the order of their lengths.
    groups = list(by_prompt.values())
    groups = [groups[place] for place in random.permutation(len(groups))]

    count = len(prompts) // size
    batches: list[list[int]] = [[] for _ in range(count)]
    parts = partition(list(map(len, groups)), min(count, len(groups)))
    for batch, part in zip(batches, parts, strict=False):
        for group in sorted((groups[place] for place in part), key=len, reverse=True):
            batch += group
        spare += batch[size:]
        del batch[size:]
    for batch in batches:
        batch += [spare.pop() for _ in range(size - len(batch))]
    return [batches[place] for place in random.permutation(count)]
