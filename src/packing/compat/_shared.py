"""What several frameworks have in common."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from packing import MAX_LENGTH, Cost, InfeasibleError, fewest_bins, partition
from packing._core.inputs import flag, read_lengths, whole_number
from packing._core.types import Numbers

IndexLists = list[list[int]]


def insist(holds: Any, message: str) -> None:
    """The originals use `assert`, and their callers expect its error even under `python -O`."""
    if not holds:
        raise AssertionError(message)


def as_capacity(capacity: float) -> int:
    """Callers pass huge numbers, floats among them, to mean no cap."""
    return int(min(capacity, MAX_LENGTH))


def balance(amounts: Any, k: int, equal_size: bool) -> IndexLists:
    """As costs, the amounts may be fractions, or FLOPs past the limit on a length."""
    lengths = np.zeros(len(amounts), np.int64)
    return partition(lengths, k, cost=amounts, equal_size=equal_size).tolist()


def get_seqlen_balanced_partitions(
    seqlen_list: Any, k_partitions: int, equal_size: bool
) -> IndexLists:
    """`k_partitions` non-empty lists of ascending indices with near-equal sums. It knows no cap.

    >>> get_seqlen_balanced_partitions([8, 7, 6, 5, 4], 2, equal_size=False)
    [[0, 1], [2, 3, 4]]
    """
    count = len(seqlen_list)
    insist(count >= k_partitions, f"{count} items cannot fill {k_partitions} partitions")
    insist(
        not flag(equal_size, "equal_size") or count % k_partitions == 0,
        f"{count} items do not divide into {k_partitions} partitions of equal size",
    )
    return balance(seqlen_list, k_partitions, equal_size)


def get_capped_partitions(
    seqlen_list: Numbers,
    k_partitions: int,
    max_tokens: int,
    *,
    cost: Cost | None = None,
    multiple_of: int | None = None,
) -> IndexLists:
    """Balanced partitions that keep the cap, for any count from `get_minimum_num_micro_batch_size`.

    A larger count works too, up to the number of samples. An oversize sample sits alone.

    With `multiple_of`, a count that is too low for the cap is raised to the next multiple that
    fits. If there are too few samples for that, it raises `InfeasibleError`.
    """
    capacity = as_capacity(max_tokens)
    lengths = read_lengths(seqlen_list)
    if multiple_of is not None:
        multiple = whole_number(multiple_of, "multiple_of")
        fewest = len(fewest_bins(lengths, capacity, oversize="alone"))
        if fewest > k_partitions:
            k_partitions = roundup_divisible(fewest, multiple)
        if k_partitions > len(lengths):
            raise InfeasibleError(
                f"{len(lengths)} samples are too few for {k_partitions} parts, which the cap of "
                f"{capacity:,} and a multiple of {multiple} call for; raise the cap or the "
                "batch size"
            )
    return partition(lengths, k_partitions, capacity=capacity, cost=cost, oversize="alone").tolist()


def get_reverse_idx(idx_map: Any) -> Any:
    """The inverse permutation, as an array or tensor if given one."""
    inverse = copy.deepcopy(idx_map) if hasattr(idx_map, "shape") else [0] * len(idx_map)
    for position, index in enumerate(idx_map):
        inverse[index] = position
    return inverse


def ceildiv(a: int, b: int) -> int:
    return -(-a // b)


def roundup_divisible(a: int, b: int) -> int:
    return ceildiv(a, b) * b


def log_seqlen_unbalance(
    seqlen_list: Sequence[int], partitions: IndexLists, prefix: str
) -> dict[str, Any]:
    """The least and most tokens on a rank, for equal runs of the input and for `partitions`."""
    run = len(seqlen_list) // len(partitions)
    before = [sum(seqlen_list[at : at + run]) for at in range(0, len(seqlen_list), run)]
    after = [sum(seqlen_list[index] for index in each) for each in partitions]
    figures = {
        "min": min(before),
        "max": max(before),
        "minmax_diff": max(before) - min(before),
        "balanced_min": min(after),
        "balanced_max": max(after),
        "mean": sum(before) / len(partitions),
    }
    return {f"{prefix}/{name}": value for name, value in figures.items()}
